"""vLLM's own `--quantization-config`."""

import pytest
import torch

from tests.support.compressed import read_tensors
from tests.support.formats import FORMATS
from tests.support.models import write_model
from tests.support.plugin import load_model, plugin_log
from vllm_w4a8.report import runs_of

pytestmark = pytest.mark.cpu_mode


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("float"), "qwen3_moe")


def test_the_ignored_layers_keep_their_floats(model):
    ignore = ["model.layers.0.mlp.experts", r"re:.*1\.self_attn\.[qkv]_proj", "*.0.self_attn.o_proj", "typo"]
    with plugin_log() as log:
        found = runs_of(load_model(model, quantization_config={"ignore": ignore}))
    floats = {name for name, (_, runs) in found.items() if runs == "unquantized" and "gate" not in name}
    assert floats == {
        f"model.layers.{n}" for n in ("0.mlp.experts", "1.self_attn.qkv_proj", "0.self_attn.o_proj")
    }
    assert log.getvalue().count("matches no layer") == log.getvalue().count("'typo'") == 1


def test_an_ignored_layer_of_a_packed_checkpoint_gets_its_floats(model, tmp_path):
    packed, twin = FORMATS["awq"].write(model, tmp_path)
    name = "model.layers.1.self_attn.o_proj.weight"
    loaded = load_model(packed, quantization_config={"ignore": ["*.o_proj"]})
    assert torch.equal(loaded.get_parameter(name), read_tensors(twin)[name])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ignore": ["*.q_proj"]}, r"ignores \S+q_proj but not \S+_proj"),
        ({"linear": "fp8_per_tensor"}, "does not support 'linear' in --quantization-config"),
        ({"targets": {"*": "fp8_per_tensor"}}, "does not support 'targets' in --quantization-config"),
    ],
)
def test_what_cannot_be_followed_is_named(model, given, message):
    with pytest.raises(ValueError, match=message):
        load_model(model, quantization_config=given)
