"""Models whose loaders in vLLM do more than pass each tensor on, against transformers."""

import json
import re
from dataclasses import replace
from functools import reduce

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import formats
from tests.support.compressed import edit_checkpoint, quantization_config, read_tensors, write_checkpoint
from tests.support.engine import prompt_logprobs
from tests.support.formats import FORMATS, Format
from tests.support.kernels import round_trip
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plans import inspected
from tests.support.plugin import distance, load_model, model_of, plugin_log, w4a8_engine
from vllm_w4a8 import cpu
from vllm_w4a8.report import report

pytestmark = pytest.mark.cpu_mode

TOKENS, EXPERTS = random_tokens(48), 4
SYMMETRIC = Format(quantization_config(), formats.compressed, {})
_STACK = re.compile(r"(.*experts)\.(gate_up_proj|down_proj)")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def rewrite(model, directory, tensors):
    return write_checkpoint(directory, json.loads((model / "config.json").read_text()), tensors)


def pieces_of(stack):
    return [[f"{stack[1]}.{expert}.{part}.weight" for part in _PARTS[stack[2]]] for expert in range(EXPERTS)]


def quantize(source, form, directory, transposed):
    """The checkpoint has its experts one by one, as quantizers save them. Its twin has them stacked again."""
    tensors = read_tensors(source)
    stacks = list(filter(None, map(_STACK.fullmatch, tensors)))
    for stack in stacks:
        for names, matrix in zip(pieces_of(stack), tensors.pop(stack[0]), strict=True):
            parts = (matrix.T if transposed else matrix).chunk(len(names))
            tensors |= {name: part.contiguous().clone() for name, part in zip(names, parts, strict=True)}
    model, twin = form.write(rewrite(source, directory / "apart", tensors), directory)
    tensors = read_tensors(twin)
    for stack in stacks:
        whole = torch.stack([torch.cat([tensors.pop(name) for name in names]) for names in pieces_of(stack)])
        tensors[stack[0]] = whole.mT.contiguous() if transposed else whole
    return model, rewrite(source, directory / "stacked", tensors)


def serve(model, twin, **options):
    """Checks the output and the forecast, and returns the summary's layers and the log."""
    with plugin_log() as log, w4a8_engine(model, options) as llm:
        logprobs, layers = prompt_logprobs(llm, TOKENS), report(model_of(llm)).layers
    assert distance(logprobs, reference_logprobs(load_reference(twin), TOKENS)) < 0.03
    if not options:
        assert inspected(model).summary == layers
    return layers, log.getvalue()


@pytest.fixture(scope="module")
def llama4(tmp_path_factory):
    sizes = dict(intermediate_size=128, intermediate_size_mlp=256, head_dim=64, attention_chunk_size=512)
    return write_model(tmp_path_factory.mktemp("llama4"), "llama4_text", num_local_experts=EXPERTS, **sizes)


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    sizes = dict(head_dim=64, global_head_dim=64, num_global_key_value_heads=2, attention_k_eq_v=True)
    sizes |= dict(enable_moe_block=True, num_experts=EXPERTS, top_k_experts=2, moe_intermediate_size=128)
    sizes |= dict(hidden_size_per_layer_input=0, vocab_size_per_layer_input=512)
    kinds = ["sliding_attention", "full_attention"]
    return write_model(tmp_path_factory.mktemp("gemma4"), "gemma4_text", layer_types=kinds, **sizes)


@pytest.mark.parametrize(
    ("form", "widened"), [(SYMMETRIC, 0), (FORMATS["compressed"], 2), (FORMATS["gptq-symmetric"], 2)]
)
def test_llama_4s_queries_and_keys_are_reordered_whole(llama4, tmp_path, form, widened):
    layers, log = serve(*quantize(llama4, form, tmp_path, transposed=True))
    assert layers["attention"].get("unquantized", 0) == log.count("as if it were floats") == widened


def test_llama_4s_float_experts_arrive_all_at_once(llama4, tmp_path):
    tensors = read_tensors(llama4)
    tensors |= {k: round_trip(t.mT).mT.contiguous() for k, t in tensors.items() if _STACK.fullmatch(k)}
    layers, _ = serve(llama4, rewrite(llama4, tmp_path, tensors), attention_bits=16)
    assert all(runs.startswith("INT4") for runs in layers["routed experts"])


def test_falcons_interleaved_heads_are_reordered_whole(tmp_path):
    source = write_model(tmp_path / "float", "falcon", new_decoder_architecture=True, num_kv_heads=2)
    form = replace(FORMATS["gptq"], targets=r"query_key_value$|dense\w*$")
    _, log = serve(*form.write(source, tmp_path))
    assert log.count("as if it were floats") == 2


