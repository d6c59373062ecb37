"""`attention_bits` for what a checkpoint left in floats, and `head_bits`."""

from dataclasses import replace

import pytest
import torch

from tests.conftest import ON_GPU
from tests.model_patches.test_architectures import write
from tests.support.compressed import edit_checkpoint, read_tensors
from tests.support.engine import prompt_logprobs
from tests.support.float_formats import EXPERTS, FP4_FORMATS
from tests.support.formats import FORMATS
from tests.support.models import write_model
from tests.support.plans import inspected
from tests.support.plugin import distance, load_model, model_of, w4a8_engine
from tests.support.twins import TOKENS, expected
from vllm_w4a8 import cpu
from vllm_w4a8.layers.head import byte_heads
from vllm_w4a8.report import report

BOTH = {"attention_bits": 8, "head_bits": 8}
DTYPE, BACKEND = ("bfloat16", "gemv and cutlass") if ON_GPU else ("float32", "reference")
BYTES = f"INT8 (per channel) x INT8 (per token) on {BACKEND}"
ONLY_EXPERTS = replace(FORMATS["awq"], targets=EXPERTS)


def serve(model, options):
    with w4a8_engine(model, options, dtype=DTYPE) as llm:
        return prompt_logprobs(llm, TOKENS), report(model_of(llm))


@pytest.mark.parametrize(
    "form", [ONLY_EXPERTS, FP4_FORMATS["modelopt-nvfp4"].of(EXPERTS)], ids=["int4", "fp4"]
)
def test_they_are_off_by_default_and_say_what_they_would_spare(tmp_path, form):
    model, twin = form.write(write(tmp_path / "float", "qwen2_moe"), tmp_path)
    plain, summary = serve(model, {})
    assert summary.layers["attention"] == summary.layers["shared experts"] == {"unquantized": 4}
    each_layer = 256 * (256 + 128 + 128 + 256) + 3 * 256 * 128
    assert summary.bytes_to_spare == {"attention_bits": 2 * each_layer, "head_bits": 512 * 256}
    assert '"head_bits": 8 would spare each step 0.00 GiB' in str(summary) and "head" not in summary.layers

    rounded, summary = serve(model, BOTH)
    assert summary.layers["attention"] == summary.layers["shared experts"] == {BYTES: 4}
    assert (summary.layers["head"], summary.norms_hoisted, summary.bytes_to_spare) == ({BYTES: 1}, 4, {})
    assert distance(plain, expected(twin)) < distance(rounded, expected(twin)) < 0.05
    options = '{"w4a8_moe": {"attention_bits": 8, "head_bits": 8}}'
    assert inspected(model, "--additional-config", options).summary == summary.layers


@pytest.mark.cpu_mode
@pytest.mark.parametrize("quantized", [False, True])
def test_linear_attention_is_rounded_on_request(tmp_path, quantized):
    fields = dict(layer_types=["linear_attention", "full_attention"], linear_num_value_heads=16)
    source = write(tmp_path / "float", "qwen3_5_moe_text", **fields)
    model = ONLY_EXPERTS.write(source, tmp_path)[0] if quantized else source
    with cpu.only_building():
        assert report(load_model(model)).layers["linear attention"] == {"unquantized": 2}
        loaded = load_model(model, {"attention_bits": 8})
    assert report(loaded).layers["linear attention"] == {BYTES: 2}
    tensors, x = read_tensors(source), torch.randn(5, 256)
    weight = torch.cat(
        [tensors[f"model.layers.0.linear_attn.in_proj_{part}.weight"] for part in ("qkv", "z")]
    )
    y = loaded.model.layers[0].linear_attn.in_proj_qkvz(x)[0]
    assert (y - x @ weight.float().T).norm() < 0.02 * y.norm()


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_follows_new_weights(tmp_path, tied):
    first, second = (
        write_model(tmp_path / str(seed), "qwen3", seed=seed, tie_word_embeddings=tied) for seed in (0, 1)
    )
    fresh, _ = serve(second, {"head_bits": 8})
    assert 0 < distance(fresh, serve(second, {})[0]) < 0.02
    with w4a8_engine(first, {"head_bits": 8}, dtype=DTYPE) as llm:
        assert distance(prompt_logprobs(llm, TOKENS), fresh) > 0.5
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        assert torch.equal(prompt_logprobs(llm, TOKENS), fresh)
        assert not any(head.stale for head in byte_heads(model_of(llm)))


def test_an_outlier_in_the_final_norm_gets_the_head_16_bit_inputs(tmp_path):
    source = write_model(tmp_path / "float", "qwen3")
    tensors = read_tensors(source)
    tensors["model.norm.weight"][7] *= 1024
    tensors["lm_head.weight"][:, 7] = 0
    model = edit_checkpoint(source, tmp_path / "model", tensors)
    logprobs, summary = serve(model, {"head_bits": 8})
    assert summary.layers["head"] == {f"INT8 (per channel) x 16 bits (as 3 terms) on {BACKEND}": 1}
    assert distance(logprobs, serve(model, {})[0]) < 0.02


@pytest.mark.cpu_mode
def test_an_option_that_finds_no_floats_is_refused(tmp_path):
    model, _ = FORMATS["awq"].write(write_model(tmp_path / "float", "qwen3"), tmp_path)
    with pytest.raises(ValueError, match="'attention_bits' would do nothing"):
        load_model(model, {"attention_bits": 8})
    with pytest.raises(ValueError, match="'head_bits' would do nothing"):
        load_model(model, {"head_bits": 8}, runner="pooling", convert="embed")
    with pytest.raises(ValueError, match="'head_bits' cannot be given with head_dtype"):
        load_model(model, {"head_bits": 8}, dtype="bfloat16", hf_overrides={"head_dtype": "float32"})
