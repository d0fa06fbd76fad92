"""A policy: a network with everything around it that a deployment needs."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from policyport.contract import spaces
from policyport.contract.actions import StepOptions
from policyport.contract.errors import InputError
from policyport.contract.manifest import Source
from policyport.contract.ports import DType, Port, StepSpec, example_inputs, observation_ports
from policyport.models.blocks.layers import Normalizer
from policyport.models.network import Network, Statistics
from policyport.models.step.encoder import Encoder
from policyport.models.step.heads import ContinuousHead, Head, HybridHead, make_head
from policyport.models.step.memory import Memory
from policyport.models.step.step import Step
from policyport.models.step.views import View, is_observation

_GREEDY = StepOptions()


class Policy(nn.Module):
    """Raw observation in, ready action out. Call it with a dict of input ports; train its `network`.

    `action_space` is None for a network that does not act. `encoder` runs before any history is kept.
    """

    def __init__(
        self,
        network: Network,
        encoder: Encoder,
        observation_space: spaces.Space,
        action_space: spaces.Space | None,
        source: Source,
        *,
        options: StepOptions = _GREEDY,
        float64_ports: tuple[str, ...] = (),
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space, self.source = observation_space, action_space, source
        self.options, self.float64_ports = options, float64_ports
        _check_options(network, action_space, options)
        head = None if action_space is None else make_head(action_space, network.action_rule(), options)
        device = _device_of(network)
        with evaluating(encoder):
            columns = encoder(_examples(observation_ports(observation_space, float64_ports), device))
        memory = _make_memory(network, {name: list(value.shape[1:]) for name, value in columns.items()}, head)
        network_noise = network.noise_size() if options.sample else 0
        self.step = Step(encoder, memory, network, head, network_noise, extras=bool(options.outputs))
        for part in (memory, head):
            if part is not None:
                part.to(device)

    @property
    def network(self) -> Network:
        return self.step.network

    def forward(self, ports: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.step(ports)

    def with_options(self, options: StepOptions) -> "Policy":
        """The same weights, shared, behind a step that samples, masks or returns more."""
        return Policy(
            self.network,
            self.step.encoder,
            self.observation_space,
            self.action_space,
            self.source,
            options=options,
            float64_ports=self.float64_ports,
        )

    def deployed(self) -> "Policy":
        """A copy on the CPU, in eval mode and without gradients. This policy stays as it is."""
        return copy.deepcopy(self).cpu().eval().requires_grad_(False)

    def input_ports(self) -> tuple[Port, ...]:
        memory, head = self.step.memory, self.step.head
        ports = list(observation_ports(self.observation_space, self.float64_ports))
        if memory is not None:
            ports.append(Port(name="state", dtype="float32", shape=(sum(memory.sizes),)))
        if self.step.reads_reward:
            ports.append(Port(name="reward", dtype="float32", shape=()))
        if self.options.mask:
            ports.append(Port(name="mask", dtype="bool", shape=(sum(_choices(head)),)))
        if head is not None and self.options.sample:
            ports.append(Port(name="noise", dtype="float32", shape=(self.step.network_noise + head.noise_size,)))
        return tuple(ports)

    def output_names(self) -> list[str]:
        head = self.step.head
        names = list(self.network.plain_outputs()) if head is None else ["action"]
        names += ["action_params"] * isinstance(head, HybridHead) + ["next_state"] * (self.step.memory is not None)
        return list(dict.fromkeys([*names, *self.options.outputs]))

    def spec(self) -> StepSpec:
        """The step's signature. Output shapes are found by running it once."""
        head, memory, inputs = self.step.head, self.step.memory, self.input_ports()
        with evaluating(self):
            made = self.step(_examples(inputs, _device_of(self.network)))
        return StepSpec(
            inputs=inputs,
            outputs=tuple(_port(name, made[name]) for name in self.output_names()),
            scores=None if head is None else _port("scores", made["scores"]),
            observation_space=self.observation_space,
            action_space=self.action_space,
            state=() if memory is None else memory.slots(),
            choices=_choices(head),
            action_gain=head.bounds.gain if isinstance(head, ContinuousHead | HybridHead) else 0.0,
        )

    def statistics(self) -> dict[str, Statistics]:
        """The normaliser's statistics for each observation port that has its own."""
        encoder, found = self.step.encoder, {}
        for name, layers in zip(encoder.names, encoder.layers, strict=True):
            normalizer = next((layer for layer in layers.modules() if isinstance(layer, Normalizer)), None)
            if normalizer is not None:
                found[name] = normalizer.statistics()
        own = self.network.statistics()
        if own is not None and isinstance(self.observation_space, spaces.Box):
            # A network that normalises a whole frame stack has no statistics for one observation.
            found |= {"obs": own} if own.mean.size == self.observation_space.size else {}
        return found


def _check_options(network: Network, action_space: spaces.Space | None, options: StepOptions) -> None:
    if action_space is None and (options.sample or options.mask):
        raise InputError("This model does not act, so it has nothing to sample or mask. Export it plain.")
    known = (*network.plain_outputs(), *network.extra_outputs())
    for name in options.outputs:
        if name not in known:
            offer = f"Choose from: {', '.join(known)}." if known else "It has only its action; drop the option."
            raise InputError(f"This policy has no output {name!r}. {offer}")


def _make_memory(network: Network, shapes: dict[str, list[int]], head: Head | None) -> Memory | None:
    def is_plain_column(name: str, view: View) -> bool:
        return is_observation(name) and view.data_col in (None, name) and view.offsets() == [0]

    views = {
        name: view
        for name, view in network.views().items()
        if view.used_for_compute_actions and not is_plain_column(name, view)
    }
    if not views:
        return None
    return Memory(views, shapes | {"rewards": []} | ({} if head is None else {"actions": head.remembered_shape}))


def _choices(head: Head | None) -> tuple[int, ...]:
    return () if head is None or isinstance(head, ContinuousHead) else tuple(head.choices)


def _port(name: str, value: Tensor) -> Port:
    dtype = "float32" if value.is_floating_point() else str(value.dtype).removeprefix("torch.")
    return Port(name=name, dtype=cast(DType, dtype), shape=tuple(value.shape[1:]))


def _device_of(module: nn.Module) -> torch.device:
    return next((weight.device for weight in module.parameters()), torch.device("cpu"))


def _examples(ports: tuple[Port, ...], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.from_numpy(value).to(device) for name, value in example_inputs(ports, 2).items()}


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run in eval mode, and give each submodule its own mode back."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training
