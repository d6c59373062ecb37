"""Quantize a model's weights to 4 bits with GPTQ, and write a compressed-tensors checkpoint."""

import argparse
from dataclasses import fields
from pathlib import Path

from ..quantize import quantize
from ..quantize.settings import CHATS, CHOICES, Settings

TAKES_ENGINE_ARGUMENTS = True

_HELP = {
    "weights": "the 4-bit type (default: %(default)s)",
    "group_size": "INT4 weights that share a scale (default: 64, or 32 if only that divides every row)",
    "layers": "bulk: routed experts, or a dense model's MLPs; all: also attention, shared experts and "
    "other MLPs (default: %(default)s)",
    "attention_bits": "for attention, and a MoE model's shared experts and dense MLPs (default: %(default)s)",
    "static_inputs": "calibrate per-tensor input scales of this type (default: per token, as it is served)",
    "samples": "calibration windows (default: %(default)s)",
    "length": "tokens in each (default: %(default)s)",
    "split": "of a data set (default: %(default)s)",
    "seed": "of the chats that the model writes (default: %(default)s)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a float or FP8 checkpoint: a folder or a hub name")
    parser.add_argument("out", help="the folder to create")
    parser.add_argument(
        "--calibration",
        metavar="FILE_OR_DATASET",
        help="a text, JSON, CSV or Parquet file, a folder of them, or a hub data set as NAME or NAME:CONFIG "
        "(default: chats that the model writes)",
    )
    for name, text in _HELP.items():
        default, choices = getattr(Settings, name), CHOICES.get(name)
        kind = type(choices[0] if choices else default)
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=kind, choices=choices, default=default, help=text
        )
    parser.add_argument("--symmetric", action="store_true", help="INT4 without zero points")
    parser.add_argument("--columns", nargs="+", default=(), metavar="NAME", help="to read from each row")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, or with W4A8_CPU=1 the CPU)")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the files that an earlier run wrote"
    )
    parser.epilog = "Without --calibration, add any arguments that the model needs in `vllm serve`."


def run(arguments: argparse.Namespace) -> None:
    arguments.columns = tuple(arguments.columns)
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in fields(Settings)})
    report = quantize(
        arguments.model,
        arguments.out,
        arguments.calibration,
        settings,
        device=arguments.device,
        overwrite=arguments.overwrite,
        engine_arguments=arguments.engine_arguments,
    )
    worst = max(report["modules"], key=lambda module: module["error"])
    print(f"Wrote {arguments.out}: {settings.weights} in groups of {report['settings']['group_size']}")
    if arguments.calibration is None:
        print(f"calibrated on the model's own chats, which are in {Path(arguments.out, CHATS)}")
    elif columns := report["columns_used"]:
        print(f"calibrated on the columns {', '.join(columns)}")
    print(f"largest relative squared error: {worst['error']:.4f}, in {worst['name']}")
    print(", ".join(f"{name.replace('_', ' ')}: {count}" for name, count in report["totals"].items()))
