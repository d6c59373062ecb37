"""The `vllm-w4a8` command."""

import argparse
from collections.abc import Sequence

from .. import __version__
from . import bench, check, compare, demo, inspect, quantize, tune

# Each module has a docstring, `add_arguments(parser)` and `run(arguments)`. It imports PyTorch and vLLM
# only when it runs, so that `--help` answers at once.
_COMMANDS = {
    "demo": demo,
    "inspect": inspect,
    "bench": bench,
    "check": check,
    "tune": tune,
    "quantize": quantize,
    "compare": compare,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="vllm-w4a8", description="Tools for the w4a8_moe plugin of vLLM.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments, others = parser.parse_known_args(argv)
    if others and not hasattr(_COMMANDS[arguments.command], "TAKES_ENGINE_ARGUMENTS"):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    arguments.engine_arguments = others
    try:
        _COMMANDS[arguments.command].run(arguments)
    except (OSError, ValueError, NotImplementedError) as error:  # bad input; anything else is a bug
        raise SystemExit(f"{parser.prog} {arguments.command}: {error}") from error
    except KeyboardInterrupt:
        raise SystemExit(130) from None
