"""GPTQ, from AutoGPTQ, GPTQModel and AutoRound. Version 1 stores each zero point less one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...errors import Mislabelled, brief, refuse
from ...kernels.quant_types import FP8, INT8, Element, QuantType
from ...kernels.utils import ceil_div
from ..headers import Headers
from ..scheme import Delegated, Matrix, Role, Scheme, TensorSpec, Unpacked, check_tensor
from . import bookkeeping, packing
from .fields import field, group_size, int4_type, one_of
from .rules import Rules

TRUSTED = "trust_checkpoint_format"
_INPUT_FIELDS = {"activation", "act_bits", "act_data_type", "act_dynamic", "act_sym", "act_group_size"}
# What GPTQ's and AWQ's configs share, since the same tools write both.
SHARED_FIELDS = {
    *("bits", "group_size", "sym", "desc_act", "checkpoint_format", "format", "pack_dtype", "data_type"),
    *_INPUT_FIELDS,
    *bookkeeping.TRANSFORMERS,
    *bookkeeping.GPTQ_TOOLS,
    *bookkeeping.AUTO_ROUND,
}


class Gptq(Rules):
    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        for key in filter(config.get, ("is_marlin_format", "adapter")):
            refuse(key)
        super().__init__(config, SHARED_FIELDS | {TRUSTED}, gptq_scheme)


def gptq_scheme(config: dict[str, Any]) -> Scheme | Delegated:
    check_words_of_integers(config)
    bits, symmetric = field(config, "bits", 4), field(config, "sym", True)
    act_order = field(config, "desc_act", False)
    label = "format" if config.get("checkpoint_format") is None else "checkpoint_format"
    less_one = one_of(config, label, "gptq", "gptq_v2") == "gptq"
    if not 1 < bits <= 8:
        refuse(f"GPTQ weights of {brief(bits)} bits")
    zeros = Zeros(bits)
    if not symmetric:
        by_gptqmodel = "gptqmodel" in brief(field(config, "meta", {}).get("quantizer"))
        zeros = Zeros(bits, False, less_one, by_gptqmodel, field(config, TRUSTED, False))
    if bits != 4:
        size = group_size(config)
        fields = dict(
            quant_method="gptq", bits=bits, group_size=size or -1, sym=symmetric, desc_act=act_order
        )
        in_vllm = bits == 8 and symmetric and not (size and act_order)
        fault = None if in_vllm else f"GPTQ weights of {bits} bits (sym={symmetric}, desc_act={act_order})"
        weight = QuantType.grouped(Element(bits, floating=False), size)
        layout = _AnyWidth(zeros, size, act_order)
        return Delegated("auto_gptq", fields | {"lm_head": True}, weight, fault=fault, unpack=layout)
    tensors = (
        TensorSpec("qweight", Role.CODES, torch.int32, packing.codes_along_columns, (1, 8), transposed=True),
        TensorSpec("scales", Role.SCALES, transposed=True),
        TensorSpec("qzeros", Role.ZEROS, torch.int32, zeros, (8, 1), transposed=True, kept=not symmetric),
        packing.group_index("g_idx", act_order),
    )
    return with_inputs(Scheme(tensors, int4_type(config)), config)


def check_words_of_integers(config: dict[str, Any]) -> None:
    one_of(config, "pack_dtype", "int32")
    one_of(config, "data_type", "int", "int_sym", "int_asym")


def with_inputs(scheme: Scheme, config: dict[str, Any]) -> Scheme:
    """With the activations that GPTQModel's `activation` or AutoRound's `act_` fields declare."""
    if activation := config.get("activation"):
        if activation in ("w4afp8", {"mode": "w4afp8"}):
            return replace(scheme, activation=QuantType(FP8), declares_inputs=True)
        return replace(scheme, input_fault=f"activation={brief(activation)}")
    if (bits := field(config, "act_bits", 16)) >= 16:
        return scheme
    kind, dynamic = field(config, "act_data_type", "int"), field(config, "act_dynamic", True)
    if bits == 8 and dynamic and kind.startswith(("int", "fp")):
        return replace(
            scheme, activation=QuantType(FP8 if kind.startswith("fp") else INT8), declares_inputs=True
        )
    return replace(scheme, input_fault=f"act_bits={brief(bits)} of {brief(kind)} (act_dynamic={dynamic})")


@dataclass(frozen=True)
class Zeros:
    """Decodes `qzeros`, from words with the rows first."""

    bits: int
    symmetric: bool = True
    less_one: bool = False
    by_gptqmodel: bool = False
    trusted: bool = False  # the user vouches for the version

    def __call__(self, words: Tensor, matrix: Matrix) -> Tensor:
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        by_word = self.less_one and self.by_gptqmodel and 32 % self.bits == 0
        if by_word:
            words = words + (2**32 - 1) // (2**self.bits - 1)
        zeros, middle = packing.fields_along_rows(words, self.bits, matrix.rows), 2 ** (self.bits - 1)
        if self.symmetric:  # either version will do: some files of version 2 say that they are version 1
            return packing.symmetric_zeros(zeros if zeros[0, 0] == middle else zeros + 1, middle)
        if self.less_one and not by_word:
            zeros = (zeros + 1) & (2 * middle - 1)
        if self.bits == 3 and self.by_gptqmodel and not self.trusted and packing.off_centre(zeros, 3):
            raise Mislabelled("an older GPTQModel garbled these 3-bit zero points. Export it as gptq_v2")
        return zeros


@dataclass(frozen=True)
class _AnyWidth:
    zeros: Zeros
    group_size: int | None
    act_order: bool

    def __call__(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Unpacked:
        packing.check_leaves(tensors, ("qweight", "scales", "qzeros"), ("g_idx",))
        bits, rows = self.zeros.bits, shape[0]
        columns = tensors["g_idx"].numel() if "g_idx" in tensors else shape[1]
        matrix = Matrix(rows, columns, self.group_size or columns)
        check_tensor("qweight", tensors, torch.int32, (ceil_div(columns * bits, 32), rows))
        check_tensor("qzeros", tensors, torch.int32, (matrix.groups, ceil_div(rows * bits, 32)))
        check_tensor("scales", tensors, None, (matrix.groups, rows))
        return Unpacked(
            packing.fields_along_rows(tensors["qweight"], bits, columns).T,
            tensors["scales"].T,
            self.zeros(tensors["qzeros"].T, matrix),
            packing.groups_of(tensors, packing.group_index("g_idx", self.act_order), matrix),
        )


def zeros_of(scheme: Scheme | Delegated | None) -> Zeros | None:
    """How its zero points are read, if it is a scheme of GPTQ's."""
    if isinstance(scheme, Delegated):
        return scheme.unpack.zeros if isinstance(scheme.unpack, _AnyWidth) else None
    spec = scheme.kept(Role.ZEROS) if scheme else None
    return spec.decode if spec and isinstance(spec.decode, Zeros) else None
