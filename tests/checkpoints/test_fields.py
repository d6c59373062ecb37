"""Every field of a config is read, or harmless, or refused by its name."""

import copy
import json

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.transform import TransformArgs, TransformConfig, TransformScheme
from transformers import AutoRoundConfig, AwqConfig, FineGrainedFP8Config, GPTQConfig

from tests.support.compressed import FP8_STATIC, INT8_PER_TOKEN, quantization_config
from tests.support.formats import FORMATS, GPTQ
from vllm_w4a8.checkpoints.formats import format_of
from vllm_w4a8.kernels.quant_types import FP4, FP8, INT4
from vllm_w4a8.layers.select import stock_config

MODULE = "model.layers.0.mlp.experts.0.up_proj"
AWQ, AUTO_ROUND, MODELOPT = (FORMATS[name].config for name in ("awq", "auto-round", "modelopt"))
NVFP4 = dict(num_bits=4, type="float", group_size=16, dynamic=False)


def transforms(*locations):
    apply = [TransformArgs(targets=["Linear"], location=location) for location in locations]
    config = TransformConfig(config_groups={"R1": TransformScheme(type="hadamard", apply=apply, head_dim=64)})
    return dict(transform_config=config.model_dump(mode="json"))


# Each has every level of nesting that its format knows.
NESTED = {
    "compressed-tensors": quantization_config(inputs=INT8_PER_TOKEN)
    | dict(kv_cache_scheme=FP8_STATIC, sparsity_config=dict(format="dense"))
    | transforms("weight_input"),
    "gptq": GPTQ | dict(dynamic={"+:x": dict(bits=8)}),
    "awq": AWQ | dict(dynamic={"x": dict(group_size=32)}, export=dict(weight_format="real_quantized")),
    "auto-round": AUTO_ROUND | dict(extra_config=dict(x=dict(bits=8)), spinquant_config=dict(r1=False)),
    "modelopt": dict(
        quantization=dict(quant_algo="MIXED_PRECISION", quantized_layers=dict(x=dict(quant_algo="FP8"))),
        config_groups=dict(group_0=dict(weights=NVFP4, input_activations=dict(NVFP4))),
        kv_cache_scheme=dict(num_bits=8, type="float"),
    ),
    "fp8": dict(quant_method="fp8", export=dict(min_kv_scale=0.0)),
    "w4afp8": dict(quantization=dict(quant_algo="MIXED_PRECISION")),
}


def levels(value, key=None):
    """The configs in a config, but for those that only map names to others."""
    if isinstance(value, dict) and key not in (
        "config_groups",
        "dynamic",
        "extra_config",
        "quantized_layers",
    ):
        yield value
    if isinstance(value, dict | list):
        for inner_key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from levels(inner, inner_key)


@pytest.mark.parametrize("name", NESTED)
def test_an_unknown_field_is_refused_at_any_level_unless_it_is_empty(name):
    config = copy.deepcopy(NESTED[name])
    expected = format_of(config).scheme(MODULE).describe()
    for level in list(levels(config)):
        for value in (True, 0, "int", [1]):
            level["novel"] = value
            with pytest.raises(ValueError, match=r"unknown field 'novel' .* remove it"):
                format_of(config)
        for value in (None, False, "", [], {}):
            level["novel"] = value
            assert format_of(config).scheme(MODULE).describe() == expected
        del level["novel"]


def test_what_the_installed_writers_emit_is_known():
    group = preset_name_to_scheme("W4A8", ["Linear"])
    compressed = QuantizationConfig(config_groups=dict(group_0=group), format="pack-quantized")
    by_vllm = dict(total_num_heads=4, total_num_kv_heads=2, version="0.20.1")
    filled = dict(
        dataset="c4", model_seqlen=8, pad_token_id=0, max_input_length=8, block_name_to_quantize="x"
    )
    for config, element in (
        (compressed.model_dump(mode="json") | by_vllm, INT4),
        (GPTQConfig(4, **filled).to_dict(), INT4),
        (AwqConfig(**filled).to_dict(), INT4),
        (AutoRoundConfig().to_dict(), INT4),
        (FineGrainedFP8Config().to_dict(), FP8),
    ):
        assert format_of(json.loads(json.dumps(config))).scheme(MODULE).weight.element == element


