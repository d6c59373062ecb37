"""Feeds damaged configs, tensor headers, indexes and tuning files to their readers.

    python -m tests.stress.fuzz [--cases N] [--first SEED] [--output FILE]

Each must be read, or refused with a message of ours, within a cap on time and memory. A case depends only on
its seed, so `--first SEED --cases 1` repeats it.
"""

import argparse
import copy
import json
import math
import random
import re
import resource
import signal
import struct
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil
import safetensors.torch
import torch

from tests.support.compressed import FP8_STATIC, INT8_STATIC, quantization_config
from tests.support.float_formats import FP4_FORMATS, FP8_FORMATS, QUARK, FloatFormat, mx
from tests.support.formats import FORMATS, GPTQ, Format
from tests.support.plans import experts_info, linear_info, scheme_for
from vllm_w4a8.checkpoints.checkpoint import Checkpoint
from vllm_w4a8.checkpoints.config_files import declared_config
from vllm_w4a8.checkpoints.headers import read_headers
from vllm_w4a8.errors import NAME
from vllm_w4a8.kernels.tuning import files as tuning_files

from .records import exit_with, write_record

MOST_SECONDS, MOST_MIB, LONGEST_MESSAGE = 10, 512, 4000

_LAYER = "model.layers.0"
_ATTENTION = tuple(f"{_LAYER}.self_attn.{part}_proj" for part in "qkv")
_EXPERTS = tuple(f"{_LAYER}.mlp.experts.{n}.{part}_proj" for n in range(2) for part in ("gate", "up", "down"))
_LAYERS = linear_info(*_ATTENTION), experts_info(f"{_LAYER}.mlp.experts", 2)

_GPT_OSS = FloatFormat(
    dict(quant_method="mxfp4", modules_to_not_convert=["lm_head"]),
    lambda r: dict(weight_blocks=r.packed.unflatten(-1, (-1, 16)), weight_scales=r.exponents),
    mx,
)

_NUMBERS = (0, 1, -1, 2, 3, 4, 8, 16, 32, 48, 128, 10**6, 2**31, 2**40, 2**63, 2**64, 10**400)
_PATTERNS = (r"(?:(?:.?){99}){99}\d\d$", "((a{999}){999}){999}", "(?R)", "(" * 999, "[" * 9999, "*" * 999)
_PATTERNS += ("(" * 30 + "a" + ")+" * 30, "(?x)(a{9 999}){9 999}", r"\p{", ".*", "(?!.*mlp).*", "\ud800")
_WORDS = ("", "Linear", "x" * 10**5, "../outside", "/outside", "a\0b", ".", "model.safetensors", "lm_head")
_WORDS += (
    "FP8",
    "NVFP4",
    "MIXED_PRECISION",
    "gptq_v2",
    "group",
    "channel",
    "block",
    "float",
    "int-quantized",
)
_WORDS += ("gptq", "awq", "auto-round", "fp8", "w4afp8", "modelopt", "compressed-tensors", "hopper", "triton")
_WORDS += ("mxfp4", "quark", "fp4", "e8m0", "per_group", "nvfp4-pack-quantized", "0.13.0")
_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I32": 4, "I64": 8, "I8": 1, "U8": 1, "F8_E4M3": 1, "F8_E8M0": 1}
_NAME_PARTS = (
    "experts",
    "0",
    "7",
    "9" * 40,
    "w1",
    "w13",
    "gate_up_proj",
    "gate",
    "layer",
    "mtp",
    "",
    "x" * 999,
)
_NAME_PARTS += ("weight", "bias", "input_scale", "qweight", "g_idx", "weight_packed", "gate_up_proj_scale")
_NAME_PARTS += ("scale", "weight_scale_2", "weight_scale_inv", "down_proj_blocks", "down_proj_bias")

Header = dict[str, dict[str, Any]]


def _header(form: Format | None, stacked: bool) -> Header:
    tensors = {f"{_LAYER}.mlp.gate.weight": torch.zeros(2, 128), "model.norm.weight": torch.zeros(128)}
    for name in (*_ATTENTION, *_EXPERTS):
        weight = torch.randn(128, 128)
        found = form.store(name, form.round(name, weight)) if form else {f"{name}.weight": weight}
        for key, tensor in found.items():
            if stacked and "experts" in key:
                key, tensor = re.sub(r"experts\.\d", "experts", key), torch.stack([tensor] * 2)
            tensors[key] = tensor
    raw = safetensors.torch.save(tensors)
    return json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])


