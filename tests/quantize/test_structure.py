"""Models that have no row for the quantizer are taken, or refused, by their structure."""

from contextlib import nullcontext

import pytest
import torch
from tokenizers import Tokenizer, models

from tests.model_patches.test_architectures import ARCHITECTURES
from tests.planning.test_released import needs_0_36
from tests.quantize.test_models import PROMPT, logprobs, quantized_leaves, rounded_to_nearest
from tests.support.compressed import config_of, write_checkpoint
from tests.support.engine import prompt_logprobs
from tests.support.float_formats import GPT_OSS
from tests.support.models import load_reference
from tests.support.plugin import distance, load_model, model_of, w4a8_engine
from tests.support.quantizer import (
    float_model,
    run,
    tensors_of,
    text_tokens,
    windows_for,
    write_source,
)
from vllm_w4a8 import cpu
from vllm_w4a8.architectures import NAMINGS
from vllm_w4a8.quantize.model import Model
from vllm_w4a8.quantize.output import Workspace
from vllm_w4a8.quantize.source import Source
from vllm_w4a8.report import report

TAKEN = {
    name: ARCHITECTURES[name] for name in ("mistral", "glm4_moe", "minimax_m2", "qwen2_moe", "glm4_moe_lite")
}
TAKEN |= {
    "qwen2": {},
    "phi3": {},
    "starcoder2": {},
    "gemma3_text": dict(head_dim=64, tie_word_embeddings=True),
}
_GEMMA4 = dict(head_dim=64, global_head_dim=64, hidden_size_per_layer_input=0, vocab_size_per_layer_input=512)
_GEMMA4 |= dict(layer_types=["sliding_attention", "full_attention"], sliding_window=32)
_GEMMA4 |= dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=128)
_NEMOTRON = dict(layers_block_type=["full_attention", "moe"], moe_intermediate_size=128, head_dim=64)
_NEMOTRON |= dict(n_routed_experts=4, num_experts_per_tok=2, moe_shared_expert_intermediate_size=128)
_MAMBA = dict(layers_block_type=["linear_attention", "moe"], mamba_num_heads=8, chunk_size=32)
TAKEN |= {"gemma4_text": _GEMMA4, "nemotron_h": _NEMOTRON}


def last_norm(body):
    return body.norm if hasattr(body, "norm") else body.norm_f


def source_of(folder, architecture, **fields):
    model = write_source(folder, architecture, **fields)
    if architecture.startswith("qwen2"):  # transformers insists on byte-pair encoding for it
        letters = {chr(ord("a") + token - 3): token for token in range(3, 27)}
        Tokenizer(models.BPE(letters, [])).save(str(model / "tokenizer.json"))
        (folder / "text.txt").write_text("".join(chr(ord("a") + token - 3) for token in text_tokens(1000)))
    return model


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=[needs_0_36] * (name == "nemotron_h")) for name in TAKEN]
)
@torch.no_grad()
def test_it_is_streamed_rightly_beats_rounding_to_nearest_and_serves(tmp_path, monkeypatch, architecture):
    assert architecture not in NAMINGS
    source = source_of(tmp_path, architecture, **TAKEN[architecture])
    model, reference, ids = (
        Model(Source(str(source)), torch.device("cpu")),
        load_reference(source),
        torch.tensor([PROMPT]),
    )
    hidden = model.embed(ids)
    for index in range(2):
        model.load(index, hidden).advance()
    wanted = reference.model(ids).last_hidden_state[0]
    torch.testing.assert_close(last_norm(reference.model)(hidden), wanted, rtol=1e-3, atol=1e-3)

    run(source, out := tmp_path / "out")
    ours, expected = float_model(out), logprobs(reference)
    assert (
        0
        < distance(logprobs(ours), expected)
        < 0.85 * distance(logprobs(rounded_to_nearest(source, ours)), expected)
    )
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    # CPU mode would refuse Nemotron for its class, although this one has no Mamba layer.
    with cpu.only_building() if architecture == "nemotron_h" else nullcontext(), w4a8_engine(out) as llm:
        assert distance(prompt_logprobs(llm, PROMPT), logprobs(ours)) < 0.03
        layers = report(model_of(llm)).layers
    assert all(runs.startswith("INT4") for runs in layers.get("routed experts") or layers["MLP"])


@pytest.mark.cpu_mode
def test_an_embedder_has_no_head_and_no_prefix(tmp_path):
    source = write_source(tmp_path, "qwen3", tie_word_embeddings=True)
    tensors = {key.removeprefix("model."): tensor for key, tensor in tensors_of(source).items()}
    write_checkpoint(source, config_of(source) | {"architectures": ["Qwen3Model"]}, tensors)
    run(source, out := tmp_path / "out")
    assert quantized_leaves(out) == {f"mlp.{part}_proj" for part in ("gate", "up", "down")}
    assert [runs[:4] for runs in report(load_model(out, runner="pooling")).layers["MLP"]] == ["INT4"]


@pytest.mark.parametrize(
    ("architecture", "fields", "message"),
    [
        ("gpt2", {}, "has no tensor embed_tokens.weight"),
        ("gpt_oss", GPT_OSS, "scaled_dot_product_attention"),
        ("aria_text", dict(moe_num_experts=4), "not two stacks of experts"),
        ("gemma4_text", _GEMMA4 | dict(hidden_size_per_layer_input=16), "embeddings of their own"),
    ],
)
def test_another_structure_is_refused_by_its_cause(tmp_path, architecture, fields, message):
    with pytest.raises(ValueError, match=f"cannot take '{architecture}' models: .*{message}"):
        run(write_source(tmp_path, architecture, **fields), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("architecture", "fields"),
    [
        ("flex_olmo", dict(num_experts=4, num_experts_per_tok=2, num_key_value_heads=4)),
        ("nemotron_h", _NEMOTRON | dict(_MAMBA, moe_latent_size=128)),
    ],
)
@torch.no_grad()
def test_experts_that_are_not_simply_added_leave_the_checkpoint_s_states(
    tmp_path, monkeypatch, architecture, fields
):
    source, states = write_source(tmp_path, architecture, **fields), []
    monkeypatch.setattr(Workspace, "save_state", lambda self, hidden, layers: states.append(hidden.clone()))
    run(source, tmp_path / "out")
    windows = windows_for(source)
    bodies = float_model(tmp_path / "out").model, load_reference(source).model
    outputs = [body(windows, use_cache=False).last_hidden_state.flatten(0, 1) for body in bodies]
    for hidden, body, expected in zip(states[-1], bodies, outputs, strict=True):
        assert distance(last_norm(body)(hidden[:960]), expected) < 0.1 * distance(*outputs)


def test_smoothing_needs_a_row(tmp_path):
    with pytest.raises(ValueError, match=r"--static-inputs int8 .* not for 'mistral'"):
        run(write_source(tmp_path, "mistral"), tmp_path / "out", static_inputs="int8")


def test_too_little_data_lowers_the_count_of_windows(tmp_path):
    source = write_source(tmp_path, "llama")
    with pytest.warns(UserWarning, match="only 10 of 128 samples"):
        assert run(source, tmp_path / "out", samples=128)["settings"]["samples"] == 10
    with pytest.raises(ValueError, match="8 samples of 200 need 1,600"):
        run(source, tmp_path / "other", samples=128, length=200)