def test_gemma_4_has_a_router_inside_a_module_and_a_layer_without_values(gemma4, tmp_path):
    """The config covers that layer's v_proj only because a module that does not exist is not listed."""
    floats = [key.removesuffix(".weight") for key in read_tensors(gemma4) if re.search("attn.*_proj", key)]
    form = replace(
        SYMMETRIC, config=quantization_config(ignore=floats), targets=r"(mlp|experts).*_proj$|\.proj$"
    )
    model, twin = quantize(gemma4, form, tmp_path, transposed=False)
    layers, _ = serve(model, twin)
    assert layers["attention"].keys() == {"unquantized"}
    assert all(runs.endswith("with fused top-k") for runs in layers["routed experts"])
    hoisted = {name.rpartition(".")[2] for name, is_hoisted in inspected(model).norms.items() if is_hoisted}
    assert hoisted == {"pre_feedforward_layernorm", "pre_feedforward_layernorm_2"}


def test_nan_is_found_in_a_tensor_of_any_name(gemma4, tmp_path):
    name = "model.layers.1.router.per_expert_scale"
    with pytest.raises(ValueError, match=f"{name}: it holds NaN"):
        load_model(edit_checkpoint(gemma4, tmp_path, {name: torch.full((EXPERTS,), torch.nan)}))


def mapped(model, directory, rename, **fields):
    config = json.loads((model / "config.json").read_text()) | fields
    return write_checkpoint(directory, config, {rename(name): t for name, t in read_tensors(model).items()})


def test_a_bare_decoder_gets_the_load_checks_and_its_own_names(tmp_path):
    """No name starts with `model.`, the class has no head, and the config does not spare the float layer."""
    source = write_model(tmp_path / "float", "mistral", tie_word_embeddings=True, sliding_window=None)
    model, _ = replace(SYMMETRIC, targets=r"^(?!.*0\.mlp\.down).*_proj$").write(source, tmp_path)
    bare = mapped(
        model, tmp_path / "bare", lambda name: name.removeprefix("model."), architectures=["MistralModel"]
    )
    layers = report(load_model(bare)).layers
    assert layers["MLP"]["unquantized"] == 1 and layers == inspected(bare).summary
    with pytest.raises(ValueError, match=r"layers\.1\.input_layernorm\.weight"):
        load_model(edit_checkpoint(bare, tmp_path / "cut", {"layers.1.input_layernorm.weight": None}))
    headless = mapped(
        bare, tmp_path / "headless", str, architectures=["MistralForCausalLM"], tie_word_embeddings=False
    )
    assert inspected(headless).needs == {"runner": "pooling", "convert": "embed"}


def test_a_tower_keeps_its_floats_whatever_vllm_calls_it(tmp_path):
    text = dict(
        vocab_size=512, hidden_size=256, intermediate_size=256, num_hidden_layers=1, pad_token_id=None
    )
    text |= dict(num_attention_heads=4, num_key_value_heads=2, attention_bias=True)
    eye = dict(depth=1, hidden_size=64, intermediate_size=128, num_heads=2, out_hidden_size=256)
    config = AutoConfig.for_model("glm4v", text_config=text, vision_config=eye, tie_word_embeddings=False)
    AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(tmp_path / "float")
    model, _ = replace(SYMMETRIC, targets=r"language_model.*_proj$").write(tmp_path / "float", tmp_path)
    with cpu.only_building():
        layers = report(load_model(model)).layers
    assert layers["other linears"].keys() == {"unquantized"}
    assert all(runs.startswith("INT4") for kind in ("MLP", "attention") for runs in layers[kind])


def test_any_table_may_be_packed(tmp_path):
    sizes = dict(
        head_dim=64, global_head_dim=64, hidden_size_per_layer_input=64, vocab_size_per_layer_input=512
    )
    source = write_model(
        tmp_path / "float", "gemma4_text", layer_types=["sliding_attention", "full_attention"], **sizes
    )
    model, twin = replace(SYMMETRIC, targets=r"embed_tokens\w*$|mlp.*_proj$").write(source, tmp_path)
    table = load_model(model).model.embed_tokens_per_layer.weight
    assert torch.equal(table, read_tensors(twin)["model.embed_tokens_per_layer.weight"])


def test_stacks_reach_a_model_that_has_no_name_for_one_expert(tmp_path):
    sizes = dict(num_local_experts=EXPERTS, num_experts_per_tok=2, intermediate_size=128, mamba_n_heads=8)
    sizes |= dict(shared_intermediate_size=128, layer_types=["attention"] * 2, position_embedding_type="rope")
    source = write_model(tmp_path / "float", "granitemoehybrid", attention_multiplier=0.125, **sizes)
    stored, floats = read_tensors(source), read_tensors(source)
    for name in [name for name, tensor in stored.items() if tensor.ndim == 3]:
        experts = [SYMMETRIC.round(name, matrix) for matrix in stored.pop(name)]
        floats[name] = torch.stack([expert.floats() for expert in experts])
        for leaf in "weight_packed", "weight_scale":
            stored[name.replace("weight", leaf)] = torch.stack([formats.compressed(e)[leaf] for e in experts])
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": SYMMETRIC.config}
    layers, _ = serve(
        write_checkpoint(tmp_path / "model", config, stored), rewrite(source, tmp_path / "twin", floats)
    )
    assert all(runs.startswith("INT4") for runs in layers["routed experts"])


