"""Writers for the FP4 and FP8 formats, a value at a time as they are documented, with float twins."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from tests.support.compressed import read_tensors, write_checkpoint
from tests.support.formats import PROJECTIONS, Format, pack, seeded

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
EXPERTS = r"experts\.\d+\.\w+$"


@dataclass
class Fp4:
    """weight[n, k] = value(codes[n, k]) * scales[n, k // size] * overall"""

    codes: Tensor
    scales: Tensor  # float32, each a power of two or an E4M3 number
    overall: Tensor

    @classmethod
    def nearest(cls, weight, size, room=1.0):
        """MXFP4 for groups of 32, or NVFP4 for 16. `room` raises the latter's global scale."""
        groups = weight.float().contiguous().unflatten(-1, (-1, size))
        extremes = groups.abs().amax(-1)
        if size == 32:
            scales, overall = ((extremes / 6).clamp(min=2.0**-127).log2()).ceil().exp2(), torch.tensor(1.0)
        else:
            overall = extremes.max() / (6 * 448) * room
            scales = (extremes / 6 / overall).clamp(2.0**-9, 448).to(E4M3).float()
        values = (groups / (scales * overall)[..., None]).flatten(-2)
        codes = torch.bucketize(values.abs(), (E2M1[1:] + E2M1[:-1]) / 2) + 8 * (values < 0)
        return cls(codes.to(torch.uint8), scales, overall)

    def floats(self, fault=None):
        """What a reader with that fault would make of it."""
        codes = self.codes.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if fault == "nibbles" else self.codes
        scales = self.scales * (2 if fault == "exponent" else 1)
        scales = scales / self.overall if fault == "inverse" else scales * self.overall
        values = torch.cat((E2M1, -E2M1))[codes.long()]
        return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)

    @property
    def packed(self):
        return pack(self.codes, torch.uint8)

    @property
    def exponents(self):
        return (self.scales.log2() + 127).to(torch.uint8)


@dataclass
class Fp8:
    values: Tensor
    scales: Tensor
    block: tuple[int, int]

    @classmethod
    def nearest(cls, weight, block, powers=False):
        (n, k), block = weight.shape, tuple(min(pair) for pair in zip(block, weight.shape, strict=True))
        padded = torch.nn.functional.pad(weight.float().abs(), (0, -k % block[1], 0, -n % block[0]))
        scales = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).amax((1, 3)) / 448
        scales = scales.log2().ceil().exp2() if powers else scales
        return cls((weight / cls(weight, scales, block).spread()).to(E4M3), scales, block)

    def spread(self):
        n, k = self.values.shape
        return self.scales.repeat_interleave(self.block[0], 0).repeat_interleave(self.block[1], 1)[:n, :k]

    def floats(self, fault=None):
        return self.values.float() * self.spread() * (2 if fault == "exponent" else 1)


@dataclass
class FloatFormat(Format):
    """`rounding` takes a projection's name and its weight. A fault stands in for `write`'s `zero_error`."""

    rounding: Callable

    def round(self, name, weight):
        return self.rounding(name, weight)

    def of(self, targets):
        return replace(self, targets=targets)


def mx(name, weight):
    return Fp4.nearest(weight, 32)


def nv(name, weight):
    """Projections that vLLM fuses get global scales that are far apart."""
    return Fp4.nearest(weight, 16, room=1 + 3 * torch.rand((), generator=seeded(name)).item())


def blocks(block, powers=False):
    return lambda name, weight: Fp8.nearest(weight, block, powers)


def _compressed(form, **weights):
    group = dict(targets=["Linear"], weights=dict(type="float", symmetric=True) | weights)
    return dict(
        quant_method="compressed-tensors", format=form, config_groups={"all": group}, ignore=["lm_head"]
    )


_QUARK_FP4 = dict(
    dtype="fp4", qscheme="per_group", group_size=32, ch_axis=-1, scale_format="e8m0", is_dynamic=False
)
QUARK = dict(
    quant_method="quark",
    global_quant_config=dict(weight=_QUARK_FP4, input_tensors=_QUARK_FP4 | dict(is_dynamic=True)),
    exclude=["lm_head", "*mlp.gate"],
    export=dict(kv_cache_group=[], pack_method="reorder", weight_format="real_quantized"),
)
BLOCK_FP8 = dict(quant_method="fp8", activation_scheme="dynamic", fmt="e4m3", weight_block_size=[128, 128])

