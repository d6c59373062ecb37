"""Speculative decoding with an unquantized draft."""

import json

import pytest
import torch
from vllm.compilation.backends import set_model_tag
from vllm.config import SpeculativeConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

from tests.support.compressed import edit_checkpoint, read_tensors, write_checkpoint
from tests.support.engine import generate
from tests.support.formats import FORMATS
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plugin import in_new_processes, model_context, model_of, w4a8_engine
from vllm_w4a8.report import report

PROMPTS = [random_tokens(length, seed=length) for length in (12, 20, 31, 9)]
NEW_TOKENS, HIDDEN = 48, 256
IN_GRAPHS = dict(dtype="bfloat16", compilation_config={"cudagraph_capture_sizes": [3, 12]})
MTP = dict(method="mtp", num_speculative_tokens=2)

_LAYER = dict(num_hidden_layers=1, first_k_dense_replace=0, n_routed_experts=4, num_experts_per_tok=2)
_LAYER |= dict(moe_intermediate_size=128, n_group=2, topk_group=1)
_LATENT = dict(kv_lora_rank=512, q_lora_rank=64, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
_LATENT |= dict(
    num_attention_heads=16, num_key_value_heads=16, topk_method="noaux_tc", scoring_func="sigmoid"
)
WITH_MTP = {"glm4_moe": _LAYER | dict(head_dim=64), "deepseek_v3": _LAYER | _LATENT}


def write_with_mtp(folder, architecture):
    """A one-layer model in INT4 with a BF16 draft layer that its config does not exempt, and its twin.

    The draft layer is the body's own in floats, and reads only the next token's embedding. So it predicts
    what the body will, but for rounding and the first token, which it never sees: attention is kept weak.
    """
    source = write_model(folder / "float", architecture, **WITH_MTP[architecture])
    tensors, embedding, output = read_tensors(source), "model.embed_tokens.weight", "self_attn.o_proj.weight"
    changes = {f"model.layers.0.{output}": tensors[f"model.layers.0.{output}"] / 10}
    changes[embedding] = torch.nn.functional.rms_norm(tensors[embedding], (HIDDEN,))
    model, twin = FORMATS["awq"].write(edit_checkpoint(source, source, changes), folder)

    floats = read_tensors(twin)
    draft = {key.removeprefix("model.layers.0."): t for key, t in floats.items() if ".layers.0." in key}
    draft |= {"enorm.weight": torch.ones(HIDDEN), "hnorm.weight": torch.ones(HIDDEN)}
    draft |= {
        "eh_proj.weight": torch.eye(HIDDEN, 2 * HIDDEN),
        "embed_tokens.weight": floats[embedding],
        "shared_head.norm.weight": floats["model.norm.weight"],
        "shared_head.head.weight": floats["lm_head.weight"],
    }
    tensors = read_tensors(model) | {f"model.layers.1.{key}": t.bfloat16() for key, t in draft.items()}
    fields = json.loads((model / "config.json").read_text()) | dict(num_nextn_predict_layers=1)
    return write_checkpoint(model, fields, tensors), twin


def schemes(model):
    return {runs for kind in report(model).layers.values() for runs in kind}


def load_draft(config, **speculation):
    """As vLLM's GPU runner does, once it has the target."""
    config.speculative_config = SpeculativeConfig(
        target_model_config=config.model_config, target_parallel_config=config.parallel_config, **speculation
    )
    with set_model_tag("eagle_head"):
        return get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)


@pytest.mark.cpu_mode
@pytest.mark.parametrize(("architecture", "named"), [("glm4_moe", False), ("deepseek_v3", True)])
def test_a_bf16_draft_layer_that_the_config_forgot_predicts_the_body(
    tmp_path, monkeypatch, architecture, named
):
    """CPU mode cannot speculate, but it can call the draft. vLLM does not pass the flag to a named one."""
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    model, _ = write_with_mtp(tmp_path, architecture)
    with w4a8_engine(model) as llm:
        assert "unquantized" not in report(model_of(llm)).layers["routed experts"]
        tokens = torch.tensor(generate(llm, PROMPTS, 16))
    with model_context(model) as config:
        draft, given = (
            load_draft(config, **MTP, model=str(model) if named else None),
            tokens[:, :-1].flatten(),
        )
        with set_forward_context(None, config, num_tokens=len(given)):
            hidden, _ = draft(given, torch.ones_like(given), torch.ones(len(given), HIDDEN))
        drafted = draft.compute_logits(hidden).argmax(-1)
    assert schemes(draft) == {"unquantized"}
    assert (drafted == tokens[:, 1:].flatten()).float().mean() > 0.75


@pytest.mark.cpu_mode
def test_a_draft_from_another_checkpoint_is_left_to_vllm(tmp_path):
    """An EAGLE head is built with its target's config. It has no embedding or head, and here a bias more."""
    target, _ = FORMATS["awq"].write(write_model(tmp_path / "float", "llama", num_hidden_layers=1), tmp_path)
    source = write_model(tmp_path / "head", "llama", num_hidden_layers=1, attention_bias=True)
    tensors = {key.removeprefix("model."): t for key, t in read_tensors(source).items() if ".layers." in key}
    del tensors["layers.0.input_layernorm.weight"]
    tensors["fc.weight"] = torch.eye(HIDDEN, 2 * HIDDEN)
    write_checkpoint(source, json.loads((source / "config.json").read_text()), tensors)
    with model_context(target) as config:
        get_model(vllm_config=config)
        draft = load_draft(config, method="eagle", model=str(source), num_speculative_tokens=2)
    assert schemes(draft) == {"unquantized"}
    assert torch.equal(
        draft.model.layers[0].self_attn.o_proj.bias, tensors["layers.0.self_attn.o_proj.bias"].float()
    )


def check_acceptance(folder, architecture):
    model, twin = write_with_mtp(folder, architecture)
    with w4a8_engine(model, speculative_config=dict(MTP), disable_log_stats=False, **IN_GRAPHS) as llm:
        continuations = generate(llm, PROMPTS, NEW_TOKENS)
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
        body = report(model_of(llm))
        draft = schemes(llm.llm_engine.model_executor.driver_worker.get_draft_model())
    accepted = counts["vllm:spec_decode_num_accepted_tokens"] / counts["vllm:spec_decode_num_draft_tokens"]
    # Rounding can tip a near tie, so each token is held against the float model's best after the same text.
    reference, shortfalls = load_reference(twin), []
    for prompt, tokens in zip(PROMPTS, continuations, strict=True):
        logprobs = reference_logprobs(reference, prompt + tokens)[-NEW_TOKENS:]
        shortfalls.append(logprobs.amax(-1) - logprobs[range(NEW_TOKENS), tokens])
    near_best = (torch.cat(shortfalls) < 0.1).float().mean().item()
    print(
        f"accepted {accepted:.3f} of the drafted tokens; {near_best:.3f} of the output is near the best",
        flush=True,
    )
    assert draft == {"unquantized"} and "unquantized" not in body.layers["routed experts"]
    assert body.norms_hoisted == 2 and body.moe_hand_overs == body.moe_calls > 0
    assert accepted > 0.7 and near_best > 0.95


@pytest.mark.gpu
def test_the_drafts_of_deepseeks_bf16_layer_are_accepted(tmp_path):
    check_acceptance(tmp_path, "deepseek_v3")


@pytest.mark.gpu
def test_the_drafts_of_glms_bf16_layer_are_accepted_in_batch_invariant_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    (done,) = in_new_processes(check_acceptance, [(tmp_path, "glm4_moe")])
    done.result()
