"""The agent: a runner with its memory, behind checked NumPy calls."""

import math
import sys
from collections.abc import Callable
from ctypes import c_bool
from typing import Any, NoReturn

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError, NonFiniteOutput
from policyport.contract.ports import Array, Arrays
from policyport.runtime.binding import Binding
from policyport.runtime.feeding import Feeder, row_flags
from policyport.runtime.runner import Runner
from policyport.runtime.shortcut import AgentHooks

# Up to this many values, looking at their bytes takes less time than NumPy's two calls do.
_FEW_FLOATS = 3072
_HIGH_BYTES = slice(3 if sys.byteorder == "little" else 0, None, 4)


def _finite_probe(floats: Array) -> Callable[[], bool]:
    """A call whose result is true if any float32 value is not finite."""
    to_bytes = floats.data.tobytes

    def exact() -> bool:
        return not np.isfinite(floats).all()

    def screened() -> bool:
        # Only NaN, infinity and magnitudes above 1.7e38 have these seven exponent bits set.
        high = to_bytes()[_HIGH_BYTES]
        return (0x7F in high or 0xFF in high) and exact()

    return screened if floats.size <= _FEW_FLOATS else exact


class Agent:
    """Acts on one observation or a batch. Not safe to share between threads: load one for each."""

    def __init__(self, runner: Runner, seed: int | None = None) -> None:
        self.runner, self.spec = runner, runner.spec
        self.backend, self.device = runner.backend, runner.placement.device
        self._feeder = Feeder(self.spec)
        try:
            self._random = np.random.default_rng(seed)
        except (TypeError, ValueError) as error:
            raise InputError(f"seed is {seed!r}. Use a whole number that is not negative, or None.") from error
        names = self.spec.input_names
        self._has_state, self._reads_reward = "state" in names, "reward" in names
        self._masked, self._samples = "mask" in names, "noise" in names
        self._float64_ports = [port.name for port in self.spec.inputs if port.dtype == "float64"]
        self._hybrid = "action_params" in self.spec.output_names
        # The array types that need no check beyond their shape and the one for NaN.
        plain = names[0] == "obs" and not self._masked
        by_port = {"float32": "fd", "float64": "fd", "uint8": "B"}
        self._plain_types = by_port.get(self.spec.inputs[0].dtype, "") if plain else ""
        self._holds_memory = c_bool()
        self._binding: Binding | None = None
        self._inputs: Arrays = {}
        self._noise_is_unused = False
        self._leading: tuple[int, ...] | None = None
        self._plain_shape: tuple[int, ...] | None = None
        self._shortcut = runner.shortcut(
            AgentHooks(self.act, self._raise_non_finite, self._draw_noise, self._hybrid_action, self._holds_memory)
        )
        # A subclass's own `act` must see every call.
        if self._shortcut and type(self).act is Agent.act:
            vars(self)["act"] = self._shortcut.act

    def __reduce__(self) -> NoReturn:
        # A copy would step in the original's buffers, and so share its memory.
        raise TypeError("An agent cannot be copied or pickled. Call load_agent once for each thread or process.")

    def act(self, obs: Any, reward: Any = None, mask: Any = None) -> Any:
        """The action for `env.step`, as a new array; a hybrid action comes nested as its space is.

        `reward` is the previous step's, for a policy that reads it. `mask` is true where an action is allowed.
        A call that raises leaves the memory as it was.
        """
        if (
            type(obs) is np.ndarray
            and obs.shape == self._plain_shape
            and obs.dtype.char in self._plain_types
            and mask is None
        ):
            self._obs[...] = obs
        else:
            self._feed(obs, mask)
        if self._has_side_inputs:
            self._feed_side_inputs(reward)
        self._run()
        if self._found_non_finite():
            self._raise_non_finite()
        if self._has_state:
            self._keep_state()
            self._holds_memory.value = True
        return self._copy_action()

    def reset(self, done: Any = None) -> None:
        """Start a new episode in every row, or in the rows where the boolean `done` is true."""
        binding = self._binding
        if binding is None or not self._holds_memory:
            return
        rows = np.ones(binding.batch, np.bool_)
        if done is not None:
            rows[...] = row_flags("done", done, ((1,), ()) if binding.batch == 1 else ((binding.batch,),))
        if rows.any():
            binding.clear_state(rows)
            self._holds_memory.value = not rows.all()

    @property
    def state(self) -> Array | None:
        """A copy of the memory, [batch, S]. None before the first step, or if the policy has none."""
        return self._binding.read_state() if self._binding is not None and self._has_state else None

    @property
    def outputs(self) -> Arrays:
        """Copies of the last step's outputs, such as those exported with `--outputs`."""
        arrays = {} if self._binding is None else self._binding.outputs
        return {name: self._as_called(array).copy() for name, array in arrays.items() if name != "next_state"}

    def _feed(self, obs: Any, mask: Any) -> None:
        arrays, leading = self._feeder.observations(obs)
        if self._masked or mask is not None:
            arrays["mask"] = self._feeder.mask(mask, math.prod(leading))
        if leading != self._leading:
            self._bind(leading)
        for name, array in arrays.items():
            self._inputs[name][...] = array

    def _feed_side_inputs(self, reward: Any) -> None:
        inputs = self._inputs
        if self._reads_reward:
            if reward is None and self._holds_memory:
                raise InputError("This policy reads the previous step's reward. Pass reward= after the first step.")
            if type(reward) is float and len(inputs["reward"]) == 1:
                inputs["reward"][0] = reward
            else:
                inputs["reward"][...] = 0 if reward is None else self._feeder.reward(reward, len(inputs["reward"]))
        if self._samples:
            self._draw_noise()
        for name in self._float64_ports:
            if not np.isfinite(inputs[name]).all():
                self._raise_non_finite()

    def _draw_noise(self) -> None:
        """The noise of a failed step serves the next, so that a seed gives the same actions with or without it."""
        if not self._noise_is_unused:
            self._random.standard_normal(dtype=np.float32, out=self._inputs["noise"])
        self._noise_is_unused = False

    def _bind(self, leading: tuple[int, ...]) -> None:
        batch, binding = math.prod(leading), self._binding
        if binding is None or binding.batch != batch:
            if binding is not None and self._holds_memory:
                raise InputError(
                    f"The agent holds memory for a batch of {binding.batch}, and got a batch of {batch}. "
                    "Call reset() before changing the batch size."
                )
            binding = self._binding = self.runner.bind(batch)
            self._noise_is_unused = False
        self._leading, self._inputs = leading, binding.inputs
        self._has_side_inputs = bool(self._float64_ports) or self._reads_reward or self._samples
        self._run, self._keep_state = binding.run, binding.keep_state
        self._found_non_finite = _finite_probe(binding.floats)
        self._obs = self._as_called(binding.inputs[self.spec.inputs[0].name])
        self._plain_shape = self._obs.shape
        action = self._as_called(binding.outputs[self.spec.outputs[0].name])
        self._copy_action: Callable[[], Any] = self._hybrid_action if self._hybrid else action.copy
        if self._hybrid:
            self._bind_hybrid(action, self._as_called(binding.outputs["action_params"]))
        if self._shortcut:
            self._shortcut.follow(binding, bool(leading), action)

    def _as_called(self, array: Array) -> Array:
        """A view without the batch axis, if the caller passed a single observation."""
        return array if self._leading else array[0, ...]

    def _bind_hybrid(self, choice: Array, params: Array) -> None:
        """Views of the choice and of each choice's parameters, so that a step only copies them."""
        space, start = self.spec.action_space, 0
        assert isinstance(space, spaces.Tuple)
        self._hybrid_parts, self._nests_params = [choice], isinstance(space.spaces[1], spaces.Tuple)
        for box in spaces.hybrid_parts(space)[1]:
            self._hybrid_parts.append(params[..., start : start + box.size].reshape((*params.shape[:-1], *box.shape)))
            start += box.size

    def _hybrid_action(self) -> tuple[Any, ...]:
        parts = tuple(map(np.ndarray.copy, self._hybrid_parts))
        return (parts[0], parts[1:]) if self._nests_params else parts

    def _raise_non_finite(self) -> NoReturn:
        self._noise_is_unused = True
        for name, array in self._inputs.items():
            if name != "state" and not np.isfinite(array).all():
                place = np.argwhere(~np.isfinite(self._as_called(array)))[0].tolist()
                raise InputError(
                    f"{name} holds NaN or infinity at {place}, or a value too large for {array.dtype}. "
                    "Fix its source; the agent's memory is unchanged."
                )
        raise NonFiniteOutput(
            "The policy's output is NaN or infinite. Check that the observation is in the range and units "
            "of training; the agent's memory is unchanged."
        )
