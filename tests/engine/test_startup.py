"""The summary, and what goes into vLLM's compile cache key."""

import pytest
import torch
from vllm.compilation.counter import compilation_counter

from tests.support.compressed import edit_checkpoint, quantization_config, read_tensors, write_compressed
from tests.support.engine import prompt_logprobs
from tests.support.formats import FORMATS
from tests.support.models import random_tokens, write_model
from tests.support.plugin import load_model, model_of, plugin_log, w4a8_engine
from vllm_w4a8 import __version__
from vllm_w4a8.report import report

pytestmark = pytest.mark.cpu_mode


def test_start_up_logs_one_summary(tmp_path):
    """25.8 million weights, of which 25.2 million are the experts': 0.048 GiB, and 0.013 packed."""
    with plugin_log() as log:
        load_model(write_model(tmp_path, "qwen3_moe", moe_intermediate_size=2048))
    assert log.getvalue().splitlines() == [
        f"w4a8_moe {__version__}",
        "  routed experts: INT4 (groups of 64) x INT8 (per token) on reference with fused top-k, 2 layers",
        "  attention: INT8 (per channel) x INT8 (per token) on reference, 4 layers",
        "  routers: unquantized, 2 layers",
        "  weights: 0.01 GiB packed, 0.05 GiB at 16 bits",
        '  "head_bits": 8 would spare each step 0.00 GiB of reads',
        "  routers hoisted: 2",
        "  norms hoisted: 4 of 4",
    ]


def test_the_report_weighs_the_model(tmp_path):
    model = write_model(tmp_path, "qwen3_moe")
    summary, tensors = report(load_model(model)), read_tensors(model)
    assert summary.bytes_unquantized == sum(tensor.nbytes for tensor in tensors.values())
    bits = {key: 4 if ".experts." in key else 8 if "_proj" in key else 16 for key in tensors}
    codes = sum(tensor.numel() * bits[key] // 8 for key, tensor in tensors.items())
    assert codes < summary.bytes_packed < 1.06 * codes


def key_of(loaded):
    return repr(next(m.vllm_config for m in loaded.modules() if hasattr(m, "vllm_config")).additional_config)


def compile_key(model, options=None):
    return repr(load_model(model, options).model.vllm_config.compile_factors())


def test_options_version_and_load_time_choices_are_in_the_compile_key(tmp_path):
    model = write_compressed(write_model(tmp_path / "float", "qwen3"), tmp_path / "m", quantization_config())
    key = compile_key(model)
    assert f"'version': '{__version__}'" in key
    assert compile_key(model) == key
    assert compile_key(model, {"hoist": False}) != key
    assert compile_key(model, {"activations": "fp8"}) != key

    # The same path and config, but scales too uneven to fold.
    name = "model.layers.0.mlp.down_proj.weight_scale"
    uneven = read_tensors(model)[name] * torch.tensor([1.0, 300.0])
    edited = edit_checkpoint(model, tmp_path / "edited", {name: uneven})
    (edited / "model.safetensors").replace(model / "model.safetensors")
    with plugin_log() as log:
        assert compile_key(model) != key
    assert "layers.0.mlp.down_proj keeps exact group scales" in log.getvalue()


def test_who_shares_a_norms_output_is_in_the_compile_key(tmp_path, monkeypatch):
    """Two checkpoints at one path, with the same summary."""
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    latent = dict(q_lora_rank=None, kv_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=32, v_head_dim=64)
    latent |= dict(num_hidden_layers=1, num_key_value_heads=4, first_k_dense_replace=1)
    model, _ = FORMATS["modelopt"].write(write_model(tmp_path / "float", "deepseek_v2", **latent), tmp_path)
    apart = load_model(model)
    query, key = (f"model.layers.0.self_attn.{x}.pre_quant_scale" for x in ("q_proj", "kv_a_proj_with_mqa"))
    edited = edit_checkpoint(model, tmp_path / "alike", {key: read_tensors(model)[query].clone()})
    (edited / "model.safetensors").replace(model / "model.safetensors")
    alike = load_model(model)
    assert report(apart) == report(alike) and key_of(apart) != key_of(alike)


def test_the_kernels_group_size_is_in_the_compile_key(tmp_path):
    """An activation order with uneven groups takes smaller ones, and the summary gives the stored size."""
    model, _ = FORMATS["gptq-act-order"].write(write_model(tmp_path / "float", "qwen3"), tmp_path)
    even, name = load_model(model), "model.layers.0.mlp.down_proj.g_idx"
    groups = read_tensors(model)[name].clone()
    groups[(groups == 0).nonzero()[:32]] = 1
    edited = edit_checkpoint(model, tmp_path / "uneven", {name: groups})
    (edited / "model.safetensors").replace(model / "model.safetensors")
    uneven = load_model(model)
    assert report(even).layers == report(uneven).layers and key_of(even) != key_of(uneven)


def test_a_flag_that_would_do_nothing_stops_start_up(tmp_path):
    model = write_model(tmp_path, "qwen3")
    with pytest.raises(ValueError, match="would do nothing for this model: its layers stay unquantized"):
        load_model(model, quantization_config={"ignore": ["*"]})


def test_a_model_from_the_compile_cache_still_hands_over(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    model, runs = write_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=1), []
    for from_cache in 0, 1:
        with (
            compilation_counter.expect(num_aot_artifacts_loaded=from_cache),
            w4a8_engine(model, compilation_config={"mode": 3}) as llm,
        ):
            runs.append(prompt_logprobs(llm, random_tokens(16)))
            summary = report(model_of(llm))
        assert summary.moe_hand_overs == summary.moe_calls > 0
    assert torch.equal(*runs)
