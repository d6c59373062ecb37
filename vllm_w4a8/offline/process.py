"""Calls a function in a process of its own, so that each engine finds the card empty and leaves it so.

`multiprocessing` would run the caller's script again, unless that guards its top level.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from .engine import keep_in_process

T = TypeVar("T")
_MAIN = f"from {__name__} import _serve; _serve()"


def in_new_process(function: Callable[..., T], *arguments: Any, environment: Mapping[str, str] = {}) -> T:
    """Its result. What it prints goes to standard error, and its failure is a `ValueError` here."""
    command, pipe = [sys.executable, "-P", "-c", _MAIN], subprocess.PIPE
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **environment}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables) as child:
        assert child.stdin and child.stdout
        pickle.dump(partial(function, *arguments), child.stdin)
        child.stdin.flush()
        try:
            result, failure = pickle.load(child.stdout)
        except EOFError:
            raise ValueError(
                f"the engine's process ended with status {child.wait()}, and no result"
            ) from None
    if failure:
        raise ValueError(failure)
    return result


def _serve() -> None:
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs there
    keep_in_process()
    call = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_caller, daemon=True).start()
    outcome: tuple[Any, str | None]
    try:
        outcome = call(), None
    except Exception as error:
        kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
        outcome = None, " ".join(f"{kind}{error}".split())
    sys.stdout.flush()
    pickle.dump(outcome, results)
    results.close()


def _end_with_caller() -> None:
    """The pipe closes when the caller has its result, and also when it is killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
