"""Outlier channels under the defaults: each layer gets activations that are safe for it."""

import re

import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import process_weights_after_loading

from tests.support.compressed import (
    INT8_PER_TOKEN,
    edit_checkpoint,
    quantization_config,
    read_tensors,
    write_compressed,
)
from tests.support.engine import logprob_table, prompt_logprobs
from tests.support.formats import FORMATS
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plugin import distance, in_new_processes, layer_context, load_model, model_of, w4a8_engine
from tests.support.ranks import first_ranks_outcomes
from tests.support.reloading import reloadable
from tests.support.transfer import TRANSFER
from vllm_w4a8.checkpoints.names import Kind
from vllm_w4a8.engine.activations import check_activations_still_safe
from vllm_w4a8.engine.forecast import forecast
from vllm_w4a8.kernels.quant_types import FP8, INT8
from vllm_w4a8.layers.base import methods_of
from vllm_w4a8.layers.outliers import LIMITS, Outlier, Remedy
from vllm_w4a8.layers.target import Target
from vllm_w4a8.report import report

TOKENS = random_tokens(48)
INT8_OPTION = {"activations": "int8"}
CHANNEL = 7
SHARED = dict(
    num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128, shared_expert_intermediate_size=128
)

# The tensors that make a channel and those that read it, in a decoder layer, and the layers that it affects.
KINDS = {
    "attention norm": ("input_layernorm", r"self_attn\.[qkv]_proj", ["self_attn.qkv_proj"]),
    "values": (r"self_attn\.v_proj", r"self_attn\.o_proj", ["self_attn.o_proj"]),
    "MLP norm": ("post_attention_layernorm", r"mlp\.(gate|up)_proj", ["mlp.gate_up_proj"]),
    "intermediate": (r"mlp\.up_proj", r"mlp\.down_proj", ["mlp.down_proj"]),
    "Gemma's MLP norm": ("pre_feedforward_layernorm", r"mlp\.(gate|up)_proj", ["mlp.gate_up_proj"]),
    "MoE norm": (
        "post_attention_layernorm",
        r"mlp\.(.*(gate|up)_proj|gate|shared_expert_gate)",
        ["mlp.experts", "mlp.shared_expert.gate_up_proj"],
    ),
    "experts": (r"mlp\.experts\.\d\.up_proj", r"mlp\.experts\.\d\.down_proj", ["mlp.experts"]),
    "last expert": (r"mlp\.experts\.3\.up_proj", r"mlp\.experts\.3\.down_proj", ["mlp.experts"]),
    "shared expert": (
        r".*shared_expert\.up_proj",
        r".*shared_expert\.down_proj",
        ["mlp.shared_expert.down_proj"],
    ),
}
DENSE = ["attention norm", "values", "MLP norm", "intermediate"]
# A kind for each decoder layer. Qwen3's and Qwen2-MoE's norms are hoisted; Gemma's and StableLM's are not.
MODELS = {
    "qwen3": (DENSE, {}),
    "gemma2": (
        ["attention norm", "Gemma's MLP norm"],
        dict(head_dim=64, query_pre_attn_scalar=64, attn_logit_softcapping=None, tie_word_embeddings=True),
    ),
    "stablelm": (["attention norm", "MLP norm"], {}),
    "qwen2_moe": (["MoE norm", "experts", "shared expert"], SHARED),
}


def with_outliers(source, directory, kinds, factor=1024, offset=0):
    """The same function, with one channel `factor` times larger in each layer that has a kind."""
    tensors = {name: tensor.float() for name, tensor in read_tensors(source).items()}
    for number, kind in enumerate(kinds):
        makers, readers, _ = KINDS[kind] if kind else ("$", "$", None)
        for name, tensor in tensors.items():
            if re.fullmatch(rf"model\.layers\.{number}\.{makers}\.(weight|bias)", name):
                shift = offset if "norm" in name else 0
                tensor[CHANNEL] = (tensor[CHANNEL] + shift) * factor - shift
            elif re.fullmatch(rf"model\.layers\.{number}\.{readers}\.weight", name):
                tensor[:, [CHANNEL, CHANNEL + 64] if kind == "values" else CHANNEL] /= (
                    factor  # two heads share it
                )
    return edit_checkpoint(source, directory, tensors)


