import pytest
import torch

from vllm_w4a8.kernels.runtime import launch_cache


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_recorded():
    launch_cache.forget()
