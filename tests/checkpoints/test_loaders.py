"""Models whose loaders in vLLM do more than pass each tensor on, against transformers."""

import json
import re
from dataclasses import replace

import pytest
import torch

from tests.support import formats
from tests.support.compressed import edit_checkpoint, quantization_config, read_tensors, write_checkpoint
from tests.support.engine import prompt_logprobs
from tests.support.formats import FORMATS, Format
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plugin import distance, load_model, model_of, plugin_log, w4a8_engine
from vllm_w4a8.checkpoints.forecast import forecast
from vllm_w4a8.checkpoints.unquantized import round_trip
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
        attention = {runs.split(" on ")[0]: count for runs, count in layers.get("attention", {}).items()}
        assert forecast(str(model)).summary.get("attention", {}) == attention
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
    layers, _ = serve(*quantize(gemma4, form, tmp_path, transposed=False))
    assert layers["attention"].keys() == {"unquantized"}


def test_nan_is_found_in_a_tensor_of_any_name(gemma4, tmp_path):
    name = "model.layers.1.router.per_expert_scale"
    with pytest.raises(ValueError, match=f"{name}: it holds NaN"):
        load_model(edit_checkpoint(gemma4, tmp_path, {name: torch.full((EXPERTS,), torch.nan)}))


def test_gpt_oss_is_refused_by_name(tmp_path):
    model = write_model(tmp_path, "gpt_oss", num_local_experts=EXPERTS, num_experts_per_tok=2, head_dim=64)
    assert "gpt-oss's experts" in forecast(str(model)).problem
