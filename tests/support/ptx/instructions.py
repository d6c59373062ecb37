"""Turns a statement into a function of a warp and its active lanes, which are None if all are."""

import functools
import re

import numpy as np

from . import arithmetic
from .arithmetic import PREDICATE, TYPES, U32
from .memory import POISON

_MEETINGS = {"shfl", "redux", "vote", "movmatrix"}
COLLECTIVE = {*_MEETINGS, "ldmatrix", "mma", "bar"}
_ADDRESS = TYPES["s64"]


def _cast(values, dtype):
    """The same bits. An integer is cut, or extended by its own sign."""
    if values.dtype.itemsize != dtype.itemsize:
        values = values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values
        values = values.astype(f"u{dtype.itemsize}")
    return values.view(dtype)


@functools.cache
def _constant(number, dtype):
    return _cast(np.full(32, number % 2**64, np.uint64), dtype)


def _elements(operand):
    return re.findall(r"[^{},\s]+", operand)


class Operands:
    """Makes the functions that read and write one statement's operands."""

    def __init__(self, statement, symbols):
        self.registers, self.symbols = statement.registers, symbols

    def _type(self, name):
        kind = TYPES[self.registers.get(name) or self.registers[name.rstrip("0123456789")]]
        return kind if kind == PREDICATE else np.dtype(f"u{kind.itemsize}")

    def reader(self, text, dtype):
        if text.startswith("{"):  # halves of one value
            parts = [self.reader(part, self._type(part)) for part in _elements(text)]
            return lambda warp: np.stack([read(warp) for read in parts], 1).reshape(-1).view(dtype)
        if text.startswith("!"):
            read = self.reader(text[1:], dtype)
            return lambda warp: ~read(warp)
        if text in self.symbols or text[0] in "-0123456789":
            number = (
                self.symbols[text]
                if text in self.symbols
                else int(text.replace("0f", "0x", text[1:2] == "f"), 0)
            )
            values = np.full(32, bool(number)) if dtype == PREDICATE else _constant(number, dtype)
            return lambda warp: values
        unset = np.full(32, True) if dtype == PREDICATE else _constant(-1, dtype)
        return lambda warp: _cast(warp.registers.get(text, unset), dtype)

    def writer(self, text):
        if text.startswith("{"):
            parts = [self.writer(part) for part in _elements(text)]

            def split(warp, lanes, values):
                pieces = (
                    np.ascontiguousarray(values).view(f"u{values.itemsize // len(parts)}").reshape(32, -1)
                )
                for write, piece in zip(parts, pieces.T, strict=True):
                    write(warp, lanes, piece)

            return split
        name = text.partition("|")[0]  # none of our kernels reads a shuffle's predicate
        dtype = self._type(name)
        old = self.reader(name, dtype)

        def write(warp, lanes, values):
            values = _cast(values, dtype)
            warp.registers[name] = values if lanes is None else np.where(lanes, values, old(warp))

        return write

    def address(self, text):
        base, _, offset = text.strip("[] ").partition("+")
        read, offset = self.reader(base, _ADDRESS), int(offset or 0)
        return lambda warp, lanes: _active(read(warp), lanes) + offset


def _active(values, lanes):
    return values if lanes is None else values[lanes]


def _spread(values, lanes):
    if lanes is None:
        return values
    whole = np.zeros((32, *values.shape[1:]), values.dtype)
    whole[lanes] = values
    return whole


def _computation(statement, operands):
    lookup = arithmetic.of_warp if statement.name in _MEETINGS else arithmetic.of_lanes
    function, types = lookup(statement.name, statement.modifiers)
    result, *given = statement.operands
    readers = [operands.reader(text, types[min(i, len(types) - 1)]) for i, text in enumerate(given)]
    write = operands.writer(result)
    return lambda warp, lanes: write(warp, lanes, function(*[read(warp) for read in readers]))


