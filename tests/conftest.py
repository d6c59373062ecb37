"""Tests run on the GPU if there is one, and otherwise (or with `W4A8_CPU=1`) in CPU mode.

This file does not import vLLM: the kernel tests run without it.
"""

import gc
import os

if "PYTEST_XDIST_WORKER" in os.environ:  # PyTorch reads this as it is imported
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

ON_GPU = os.environ.get("W4A8_CPU") != "1" and torch.cuda.is_available()

if not ON_GPU:
    os.environ["W4A8_CPU"] = "1"
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
# Tests read the log. A command that runs in their process would otherwise silence it for good.
os.environ["VLLM_LOGGING_LEVEL"] = "INFO"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "cpu_mode: needs CPU mode; on a GPU machine, set W4A8_CPU=1")
    config.addinivalue_line("markers", "slow: takes minutes, or needs other tools; run with --slow")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("cpu_mode") and ON_GPU:
        pytest.skip("needs W4A8_CPU=1")


_freeze = gc.freeze


@pytest.fixture(scope="module", autouse=True)
def imports_are_not_garbage():
    """Each engine collects garbage many times, and a pass over all that is imported takes seconds.

    So that is frozen as it grows. vLLM would thaw it as an engine stops, and freeze each engine that starts.
    """
    gc.collect()
    _freeze()
    with pytest.MonkeyPatch.context() as patch:
        for name in "freeze", "unfreeze":
            patch.setattr(gc, name, lambda: None)
        yield
