"""An engine's arguments, start and end, inside the caller's process."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from ..errors import NAME

if TYPE_CHECKING:
    from vllm import EngineArgs


def keep_in_process() -> None:
    """Call this before vLLM is imported. A command reads the model itself, and prints its own output."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


def engine_arguments(model: str, given: Sequence[str], stock: bool = False) -> "EngineArgs":
    """From arguments of `vllm serve`: under the flag, or for `stock` vLLM without it and its options."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise ValueError(message)

    parser = EngineArgs.add_cli_args(Parser())
    arguments = EngineArgs.from_cli_args(
        parser.parse_args([*given, "--model", model, "--quantization", NAME])
    )
    if stock:
        arguments.quantization = arguments.quantization_config = None
        arguments.additional_config.pop(NAME, None)
    return arguments


def device_name() -> str:
    from vllm.platforms import current_platform

    if not current_platform.device_type:
        raise ValueError("vLLM found no GPU. Set W4A8_CPU=1 to run on the CPU.")
    return current_platform.get_device_name()


@contextmanager
def shut_down_after(engine: Any) -> Iterator[None]:
    from vllm.distributed import cleanup_dist_env_and_memory

    try:
        yield
    finally:
        engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
