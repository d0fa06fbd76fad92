"""`agent.act` in machine code, which CPython calls as it calls any built-in function.

It follows `Agent.act` step for step, on the same buffers, so either may serve any call.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.ports import Array, Port, StepSpec, observation_leaves
from policyport.native import cpython
from policyport.native.codegen.arguments import Arguments, python_object
from policyport.native.codegen.builder import I1, I8, I32, I64, POINTER, VOID, Value, new_function
from policyport.native.codegen.memory import ConstantPool
from policyport.native.cpython import Call, Slot
from policyport.native.image import ACT_SYMBOL
from policyport.native.signature import step_ports


def emit_entry(module: Any, spec: StepSpec, step: Any, pool: ConstantPool, lanes: int) -> None:
    _Entry(module, spec, pool, lanes).emit(step)


class _Entry:
    def __init__(self, module: Any, spec: StepSpec, pool: ConstantPool, lanes: int) -> None:
        self.spec, self.pool = spec, pool
        self.builder = new_function(module, ACT_SYMBOL, POINTER, (POINTER, POINTER, I64, POINTER))
        self.slots, *self.given = self.builder.function.args
        self.fallback = self.builder.append_basic_block("fallback")
        self.arguments = Arguments(self.builder, self.fallback, lanes, self._constant)

    def emit(self, step: Any) -> None:
        builder, arguments = self.builder, self.arguments
        obs, reward, mask = arguments.parse(*self.given)
        self._open_call()
        self._feed_observations(obs)
        self._feed_mask(mask)
        self._feed_reward(reward)
        if self.spec.input("noise"):
            self._draw_noise()
        ports = builder.offset(self.call, Call.PORTS, 8)
        builder.call(step, [ports, I64(0), self.rows, self._word(Call.CONSTANTS), self._word(Call.ARENA)])
        self._require_finite_outputs()
        self._keep_state()
        builder.ret(self._call(Slot.COPY_ACTION) if "action_params" in self.spec.output_names else self._action())
        builder.position_at_end(self.fallback)
        builder.ret(builder.external("PyObject_Vectorcall", POINTER, self._slot(Slot.FALLBACK), *self.given))

    def _slot(self, slot: int) -> Value:
        return self.builder.field(self.builder.field(self.slots, cpython.LIST_ITEMS), 8 * slot)

    def _data(self, slot: Slot) -> Value:
        return self.builder.field(self._slot(slot), cpython.DATA)

    def _call(self, slot: Slot) -> Value:
        return self.builder.external("PyObject_CallNoArgs", POINTER, self._slot(slot))

    def _open_call(self) -> None:
        self.arguments.require(self.arguments.has_type(self._slot(Slot.CALL), "ndarray"))
        self.call = self._data(Slot.CALL)
        self.rows = self._word(Call.ROWS, I64)

    def _word(self, word: int, kind: Any = POINTER) -> Value:
        return self.builder.field(self.call, 8 * word, kind)

    def _constant(self, array: Array) -> Value:
        return self.builder.offset(self._word(Call.CONSTANTS), self.pool.add(array))

    def _address(self, port: Port) -> Value:
        return self._word(Call.PORTS + step_ports(self.spec).index(port))

    def _rows_of(self, port: Port) -> tuple[Value, np.dtype[Any]]:
        return self._address(port), np.dtype(port.dtype)

    def _return_null_if(self, failed: Value) -> None:
        with self.builder.if_then(failed, likely=False):
            self.builder.ret(POINTER(None))

    def _feed_observations(self, obs: Value) -> None:
        builder, arguments, ports = self.builder, self.arguments, self.spec.observations()
        arguments.require(I1(len(ports) == len(observation_leaves(self.spec.observation_space))))
        values = [obs] * len(ports)
        if isinstance(self.spec.observation_space, spaces.Dict):
            arguments.require(arguments.has_type(obs, "dict"))
            arguments.require(arguments.equal(builder.external("PyDict_Size", I64, obs), I64(len(ports))))
            keys = [self._slot(Slot.KEYS + n) for n in range(len(ports))]
            values = [builder.external("PyDict_GetItem", POINTER, obs, key) for key in keys]
        batched = self._word(Call.BATCHED, I64)
        for value, (port, space) in zip(values, ports, strict=True):
            arguments.require(builder.not_(arguments.equal(value, POINTER(None))))
            arguments.feed(value, port, self._address(port), self.rows, lambda n: arguments.equal(n, batched))
            arguments.require_categories(self._address(port), self.rows, port, space)

    def _feed_per_row(self, value: Value, port: Port) -> None:
        """A reward or a mask: a batch of one may leave out its axis, whatever the observation did."""
        builder, equal = self.builder, self.arguments.equal
        single = equal(self.rows, I64(1))
        self.arguments.feed(
            value,
            port,
            self._address(port),
            self.rows,
            lambda n: builder.or_(equal(n, I64(1)), builder.and_(single, equal(n, I64(0)))),
        )

    def _feed_mask(self, mask: Value) -> None:
        port = self.spec.input("mask")
        if port is None:
            self.arguments.require(self.arguments.is_object(mask, "None"))
            return
        self._feed_per_row(mask, port)
        self.arguments.require_a_choice(self._address(port), self.rows, port, self.spec.choices)

    def _feed_reward(self, reward: Value) -> None:
        """A missing reward is right only on an episode's first step, which Python can afford to serve."""
        if port := self.spec.input("reward"):
            self._feed_per_row(reward, port)

    def _draw_noise(self) -> None:
        drawn = self._call(Slot.DRAW_NOISE)
        self._return_null_if(self.arguments.equal(drawn, POINTER(None)))
        self.builder.external("Py_DecRef", VOID, drawn)
        self._open_call()  # Python code has run, and may have replaced the buffers.

    def _require_finite_outputs(self) -> None:
        builder, finite = self.builder, self.arguments.are_finite(self.rows, self.spec.outputs, self._address)
        with builder.if_then(builder.not_(finite), likely=False):
            builder.ret(self._call(Slot.RAISE_NON_FINITE))

    def _keep_state(self) -> None:
        if state := self.spec.input("state"):
            following = self.spec.outputs[self.spec.output_names.index("next_state")]
            self.arguments.copy(self.rows, state.size, self._rows_of(following), self._rows_of(state))
            self.builder.store(I8(1), self._data(Slot.HOLDS_MEMORY))

    def _action(self) -> Value:
        builder, port, model = self.builder, self.spec.outputs[0], self._slot(Slot.ACTION)
        descriptor, null = builder.field(model, cpython.DESCRIPTOR), POINTER(None)
        builder.external("Py_IncRef", VOID, descriptor)  # The new array takes this reference over.
        shape = builder.field(model, cpython.RANK, I32), builder.field(model, cpython.SHAPE)
        kind = python_object(builder, "ndarray")
        action = builder.external("PyArray_NewFromDescr", POINTER, kind, descriptor, *shape, null, null, I32(0), null)
        self._return_null_if(self.arguments.equal(action, null))
        target = builder.field(action, cpython.DATA), np.dtype(port.dtype)
        self.arguments.copy(self.rows, port.size, self._rows_of(port), target)
        return action
