"""A network around a user's module, and the reading of what that module returns."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from policyport.contract import spaces
from policyport.contract.actions import ActionRule
from policyport.contract.errors import InputError
from policyport.importers.live.own_code import Greedy, OwnCode
from policyport.models.blocks.layers import OneHot
from policyport.models.network import Network
from policyport.models.step.encoder import Encoder
from policyport.models.step.views import View, recurrent_views


class Call(NamedTuple):
    """One call of the module."""

    outputs: list[Any]
    seen: dict[str, list[Tensor]]
    state: Tensor | None


class Reading(NamedTuple):
    """Where a call's scores are."""

    # The position of the action among the outputs.
    output: int = 0
    # A kind of value in `Greedy.seen`; or "output", the output itself; or "index", a one-hot code of it.
    scores: str = "output"
    samples: bool = False


class Recurrence:
    """The state of a module's one LSTM or GRU, in the layout that torch gives it."""

    def __init__(self, layer: nn.RNNBase | nn.RNNCellBase, takes_done: bool) -> None:
        self.parts = 2 if isinstance(layer, nn.LSTM | nn.LSTMCell) else 1
        self.layers = layer.num_layers if isinstance(layer, nn.RNNBase) else None
        self.size, self.takes_done = self.parts * (self.layers or 1) * layer.hidden_size, takes_done

    def arguments(self, state: Tensor) -> tuple[Any, ...]:
        parts = state.chunk(self.parts, 1)
        if self.layers is not None:
            parts = tuple(torch.stack(part.chunk(self.layers, 1)) for part in parts)
        # A row of zeros is already the start of an episode, so the module is never asked to reset one.
        return (parts if self.parts > 1 else parts[0], *[torch.zeros_like(state[:, 0])] * self.takes_done)

    def packed(self, returned: Any) -> Tensor:
        parts = returned if self.parts > 1 else [returned]
        if self.layers is not None:
            # torch 2.11 traces an LSTM's state with an axis too many, so its shape is stated.
            parts = [layer for part in parts for layer in part.reshape(self.layers, -1, part.size(-1)).unbind(0)]
        return torch.cat(list(parts), 1)


def recurrence_of(module: nn.Module, method: Callable[..., Any]) -> Recurrence | None:
    """None if the method needs only an observation."""
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(method).parameters.values()
    required = [each.name for each in parameters if each.kind in positional and each.default is each.empty]
    layers = [layer for layer in module.modules() if isinstance(layer, nn.RNNBase | nn.RNNCellBase)]
    optional = [each.name for each in parameters if each.default is not each.empty][:1]
    takes_state = len(required) > 1 or any(word in name for name in optional for word in ("state", "hid", "hx"))
    if len(required) <= 1 and not (layers and takes_state):
        return None
    takes_done = len(required) == 3 and required[2].startswith(("done", "episode_start", "reset"))
    if len(layers) != 1 or len(required) > 2 + takes_done:
        raise InputError(
            f"{method.__qualname__} takes {', '.join(required)}. policyport can call (obs), or with one LSTM or GRU "
            "in the module (obs, state) and (obs, state, done). Name another method with method=, or wrap this one."
        )
    return Recurrence(layers[0], takes_done)


class OwnNetwork(Network):
    """`features` gives the module its one tensor or, by `keys`, its dict."""

    def __init__(
        self,
        features: Encoder,
        keys: list[str] | None,
        code: OwnCode,
        recurrence: Recurrence | None,
        actions: spaces.Leaf,
        history: dict[str, View],
    ) -> None:
        super().__init__()
        self.features, self.keys, self.code, self.recurrence = features, keys, code, recurrence
        self.one_hot = None if isinstance(actions, spaces.Box) else OneHot(*spaces.categories(actions))
        self.history, self.reading = history, Reading()

    def call(self, inputs: dict[str, Tensor]) -> Call:
        parts = list(self.features(inputs).values())
        obs = parts[0] if self.keys is None else dict(zip(self.keys, parts, strict=True))
        more = () if self.recurrence is None else self.recurrence.arguments(inputs["state_in_0"])
        with Greedy() as greedy:
            result = self.code(obs, *more)
            outputs = list(result) if isinstance(result, tuple | list) else [result]
            outputs = [each.sample() if isinstance(each, Distribution) else each for each in outputs]
        state = None if self.recurrence is None else self.recurrence.packed(outputs.pop())
        return Call(outputs, greedy.seen, state)

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        call, reading = self.call(inputs), self.reading
        scores = call.outputs[reading.output]
        if reading.scores == "index" and self.one_hot is not None:
            scores = self.one_hot(scores)
        elif reading.scores != "output":
            scores = torch.cat(call.seen[reading.scores], 1)
        made = {"scores": scores.reshape(scores.size(0), -1)}
        if reading.samples and self.one_hot is None:
            made["log_std"] = call.seen["std"][0].reshape(scores.size(0), -1).log()
        return made if call.state is None else made | {"state_out_0": call.state}

    def views(self) -> dict[str, View]:
        return self.history | ({} if self.recurrence is None else recurrent_views(self.recurrence.size))

    def action_rule(self) -> ActionRule:
        paired = self.reading.scores == "index"
        return ActionRule(sampling="distribution" if self.reading.samples else "none", paired_bits=paired)