def write(folder, architecture, kinds=None, factor=1024, **fields):
    """A float checkpoint with outliers, its W4A16 form, and that one's float twin."""
    kinds, fields = kinds or MODELS[architecture][0], MODELS.get(architecture, ((), {}))[1] | fields
    source = write_model(folder / "source", architecture, num_hidden_layers=len(kinds), **fields)
    floats = with_outliers(source, folder / "floats", kinds, factor, offset=int(architecture == "gemma2"))
    twin = folder / "twin"
    return floats, write_compressed(floats, folder / "w4a16", quantization_config(), twin=twin), twin


def affected(kinds):
    return {f"model.layers.{n}.{layer}" for n, kind in enumerate(kinds) if kind for layer in KINDS[kind][2]}


def remedies(model):
    return {guard.layer: Remedy(guard.remedy) for guard in report(model).outliers}


def served(checkpoint, twin, options=None, **arguments):
    """The distance from the twin, and the layers' remedies."""
    with w4a8_engine(checkpoint, options, **arguments) as llm:
        logprobs, found = prompt_logprobs(llm, TOKENS), remedies(model_of(llm))
    return distance(logprobs, reference_logprobs(load_reference(twin), TOKENS)), found


def without_fp8(monkeypatch):
    monkeypatch.setattr(Target, "has", lambda target, element: element != FP8)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.cpu_mode
@pytest.mark.parametrize("architecture", ["qwen3", "qwen2_moe", slow("gemma2"), slow("stablelm")])
def test_a_w4a16_checkpoint_with_outliers_is_right_by_default(architecture, tmp_path):
    _, model, twin = write(tmp_path, architecture)
    (default, found), (control, obeyed) = served(model, twin), served(model, twin, INT8_OPTION)
    assert found == dict.fromkeys(affected(MODELS[architecture][0]), Remedy.FP8) and not obeyed
    limit = 0.3 if architecture == "gemma2" else 0.06  # its tied head makes the logits larger
    assert default < limit and control > 4 * limit


@pytest.mark.cpu_mode
@pytest.mark.slow
@pytest.mark.parametrize("kind", [*DENSE, *MODELS["qwen2_moe"][0]])
def test_each_kind_alone_breaks_int8_and_not_the_default(kind, tmp_path):
    _, model, twin = write(tmp_path, "qwen3" if kind in DENSE else "qwen2_moe", [kind] * 2)
    (default, found), (control, _) = served(model, twin), served(model, twin, INT8_OPTION)
    assert found.keys() == affected([kind] * 2)
    assert default < 0.05 and control > 0.1


@pytest.mark.cpu_mode
@pytest.mark.parametrize("architecture", ["qwen2_moe", slow("qwen3")])
def test_a_card_without_fp8_keeps_16_bits(architecture, tmp_path, monkeypatch):
    without_fp8(monkeypatch)
    _, model, twin = write(tmp_path, architecture)
    default, found = served(model, twin)
    assert found == dict.fromkeys(affected(MODELS[architecture][0]), Remedy.WIDE) and default < 0.03


@pytest.mark.cpu_mode
@pytest.mark.slow
def test_a_channel_beyond_fp8_keeps_16_bits_with_reordered_inputs_and_compiled(tmp_path):
    floats, _, _ = write(tmp_path, "qwen2_moe", factor=2**16)
    model, twin = FORMATS["compressed-act-order"].write(floats, tmp_path / "ordered")
    default, found = served(model, twin, compilation_config={"mode": 3})
    assert set(found.values()) == {Remedy.WIDE} and default < 0.03


@pytest.mark.cpu_mode
@pytest.mark.parametrize("architecture", ["qwen2_moe", slow("qwen3")])
def test_a_float_checkpoint_with_outliers_is_right_by_default(architecture, tmp_path):
    floats, _, _ = write(tmp_path, architecture)
    (default, found), (control, _) = served(floats, floats), served(floats, floats, INT8_OPTION)
    expected = dict.fromkeys(affected(MODELS[architecture][0]), Remedy.FP8)
    assert found == expected | (
        {"model.layers.1.mlp.experts": Remedy.RESCALED} if "moe" in architecture else {}
    )
    assert default < 0.2 and control > 0.3


