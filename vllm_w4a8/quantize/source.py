"""The checkpoint that is being quantized, read a tensor at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..checkpoints.checkpoint import BESIDE_ANY_WEIGHT, CACHE_SCALES, Checkpoint, packed_modules
from ..checkpoints.config_files import declared_config
from ..checkpoints.dequantize import dequantize
from ..checkpoints.fp8_source import is_plain_fp8
from ..checkpoints.headers import Header, Headers, read_headers, read_json
from ..checkpoints.names import split_name
from ..checkpoints.scheme import is_wide_float
from ..checkpoints.smoothing import short_name
from ..checkpoints.stacked_experts import is_float
from ..kernels.quant_types import FP8
from .companions import OTHER_COPIES

INDEX = "model.safetensors.index.json"
# Left beside float weights, these would say that the weights are scaled, or take the place of ours.
_OF_A_QUANTIZER = {"input_scale", "input_global_scale", "pre_quant_scale", "weight_shape", "weight_packed"}
_OF_A_QUANTIZER |= {"weight_global_scale", "weight_zero_point", "qweight"}


class Source:
    def __init__(self, model: str) -> None:
        self.folder = Path(model) if Path(model).is_dir() else _download(model)
        self.name = short_name(str(self.folder.resolve()))
        if not (self.folder / "config.json").is_file():
            raise FileNotFoundError(f"{model} has no config.json")
        self.config, headers = read_json(self.folder / "config.json"), read_headers(str(self.folder))
        self._fp8: Checkpoint | None = None  # then its modules are read as the floats that they stand for
        if declared := declared_config(str(self.folder), None):
            self._fp8, self.config = (
                _fp8_checkpoint(model, declared, headers),
                _without_quantization(self.config),
            )
        self.is_fp8 = self._fp8 is not None
        self.headers = _as_floats(self._fp8) if self._fp8 else headers
        if packed := packed_modules(self.headers):
            _refuse(model, f"{packed[0]} does not hold 16-bit or 32-bit floats")
        for module, tensors in Checkpoint(None, self.headers).stored.items():
            if not is_float(tensors) or tensors.keys() & _OF_A_QUANTIZER:
                _refuse(
                    model, f"{module} has {', '.join(f'{t.dtype} {leaf}' for leaf, t in tensors.items())}"
                )
        homes = read_json(self.folder / INDEX)["weight_map"] if (self.folder / INDEX).exists() else {}
        self.shards = [self.folder / name for name in sorted(set(homes.values())) or ["model.safetensors"]]
        self._homes: dict[str, Path] = {}
        for shard in self.shards:
            if not shard.is_file():
                raise FileNotFoundError(f"{model} has no {shard.name}. Only safetensors weights are read.")
            with _opened(shard) as file:
                for key in file.keys():  # noqa: SIM118  # not a dict
                    if key not in self._homes or self.folder / homes.get(key, "") == shard:
                        self._homes[key] = shard
        self.files = {key: shard for key, shard in self._homes.items() if key in self.headers}
        self.headers = {key: self.headers[key] for key in self.files}
        self._stored_as: dict[str, dict[str, str]] = defaultdict(dict)  # module -> leaf -> key
        for key in self._homes if self._fp8 else ():
            module, leaf = split_name(key)
            self._stored_as[module][leaf] = key

    def read(self, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """The tensors, shard by shard."""
        for key, tensor in self._read(keys):
            module, leaf = split_name(key)
            if self._fp8 and leaf == "weight" and self._fp8.scheme_of(module):
                others = self._stored_as[module].keys() - {leaf, *BESIDE_ANY_WEIGHT}
                scales = self._read(self._stored_as[module][other] for other in others)
                tensors = {leaf: tensor} | {split_name(name)[1]: scale for name, scale in scales}
                tensor = dequantize(self._fp8, module, tensors, self.headers[key].dtype)
            yield key, tensor

    def _read(self, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        wanted = defaultdict(list)
        for key in keys:
            if key not in self._homes:
                raise ValueError(f"{self.folder} has no tensor {key}")
            wanted[self._homes[key]].append(key)
        for shard, names in wanted.items():
            with _opened(shard) as file:
                yield from ((name, file.get_tensor(name)) for name in names)


def _fp8_checkpoint(model: str, declared: dict[str, Any], headers: Headers) -> Checkpoint:
    if not any(header.dtype == FP8.dtype for header in headers.values()):
        _refuse(model, "its config says so")
    checkpoint = Checkpoint(declared, headers)
    schemes = {module: scheme for module in checkpoint.modules if (scheme := checkpoint.scheme_of(module))}
    for module, scheme in schemes.items():
        if not is_plain_fp8(scheme):
            _refuse(model, f"{module} is {scheme.weight.name}")
        checkpoint.shape_of(module)  # which insists on its scale
    return checkpoint


def _as_floats(checkpoint: Checkpoint) -> dict[str, Header]:
    """Without the scales, those of a KV cache included. The weights get the type of the largest other one."""
    floats = [header for header in checkpoint.headers.values() if is_wide_float(header.dtype)]
    dtype, kept = max(floats, key=lambda header: math.prod(header.shape)).dtype, {}
    for key, header in checkpoint.headers.items():
        module, leaf = split_name(key)
        if checkpoint.scheme_of(module) and leaf == "weight":
            kept[key] = Header(dtype, header.shape)
        elif leaf not in CACHE_SCALES and (leaf in BESIDE_ANY_WEIGHT or not checkpoint.scheme_of(module)):
            kept[key] = header
    return kept


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    plain = {
        key: value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }
    return (
        plain | {"text_config": _without_quantization(plain["text_config"])}
        if plain.get("text_config")
        else plain
    )


def _refuse(model: str, sign: str) -> NoReturn:
    raise ValueError(f"{model} is quantized already: {sign}. Give its BF16, FP16, FP32 or FP8 checkpoint.")


def _download(model: str) -> Path:
    if Path(model).is_absolute() or model.startswith(".") or Path(model).exists():
        raise FileNotFoundError(f"the model {model} is not a folder")
    try:
        return Path(snapshot_download(model, ignore_patterns=list(OTHER_COPIES)))
    except (OSError, ValueError) as error:
        raise ValueError(f"{model} is not a folder, and it did not load from the hub: {error}") from error


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    try:
        with safe_open(shard, "pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{shard} is damaged or cut short: {error}") from error
