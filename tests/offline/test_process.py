"""A function in a process of its own."""

import os
import signal
import subprocess
import sys

import pytest

from vllm_w4a8.offline.process import in_new_process


def test_results_output_and_failures_come_back(capfd):
    assert in_new_process(os.getenv, "COLOUR", environment={"COLOUR": "red"}) == "red"
    in_new_process(print, "progress")
    assert capfd.readouterr() == ("", "progress\n")
    with pytest.raises(ValueError, match=r"^ZeroDivisionError: integer"):
        in_new_process(divmod, 1, 0)
    with pytest.raises(ValueError, match="ended with status 3, and no result"):
        in_new_process(os._exit, 3)


def test_it_ends_when_its_caller_is_killed():
    work = "import time; print('working', flush=True); time.sleep(600)"
    script = f"from vllm_w4a8.offline.process import in_new_process; in_new_process(exec, {work!r})"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as caller:
        assert caller.stderr.readline() == b"working\n"
        caller.send_signal(signal.SIGKILL)
        assert caller.communicate(timeout=120) == (None, b"")  # the pipe closes with its last holder
