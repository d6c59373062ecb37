"""Stands between a checkpoint's files and the model, for what vLLM's own loading would miss or mistake."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..kernels.weights import SYMMETRIC_ZERO, unpack_nibbles
from ..options import NAME
from .checkpoint import Checkpoint
from .common import REMEDY, damaged
from .names import EXPERT, split_name
from .scheme import Matrix, Role, Scheme, check_finite, is_wide_float

Tensors = Iterable[tuple[str, Tensor]]
_ROWS_AT_ONCE = 4096
# Any other float tensor may hold infinities, as a mask does, but no NaN.
_CHECKED = {"weight", "bias", "e_score_correction_bias", "weight_scale", "weight_scale_inv", "input_scale"}
_OFTEN_UNSET = {"q_scale", "k_scale", "v_scale", "prob_scale", "output_scale"}  # and unused


class Stream:
    """All that one model loads. A weight update comes in many calls, which may part a module's tensors."""

    def __init__(self, checkpoint: Checkpoint | None, dtype: torch.dtype) -> None:
        self.checkpoint, self.dtype = checkpoint, dtype
        self.waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)  # of modules that vLLM gets as floats
        self.loading: str | None = None
        self.expert_infix = ""  # what the model expects between an expert's projection and its tensor

    def load(self, model: Any, tensors: Tensors, *args: Any, **kwargs: Any) -> Any:
        """Run the `load_weights` of the model's class."""
        self.loading = None
        tensors = _checked(tensors, quantized=self.checkpoint is not None)
        if self.checkpoint is not None:
            tensors = _translated(tensors, self.checkpoint, self.dtype, self.waiting)
        else:
            tensors = _no_surplus_experts(tensors, model)
        if self.expert_infix:
            tensors = ((_with_infix(name, self.expert_infix), tensor) for name, tensor in tensors)
        try:
            return type(model).load_weights(model, self._watched(tensors), *args, **kwargs)
        except (AssertionError, AttributeError, KeyError, RuntimeError) as error:
            if self.loading is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(f"{NAME}: the model cannot take {self.loading} ({error!r}). {REMEDY}") from error

    def _watched(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        """vLLM's own loaders do not say which tensor it was that did not fit."""
        for name, tensor in tensors:
            self.loading = f"{name}, {tensor.dtype} {list(tensor.shape)}"
            yield name, tensor
            self.loading = None

    def check_nothing_waits(self) -> None:
        for module, tensors in self.waiting.items():
            damaged(f"of {module} there came only {', '.join(tensors)}")


def _with_infix(name: str, infix: str) -> str:
    module, _, leaf = name.rpartition(".")
    expert = EXPERT.fullmatch(module)
    return f"{module}.{infix}{leaf}" if expert and expert["number"] else name


def _checked(tensors: Tensors, quantized: bool) -> Iterator[tuple[str, Tensor]]:
    """Stop at NaN or infinity. Float experts are most of a model, so a rank checks only those it rounds."""
    for name, tensor in tensors:
        module, leaf = split_name(name)
        if leaf in _CHECKED and (quantized or not EXPERT.fullmatch(module)):
            try:
                check_finite(tensor)
            except ValueError as error:
                damaged(f"cannot load {name}: {error}")
        elif leaf not in _CHECKED | _OFTEN_UNSET and not EXPERT.fullmatch(module) and _has_nan(tensor):
            damaged(f"cannot load {name}: it holds NaN")
        yield name, tensor


def _has_nan(tensor: Tensor) -> bool:
    return is_wide_float(tensor.dtype) and tensor.numel() > 0 and bool(tensor.max().isnan())


def _no_surplus_experts(tensors: Tensors, model: Any) -> Iterator[tuple[str, Tensor]]:
    """For floats, whose headers may not have been read. vLLM would pass over these without a word."""
    layers = {
        m.layer_name: m.moe_config for m in model.modules() if {"layer_name", "moe_config"} <= vars(m).keys()
    }
    for name, tensor in tensors:
        module, leaf = split_name(name)
        if (expert := EXPERT.fullmatch(module)) and expert["number"] and (moe := layers.get(expert["layer"])):
            if int(expert["number"]) >= moe.num_logical_experts:
                damaged(f"{module} is one more expert than the model's config has")
            if leaf == "bias" and not moe.has_bias and tensor.any():
                damaged(f"the checkpoint has {name}, but the model's config has no such bias")
        yield name, tensor


def _translated(
    tensors: Tensors, checkpoint: Checkpoint, dtype: torch.dtype, waiting: dict[str, dict[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Give vLLM the experts one by one, and floats of `dtype` for the modules that it needs so."""
    for name, module, leaf, tensor in _rearranged(tensors, checkpoint):
        if leaf == "bias" and module in checkpoint.biasless:  # GPTQ's tools add biases of zero
            if tensor.any():
                raise ValueError(
                    f"{NAME}: the checkpoint has {name}, but the model's config has no such bias"
                )
            continue
        scheme = checkpoint.scheme_of(module) if module in checkpoint.modules else None
        if not isinstance(scheme, Scheme):
            if scheme is None or leaf != "g_idx":  # vLLM's own methods refuse an order by the config
                yield name, tensor
            continue
        wanted = checkpoint.modules[module].keys() & {stored.name for stored in scheme.tensors}
        if leaf not in wanted or not checkpoint.is_widened(module):
            yield name, tensor
            continue
        waiting[module][leaf] = tensor
        if waiting[module].keys() == wanted:
            matrix = checkpoint.matrix_of(module, scheme)
            yield f"{module}.weight", _floats(module, waiting.pop(module), scheme, matrix, dtype)


def _rearranged(tensors: Tensors, checkpoint: Checkpoint) -> Iterator[tuple[str, str, str, Tensor]]:
    for name, tensor in tensors:
        module, leaf = split_name(name)
        if checkpoint.layout.is_rearranged(module):
            for piece, part in checkpoint.layout.pieces(module, leaf, tensor):
                yield f"{piece}.{leaf}", piece, leaf, part
        else:
            yield name, module, leaf, tensor


def _floats(
    module: str, tensors: Mapping[str, Tensor], scheme: Scheme, matrix: Matrix, dtype: torch.dtype
) -> Tensor:
    """The weight that a module's tensors stand for."""
    found = {}
    for stored in scheme.tensors:
        try:
            decoded = stored.read(tensors[stored.name], matrix) if stored.name in tensors else None
        except ValueError as error:
            damaged(f"cannot load {module}.{stored.name}: {error}")
        if stored.kept and decoded is not None:
            found[stored.role] = decoded
    codes = found[Role.CODES]
    groups = found.get(Role.GROUPS, torch.arange(matrix.columns, device=codes.device) // matrix.group_size)
    weight = codes.new_empty((matrix.rows, matrix.columns), dtype=dtype)
    for start in range(0, matrix.rows, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        zeros = found[Role.ZEROS][rows, groups] if Role.ZEROS in found else SYMMETRIC_ZERO
        steps = unpack_nibbles(codes[rows], matrix.columns).float() - zeros
        weight[rows] = steps * found[Role.SCALES][rows, groups] * found.get(Role.FACTORS, 1)
    return weight
