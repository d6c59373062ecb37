"""The flag selects the plugin, and nothing else does."""

import json

import pytest
import torch

from tests.support.compressed import quantization_config
from tests.support.engine import engine, prompt_logprobs
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plugin import counted_quantizations, engine_config, load_model, model_of, plugin_log

pytestmark = pytest.mark.cpu_mode


def declare(model, quantization):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return model


def test_without_the_flag_a_model_is_untouched(tmp_path):
    model, tokens = write_model(tmp_path, "qwen3_moe"), random_tokens(32)
    load_model(model)  # whatever the plugin leaves in a process is now there
    with engine(model, dtype="float32") as llm:
        with counted_quantizations() as counts:
            logprobs = prompt_logprobs(llm, tokens)
        assert llm.llm_engine.vllm_config.additional_config == {}
        assert [name for part in model_of(llm).modules() for name in vars(part) if "w4a8" in name] == []
    assert not counts
    expected = reference_logprobs(load_reference(model), tokens)
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)


def test_a_quantized_checkpoint_is_claimed_only_with_the_flag(tmp_path):
    model = declare(write_model(tmp_path, "qwen3"), quantization_config())
    assert engine_config(model).quant_config.get_name() == "w4a8_moe"
    assert engine_config(model, quantization=None).quant_config.get_name() == "compressed-tensors"


def test_another_format_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="cannot read a checkpoint with quant_method 'bitsandbytes'"):
        engine_config(declare(write_model(tmp_path, "qwen3"), {"quant_method": "bitsandbytes"}))


def test_options_without_the_flag_get_a_warning(tmp_path):
    with plugin_log() as log:
        load_model(write_model(tmp_path, "qwen3"), {"hoist": False}, quantization=None)
    assert "its options do nothing without --quantization w4a8_moe" in log.getvalue()


def test_a_bad_option_stops_the_load(tmp_path):
    with pytest.raises(ValueError, match="unknown option 'hoisting'"):
        load_model(write_model(tmp_path, "qwen3"), {"hoisting": False})
