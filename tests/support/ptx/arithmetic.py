"""The instructions that are functions of a warp's registers, each an array of 32 lanes."""

import operator

import numpy as np
import torch

TYPES = {
    **{
        f"{kind}{8 * size}": np.dtype(f"{code}{size}")
        for kind, code in ("bu", "uu", "si")
        for size in (1, 2, 4, 8)
    },
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4)},
    **dict.fromkeys(("f16x2", "bf16x2"), np.dtype("u4")),
    "e4m3x2": np.dtype("u2"),
    "pred": np.dtype(bool),
}
U32, PREDICATE = TYPES["u32"], TYPES["pred"]
LANES = np.arange(32)
E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().numpy()

_PLAIN = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "popc": np.bitwise_count,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "cvta": lambda address: address,
    "mov": lambda value: value,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}


def _rounded(exact, modifiers):
    """From float64 to float32."""
    near = exact.astype(np.float32)
    if "rm" in modifiers:
        return np.where(near > exact, np.nextafter(near, np.float32(-np.inf)), near)
    return (
        np.where(abs(near) > abs(exact), np.nextafter(near, np.float32(0)), near)
        if "rz" in modifiers
        else near
    )


def _halves(pairs):
    return np.ascontiguousarray(pairs).view(np.float16)


def _narrowed(values, kind):
    """Pairs of floats, the low one first, as the bits of `kind`."""
    dtype = {"f16x2": torch.float16, "bf16x2": torch.bfloat16, "e4m3x2": torch.float8_e4m3fn}[kind]
    floats = torch.from_numpy(values.astype(np.float32))
    floats = floats.clamp(-448, 448) if kind == "e4m3x2" else floats
    return floats.to(dtype).view(torch.uint8).numpy().reshape(-1).view(TYPES[kind])


def _convert(modifiers):
    *options, to, source = modifiers
    if source == "f16x2":
        return lambda pairs: _narrowed(_halves(pairs), to)
    if to.endswith("x2"):
        return lambda high, low: _narrowed(np.stack((low, high), 1), to)
    if options == ["sat"]:
        return lambda x: np.nan_to_num(x).clip(0, 1)
    if options == ["rni"]:
        return lambda x: np.rint(np.nan_to_num(x)).astype(TYPES[to])
    assert options in ([], ["rn"], ["rzi"]), modifiers
    return lambda x: x.astype(TYPES[to])


def _compare(relation):
    """With a "u" at the end, a NaN makes it true. Without, false."""
    compare, unordered = _COMPARISONS[relation[:2]], relation.endswith("u")
    return lambda a, b: np.where((a != a) | (b != b), unordered, compare(a, b))


def _permute(a, b, selector):
    nibbles = selector[:, None] >> np.arange(0, 16, 4, dtype=U32)
    picked = np.stack((a, b), 1).view(np.int8)[LANES[:, None], nibbles & 7]
    return np.where(nibbles & 8, picked >> 7, picked).reshape(-1).view(U32)


def _dot(a, b, c):
    left, right = (np.ascontiguousarray(x).view(np.int8).reshape(32, 4).astype(c.dtype) for x in (a, b))
    return (left * right).sum(1, dtype=c.dtype) + c


def _truth_table(a, b, c, table):
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)]
    return np.bitwise_or.reduce([term for i, term in enumerate(terms) if table[0] >> i & 1])


def _insert(field, word, position, length):
    mask = ((np.uint64(1) << length) - np.uint64(1) << position).astype(U32)
    return word & ~mask | field << position & mask


