"""Two checkpoints of one shape, in each form."""

import pytest
import torch

from tests.support.compressed import (
    edit_checkpoint,
    read_tensors,
)
from tests.support.models import write_model
from tests.support.reloading import (
    EXPERT,
    LAYER,
    SHAPE,
    static_pair,
)


@pytest.fixture(scope="session")
def floats(tmp_path_factory):
    pair = [write_model(tmp_path_factory.mktemp("float"), "qwen3_moe", seed=s, **SHAPE) for s in (0, 1)]
    unused = {f"model.layers.{index}.self_attn.o_proj.bias": None for index in range(2)}  # vLLM has none
    return [edit_checkpoint(checkpoint, checkpoint, unused) for checkpoint in pair]


@pytest.fixture(scope="session")
def packed(floats, tmp_path_factory):
    return static_pair(floats, tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="session")
def damaged(floats, tmp_path_factory):
    """The second checkpoint with NaN in a late tensor, and without its last layer."""
    tensors, name = read_tensors(floats[1]), f"{EXPERT}.weight"
    changes = {
        "nan": {name: tensors[name] * torch.nan},
        "half": dict.fromkeys(k for k in tensors if LAYER in k),
    }
    return {kind: edit_checkpoint(floats[1], tmp_path_factory.mktemp(kind), c) for kind, c in changes.items()}