def _load(statement, operands):
    space, kind = statement.modifiers[0], TYPES[statement.modifiers[-1]]
    writers = [operands.writer(name) for name in _elements(statement.operands[0])]
    address, size = operands.address(statement.operands[1]), kind.itemsize * len(writers)

    def run(warp, lanes):
        found = warp.spaces[space].read(address(warp, lanes), size, warp.index)
        for write, values in zip(writers, _spread(found.view(kind), lanes).T, strict=True):
            write(warp, lanes, values)

    return run


def _store(statement, operands):
    space, kind = statement.modifiers[0], TYPES[statement.modifiers[-1]]
    address = operands.address(statement.operands[0])
    readers = [operands.reader(name, kind) for name in _elements(statement.operands[1])]

    def run(warp, lanes):
        values = _active(np.stack([read(warp) for read in readers], 1), lanes)
        warp.spaces[space].write(address(warp, lanes), values.view(np.uint8), warp.index)

    return run


def _atomic(statement, operands):
    space, operation, kind = statement.modifiers
    *results, place, given = statement.operands
    address, read = operands.address(place), operands.reader(given, TYPES[kind])
    writers, operation = [operands.writer(name) for name in results], arithmetic.REDUCTIONS[operation]

    def run(warp, lanes):
        found = warp.spaces[space].update(
            address(warp, lanes), _active(read(warp), lanes), operation, warp.index
        )
        for write in writers:
            write(warp, lanes, _spread(found, lanes))

    return run


def _ldmatrix(statement, operands):
    assert statement.modifiers == ("sync", "aligned", "m8n8", "x4", "shared", "b16")
    writers = [operands.writer(name) for name in _elements(statement.operands[0])]
    address = operands.address(statement.operands[1])

    def run(warp, lanes):
        rows = warp.spaces["shared"].read(address(warp, None), 16, warp.index)
        for write, matrix in zip(writers, rows.view(U32).reshape(4, 32), strict=True):
            write(warp, None, matrix)

    return run


def _mma(statement, operands):
    factors = statement.modifiers[-3:-1]
    assert statement.modifiers[2:5] == ("m16n8k16" if "16" in factors[0] else "m16n8k32", "row", "col")
    kind, (results, *given) = TYPES[statement.modifiers[-1]], map(_elements, statement.operands)
    writers = [operands.writer(name) for name in results]
    groups = [
        [operands.reader(name, dtype) for name in names]
        for names, dtype in zip(given, (U32, U32, kind), strict=True)
    ]

    def run(warp, lanes):
        sums = arithmetic.mma(factors, *([read(warp) for read in group] for group in groups))
        for write, values in zip(writers, sums, strict=True):
            write(warp, None, values)

    return run


def _copy(statement, operands):
    """`cp.async` spoils its target at once, and fills it only when the warp waits for it."""
    action = statement.modifiers[1]
    if action == "commit_group":
        return lambda warp, lanes: warp.copies.append([])
    if action.startswith("wait"):
        return lambda warp, lanes: warp.finish_copies(*(1 + int(count) for count in statement.operands))
    (to, source), size = map(operands.address, statement.operands[:2]), int(statement.operands[2])
    sized = len(statement.operands) - ("L2::cache_hint" in statement.modifiers) > 3
    length = operands.reader(statement.operands[3 if sized else 2], U32)

    def run(warp, lanes):
        lengths, places = _active(length(warp), lanes), to(warp, lanes)
        values = np.zeros((len(places), size), np.uint8)
        if (reads := lengths > 0).any():
            assert (lengths[reads] == size).all()
            values[reads] = warp.spaces["global"].read(source(warp, lanes)[reads], size, warp.index)
        warp.spaces["shared"].write(places, np.full_like(values, POISON), warp.index)
        warp.copies[-1].append((places, values))

    return run


def _hint(statement, operands):
    return lambda warp, lanes: None


_MAKERS = {
    "ld": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "ldmatrix": _ldmatrix,
    "mma": _mma,
    "cp": _copy,
    "createpolicy": _hint,
    "prefetch": _hint,
}


def function_of(statement, operands):
    return _MAKERS.get(statement.name, _computation)(statement, operands)