def test_a_routing_bias_that_is_stored_beside_the_experts_is_loaded(tmp_path):
    """vLLM's own loader leaves Laguna's at zero."""
    sizes = dict(num_experts=EXPERTS, num_experts_per_tok=2, moe_intermediate_size=128, head_dim=64)
    sizes |= dict(
        shared_expert_intermediate_size=128, mlp_layer_types=["dense", "sparse"], mlp_only_layers=[0]
    )
    sizes |= dict(
        layer_types=["full_attention"] * 2, num_attention_heads_per_layer=[4, 4], sliding_window=512
    )
    source = write_model(tmp_path / "float", "laguna", **sizes)
    assert read_tensors(source)["model.layers.1.mlp.experts.e_score_correction_bias"].abs().max() > 0.1
    serve(*replace(SYMMETRIC, targets=r"\.experts\.\d.*_proj$").write(source, tmp_path))


def test_mistrals_own_layout_is_foreseen(tmp_path):
    source = write_model(tmp_path / "float", "mistral", sliding_window=None)
    names = {
        "model.layers": "layers",
        "self_attn.": "attention.w",
        "_proj": "",
        "mlp.gate": "feed_forward.w1",
    }
    names |= {"mlp.down": "feed_forward.w2", "mlp.up": "feed_forward.w3", "input_layernorm": "attention_norm"}
    names |= {"post_attention_layernorm": "ffn_norm", "model.embed_tokens": "tok_embeddings"}
    names |= {"lm_head": "output", "model.norm": "norm"}
    params = dict(dim=256, n_layers=2, head_dim=64, hidden_dim=256, n_heads=4, n_kv_heads=2, norm_eps=1e-5)
    params |= dict(vocab_size=512, rope_theta=1e4, max_position_embeddings=512)
    (model := tmp_path / "native").mkdir()
    (model / "params.json").write_text(json.dumps(params))
    tensors = {
        reduce(lambda n, pair: n.replace(*pair), names.items(), k): t for k, t in read_tensors(source).items()
    }
    save_file(tensors, model / "consolidated.safetensors")
    assert inspected(model).summary == report(load_model(model)).layers != {}


def test_a_model_that_cannot_be_built_without_memory_goes_by_names(tmp_path):
    """BLOOM reads its ALiBi slopes as it is built."""
    form = replace(FORMATS["gptq"], targets=r"query_key_value$|dense\w*$")
    model, _ = form.write(write_model(tmp_path / "float", "bloom", tie_word_embeddings=True), tmp_path)
    with cpu.only_building(), plugin_log() as log:
        layers = report(load_model(model)).layers
    assert "matched with tensors by their names" in log.getvalue()
    assert layers["attention"]["unquantized"] == log.getvalue().count("as if it were floats") == 2
    assert inspected(model, "--capability", "9.0").serves is None


def test_a_packed_head_that_is_tied_is_passed_over(tmp_path):
    source = write_model(tmp_path / "float", "qwen3", tie_word_embeddings=True)
    table = read_tensors(source)["model.embed_tokens.weight"]
    edit_checkpoint(source, source, {}, {"lm_head.weight": table.clone()})
    model, _ = replace(FORMATS["gptq"], targets=r"_proj$|lm_head$").write(source, tmp_path)
    assert torch.equal(load_model(model).lm_head.weight, table.float())


def test_deepseeks_loader_gets_no_zero_biases_and_its_indexer_floats(tmp_path):
    sizes = dict(
        n_routed_experts=EXPERTS, num_experts_per_tok=2, moe_intermediate_size=128, n_group=1, topk_group=1
    )
    sizes |= dict(first_k_dense_replace=1, num_key_value_heads=4, q_lora_rank=64, topk_method="noaux_tc")
    source = write_model(tmp_path / "float", "glm_moe_dsa", scoring_func="sigmoid", **sizes)
    model, _ = replace(FORMATS["gptq"], targets=r"experts\.\d.*_proj$|indexer\.wk$").write(source, tmp_path)
    scales = {name: t for name, t in read_tensors(model).items() if ".experts." in name and "scales" in name}
    zeros = {name.replace("scales", "bias"): torch.zeros(t.shape[1]) for name, t in scales.items()}
    with cpu.only_building():
        layers = report(
            load_model(edit_checkpoint(model, tmp_path / "biased", {}, zeros), dtype="bfloat16")
        ).layers
    assert all(runs.startswith("INT4") for runs in layers["routed experts"])


@pytest.mark.parametrize("count", [1, 3])
def test_dummy_weights_may_be_for_another_size_than_the_files(tmp_path, count):
    model, _ = FORMATS["gptq"].write(write_model(tmp_path / "float", "qwen3"), tmp_path)
    sizes = dict(num_hidden_layers=count, layer_types=["full_attention"] * count)
    layers = report(load_model(model, load_format="dummy", hf_overrides=sizes)).layers
    assert [(runs[:4], n) for runs, n in layers["MLP"].items()] == [("INT4", 2 * count)]


def test_gpt_oss_in_floats_is_refused_by_name(tmp_path):
    model = write_model(tmp_path, "gpt_oss", num_local_experts=EXPERTS, num_experts_per_tok=2, head_dim=64)
    assert (
        "experts that vLLM's loader for this model copies straight into place"
        in inspected(model, "--capability", "9.0").problem
    )
