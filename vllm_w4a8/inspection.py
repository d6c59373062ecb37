"""Say whether a checkpoint will serve, what its layers will run and how much memory they take."""

import argparse
import json
from dataclasses import asdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a hub name; only configs and tensor headers are read")
    parser.add_argument("--tensor-parallel-size", type=int, default=1, metavar="N")
    parser.add_argument("--revision", help="of a hub model")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every layer")


def run(arguments: argparse.Namespace) -> None:
    """Exits with status 1 if the checkpoint will not serve."""
    from .checkpoints.forecast import forecast

    if arguments.tensor_parallel_size < 1:
        raise ValueError(f"--tensor-parallel-size must be at least 1, not {arguments.tensor_parallel_size}")
    result = forecast(arguments.model, arguments.tensor_parallel_size, arguments.revision)
    print(json.dumps(asdict(result), indent=1) if arguments.json else result)
    if not result.serves:
        raise SystemExit(1)