def same_parameters(first, second):
    ours, theirs = dict(first.named_parameters()), dict(second.named_parameters())
    return ours.keys() == theirs.keys() and all(
        ours[name].float().equal(theirs[name].float()) for name in ours
    )


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Its first layer is ordinary."""
    folder = tmp_path_factory.mktemp("moe")
    return folder / "source", *write(folder, "qwen2_moe", [None, "MoE norm"])[:2]


@pytest.mark.cpu_mode
def test_each_layer_is_bit_for_bit_what_the_option_for_its_type_gives(moe):
    default, int8, fp8 = (load_model(moe[2], o) for o in ({}, INT8_OPTION, {"activations": "fp8"}))
    assert same_parameters(default.model.layers[0], int8.model.layers[0])
    assert same_parameters(
        default.model.layers[1].mlp.experts.routed_experts, fp8.model.layers[1].mlp.experts.routed_experts
    )
    facts = [{m.info.name: m.traced_facts() for m in methods_of(model)} for model in (default, int8)]
    assert {name for name in facts[0] if facts[0][name] != facts[1][name]} == affected([None, "MoE norm"])
    summary = report(default)
    assert summary.norms_hoisted == 4
    assert re.search(
        r"FP8 activations for model.layers.1.mlp.experts: model.layers.1.post_attention_layernorm makes a "
        r"channel [\d,]+ times the median",
        str(summary),
    )


@pytest.mark.cpu_mode
def test_declared_activations_are_obeyed(moe, tmp_path):
    model = load_model(write_compressed(moe[1], tmp_path, quantization_config(inputs=INT8_PER_TOKEN)))
    assert not remedies(model) and all(m.scheme.activation.element != FP8 for m in methods_of(model))


def test_one_mild_expert_among_many_leaves_int8_and_one_severe_expert_does_not():
    def weighted(experts, ratio):
        sizes = torch.ones(128, 64)
        sizes[:experts, CHANNEL] = ratio
        return Outlier.among(sizes, "experts").weighted

    assert weighted(1, 50) < LIMITS[INT8] < min(weighted(1, 100), weighted(64, 50))


@pytest.mark.cpu_mode
def test_rows_that_stay_in_floats_are_measured_too(tmp_path):
    floats, _, _ = write(tmp_path, "llama", ["values", "intermediate"])
    model = write_compressed(
        floats, tmp_path / "part", quantization_config(), skip="[qkv]_proj|gate_proj|up_proj"
    )
    assert remedies(load_model(model)).keys() == affected(["values", "intermediate"])


@pytest.mark.cpu_mode
def test_a_block_whose_norms_come_last_counts_for_the_next_one(tmp_path):
    source = write_model(tmp_path / "source", "olmo2", num_hidden_layers=3)
    name = "model.layers.0.post_feedforward_layernorm.weight"
    weight = read_tensors(source)[name]
    weight[CHANNEL] *= 1024
    found = remedies(load_model(edit_checkpoint(source, tmp_path / "edited", {name: weight})))
    assert "model.layers.1.self_attn.qkv_proj" in found and not any(".2." in layer for layer in found)


LATENT = dict(q_lora_rank=128, kv_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=32, v_head_dim=64)
LATENT |= dict(num_key_value_heads=4, first_k_dense_replace=2)


@pytest.mark.cpu_mode
@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "fields", "tensor", "expected"),
    [
        ("gpt2", {}, "h.1.ln_2.bias", ["h.1.mlp.c_fc"]),
        ("gpt_neox", {}, "1.mlp.dense_h_to_4h.weight", ["1.mlp.dense_4h_to_h"]),
        ("deepseek_v3", LATENT, "1.self_attn.q_a_layernorm.weight", ["1.self_attn.q_b_proj"]),
        ("deepseek_v3", LATENT, "1.self_attn.kv_a_layernorm.weight", []),
        ("qwen3", {}, "1.self_attn.k_norm.weight", []),
        ("qwen3", {}, "1.self_attn.k_proj.weight", []),
    ],
)
def test_only_the_readers_of_a_tensor_change(architecture, fields, tensor, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    source = write_model(tmp_path / "source", architecture, **fields)
    ((name, values),) = ((key, value) for key, value in read_tensors(source).items() if key.endswith(tensor))
    values[CHANNEL] *= 4096
    found = remedies(load_model(edit_checkpoint(source, tmp_path / "edited", {name: values})))
    assert len(found) == len(expected) and all(map(str.endswith, found, expected))


@pytest.mark.cpu_mode
def test_a_reload_keeps_the_types_and_is_refused_if_they_are_no_longer_safe(moe, tmp_path):
    source, floats, _ = moe
    rescalable = with_outliers(source, tmp_path / "experts", ["experts", "MoE norm"])
    expected = load_model(rescalable)
    with reloadable(floats) as (model, reload):
        reload(rescalable)
        check_activations_still_safe(model)
        assert same_parameters(model, expected)
        with pytest.raises(ValueError, match=r'INT8 activations of model.layers.0.self_attn.o_proj.*"fp8"'):
            reload(with_outliers(source, tmp_path / "values", ["values"]))
            check_activations_still_safe(model)


@pytest.mark.cpu_mode
def test_an_engine_that_waits_for_a_trainers_weights_takes_their_outliers(moe, tmp_path):
    source, floats, _ = moe
    trained = with_outliers(source, tmp_path / "values", ["values"])
    with reloadable(floats, load_format="dummy", **TRANSFER) as (model, reload):
        reload(read_tensors(trained))
    assert {method.scheme.activation.element for method in methods_of(model)} == {FP8}


@pytest.mark.cpu_mode
def test_a_forecast_states_its_assumption_and_starts_from_fp8_where_int8_is_slow(moe):
    def foreseen(capability, **options):
        given = dict(
            quantization="w4a8_moe", additional_config={"w4a8_moe": options}, skip_tokenizer_init=True
        )
        result = forecast(EngineArgs(str(moe[1]), **given), Target(capability, present=False))
        assumed = "no norm weight or row makes an outlier channel" in result.assumptions
        return set(re.findall(r"x (\w+)", " ".join(result.layers.values()))), assumed

    assert foreseen(100) == ({"INT8"}, True) and foreseen(103) == ({"FP8"}, True)
    assert foreseen(103, **INT8_OPTION) == ({"INT8"}, False)


@pytest.mark.cpu_mode
def test_experts_under_load_balancing_all_take_the_type_that_one_needs(moe):
    with layer_context(moe[2]) as config:
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        experts = [method for method in methods_of(model) if method.info.kind is Kind.EXPERTS]
        for method in experts:
            method.balanced = True  # --enable-eplb itself needs several GPUs
        loader.load_weights(model, config.model_config)
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    assert [method.scheme.activation.element for method in experts] == [FP8, FP8]


@pytest.mark.cpu_mode
@pytest.mark.slow
def test_ranks_agree_although_one_holds_the_outlier(tmp_path):
    kinds = ["last expert", "shared expert", "values"]
    _, model, _ = write(tmp_path, "qwen2_moe", kinds)
    cases = [(model, False), (model, True)]
    ranks = in_new_processes(first_ranks_outcomes, [(cases, tmp_path, rank, 2) for rank in range(2)])
    for first, second in zip(*(rank.result() for rank in ranks), strict=True):
        assert first["layers"] == second["layers"] and first["outliers"] == second["outliers"]
        assert {guard["layer"] for guard in first["outliers"]} == affected(kinds)


@pytest.mark.gpu
@pytest.mark.parametrize("remedy", [Remedy.FP8, Remedy.WIDE], ids=["fp8", "16-bit"])
def test_mixed_activations_are_right_in_cuda_graphs(remedy, tmp_path, monkeypatch):
    """The first layer's experts stay INT8. Decoding replays whole graphs, and the prompts piecewise ones."""
    if remedy is Remedy.WIDE:
        without_fp8(monkeypatch)
    elif not Target.here().has(FP8):
        pytest.skip("needs FP8")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    kinds = ["attention norm", "experts", "values"]
    _, model, twin = write(tmp_path, "qwen3_moe", kinds)
    prompts, graphs = (
        [random_tokens(12, seed) for seed in range(2)],
        {"mode": 3, "cudagraph_capture_sizes": [2, 32]},
    )
    with w4a8_engine(model, dtype="bfloat16", compilation_config=graphs, kv_cache_memory_bytes=2**30) as llm:
        assert remedies(model_of(llm)) == dict.fromkeys(affected(kinds), remedy)
        assert llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        params = SamplingParams(
            max_tokens=12, ignore_eos=True, prompt_logprobs=-1, logprobs=-1, detokenize=False, temperature=0
        )
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    reference = load_reference(twin)
    for prompt, output in zip(prompts, outputs, strict=True):
        table = logprob_table([*output.prompt_logprobs[1:], *output.outputs[0].logprobs])
        expected = reference_logprobs(reference, [*prompt, *output.outputs[0].token_ids])
        assert distance(table[:11], expected[:11]) < 0.15 and distance(table[11:], expected[11:]) < 0.15