def of_lanes(name, modifiers):
    """A function of each lane's own values, and the types of its arguments. The last type repeats."""
    kind = TYPES[modifiers[-1]]
    if name == "cvt":
        return _convert(modifiers), [kind]
    if name == "setp" and len(modifiers) == 2:
        return _compare(modifiers[0]), [kind]
    if (name, modifiers) == ("dp4a", ("s32", "s32")):
        return _dot, [kind]
    if name == "selp":
        return lambda a, b, first: np.where(first, a, b), [kind, kind, PREDICATE]
    if name in ("shl", "shr"):  # NumPy too shifts everything out, for counts past the width
        shift = np.left_shift if name == "shl" else np.right_shift
        return lambda x, count: shift(x, np.minimum(count, 64).astype(kind)), [kind, U32]
    if modifiers[0] in ("wide", "hi"):
        wide, bits = np.dtype(f"{kind.kind}{2 * kind.itemsize}"), 8 * kind.itemsize
        if modifiers[0] == "hi":
            return lambda a, b, c=0: (a.astype(wide) * b >> bits).astype(kind) + c, [kind]
        return lambda a, b, c=0: a.astype(wide) * b + c, [kind, kind, wide]
    if (name, modifiers) == ("fma", ("rn", "f16x2")):
        return lambda a, b, c: (_halves(a).astype(float) * _halves(b) + _halves(c)).astype("f2").view(U32), [
            kind
        ]
    if name == "fma":
        return lambda a, b, c: _rounded(a.astype(float) * b + c, modifiers), [kind]
    if (name, modifiers[0]) == ("add", "rz"):
        return lambda a, b: _rounded(a.astype(float) + b, modifiers), [kind]
    if name == "div":
        return operator.truediv if kind.kind == "f" else lambda a, b: (a - np.fmod(a, b)) // b, [kind]
    if "NaN" in modifiers:
        return REDUCTIONS[name], [kind]
    known = _PLAIN | {"prmt": _permute, "lop3": _truth_table, "bfi": _insert}
    if name not in known or not set(modifiers[:-1]) <= {"rn", "lo", "approx", "ftz", "to", "global"}:
        raise NotImplementedError(f"the interpreter lacks {'.'.join((name, *modifiers))}")
    return known[name], [kind]


def _shuffle(mode, values, lane, limit, members):
    assert limit[0] == (0 if mode == "up" else 31), "only whole warps shuffle"
    source = {"idx": lane % 32, "bfly": LANES ^ lane, "up": LANES - lane, "down": LANES + lane}[mode]
    return values[np.where((source >= 0) & (source < 32), source, LANES)]


def _transpose(pairs):
    return np.ascontiguousarray(_halves(pairs).reshape(8, 8).T).reshape(-1).view(U32)


def of_warp(name, modifiers):
    """The same, for the instructions in which the lanes meet."""
    if name == "shfl":
        return lambda *given: _shuffle(modifiers[1], *given), [U32]
    if name == "redux":
        kind = TYPES[modifiers[-1]]
        return lambda x, members: np.full(32, REDUCTIONS[modifiers[1]].reduce(x, dtype=kind)), [kind]
    if modifiers[1] == "ballot":
        return lambda votes, members: np.packbits(votes, bitorder="little").view(U32).repeat(32), [
            PREDICATE,
            U32,
        ]
    assert name == "movmatrix", name
    return _transpose, [U32]


_FACTORS = {
    "u8": lambda raw: raw,
    "s8": lambda raw: raw.view(np.int8),
    "e4m3": lambda raw: E4M3[raw],
    "f16": _halves,
    "bf16": lambda raw: (raw.view(np.uint16).astype(U32) << 16).view(np.float32),
}


def mma(kinds, a, b, sums):
    """m16n8 by 32 bytes. Lane 4 g + t holds rows g and g + 8 of `a` and of the sums, and column g of `b`."""
    left = np.stack(a).view(np.uint8).reshape(2, 2, 8, 16).transpose(1, 2, 0, 3).reshape(16, 32)
    right = np.stack(b).view(np.uint8).reshape(2, 8, 16).transpose(0, 2, 1).reshape(32, 8)
    left, right = (
        _FACTORS[kind](np.ascontiguousarray(x)).astype(float)
        for kind, x in zip(kinds, (left, right.T), strict=True)
    )
    products = (left @ right.T).reshape(2, 8, 4, 2).transpose(0, 3, 1, 2).reshape(4, 32)
    return (products + np.stack(sums)).astype(sums[0].dtype)
