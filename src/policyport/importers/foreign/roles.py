"""Tells a file's observations from its memory, and its action from its other outputs."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.manifest import Setting
from policyport.importers.foreign.program import Memory, Program, Value
from policyport.importers.readers.limits import listing

# Words that say which side of a step a name is on: h_in and h_out, h0 and hn, state and next_state.
_SIDES = {"in", "ins", "input", "prev", "previous", "last", "old", "initial", "out", "outs", "output", "next", "new"}
_SPELLINGS = {"hx": "h", "hn": "h", "he": "h", "ht": "h", "hidden": "h", "cx": "c", "cn": "c", "ce": "c", "ct": "c"}
_SPELLINGS |= {"cell": "c", "states": "state", "actions": "action"}
_MEMORY_WORDS = {"h", "c", "hc", "hxs", "memory", "recurrent", "rnn", "lstm", "gru", "carry"}
# Best first.
_ACTION_NAMES = (
    r"deterministic_\w*actions?",
    r"((continuous|discrete)_)?actions?(_?(out|0))?",
    r"(actions?_)?(mu|means?)(_actions?)?",
    r"(action_)?logits|q(_values?)?|policy",
)
_DRAWS = 16

# The output that feeds each input, and how that is known.
Pairs = dict[Value, tuple[Value, str]]


def find_memory(program: Program, given: Mapping[str, str] | None) -> tuple[tuple[Memory, ...], list[Setting]]:
    """Hidden memory, and each input that takes one of the previous step's outputs. `given` names those pairs."""
    inputs = [value for value in program.inputs if value not in [memory.input for memory in program.hidden]]
    outputs = [value for value in program.outputs if value.name not in [memory.output for memory in program.hidden]]
    pairs = _given_pairs(program, inputs, outputs, given) if given is not None else _pairs(program, inputs, outputs)
    explicit = tuple(Memory(x, pairs[x][0].name, np.zeros(x.shape, x.dtype)) for x in inputs if x in pairs)
    settings = [
        Setting(name=f"memory {x.name}", value=f"the previous {y.name}, and zeros at first", origin=origin)
        for x, (y, origin) in pairs.items()
    ]
    return (*explicit, *program.hidden), settings


def find_action(program: Program, outputs: Sequence[Value], given: str | None) -> tuple[Value, Setting]:
    """`outputs` are those that are not memory."""
    action, origin = _choose_action(program, outputs, given)
    if _is_random(program, action):
        steady = [value.name for value in outputs if not _is_random(program, value)]
        other = f", or choose another output with --action-output ({listing(steady)})" if steady else ""
        raise InputError(
            f"{program.name} draws random numbers for {action.name!r}, so no copy of it can be checked. "
            f"Export the policy's deterministic action{other}."
        )
    return action, Setting(name="action", value=str(action), origin=origin)


def _choose_action(program: Program, outputs: Sequence[Value], given: str | None) -> tuple[Value, str]:
    by_name = {value.name: value for value in outputs}
    choose = f"Choose its action with --action-output, from: {listing(outputs)}."
    if not outputs:
        raise InputError(f"{program.name} returns no tensor that could be an action. Export the policy again.")
    if given is not None:
        if given not in by_name:
            raise InputError(f"{program.name} has no output {given!r}. {choose}")
        return by_name[given], "option"
    if len(outputs) == 1:
        return outputs[0], "the only output"
    for pattern in _ACTION_NAMES:
        named = [value for value in outputs if re.fullmatch(pattern, value.name.partition(":")[0], re.IGNORECASE)]
        if len(named) == 1:
            return named[0], "its name"
        if named:
            raise InputError(f"{program.name} has several outputs that are named like an action. {choose}")
    first = outputs[0]
    # A lone float before a wider or whole-numbered output is more likely a value estimate.
    if first.size == 1 and first.is_float and any(value.size > 1 or not value.is_float for value in outputs):
        raise InputError(f"{program.name} does not say which output is its action. {choose}")
    return first, "the first output"


def _is_random(program: Program, output: Value) -> bool:
    random = np.random.default_rng(0)
    for _ in range(_DRAWS):
        inputs = program.example(random)
        first, second = (program.run(inputs, [output.name])[output.name] for _ in range(2))
        if not np.array_equal(first, second, equal_nan=True):
            return True
    return False


def _given_pairs(program: Program, inputs: list[Value], outputs: list[Value], given: Mapping[str, str]) -> Pairs:
    pairs: Pairs = {}
    for name, output in given.items():
        found = [(x, y) for x in inputs for y in outputs if (x.name, y.name) == (name, output) and x.size == y.size]
        if not found:
            raise InputError(
                f"{program.name} cannot feed {output!r} back into {name!r}. Name an input and an output of the same "
                f"size: it takes {listing(inputs)} and returns {listing(outputs)}."
            )
        pairs[found[0][0]] = found[0][1], "option"
    return pairs


def _pairs(program: Program, inputs: list[Value], outputs: list[Value]) -> Pairs:
    """By name; then, for inputs that are plainly recurrent, by order. A mere match in size is the user's to settle."""
    pairs: Pairs = {}
    if len(inputs) == 1:
        return pairs
    spare = [value for value in outputs if "action" not in _words(value.name)]
    for words in (_words, _letters):
        for value in inputs:
            alike = [y for y in spare if y.size == value.size and words(value.name) == words(y.name) != set()]
            rivals = [x for x in inputs if x not in pairs and words(x.name) == words(value.name)]
            if len(alike) == 1 and rivals == [value]:
                pairs[value] = alike[0], "their names"
                spare.remove(alike[0])
    spare = [value for value in spare if value != outputs[0]]
    for position, value in enumerate(inputs):
        alike = [y for y in spare if y.size == value.size and y.dtype == value.dtype]
        is_recurrent = bool(_words(value.name) & _MEMORY_WORDS) or (len(value.shape) == 3 and value.shape[1] == 1)
        if value in pairs or (position == 0 and not _words(value.name) & _MEMORY_WORDS):
            continue
        if alike and is_recurrent:
            pairs[value] = alike[0], "their shape and order"
            spare.remove(alike[0])
        elif alike:
            raise InputError(
                f"{program.name} takes {value} and returns {alike[0]}, and their names do not say whether that is "
                f"memory. Pass --memory '{{{value.name}: {alike[0].name}}}' if it is, or --memory '{{}}' if not."
            )
    return pairs


def _words(name: str) -> set[str]:
    words = re.findall(r"[a-z]+|\d+", re.sub(r"([a-z])([A-Z])", r"\1_\2", name.partition(":")[0]).lower())
    plain = {_SPELLINGS.get(word, word) for word in words} - _SIDES
    return plain if not all(map(str.isdecimal, plain)) else set()


def _letters(name: str) -> set[str]:
    """Without the numbers and the word that one side may add: h0 and hidden_state_out are both h."""
    words = {word for word in _words(name) if not word.isdecimal()}
    return words - {"state"} or words
