import pytest
import torch

from vllm_w4a8.kernels import replay


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_recorded():
    replay.forget()
