"""Rewrites that make a program faster. Each takes a program and returns one that computes the same."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from policyport.native.expressions import (
    BOOL,
    FLOAT32,
    Apply,
    Array,
    Buffer,
    Constant,
    Expr,
    Product,
    View,
    parts,
    rearrange,
    substitute,
)
from policyport.native.program import Dense, Kernel, Map, Program

# Past this many operations a fused expression spills registers, and takes long to compile.
MAX_FUSED_PARTS = 96


def optimise(program: Program) -> Program:
    for rewrite in (
        remove_unused,
        merge_additions,
        inline_maps,
        fuse_epilogues,
        write_in_place,
        mark_sparse,
    ):
        program = rewrite(program)
    return program


class _Editor:
    """A program's kernels by their place in it, with the places that read and write each buffer."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.kernels: dict[int, Kernel] = {}
        self.readers: dict[Buffer, set[int]] = defaultdict(set)
        self.writers: dict[Buffer, set[int]] = defaultdict(set)
        for place, kernel in enumerate(program.kernels):
            self.put(place, kernel)

    def put(self, place: int, kernel: Kernel) -> None:
        if place in self.kernels:
            self.remove(place)
        self.kernels[place] = kernel
        self.writers[kernel.target.buffer].add(place)
        for view in kernel.reads():
            self.readers[view.buffer].add(place)

    def remove(self, place: int) -> None:
        kernel = self.kernels.pop(place)
        self.writers[kernel.target.buffer].discard(place)
        for view in kernel.reads():
            self.readers[view.buffer].discard(place)

    def is_scratch(self, buffer: Buffer) -> bool:
        return buffer not in self._program.ports

    def sole_writer(self, buffer: Buffer) -> int | None:
        places = self.writers[buffer]
        return min(places) if len(places) == 1 and self.is_scratch(buffer) else None

    def private_product(self, operand: Expr, reader: int) -> tuple[int, Dense] | None:
        """The dense kernel without an epilogue whose whole result `operand` is, for `reader` alone."""
        if not isinstance(operand, View) or self.readers[operand.buffer] != {reader}:
            return None
        place = self.sole_writer(operand.buffer)
        kernel = None if place is None else self.kernels[place]
        if place is None or not isinstance(kernel, Dense):
            return None
        whole = np.array_equal(operand.index, kernel.target.index.ravel())
        return (place, kernel) if whole and isinstance(kernel.epilogue, Product) else None

    def finish(self) -> Program:
        return replace(self._program, kernels=tuple(self.kernels[n] for n in sorted(self.kernels)))


def remove_unused(program: Program) -> Program:
    """Drops kernels whose result no output needs."""
    needed, kept = set(program.outputs.values()), []
    for kernel in reversed(program.kernels):
        if kernel.target.buffer in needed:
            kept.append(kernel)
            needed.update(view.buffer for view in kernel.reads())
    return replace(program, kernels=tuple(reversed(kept)))


def merge_additions(program: Program) -> Program:
    """A product plus a constant becomes a bias, and the sum of two products one dense kernel."""
    editor = _Editor(program)
    for place, kernel in enumerate(program.kernels):
        if not (isinstance(kernel, Map) and _is(kernel.value, "add")):
            continue
        assert isinstance(kernel.value, Apply)
        for first, second in (kernel.value.args, kernel.value.args[::-1]):
            found, other = (editor.private_product(x, place) for x in (first, second))
            if found is None:
                continue
            dense = found[1]
            if other and other[1] is not dense and other[1].bias.shape == dense.bias.shape:
                editor.remove(other[0])
                terms, bias = dense.terms + other[1].terms, other[1].bias
            elif isinstance(second, Constant) and (column := _per_column(second, dense)):
                terms, bias = dense.terms, column.value
            else:
                continue
            editor.remove(found[0])
            editor.put(place, Dense(_shaped_like(kernel.target, dense), terms, dense.bias + bias))
            break
    return editor.finish()


def inline_maps(program: Program) -> Program:
    """Computes an element-wise result where it is read, if that repeats no arithmetic."""
    editor = _Editor(program)
    for place in reversed(range(len(program.kernels))):
        kernel = editor.kernels[place]
        buffer = kernel.target.buffer
        if not isinstance(kernel, Map) or editor.sole_writer(buffer) is None:
            continue
        readers = {n: editor.kernels[n] for n in editor.readers[buffer]}
        fused = {n: _inlined(kernel, reader) for n, reader in readers.items()}
        computed = sum(_elements_read(reader, buffer) for reader in readers.values())
        if all(fused.values()) and (computed <= buffer.size or not isinstance(kernel.value, Apply)):
            editor.remove(place)
            for n, reader in fused.items():
                assert reader
                editor.put(n, reader)
    return editor.finish()