TUNING = dict(autoround_version="0.16.1", iters=1000, nsamples=512, lr=0.001, provider="auto-round")


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        (GPTQ, dict(damp_percent=0.01, true_sequential=True, model_name_or_path="x", use_exllama=True)),
        (GPTQ, dict(method="gptq", format="gptq", pack_dtype="int32", lm_head=True, meta=dict(uri="x"))),
        (GPTQ, TUNING | dict(data_type="int", modules_in_block_to_quantize=[["x"]])),
        (AWQ, TUNING | dict(sym=False, to_quant_block_names="x", backend="autoawq", do_fuse=True)),
        (AWQ, dict(pack_dtype="int32", checkpoint_format="gemm", desc_act=False, zero_point=True)),
        (AUTO_ROUND, TUNING | dict(block_name_to_quantize="x", act_bits=16, act_data_type="float")),
        (AUTO_ROUND, dict(spinquant_config=dict(r1=True, r2=True, r4=False, online_r1_rotation=False))),
        (MODELOPT, dict(producer=dict(name="modelopt"), pre_quant_scale=True, quant_library="modelopt")),
        (quantization_config(), transforms("weight_input", "weight_output")),
        (dict(quant_method="w4afp8"), dict(fmt="e4m3", moe_activation_scheme="static", group_size=128)),
    ],
)
def test_a_harmless_field_changes_nothing(config, fields):
    assert format_of(config | fields).scheme(MODULE) == format_of(config).scheme(MODULE)


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        *((quantization_config(), transforms("weight_input", x)) for x in ("input", "output", "k_cache")),
        (AUTO_ROUND, dict(spinquant_config=dict(r1=True))),
        (AUTO_ROUND, dict(spinquant_config=dict(r1=False, r3=True))),
        (AUTO_ROUND, dict(spinquant_config=dict(online_r1_rotation=False, r4=True))),
    ],
)
def test_a_rotation_of_the_activations_is_refused(config, fields):
    with pytest.raises(ValueError, match="turns activations at run time"):
        format_of(config | fields)


@pytest.mark.parametrize(
    ("packing", "like"),
    [("auto", "gptq"), ("auto_round:gptq", "gptq"), ("auto_round", "gptq-v2"), ("auto_round:awq", "awq")],
)
def test_autorounds_packings_are_the_other_formats(packing, like):
    config = AUTO_ROUND | dict(packing_format=packing, sym=False, group_size=64)
    assert format_of(config).scheme(MODULE) == format_of(FORMATS[like].config).scheme(MODULE)


def test_gptqmodels_rules_apply_to_awq_too():
    form = format_of(AWQ | dict(dynamic={".*up_proj": dict(group_size=32), "-:.*attn": {}}))
    assert form.scheme(MODULE).weight.group.k == 32 and not form.covers("model.layers.0.self_attn.o_proj")


def test_quark_skips_modules_by_globs():
    form = format_of(AWQ | dict(pack_method="reorder", modules_to_not_convert=["*.experts.*"]))
    assert not form.covers(MODULE) and form.covers("model.layers.0.self_attn.o_proj")


def test_the_activations_that_gptq_tools_declare_are_read():
    def scheme(**fields):
        return format_of(GPTQ | fields).scheme(MODULE)

    assert scheme(activation=dict(mode="w4afp8")).activation.element.dtype == torch.float8_e4m3fn
    assert scheme().leaves_inputs_open and not scheme(act_bits=8).leaves_inputs_open
    assert "w4a_nvfp4" in scheme(activation=dict(mode="w4a_nvfp4")).input_fault
    assert "act_bits=4" in scheme(act_bits=4).input_fault


@pytest.mark.parametrize(
    ("scheme", "algorithm"), [("NVFP4", "NVFP4"), ("INT8", "INT8"), (dict(num_bits=8, type="float"), "FP8")]
)
def test_modelopts_cache_keeps_its_type(scheme, algorithm):
    cache = format_of(MODELOPT | dict(kv_cache_scheme=scheme)).kv_cache
    assert stock_config(cache).kv_cache_quant_method == algorithm


@pytest.mark.parametrize("algorithm", ["W4A16_NVFP4", "NVFP4"])
def test_modelopts_weight_only_nvfp4_stays_so_where_vllm_runs_it(algorithm):
    config = dict(quant_algo=algorithm, config_groups=dict(group_0=dict(weights=NVFP4, targets=["Linear"])))
    scheme = format_of(config).scheme(MODULE).stock
    assert (scheme.weight.element, scheme.activation) == (FP4, None)
    assert stock_config(scheme).quant_method == "W4A16_NVFP4"
