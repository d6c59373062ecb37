"""The ops that give a weight its format and its layout."""

import math
from dataclasses import replace

from .. import backends
from ..quant_types import FP8, INT4, INT8, MXFP4, NVFP4, PER_ROW, PER_TENSOR, QuantType
from ..runtime.device import capability
from ..weights import BLOCK_K, KernelWeight, NibbleWeight, WeightFormat
from ..weights.fold import harmful
from ..weights.prepare import folded_weight


def weight_format(
    *,
    experts: int = 1,
    n: int,
    k: int,
    weight: QuantType,
    activation: QuantType,
    backend: str,
    gated: bool = False,
    exact: bool = False,
    batch_invariant: bool = False,
) -> WeightFormat:
    """The format that `prepare` gives a weight whose scales fold, from its shape alone.

    `weight` is the type as it is stored. A weight that the named back end does not take goes to Triton.
    """
    if activation.element not in (INT8, FP8) or activation.group not in (PER_ROW, PER_TENSOR):
        raise ValueError(f"activations must be INT8 or FP8, per token or per tensor, not {activation}")
    if gated and n % 2:
        raise ValueError(f"a gated weight needs as many up rows as gate rows, but has {n} in all")
    if k * 128 * 127 >= 2**31:
        raise ValueError(f"{k} columns could overflow the 32-bit accumulator")
    form = WeightFormat(
        experts=experts,
        n=n,
        k=k,
        weight=_in_kernel_groups(weight, k),
        activation=activation,
        gated=gated,
        backend=backend,
        exact=exact,
        batch_invariant=batch_invariant,
    )
    return _placed(form)


def _in_kernel_groups(weight: QuantType, k: int) -> QuantType:
    if weight in (MXFP4, NVFP4):
        return weight
    stored = weight.group.k
    size = BLOCK_K if stored is None or stored >= k else math.gcd(stored, BLOCK_K)
    if weight.element != INT4 or size % 32:
        raise ValueError(f"weights must be MXFP4, NVFP4, or INT4 in groups of a multiple of 32, not {weight}")
    return QuantType.grouped(INT4, size)


def _placed(form: WeightFormat) -> WeightFormat:
    return form if backends.of(form).takes(form) else replace(form, backend=backends.TRITON.name)


def prepare(
    weight: NibbleWeight,
    activation: QuantType,
    *,
    backend: str = "auto",
    gated: bool = False,
    exact: bool = False,
    batch_invariant: bool = False,
    known_to_fold: bool = False,
) -> KernelWeight:
    """Lay a weight out for these activations, with folded scales unless `exact` or if folding harms.

    A gated weight has its gate rows first and then its up rows. The back end "auto" is the one for the
    weight's card. With `batch_invariant`, no sum's order depends on the batch. `known_to_fold` passes on
    what `folds` has said of these rows, which spares FP4 a second measurement.
    """
    if backend == "auto":
        backend = backends.for_capability(capability(weight.codes.device)).name
    form = _format_of(weight, activation, backend, gated=gated, exact=exact, batch_invariant=batch_invariant)
    folded = folded_weight(weight, form)
    if exact or (not known_to_fold and harmful(folded.errors())):
        folded.unfold()
        form = _placed(replace(form, exact=True))
    return backends.of(form).lay_out(folded, form)


def folds(weight: NibbleWeight, activation: QuantType) -> bool:
    """Whether `prepare` would fold the weight's scales for these activations."""
    return not harmful(
        folded_weight(weight, _format_of(weight, activation, backends.REFERENCE.name)).errors()
    )


def _format_of(weight: NibbleWeight, activation: QuantType, backend: str, **options: bool) -> WeightFormat:
    return weight_format(
        experts=1 if weight.codes.ndim == 2 else len(weight.codes),
        n=weight.rows,
        k=weight.columns,
        weight=weight.type,
        activation=activation,
        backend=backend,
        **options,
    )