def _checkpoints() -> Iterator[tuple[dict[str, Any] | None, Header]]:
    """Sound ones, which between them have every field that a reader looks at."""
    mixed = quantization_config(inputs=INT8_STATIC, targets=["re:.*mlp.*"]) | dict(kv_cache_scheme=FP8_STATIC)
    mixed["config_groups"]["rest"] = dict(targets=["Linear"], weights=FP8_STATIC, format="float-quantized")
    layers = {f"{_LAYER}.mlp.experts": dict(quant_algo="W4A8_AWQ"), _ATTENTION[0]: dict(quant_algo="NVFP4")}
    rules = {"-:.*visual.*": {}, "+:.*attn.*": dict(bits=8)}
    fp8 = dict(quant_method="fp8", weight_block_size=[128, 128], ignored_layers=["lm_head"])
    in_blocks = dict(dtype="fp8_e4m3", qscheme="per_block", block_size=[128, 128])
    richer = {
        "gptq": GPTQ
        | dict(dynamic=rules, modules_to_not_convert=["visual"], pack_dtype="int32", format="gptq"),
        "auto-round": FORMATS["auto-round"].config
        | dict(extra_config={".*attn.*": dict(bits=8)}, packing_format="auto_round", data_type="int"),
        "compressed": mixed | dict(sparsity_config={"format": "dense"}, transform_config={}),
        "modelopt": dict(quantization=dict(quant_algo="MIXED_PRECISION", quantized_layers=layers)),
        "w4afp8": fp8,
        "quark": QUARK
        | dict(layer_quant_config={"*attn*": dict(weight=in_blocks)}, algo_config=[dict(name="awq")]),
        "compressed-mxfp4": FP4_FORMATS["compressed-mxfp4"].config | dict(version="0.14.0"),
    }
    for stacked in False, True:
        yield None, _header(None, stacked)
        for name, form in (FORMATS | FP4_FORMATS | FP8_FORMATS | {"gpt-oss": _GPT_OSS}).items():
            header = _header(form, stacked)
            yield from ((config, header) for config in (form.config, richer.get(name)) if config)


def _text(draw: random.Random) -> str:
    if draw.random() < 0.2:
        return draw.choice(("", "re:", "-:", "+:")) + draw.choice(_PATTERNS)
    return draw.choice(_WORDS)


def _value(draw: random.Random) -> Any:
    odd = (None, True, False, 0.5, math.nan, math.inf, [], {}, [[]], [_text(draw)], {_text(draw): {}})
    return draw.choice((draw.choice(_NUMBERS), _text(draw), draw.choice(odd)))


def _mutated(draw: random.Random, tree: Any) -> Any:
    """A copy in which one value, at any depth, is replaced, dropped, renamed or repeated."""
    if not isinstance(tree, dict | list) or not tree or draw.random() < 0.05:
        return _value(draw)
    tree = copy.copy(tree)
    key, action = draw.choice(list(tree) if isinstance(tree, dict) else range(len(tree))), draw.random()
    if action < 0.1:
        del tree[key]
    elif action < 0.2 and isinstance(tree, dict):
        tree[_text(draw)] = tree[key] if action < 0.15 else tree.pop(key)
    elif action < 0.2:
        tree += tree * draw.choice((1, 300))
    else:
        tree[key] = _mutated(draw, tree[key])
    return tree


def _mutated_header(draw: random.Random, header: Header) -> Header:
    """One tensor, or its module's, gets another name, type or shape, which safetensors itself accepts."""
    if not header:
        return header
    header, name, action = dict(header), draw.choice(list(header)), draw.randrange(5)
    group = (
        [key for key in header if key.startswith(name.rpartition(".")[0])] if draw.random() < 0.4 else [name]
    )
    place, part, size = draw.randrange(7), draw.choice(_NAME_PARTS), draw.choice((0, *_NUMBERS[:-1]))
    for key in group:
        entry, parts = header.pop(key), key.split(".")
        shape = list(entry["shape"])
        if action == 0:
            parts[place : place + size % 2] = [part] * (place % 3 > 0)
        elif action == 1:
            entry = entry | {"dtype": draw.choice(list(_BYTES))}
        elif action == 2:
            shape[place % 3 : place % 3 + place % 2] = [size] * (place > 1)
        elif action == 3:
            shape = [size, *[place % 2] * (len(shape) - 1)]
        else:
            continue
        header[".".join(parts)] = entry | {"shape": shape}
    return header


def _write(draw: random.Random, path: Path, content: bytes, garble: bool, size: int = 0) -> None:
    if garble:
        place = draw.randrange(len(content))
        junk = draw.choice((draw.randbytes(draw.randint(1, 8)), b"[" * 10**5, b"\xff" * 8, b"9" * 5000, b""))
        content = content[:place] + junk + content[place + len(junk) :] * (draw.random() < 0.7)
    with path.open("wb") as file:
        file.write(content)
        file.truncate(max(min(size, 2**36), len(content)))  # the tensors' data is a hole in the file


