"""A file made elsewhere as a Runner with the source's ports. It reorders and casts, and computes nothing."""

import math

import numpy as np

from policyport.contract.ports import Array, Arrays, Port, StepSpec
from policyport.contract.tolerance import Expected, Judgement, by_row, first_choices
from policyport.contract.vectors import Vectors
from policyport.importers.foreign.program import Value
from policyport.parity.audit.calling import Caller
from policyport.parity.audit.matching import Matching, NoMatch
from policyport.runtime.runner import Placement, Runner

# Memory is laid onto the source's state after this many steps of one episode.
_PROBE_STEPS = 24
# One tensor may pack this many cells, as h and c of four layers, and the cost of matching is square in all of them.
_MOST_PACKED, _MOST_BLOCKS = 8, 512


class AdaptedRunner(Runner):
    """Its spec has only the ports that the file has. `probe` holds episodes with the source's answers."""

    def __init__(self, call: Caller, matching: Matching, source: StepSpec, probe: Vectors) -> None:
        self._call, self._matching, self._source = call, matching, source
        remembers = bool(matching.memory and source.state)
        present = {*matching.inputs, *matching.outputs, *(("state", "next_state") if remembers else ())}
        self._ports = {port.name: port for port in (*source.inputs, *source.outputs) if port.name in present}
        self._initial = np.concatenate([np.zeros(0), *(memory.initial.ravel() for memory in matching.memory)])
        # The file's column for each column of `state`, and what its other columns hold in mid-episode.
        self._columns, self._reached = np.zeros(0, int), self._initial
        # What the file's flags hold where an episode starts.
        self._start_flag = True
        if matching.memory and matching.flags and not matching.flags_name_a_start:
            self._start_flag = self._remembers_with_flags_off(probe.expected.rows(slice(1)).inputs)
        if matching.memory:
            self._lay_out_memory(probe.expected.rows(slice(0, _PROBE_STEPS * probe.batch, probe.batch)))
        self._scores = self._find_scores(probe.expected.rows(slice(_PROBE_STEPS)))
        own = {
            "inputs": tuple(port for port in source.inputs if port.name in present),
            "outputs": tuple(port for port in source.outputs if port.name in present),
            "scores": source.scores if self._scores else None,
        }
        program = call.program
        super().__init__(program.format, source.model_copy(update=own), Placement(), f"{program.format} on the CPU")

    def run(self, inputs: Arrays) -> Arrays:
        made, memory = self._step(inputs, *self._memory_for(inputs))
        rows = len(memory)
        outputs = {
            name: self._as_port(self._ports[name], value, made[value.name], rows)
            for name, value in self._matching.outputs.items()
        }
        if "next_state" in self._ports:
            outputs["next_state"] = (memory - self._initial)[:, self._columns].astype(np.float32)
        return outputs

    def scores(self, inputs: Arrays) -> Array:
        assert self._scores is not None
        return self._inner(self._scores, inputs)

    def leaves_to_caller(self) -> list[str]:
        """What the audit did around the file, as its deployment must too."""
        steps = [f"the transpose of {name}" for name in self._matching.inputs if self._transpose(name)]
        action = self._matching.outputs.get("action")
        return steps + ["the argmax"] * (action is not None and self._is_scores(action))

    def _step(
        self, inputs: Arrays, memory: Array, starts: Array | bool = False, extra: tuple[str, ...] = ()
    ) -> tuple[Arrays, Array]:
        matching = self._matching
        fed = {value.name: np.full(len(memory), starts == self._start_flag) for value in matching.flags}
        for name, value in matching.inputs.items():
            axes = self._transpose(name)
            fed[value.name] = by_row(np.moveaxis(inputs[name], *axes) if axes else inputs[name])
        ends = np.cumsum([kept.input.size for kept in matching.memory], dtype=int)
        fed |= {kept.input.name: x for kept, x in zip(matching.memory, np.split(memory, ends, 1), strict=False)}
        wanted = [*(value.name for value in matching.outputs.values()), *(x.output for x in matching.memory), *extra]
        made = self._call(fed, tuple(dict.fromkeys(wanted)))
        return made, np.concatenate([memory[:, :0], *(made[kept.output] for kept in matching.memory)], 1)

    def _memory_for(self, inputs: Arrays) -> tuple[Array, Array | bool]:
        """The file's memory, and the rows that start an episode.

        Memory that the source lacks, or that the file's flag should clear, gets values from mid-episode, so that
        it shows if it moves the action.
        """
        memory = np.tile(self._reached, (len(inputs[self._source.inputs[0].name]), 1))
        if "state" not in self._ports:
            return memory, False
        starts: Array = np.logical_not(inputs["state"].any(1))
        memory[:, self._columns] = self._initial[self._columns] + inputs["state"]
        memory[starts] = self._reached if self._matching.flags else self._initial
        return memory, starts

    def _remembers_with_flags_off(self, inputs: Arrays) -> bool:
        fresh, later = (self._step(inputs, self._initial[None] + shift)[1] for shift in (0, 0.5))
        return not np.array_equal(fresh, later)

    def _lay_out_memory(self, episode: Expected) -> None:
        """Files order h, c and layers as they like. Each block of `state` gets the one that moves most like it."""
        memory, history = self._initial[None], []
        for step in range(len(episode)):
            memory = self._step(episode.rows(slice(step, step + 1)).inputs, memory)[1]
            history.append(memory[0] - self._initial)
        self._reached = memory[0]
        if "state" not in self._ports:
            return
        ours, theirs = episode.answers["next_state"], np.nan_to_num(history)
        if theirs.shape[1] < ours.shape[1]:
            raise NoMatch(
                f"it remembers {theirs.shape[1]} values and the source {ours.shape[1]}, so they cannot be compared "
                "step by step. Check that it carries all memory, such as both h and c of an LSTM."
            )
        width = math.gcd(ours.shape[1], *(size for kept in self._matching.memory for size in kept.input.shape[-1:]))
        most = max(1, min(_MOST_PACKED, _MOST_BLOCKS * width // theirs.shape[1]))
        layouts = [_closest_columns(ours, theirs, width // parts) for parts in range(1, most + 1) if width % parts == 0]
        gaps = np.nan_to_num([np.abs(ours - theirs[:, columns]).sum() for columns in layouts])
        # Finer blocks fit even a faulty file a little better, and would blur the cause.
        self._columns = layouts[int(np.argmax(gaps / 10 <= gaps.min()))]

    def _find_scores(self, probe: Expected) -> Value | None:
        """Logits, log-probabilities and probabilities all give the same choice, so only a match is compared."""
        port, action = self._source.scores, self._matching.outputs.get("action")
        if port is None or action is None:
            return None
        if np.array_equal(by_row(probe.answers["action"]), by_row(probe.answers["scores"])):
            return None  # Until the clip bites, a second copy of the action would pass for them.
        behind = action if self._is_scores(action) else self._call.program.before_argmax(action.name)
        for value in filter(None, (behind, *self._matching.spare_outputs)):
            if value.is_float and value.size == port.size:
                rows = [probe.rows(slice(row, row + 1)) for row in range(len(probe))]
                judgement = Judgement(self._source)
                if not any(judgement.add(row, {"scores": self._inner(value, row.inputs)}) for row in rows):
                    return value
        return None

    def _inner(self, value: Value, inputs: Arrays) -> Array:
        return self._step(inputs, *self._memory_for(inputs), (value.name,))[0][value.name].astype(np.float32)

    def _transpose(self, name: str) -> tuple[int, int] | None:
        """The move of an image's channel axis, if the file's shape asks for one."""
        ours, theirs = self._ports[name].shape, self._matching.inputs[name].shape[-3:]
        if len(ours) != 3 or ours == theirs:
            return None
        return {(ours[2], *ours[:2]): (3, 1), (*ours[1:], ours[0]): (1, 3)}.get(theirs)  # type: ignore[arg-type]

    def _is_scores(self, action: Value) -> bool:
        return action.is_float and action.size == sum(self._source.choices) != self._ports["action"].size

    def _as_port(self, port: Port, value: Value, array: Array, rows: int) -> Array:
        """A wrong shape, or an index that is not whole, is passed on for the check to find."""
        if array.shape != (rows, value.size):
            return array
        if port.name == "action" and self._is_scores(value):
            array = self._choose(array)
        is_whole = array.dtype.kind != "f" or bool((array == np.rint(array)).all())
        fits = array.size == rows * port.size and (port.dtype != "int64" or is_whole)
        return array.reshape(rows, *port.shape).astype(port.dtype) if fits else array

    def _choose(self, scores: Array) -> Array:
        source = self._source
        blocks = np.split(scores, np.cumsum(source.choices)[:-1], 1)
        return np.stack([block.argmax(1) for block in blocks], 1) + first_choices(source)


def _closest_columns(ours: Array, theirs: Array, width: int) -> Array:
    """The column of `theirs` for each of `ours`, moved in blocks of `width`. Both are [steps, columns]."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    blocks = (by_row(x.reshape(len(x), -1, width).swapaxes(0, 1)) for x in (ours, theirs))
    order = linear_sum_assignment(np.nan_to_num(cdist(*blocks)))[1]
    return (order[:, None] * width + np.arange(width)).ravel()
