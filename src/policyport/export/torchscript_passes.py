"""Reduces a frozen TorchScript graph to its tensor operations.

The step passes values in dicts and lists. Freezing leaves those, and with them every branch on a length and
every value that was stored but never read, such as a greedy policy's log standard deviation. Here the graph
is run once with its containers as Python objects and its tensors as symbols, and only what is left is kept.
"""

import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

# torch._C's graph classes have no usable annotations.
Graph = Any
Block = Any
Node = Any
Value = Any

_CHANGES_CONTAINER = re.compile(r"(\[\]|Dict\([^)]*\))\(\w+!")
_MAX_UNROLLED = 4096

# Operators on a container that is known, whose items need not be.
_ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": operator.setitem,
    "aten::add": operator.add,
    "aten::add_": operator.iadd,
    "aten::append": lambda items, item: items.__iadd__([item]),
    "aten::copy": lambda items: items.copy(),
    "aten::extend": list.extend,
    "aten::keys": list,
    "aten::len": len,
    "aten::list": list,
    "aten::update": dict.update,
    "aten::values": lambda items: list(items.values()),
    "prim::TupleIndex": operator.getitem,
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul")},
    "prim::min": min,
}
_BUILDERS: dict[str, Callable[[list[Any]], Any]] = {
    "prim::DictConstruct": lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::ListConstruct": list,
    "prim::TupleConstruct": tuple,
}


class _DependsOnData(Exception):
    """A container changes in a way that only a real call decides."""


def resolve_containers(graph: Graph) -> None:
    """Rewrite the graph in place. One whose containers depend on the data stays as it is."""
    original, evaluation = list(graph.nodes()), _Evaluation(graph)
    try:
        (result,) = evaluation.run(original, graph.outputs())
        graph.return_node().replaceInput(0, evaluation.symbol(result, next(graph.outputs()).type()))
        discarded = original
    except _DependsOnData:
        discarded = list(graph.nodes())[len(original) :]
    for node in reversed(discarded):
        node.destroy()
    torch._C._jit_pass_dce(graph)
    torch._C._jit_pass_constant_propagation(graph)
    torch._C._jit_pass_constant_pooling(graph)  # type: ignore[attr-defined]


class _Evaluation:
    """Appends to the graph a copy of each node that it cannot evaluate."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.known: dict[int, Any] = {value.unique(): value for value in graph.inputs()}

    def run(self, nodes: list[Node], outputs: Iterator[Value]) -> list[Any]:
        for node in nodes:
            results = self._evaluate(node, [self.known[value.unique()] for value in node.inputs()])
            self._assign(node.outputs(), results)
        return [self.known[value.unique()] for value in outputs]

    def symbol(self, item: Any, kind: Any) -> Value:
        """A graph value that holds `item`, whose TorchScript type is `kind`."""
        if _is_symbol(item):
            return item
        if isinstance(kind, torch.OptionalType) and item is not None:
            kind = kind.getElementType()
        if isinstance(item, dict):
            raise _DependsOnData
        if not isinstance(item, list | tuple):
            return self.graph.insertConstant(item)
        kinds = kind.elements() if isinstance(item, tuple) else [kind.getElementType()] * len(item)
        builder = "prim::TupleConstruct" if isinstance(item, tuple) else "prim::ListConstruct"
        node = self.graph.create(builder, list(map(self.symbol, item, kinds)))
        return self.graph.appendNode(node).output().setType(kind)

    def _assign(self, values: Iterator[Value], items: Any) -> None:
        self.known.update((value.unique(), item) for value, item in zip(values, items, strict=False))

    def _block(self, block: Block, arguments: list[Any]) -> list[Any]:
        self._assign(block.inputs(), arguments)
        return self.run(list(block.nodes()), block.outputs())

    def _evaluate(self, node: Node, arguments: list[Any]) -> Any:
        kind, first = node.kind(), next(iter(arguments), None)
        if kind == "prim::Constant" and _is_plain(constant := node.output().toIValue()):
            return [constant]
        if kind in _BUILDERS and not (kind == "prim::DictConstruct" and any(map(_is_symbol, arguments[::2]))):
            return [_BUILDERS[kind](arguments)]
        if kind in _ON_INTEGERS and len(arguments) == 2 and all(type(x) is int for x in arguments):
            return [_ON_INTEGERS[kind](*arguments)]
        if isinstance(first, list | tuple | dict):
            if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
                return first
            if kind in _ON_CONTAINERS and (kind == "aten::append" or not any(map(_is_symbol, arguments[:2]))):
                return [_ON_CONTAINERS[kind](*arguments)]
        if kind == "prim::If" and not _is_symbol(first):
            return self._block(list(node.blocks())[0 if first else 1], [])
        if kind == "prim::Loop" and not any(map(_is_symbol, arguments[:2])) and arguments[0] <= _MAX_UNROLLED:
            return self._unroll(next(node.blocks()), *arguments)
        return self._copy(node)

    def _unroll(self, body: Block, count: int, goes_on: Any, *carried: Any) -> Any:
        for index in range(count):
            if _is_symbol(goes_on):
                raise _DependsOnData
            if not goes_on:
                break
            goes_on, *rest = self._block(body, [index, *carried])
            carried = tuple(rest)
        return carried

    def _copy(self, node: Node) -> list[Value]:
        if any(_CHANGES_CONTAINER.search(inner.schema()) for inner in _with_nested(node)):
            raise _DependsOnData
        outside = {
            value.unique(): self.symbol(self.known[value.unique()], value.type()) for value in _free_values(node)
        }
        copy = self.graph.createClone(node, lambda value: outside[value.unique()])
        return list(self.graph.appendNode(copy).outputs())


def _is_symbol(item: Any) -> bool:
    return isinstance(item, torch._C.Value)


def _is_plain(constant: Any) -> bool:
    """Other constants, such as tensors, floats and None, are only ever handed on."""
    return all(map(_is_plain, constant)) if isinstance(constant, list | tuple) else isinstance(constant, int | str)


def _with_nested(node: Node) -> Iterator[Node]:
    yield node
    for block in node.blocks():
        for inner in (block.paramNode(), *block.nodes(), block.returnNode()):
            yield from _with_nested(inner)


def _free_values(node: Node) -> list[Value]:
    """What a node, or any block in it, reads from outside."""
    nodes = list(_with_nested(node))
    made = {value.unique() for inner in nodes for value in inner.outputs()}
    return [value for inner in nodes for value in inner.inputs() if value.unique() not in made]
