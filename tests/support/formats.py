"""Writers for the 4-bit formats, a value at a time as their tools describe them, each with a float twin."""

import json
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tests.support.compressed import INT8_PER_TOKEN, quantization_config, read_tensors, write_checkpoint

PROJECTIONS = r"(_proj|_mqa|\.w\d)$"


@dataclass
class Rounded:
    """weight[n, k] = (codes[n, k] - zeros[n, groups[k]]) * scales[n, groups[k]] * factors[k]"""

    codes: Tensor
    scales: Tensor
    zeros: Tensor
    groups: Tensor
    factors: Tensor
    bits: int = 4

    def floats(self, zero_error=0):
        steps = self.codes - self.zeros[:, self.groups] - zero_error
        return steps * self.scales[:, self.groups].float() * self.factors


def seeded(name):
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def input_of(name):
    """The same for projections that share an input within one expert, or within attention."""
    return re.sub(r"([qkv]|gate|up)_proj$|w[13]$", "", name)


def layer_input_of(name):
    """The same for the gates and ups of all a layer's experts."""
    return name if name.endswith(("down_proj", "w2")) else re.sub(r"experts\.\d+", "", input_of(name))


def round_weight(name, weight, size=128, symmetric=True, order=None, smooth=None, signed=False, bits=4):
    """`order` and `smooth` turn a name into the seed of its activation order and of its pre-quant scale."""
    rows, columns = weight.shape
    groups, factors = torch.arange(columns) // size, torch.ones(columns)
    if order:
        groups = groups[torch.randperm(columns, generator=seeded(order(name)))]
    if smooth:
        factors = 2 ** (torch.rand(columns, generator=seeded(smooth(name))) * 2 - 1)
    weight, index = weight.float() / factors, groups.expand(rows, -1)
    empty = torch.zeros(rows, int(groups.max()) + 1)
    low, high = (empty.scatter_reduce(1, index, weight, way) for way in ("amin", "amax"))
    middle, top = 2 ** (bits - 1), 2**bits - 1
    if symmetric:
        scales, zeros = torch.maximum(high, -low) / (middle - 0.5), empty + middle
        if signed:  # as AutoRound does, so that the extreme value is code 0
            scales = torch.where(high > -low, -high, -low) / middle
        scales = scales.half()
    else:
        scales = ((high - low) / top).half()
        zeros = (-low / scales).round().clamp(0, top)
        zeros[:3, 0] = torch.tensor([0, middle, top])[:rows]
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return Rounded(codes.long(), scales, zeros.long(), groups.int(), factors, bits)


def pack(nibbles, dtype=torch.int32, order=None):
    """Along the last dimension; nibble i of a word holds the element `order[i]`."""
    count = 2 * dtype.itemsize
    runs = torch.nn.functional.pad(nibbles & 15, (0, -nibbles.shape[-1] % count)).unflatten(-1, (-1, count))
    return sum(runs[..., element] << 4 * i for i, element in enumerate(order or range(count))).to(dtype)


def words(values, bits):
    """Along the last dimension, as one run of bits, the lowest first."""
    stream = (values[..., None] >> torch.arange(bits) & 1).flatten(-2)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return (stream << torch.arange(32)).sum(-1).int()


def gptq(r):
    codes = pack(r.codes) if r.bits == 4 else words(r.codes, r.bits)
    return dict(qweight=codes.T, scales=r.scales.T, qzeros=words(r.zeros.T - 1, r.bits), g_idx=r.groups)


def gptq_v2(r):
    return gptq(r) | dict(qzeros=words(r.zeros.T, r.bits))


def gptqmodel(r):
    """It subtracts from whole words, unless values straddle them."""
    ones = words(torch.ones(32, dtype=torch.long), r.bits)[0]
    return gptq(r) | ({} if 32 % r.bits else dict(qzeros=words(r.zeros.T, r.bits) - ones))


def awq(r, order=(0, 2, 4, 6, 1, 3, 5, 7), offset=0):
    """Quark may leave the nibbles in `order` None, and its signed ones have an `offset` of 8."""
    codes, zeros = (pack(nibbles.T - offset, order=order) for nibbles in (r.codes, r.zeros))
    return dict(qweight=codes, scales=r.scales.T, qzeros=zeros)


