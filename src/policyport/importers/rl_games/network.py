"""The layers of rl_games' `actor_critic` network, from its weights."""

from itertools import product
from typing import NamedTuple

from torch import nn

from policyport.contract.errors import InputError
from policyport.importers.actor import recurrent_layers
from policyport.importers.state_dict import StateDict
from policyport.models.blocks.recurrent import Recurrent
from policyport.models.blocks.routing import Branches, Bypassed, Columns

NETWORK = "a2c_network"


class Mlp(NamedTuple):
    layers: list[nn.Module]
    # The input's width, then each layer's. Empty for no layers.
    widths: list[int]


class Body(NamedTuple):
    width: int
    inputs: list[nn.Module]
    core: Recurrent | Bypassed | None
    trunk: list[nn.Module]


class _Placement(NamedTuple):
    """The `rnn` settings of the same names, and the observation's width under them."""

    before_mlp: bool
    concat_input: bool
    concat_output: bool
    width: int


def read_mlp(weights: StateDict, prefix: str, activation: type[nn.Module]) -> Mlp:
    """Each linear layer is followed by its activation, and in some versions by a norm."""
    if weights.has(f"{prefix}.linears"):
        return _densely_connected(weights, prefix, activation)
    layers: list[nn.Module] = []
    widths: list[int] = []
    while weights.rank(f"{prefix}.{len(layers)}.weight") == 2:
        linear = weights.linear(f"{prefix}.{len(layers)}", widths[-1] if widths else None)
        widths = [*(widths or [linear.in_features]), linear.out_features]
        layers += [linear, activation()]
        layers += _norm(weights, f"{prefix}.{len(layers)}", linear.out_features)
    return Mlp(layers, widths)


def _norm(weights: StateDict, prefix: str, width: int) -> list[nn.Module]:
    if weights.rank(f"{prefix}.weight") != 1:
        return []
    return [weights.fill(nn.BatchNorm1d(width) if f"{prefix}.running_mean" in weights else nn.LayerNorm(width), prefix)]


def _densely_connected(weights: StateDict, prefix: str, activation: type[nn.Module]) -> Mlp:
    """D2RL (Sinha et al. 2020): every layer after the first also reads the input, which travels in the last columns."""
    first = weights.linear(f"{prefix}.linears.0", None)
    width, widths = first.in_features, [first.in_features, first.out_features]
    block = nn.Sequential(first, activation(), *_norm(weights, f"{prefix}.norm_layers.0", widths[1]))
    layers: list[nn.Module] = []
    while weights.has(f"{prefix}.linears.{(index := len(widths) - 1)}"):
        carried = widths[-2] if layers else 0
        layers.append(Branches([block, Columns(carried, carried + width)]))
        linear = weights.linear(f"{prefix}.linears.{index}", widths[-1] + width)
        block = nn.Sequential(
            linear, *_norm(weights, f"{prefix}.norm_layers.{index}", linear.out_features), activation()
        )
        widths.append(linear.out_features)
    return Mlp([*layers, block], widths)


def read_body(weights: StateDict, mlp: Mlp, features: int, width: int | None, before_mlp: bool | None) -> Body:
    """All that comes before the last layer, which reads `features`. `width` is the observation's, if it is known."""
    own = "a_" if weights.has(f"{NETWORK}.a_rnn") else ""
    prefix = f"{NETWORK}.{own}rnn"
    if not weights.has(prefix):
        if mlp.widths[-1:] not in ([], [features]):
            raise _misfit(weights)
        return Body(mlp.widths[0] if mlp.widths else features, [], None, mlp.layers)
    core = recurrent_layers(weights, f"{prefix}.rnn" if weights.has(f"{prefix}.rnn") else prefix)
    norm = _norm(weights, f"{NETWORK}.{own}layer_norm", core.hidden_size)
    placements = [
        each
        for each in _placements(mlp, core, features)
        if width in (None, each.width) and (before_mlp in (None, each.before_mlp) or not mlp.layers)
    ]
    if not placements:
        raise _misfit(weights)
    if len(placements) > 1:
        raise InputError(
            f"The layer sizes of {weights.label} do not show whether its recurrent layer comes before or after "
            "its MLP. Name the run's configuration with --config, or give --before-mlp true or false."
        )
    return _arranged(placements[0], mlp, core, norm)


def _placements(mlp: Mlp, core: Recurrent, features: int) -> list[_Placement]:
    """Every arrangement that the layers' sizes allow."""
    found, hidden = [], core.hidden_size
    for joins_input, joins_output in product((False, True), repeat=2):
        after_core = hidden + joins_output * core.input_size
        first, last = (mlp.widths[0], mlp.widths[-1]) if mlp.widths else (after_core, after_core)
        if not joins_input and (first, last) == (after_core, features):
            found.append(_Placement(True, False, joins_output, core.input_size))
        if mlp.widths and (core.input_size, features) == (last + joins_input * first, hidden + joins_output * first):
            found.append(_Placement(False, joins_input, joins_output, first))
    return found


def _arranged(placement: _Placement, mlp: Mlp, core: Recurrent, norm: list[nn.Module]) -> Body:
    before, after = ([], mlp.layers) if placement.before_mlp else (mlp.layers, [])
    if copies := placement.concat_input + placement.concat_output:
        before = [Branches([nn.Sequential(*before), *(nn.Identity() for _ in range(copies))])]
    if not placement.concat_output:
        return Body(placement.width, before, core, [*norm, *after])
    if norm:
        hidden = core.hidden_size
        norm = [Branches([nn.Sequential(Columns(0, hidden), *norm), Columns(hidden, hidden + placement.width)])]
    return Body(placement.width, before, Bypassed(core), [*norm, *after])


def _misfit(weights: StateDict) -> InputError:
    return InputError(
        f"The layers of {weights.label} do not fit together as rl_games' actor_critic network, with these settings. "
        "Check the configuration. If the network is your own, pass the live module to import_policy."
    )
