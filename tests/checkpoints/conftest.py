"""The float model from which these tests write their checkpoints."""

import pytest

from tests.support.models import write_model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """One layer of experts, and one dense MLP."""
    return write_model(tmp_path_factory.mktemp("float"), "qwen3_moe", num_experts=4, mlp_only_layers=[1])