def compressed(r):
    zeros = pack(r.zeros.T).T
    return dict(
        weight_packed=pack(r.codes), weight_scale=r.scales, weight_zero_point=zeros, weight_g_idx=r.groups
    )


def w4afp8(r):
    scale = torch.tensor([8 / 448])
    return dict(weight=pack(r.codes - 8, torch.int8), weight_scale_inv=r.scales.float(), input_scale=scale)


def modelopt(r):
    scales = dict(weight_scale_2=r.scales.max().float() / 448, input_scale=torch.tensor(12 / 448))
    codes = pack(r.codes.T - 8, torch.uint8).T
    return dict(weight=codes, weight_scale=r.scales.float(), pre_quant_scale=r.factors) | scales


@dataclass
class Format:
    config: dict
    tensors: Callable[[Rounded], dict]
    rounding: dict | Callable[[str], dict]  # for `round_weight`, or that by a projection's name
    targets: str = PROJECTIONS

    def round(self, name, weight):
        return round_weight(
            name, weight, **(self.rounding(name) if callable(self.rounding) else self.rounding)
        )

    def store(self, name, rounded):
        return {
            f"{name}.{key}": tensor.clone(memory_format=torch.contiguous_format)
            for key, tensor in self.tensors(rounded).items()
        }

    def write(self, source, directory, zero_error=0) -> tuple[Path, Path]:
        """The checkpoint, and a float32 one of the weights that it stands for, but for `zero_error`."""
        stored, floats = {}, read_tensors(source)
        for key, tensor in floats.items():
            name = key.removesuffix(".weight")
            if re.search(self.targets, name):
                rounded = self.round(name, tensor)
                stored |= self.store(name, rounded)
                floats[key] = rounded.floats(zero_error)
            else:
                stored[key] = tensor
        config = json.loads(Path(source, "config.json").read_text())
        twin = write_checkpoint(
            Path(directory, "twin"), config, {k: t.float().contiguous() for k, t in floats.items()}
        )
        return write_checkpoint(
            Path(directory, "model"), config | {"quantization_config": self.config}, stored
        ), twin


GPTQ = dict(quant_method="gptq", bits=4, group_size=128, sym=True, desc_act=False)
_ASYMMETRIC_GPTQ, _ASYMMETRIC = GPTQ | dict(sym=False, group_size=64), dict(size=64, symmetric=False)
_MODELOPT = dict(quant_method="modelopt", quant_algo="W4A8_AWQ", group_size=128, ignore=["lm_head"])
_ORDERED = quantization_config(group_size=64, symmetric=False)
_ORDERED["config_groups"]["group_0"]["weights"]["actorder"] = "group"

FORMATS = {
    "gptq": Format(_ASYMMETRIC_GPTQ, gptq, _ASYMMETRIC),
    "gptqmodel": Format(
        _ASYMMETRIC_GPTQ | dict(meta=dict(quantizer=["gptqmodel:7.7"])), gptqmodel, _ASYMMETRIC
    ),
    "gptq-v2": Format(_ASYMMETRIC_GPTQ | dict(checkpoint_format="gptq_v2"), gptq_v2, _ASYMMETRIC),
    "gptq-symmetric": Format(GPTQ, gptq, {}),
    "gptq-act-order": Format(
        _ASYMMETRIC_GPTQ | dict(desc_act=True), gptq, _ASYMMETRIC | dict(order=input_of)
    ),
    "auto-round": Format(GPTQ | dict(quant_method="auto-round"), gptq, dict(signed=True)),
    "awq": Format(dict(quant_method="awq", bits=4, group_size=64, version="gemm"), awq, _ASYMMETRIC),
    "compressed": Format(quantization_config(group_size=64, symmetric=False), compressed, _ASYMMETRIC),
    "compressed-per-channel": Format(
        quantization_config(group_size=None, symmetric=False, inputs=INT8_PER_TOKEN),
        compressed,
        _ASYMMETRIC | dict(size=2**20),
    ),
    "compressed-act-order": Format(_ORDERED, compressed, _ASYMMETRIC | dict(order=str)),
    "w4afp8": Format(dict(quant_method="w4afp8"), w4afp8, {}, r"experts.*_proj$"),
    "modelopt": Format(_MODELOPT, modelopt, dict(smooth=layer_input_of)),
    "modelopt-by-expert": Format(_MODELOPT, modelopt, dict(smooth=input_of)),
}