def _write_shard(draw: random.Random, path: Path, header: Header, garble: bool) -> None:
    entries, end = {}, 0
    for name, entry in header.items():
        start, end = end, end + math.prod(entry["shape"]) * _BYTES[entry["dtype"]]
        entries[name] = entry | {"data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    _write(draw, path, struct.pack("<Q", len(text)) + text, garble, 8 + len(text) + end)


def _with_files(draw: random.Random, folder: Path, declared: Any, header: Header) -> None:
    model = dict(num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=1, num_experts=2)
    index = {"weight_map": dict.fromkeys(list(header)[:3], "model.safetensors")}
    parts = {"declared": declared, "model": model | {"text_config": model}, "index": index}
    for _ in range(draw.randint(1, 3)):
        if (part := draw.choice(("declared", "declared", "model", "index", *["header"] * 4))) == "header":
            header = _mutated_header(draw, header)
        else:
            parts[part] = _mutated(draw, parts[part])
    config = parts["model"]
    if isinstance(config, dict):
        config = config | {"quantization_config": parts["declared"]}
    for name, content in ("config.json", config), ("model.safetensors.index.json", parts["index"]):
        _write(draw, folder / name, json.dumps(content).encode(), draw.random() < 0.03)
    _write_shard(draw, folder / "model.safetensors", header, draw.random() < 0.05)
    checkpoint = Checkpoint(declared_config(str(folder), None), read_headers(str(folder)))
    for module in filter(checkpoint.scheme_of, checkpoint.modules):
        checkpoint.shape_of(module)
    _plan(checkpoint)


def _plan(checkpoint: Checkpoint) -> None:
    for info in _LAYERS:
        if scheme := scheme_for(checkpoint, info):
            scheme.describe()


def _without_headers(draw: random.Random, folder: Path, declared: Any, header: Header) -> None:
    """As with dummy weights, where the config's patterns decide."""
    config = _mutated(draw, declared or GPTQ)
    _plan(Checkpoint(config if isinstance(config, dict) else {}))


_SHIPPED = json.loads(tuning_files.SHIPPED.read_text())


def _tuning_file(draw: random.Random, folder: Path, declared: Any, header: Header) -> None:
    name, entries = draw.choice(list(_SHIPPED["layers"].items()))
    content = _mutated(draw, _SHIPPED | {"layers": {name: entries[:2]}})
    _write(draw, folder / "tuned.json", json.dumps(content).encode(), draw.random() < 0.1)
    tuning_files.read(folder / "tuned.json")


_TARGETS: tuple[Callable[..., None], ...] = (
    _with_files,
    _with_files,
    _with_files,
    _without_headers,
    _tuning_file,
)


class OutOfTime(BaseException):
    """No reader's `except` may take this for a fault in its input."""


def _out_of_time(*unused: Any) -> NoReturn:
    raise OutOfTime


def outcome(seed: int, folder: Path, checkpoints: list[Any]) -> tuple[str, str | None]:
    """What became of the case, and the traceback if that was not a clear refusal."""
    draw, target = random.Random(seed), _TARGETS[seed % len(_TARGETS)]
    name = target.__name__.strip("_")
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        target(draw, folder, *draw.choice(checkpoints))
    except (Exception, OutOfTime) as error:
        ours = str(error).startswith((NAME, "cannot use the tuning file", f"{folder} has no "))
        clear = isinstance(error, ValueError | FileNotFoundError) and ours and "MemoryError" not in str(error)
        if not clear or len(str(error)) > LONGEST_MESSAGE:
            return f"{name} failed", "".join(line[:300] for line in traceback.format_exception(error)[-3:])
        return f"{name} refused", None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return f"{name} read", None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--output", type=Path, default=Path("eval/results/fuzz.json"))
    arguments = parser.parse_args()
    checkpoints, counts, failures, slowest = list(_checkpoints()), Counter[str](), {}, 0.0
    before = psutil.Process().memory_info()
    resource.setrlimit(resource.RLIMIT_DATA, (before.data + MOST_MIB * 2**20,) * 2)
    signal.signal(signal.SIGPROF, _out_of_time)
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(arguments.first, arguments.first + arguments.cases):
            start = time.process_time()
            kind, failure = outcome(seed, Path(folder), checkpoints)
            slowest = max(slowest, time.process_time() - start)
            counts[kind] += 1
            if failure and len(failures) < 20 and failure not in failures.values():
                failures[seed] = failure
                print(f"seed {seed}:\n{failure}", flush=True)
    checks = {"every case is read or clearly refused, within the caps": not failures}
    write_record(
        arguments.output,
        "tests.stress.fuzz",
        checks,
        caps={"cpu_seconds": MOST_SECONDS, "added_mib": MOST_MIB},
        outcomes=dict(sorted(counts.items())),
        slowest_cpu_seconds=round(slowest, 1),
        failures=failures,
    )
    exit_with(checks)


if __name__ == "__main__":
    main()