FP4_FORMATS = {
    "compressed-mxfp4": FloatFormat(
        _compressed("mxfp4-pack-quantized", num_bits=4, strategy="group", group_size=32),
        lambda r: dict(weight_packed=r.packed, weight_scale=r.exponents),
        mx,
    ),
    "compressed-nvfp4": FloatFormat(
        _compressed("nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16),
        lambda r: dict(
            weight_packed=r.packed, weight_scale=r.scales.to(E4M3), weight_global_scale=1 / r.overall[None]
        ),
        nv,
    ),
    "modelopt-nvfp4": FloatFormat(
        dict(quant_method="modelopt", quant_algo="NVFP4", group_size=16, ignore=["lm_head"]),
        lambda r: dict(
            weight=r.packed,
            weight_scale=r.scales.to(E4M3),
            weight_scale_2=r.overall,
            input_scale=torch.tensor(0.01),
        ),
        nv,
    ),
    "quark": FloatFormat(QUARK, lambda r: dict(weight=r.packed, weight_scale=r.exponents), mx),
    "deepseek-v4": FloatFormat(
        BLOCK_FP8 | dict(scale_fmt="ue8m0"),
        lambda r: dict(weight=r.packed.view(torch.int8), scale=r.exponents.view(E8M0)),
        mx,
        EXPERTS,
    ),
    "ling": FloatFormat(
        BLOCK_FP8 | dict(routed_experts_quant_method="mxfp4"),
        lambda r: dict(weight=r.packed, weight_scale_inv=r.exponents),
        mx,
        EXPERTS,
    ),
}
_ALL = 2**20
FP8_FORMATS = {
    "block": FloatFormat(
        BLOCK_FP8, lambda r: dict(weight=r.values, weight_scale_inv=r.scales), blocks((128, 128))
    ),
    "block-e8m0": FloatFormat(
        BLOCK_FP8 | dict(scale_fmt="ue8m0"),
        lambda r: dict(weight=r.values, scale=r.scales.to(E8M0)),
        blocks((128, 128), powers=True),
        EXPERTS,
    ),
    "channel": FloatFormat(
        _compressed("float-quantized", num_bits=8, strategy="channel"),
        lambda r: dict(weight=r.values, weight_scale=r.scales),
        blocks((1, _ALL)),
        EXPERTS,
    ),
    "tensor": FloatFormat(
        dict(quant_method="modelopt", quant_algo="FP8"),
        lambda r: dict(weight=r.values, weight_scale=r.scales.reshape(()), input_scale=torch.tensor(0.02)),
        blocks((_ALL, _ALL)),
        EXPERTS,
    ),
}


def write_stacks(source, directory, config, stored_as, size=32, fault=None):
    """For experts in tensors [E, K, N], as in gpt-oss. `stored_as` gives a stack's tensors, by ending."""
    stored, floats = {}, {key: tensor.float() for key, tensor in read_tensors(source).items()}
    for key, tensor in floats.items():
        if re.search(rf"experts\..*{PROJECTIONS}", key):
            rounded = Fp4.nearest(tensor.mT, size)
            stored |= {key + ending: part.contiguous() for ending, part in stored_as(rounded).items()}
            floats[key] = rounded.floats(fault).mT.contiguous()
        else:
            stored[key] = tensor.bfloat16()
    fields = json.loads(Path(source, "config.json").read_text())
    twin = write_checkpoint(Path(directory, "twin"), fields, floats)
    return write_checkpoint(Path(directory, "model"), fields | {"quantization_config": config}, stored), twin


GPT_OSS = dict(
    num_local_experts=4, num_experts_per_tok=2, head_dim=64, sliding_window=16, intermediate_size=160
)


def write_gpt_oss(source, directory, fault=None):
    config = dict(quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"])
    return write_stacks(
        source,
        directory,
        config,
        lambda r: dict(_blocks=r.packed.unflatten(-1, (-1, 16)), _scales=r.exponents),
        fault=fault,
    )