def fuse_epilogues(program: Program) -> Program:
    """Applies an activation to a product before it leaves the registers."""
    editor = _Editor(program)
    for place, kernel in enumerate(program.kernels):
        if not isinstance(kernel, Map) or kernel.target.dtype != FLOAT32:
            continue
        found = [editor.private_product(view, place) for view in kernel.reads()]
        if not found or found[0] is None or any(other != found[0] for other in found):
            continue
        source, dense = found[0]
        epilogue = _epilogue(kernel.value, dense)
        if epilogue and (np.diff(kernel.target.index) == 1).all():
            editor.remove(source)
            target = _shaped_like(kernel.target, dense)
            editor.put(place, replace(dense, target=target, epilogue=epilogue))
    return editor.finish()


def write_in_place(program: Program) -> Program:
    """Where a whole buffer is copied, into a port or a concatenation, writes it there at once."""
    editor = _Editor(program)
    for place in range(len(program.kernels)):
        copy = editor.kernels[place]
        if not (isinstance(copy, Map) and isinstance(copy.value, View)):
            continue
        old, shifts = copy.value.buffer, np.unique(copy.target.index - copy.value.index)
        if editor.is_scratch(old) and copy.value.index.size == old.size and shifts.size == 1:
            editor.remove(place)
            for n in editor.readers[old] | editor.writers[old]:
                editor.put(n, _relocated(editor.kernels[n], old, copy.target.buffer, shifts[0]))
    return editor.finish()


def mark_sparse(program: Program) -> Program:
    """Marks the terms that read a ReLU or a one-hot code: their zeros need not be multiplied."""
    often_zero: dict[Buffer, Array] = {}

    def is_sparse(expr: Expr) -> bool:
        if isinstance(expr, View):
            return expr.buffer in often_zero and bool(often_zero[expr.buffer][expr.index].mean() > 0.5)
        return _gives_zeros(expr)

    kernels = []
    for kernel in program.kernels:
        buffer = kernel.target.buffer
        zeros = often_zero.setdefault(buffer, np.zeros(buffer.size, bool))
        zeros[kernel.target.index] = is_sparse(kernel.epilogue if isinstance(kernel, Dense) else kernel.value)
        if isinstance(kernel, Dense):
            # Zero times an infinite weight is NaN, which skipping would lose.
            terms = (
                replace(x, sparse=is_sparse(x.source) and bool(np.isfinite(x.weights).all())) for x in kernel.terms
            )
            kernel = replace(kernel, terms=tuple(terms))
        kernels.append(kernel)
    return replace(program, kernels=tuple(kernels))


def _is(expr: Expr, op: str) -> bool:
    return isinstance(expr, Apply) and expr.op == op


def _gives_zeros(expr: Expr) -> bool:
    if not isinstance(expr, Apply):
        return False
    if expr.op == "cast":
        return expr.args[0].dtype == BOOL or _gives_zeros(expr.args[0])
    return expr.op in ("max", "where") and any(isinstance(arg, Constant) and not arg.value.any() for arg in expr.args)


def _shaped_like(target: View, dense: Dense) -> View:
    return View(target.buffer, target.index.reshape(dense.target.index.shape))


def _per_column(constant: Constant, dense: Dense) -> Constant | None:
    """`constant` with one value for each column, unless it differs between positions."""
    if not constant.value.ndim:
        return constant
    table = constant.value.reshape(dense.target.index.shape)
    return Constant(table[0]) if (table == table[0]).all() else None


def _epilogue(value: Expr, dense: Dense) -> Expr | None:
    columns = {x: _per_column(x, dense) for x in parts(value) if isinstance(x, Constant)}
    if not all(columns.values()):
        return None
    product = Product()
    return substitute(value, lambda leaf: (isinstance(leaf, Constant) and columns[leaf]) or product)


def _elements_read(reader: Kernel, buffer: Buffer) -> int:
    distinct = {view.index.tobytes(): view for view in reader.reads() if view.buffer is buffer}
    return sum(view.index.size for view in distinct.values())


def _inlined(producer: Map, reader: Kernel) -> Kernel | None:
    if isinstance(reader, Dense):
        return None
    if len(parts(producer.value)) + len(parts(reader.value)) > MAX_FUSED_PARTS:
        return None
    copies: dict[bytes, Expr] = {}

    def computed(view: View) -> Expr:
        if view.buffer is not producer.target.buffer:
            return view
        key = view.index.tobytes()
        if key not in copies:
            # A map writes in ascending order, so a sole writer's element i lands at position i.
            copies[key] = rearrange(producer.value, lambda cells: cells[view.index])
        return copies[key]

    return reader.reading(computed)


def _relocated(kernel: Kernel, old: Buffer, new: Buffer, shift: int) -> Kernel:
    def move(view: View) -> View:
        return View(new, view.index + shift) if view.buffer is old else view

    return replace(kernel.reading(move), target=move(kernel.target))
