"""vLLM's engine and its arguments, inside a command's own process."""

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..errors import NAME

if TYPE_CHECKING:
    from vllm import EngineArgs


def keep_in_process() -> None:
    """Call this before vLLM is imported. A command reads the model itself, and prints its own output."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


def engine_arguments(command: argparse.Namespace, fixed: Sequence[str] = ()) -> "EngineArgs":
    """Those of `vllm serve` that the command was given, under the flag."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog=f"vllm-w4a8 {command.command} MODEL"))
    given = [*command.engine_arguments, "--model", command.model, "--quantization", NAME, *fixed]
    return EngineArgs.from_cli_args(parser.parse_args(given))


@contextmanager
def shut_down_after(engine: Any) -> Iterator[None]:
    from vllm.distributed import cleanup_dist_env_and_memory

    try:
        yield
    finally:
        engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
