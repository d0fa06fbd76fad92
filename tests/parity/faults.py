"""The 18 faults. Each takes a copy of a policy and gives a faulty policy or step, or None if it cannot occur there."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

from policyport.contract import spaces
from policyport.models.blocks.layers import ACTIVATIONS, Normalizer
from policyport.models.blocks.moments import Moments
from policyport.models.blocks.recurrent import Cell
from policyport.models.step.heads import Bounds, ContinuousHead
from policyport.parity.variants import with_activation, with_early_reset

BAKED_ROWS = 2
_NORMALIZERS = (Normalizer, Moments)


class Edited(nn.Module):
    """A step whose input ports or results pass through a function."""

    def __init__(self, step, before=None, after=None):
        super().__init__()
        self.step, self.before, self.after = step, before, after

    def forward(self, ports):
        ports = ports | self.before(ports) if self.before else ports
        made = self.step(ports)
        return made | self.after(ports, made) if self.after else made


class Baked(Edited):
    """It is exported with fixed shapes."""

    def __init__(self, step):
        super().__init__(step, lambda ports: {k: x.reshape(BAKED_ROWS, *x.shape[1:]) for k, x in ports.items()})


def _parts(policy, kind):
    return [module for module in policy.modules() if isinstance(module, kind)]


def _change_each(policy, parts, change):
    for part in parts:
        change(part)
    return policy if parts else None


def no_normalizer(policy):
    def remove(layer):
        neutral = {"mean_high": 0, "mean_low": 0, "scale": 1, "mean": 0, "var": 1}
        for name, buffer in layer.named_buffers():
            buffer.fill_(neutral.get(name, 0))
        layer.clip = None

    return _change_each(policy, _parts(policy, _NORMALIZERS), remove)


def wrong_epsilon(policy):
    def widen(layer):
        if isinstance(layer, Moments):
            layer.var.add_(1e-5)
        else:
            layer.scale.copy_((layer.scale**-2 + 1e-5) ** -0.5)

    return _change_each(policy, _parts(policy, _NORMALIZERS), widen)


def no_observation_clip(policy):
    clipping = [layer for layer in _parts(policy, _NORMALIZERS) if layer.clip is not None]
    return _change_each(policy, clipping, lambda layer: setattr(layer, "clip", None))


def no_action_clip(policy):
    return _change_each(policy, _parts(policy, Bounds), lambda bounds: setattr(bounds, "bounded", False))


def no_action_rescale(policy):
    def remove(bounds):
        bounds.scales = bounds.shifts = bounds.bounded = False

    return _change_each(policy, [x for x in _parts(policy, Bounds) if x.scales or x.shifts], remove)


def wrong_activation(policy):
    kinds = Counter(map(type, _parts(policy.network, tuple(set(ACTIVATIONS.values()) - {nn.Identity}))))
    for own, _ in kinds.most_common(1):
        return with_activation(policy, own, nn.ReLU if own is not nn.ReLU else nn.ELU)
    return None


def _acting_weights(policy):
    """The matrices that the outputs depend on: critics and target copies are not in the files."""
    trial = policy.deployed().requires_grad_(True)
    made = trial({port.name: torch.from_numpy(port.zeros(2)) for port in policy.input_ports()})
    sum(made[name].sum() for name in ["scores"] * ("scores" in made) or policy.output_names()).backward()
    pairs = zip(policy.parameters(), trial.parameters(), strict=True)
    return [weight for weight, twin in pairs if twin.grad is not None and weight.ndim > 1]


def weight_off_by_one_percent(policy):
    _acting_weights(policy)[0].mul_(1.01)
    return policy


def another_checkpoint(policy):
    """Each weight moved as by some more training."""
    random = torch.Generator().manual_seed(1)
    for weight in policy.parameters():
        weight.add_(torch.randn(weight.shape, generator=random) * weight.square().mean().sqrt() / 2)
    return policy


def dict_inputs_swapped(policy):
    ports = [port for port, _ in policy.spec().observations()]
    for one, other in ((a.name, b.name) for a in ports for b in ports if a != b and a.shape == b.shape):
        return Edited(policy.step, lambda ports, one=one, other=other: {one: ports[other], other: ports[one]})
    return None


def channels_reordered(policy):
    for port in (port for port, _ in policy.spec().observations() if len(port.shape) == 3):
        axis, name = 1 if port.shape[0] < port.shape[2] else 3, port.name
        return Edited(
            policy.step, lambda x, axis=axis, name=name: {name: torch.cat(x[name].split(1, axis)[::-1], axis)}
        )
    return None


def memory_frozen(policy):
    return policy.step.memory and Edited(policy.step, lambda ports: {"state": ports["state"] * 0})


def h_and_c_swapped(policy):
    def swap(cell):
        cell.register_forward_hook(lambda _, inputs, made: (made[0], torch.cat(made[1].chunk(2, 1)[::-1], 1)))

    return _change_each(policy, [cell for cell in _parts(policy, Cell) if cell.kind == "lstm"], swap)


def reset_leaks(policy):
    """One row that starts an episode clears them all."""

    def leak(ports):
        return {"state": ports["state"] * ports["state"].abs().amax(1).sign().amin(0)}

    return policy.step.memory and Edited(policy.step, leak)


def gru_reset_flipped(policy):
    return with_early_reset(policy) if any(cell.kind == "gru" for cell in _parts(policy, Cell)) else None


def sampling_left_on(policy):
    """The noise is drawn after `scores`, so only the action shows it."""
    head = policy.step.head

    def sample(ports, made):
        noise = torch.randn_like(made["scores"]) * (0.1 if isinstance(head, ContinuousHead) else 1)
        return {"action": head(made | {"scores": made["scores"] + noise}, ports)["action"]}

    return head and Edited(policy.step, after=sample)


def batch_size_baked_in(policy):
    return Baked(policy.step)


def argmax_over_the_batch(policy):
    """Every row gets the choice that has the best score in any row, so a single row is right."""

    def choose(ports, made):
        best = made["scores"].amax(0, keepdim=True).expand_as(made["scores"])
        return {"action": policy.step.head(made | {"scores": best}, ports)["action"]}

    is_plain = not isinstance(policy.action_space, spaces.MultiBinary)
    return Edited(policy.step, after=choose) if policy.spec().choices and is_plain else None


def mask_ignored(policy):
    return Edited(policy.step, lambda ports: {"mask": ports["mask"] | ~ports["mask"]}) if policy.options.mask else None


class Fault(NamedTuple):
    plant: object
    # Words of the likely cause that the check should give.
    cause: str


FAULTS = {
    "no normaliser": Fault(no_normalizer, "normaliser is missing"),
    "wrong normaliser epsilon": Fault(wrong_epsilon, "epsilon is wrong"),
    "no observation clip": Fault(no_observation_clip, "observation clip is missing"),
    "no action clip": Fault(no_action_clip, "action clip is missing"),
    "no action rescale": Fault(no_action_rescale, "rescale is missing"),
    "wrong activation": Fault(wrong_activation, "the activation is"),
    "one weight tensor off by 1%": Fault(weight_off_by_one_percent, "weights differ slightly"),
    "another checkpoint's weights": Fault(another_checkpoint, "checkpoint"),
    "two Dict inputs swapped": Fault(dict_inputs_swapped, "obs.goal and obs.position are swapped"),
    "image channels reordered": Fault(channels_reordered, "are reordered"),
    "memory frozen": Fault(memory_frozen, "memory is frozen"),
    "h and c swapped": Fault(h_and_c_swapped, "h and c are swapped"),
    "a reset that leaks between rows": Fault(reset_leaks, "reset leaks"),
    "GRU's linear_before_reset flipped": Fault(gru_reset_flipped, "linear_before_reset"),
    "sampling left on": Fault(sampling_left_on, "sampling is left on"),
    "batch size baked in": Fault(batch_size_baked_in, "batch size is baked in"),
    "argmax over the whole batch": Fault(argmax_over_the_batch, "argmax"),
    "mask ignored": Fault(mask_ignored, "mask is ignored"),
}
