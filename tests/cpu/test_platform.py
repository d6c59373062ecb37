"""The switch, CPU mode's defaults, and what it refuses."""

import os

import pytest
import torch

from tests.support.engine import engine, generate
from tests.support.models import random_tokens, write_model
from vllm_w4a8 import cpu


@pytest.mark.parametrize("value", ["", "0"])
def test_inert_unless_asked_for(monkeypatch, value):
    monkeypatch.setenv("W4A8_CPU", value)
    before = dict(os.environ)
    assert cpu.platform() is None
    assert dict(os.environ) == before


@pytest.mark.cpu_mode
def test_a_long_context_is_cut_to_fit_the_default_cache(tmp_path):
    model = write_model(tmp_path, "qwen3", max_position_embeddings=2**20)
    with engine(model, dtype="float32", max_model_len=None, kv_cache_memory_bytes=None) as llm:
        # 1 GiB holds 2**19 tokens of two layers, with 128 floats of key and of value in each.
        assert 2**19 - 256 <= llm.model_config.max_model_len <= 2**19
        assert len(generate(llm, [random_tokens(5)])[0]) == 8


@pytest.mark.cpu_mode
def test_a_cpu_with_amx_runs_the_same_ops(tmp_path, monkeypatch):
    """vLLM has compiled kernels for such a CPU, but not in the CUDA wheel."""
    model, answers = write_model(tmp_path, "qwen3_moe"), []
    for present in False, True:
        for feature in "amx_tile", "amx_fp16", "avx512_bf16":
            monkeypatch.setattr(torch.cpu, f"_is_{feature}_supported", lambda present=present: present)
        with engine(model, dtype="bfloat16") as llm:
            answers.append(generate(llm, [random_tokens(5)]))
    assert answers[0] == answers[1]


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("options", "feature"),
    [({"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2"), ({"quantization": "fp8"}, "vLLM's 'fp8")],
)
def test_what_needs_compiled_kernels_is_refused_by_name(tmp_path, options, feature):
    model = write_model(tmp_path, "qwen3")
    with pytest.raises(NotImplementedError, match=f"does not support {feature}"), engine(model, **options):
        pass
