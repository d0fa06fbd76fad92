"""Reads pickles without running them.

This is a stack machine over `pickletools.genops`, and not a restricted `pickle.Unpickler`: it has no
operation that imports a module, calls what a file names or sets an attribute.
"""

import io
import pickletools
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from policyport.importers.readers import limits
from policyport.importers.readers.inert import Global, Inert, parts_of
from policyport.importers.readers.rebuilders import REBUILDERS, Rebuilder, call_name, finished

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_FRESH: dict[str, Callable[[], Any]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_LIST": list,
    "EMPTY_TUPLE": tuple,
    "EMPTY_DICT": dict,
    "EMPTY_SET": list,  # Nothing here needs a set to be one, and a list hashes nothing.
}
_MAX_KEY_PARTS = 16
_SIZED = (bytes, str, list, tuple)


def read_pickle(source: Path | bytes, label: str = "The pickle") -> Any:
    """Plain values and NumPy arrays as they were; a `Global` for each class, and an `Inert` for each other object."""
    if isinstance(source, Path):
        source, label = limits.read_limited(source, limits.MAX_UNPACKED), str(source)
    return unpickle(io.BytesIO(source), label)


def unpickle(
    stream: IO[bytes],
    label: str,
    rebuilders: Mapping[str, Rebuilder] = REBUILDERS,
    persistent: Callable[[Any], Any] | None = None,
) -> Any:
    """Read one pickle and leave the stream at its end. `persistent` resolves references to data outside it."""
    with limits.reading(label, "a pickle"):
        value = _Machine(label, rebuilders, persistent).run(stream)
    limits.check_depth(value, label, parts_of)
    return value


class _Machine:
    def __init__(self, label: str, rebuilders: Mapping[str, Rebuilder], persistent: Callable[[Any], Any] | None):
        self.label, self.rebuilders, self.persistent = label, rebuilders, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        # An array is remembered before it has its contents, so its memo slots are rewritten then.
        self.slots: dict[Inert, list[int]] = defaultdict(list)
        self.copy_allowance = limits.RATIO_ALLOWANCE

    def run(self, stream: IO[bytes]) -> Any:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > limits.MAX_VALUES:
                raise limits.over_limit(self.label, f"holds more than {limits.MAX_VALUES:,} pickle operations")
            if isinstance(argument, bytes | bytearray | str):
                self.copy_allowance += 4 * len(argument)
            if opcode.name in _LITERALS:
                self.stack.append(argument)
            elif opcode.name in _FRESH:
                self.stack.append(_FRESH[opcode.name]())
            else:
                self._step(opcode.name, argument)
        return self.stack.pop()

    def _step(self, operation: str, argument: Any) -> None:
        stack = self.stack
        match operation:
            case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                self._remember(len(self.memo) if argument is None else argument)
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "MARK":
                self.marks.append(len(stack))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(operation[-1]))))
            case "TUPLE" | "FROZENSET":
                stack.append(tuple(self._pop_to_mark()))
            case "LIST":
                stack.append(self._pop_to_mark())
            case "DICT":
                stack.append(_entries(self._pop_to_mark()))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if operation == "APPEND" else self._pop_to_mark()
                list.extend(stack[-1].items if isinstance(stack[-1], Inert) else stack[-1], items)
            case "SETITEM" | "SETITEMS":
                entries = _entries(self._pop(2) if operation == "SETITEM" else self._pop_to_mark())
                dict.update(stack[-1].entries if isinstance(stack[-1], Inert) else stack[-1], entries)
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_global(*(self._pop(2) if argument is None else argument.split(" ", 1))))
            case "REDUCE" | "NEWOBJ":
                stack.append(self._call(*self._pop(2)))
            case "NEWOBJ_EX":
                stack.append(self._call(*self._pop(3)[:2]))
            case "BUILD":
                self._build(stack.pop())
            case "BINPERSID" if self.persistent is not None:
                stack.append(self.persistent(stack.pop()))
            case "BYTEARRAY8":
                stack.append(bytes(argument))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                raise ValueError(f"it uses the operation {operation}, which no checkpoint needs")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        return self._pop(len(self.stack) - self.marks.pop())

    def _remember(self, slot: int) -> None:
        if not 0 <= slot <= limits.MAX_VALUES:
            raise ValueError("its memo is out of range")
        value = self.memo[slot] = self.stack[-1]
        if isinstance(value, Inert):
            self.slots[value].append(slot)

    def _call(self, kind: Any, args: Any) -> Any:
        if not isinstance(args, tuple):
            raise ValueError("a call has no arguments")
        rebuilder = self.rebuilders.get(call_name(kind))
        value = NotImplemented if rebuilder is None else self._charged(rebuilder(*args), args)
        return Inert(kind, args) if value is NotImplemented else value

    def _build(self, state: Any) -> None:
        record = self.stack[-1]
        if not isinstance(record, Inert):
            return  # A state_dict's `_metadata`, or the attributes of a tensor.
        record.state = state
        value = finished(record)
        if value is not record:
            self.stack[-1] = self._charged(value, state)
            self.memo.update(dict.fromkeys(self.slots.pop(record, []), value))

    def _charged(self, value: Any, inputs: tuple[Any, ...]) -> Any:
        """A short pickle can have one remembered value copied many times."""
        sizes = (len(x) * (1 if isinstance(x, bytes | str) else 8) for x in inputs if isinstance(x, _SIZED))
        self.copy_allowance -= sum(sizes)
        if self.copy_allowance < 0:
            raise limits.over_limit(self.label, "expands to many times its size")
        return value


def _global(module: Any, name: Any) -> Global:
    if not isinstance(module, str) or not isinstance(name, str):
        raise ValueError("a class has no name")
    return Global(module[:500], name[:500])


def _entries(flat: list[Any]) -> dict[Any, Any]:
    return {_hashable(key): value for key, value in zip(flat[::2], flat[1::2], strict=True)}


def _hashable(key: Any) -> Any:
    """Hashing nested tuples can take for ever or overflow the stack, and huge integers can be made to collide."""
    if isinstance(key, tuple):
        simple = len(key) <= _MAX_KEY_PARTS and not any(isinstance(part, tuple) for part in key)
        return tuple(map(_hashable, key)) if simple else Inert(Global("builtins", "tuple"), key)
    return Inert(Global("builtins", "int"), (key,)) if isinstance(key, int) and key.bit_length() > 64 else key
