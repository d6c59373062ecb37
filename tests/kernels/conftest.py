import pytest
import torch

from tests.support.kernels import ON_GPU
from tests.support.ptx import launching
from vllm_w4a8.kernels.runtime import launch_cache


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_recorded():
    launch_cache.forget()


@pytest.fixture(autouse=True)
def cuda_is_interpreted_without_a_gpu(monkeypatch):
    if not ON_GPU:
        launching.install(monkeypatch)
