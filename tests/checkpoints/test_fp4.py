"""MXFP4 and NVFP4 in the real engine, against a float model of the weights that each checkpoint holds."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Mxfp4Config

from tests.conftest import ON_GPU
from tests.support import float_formats
from tests.support.compressed import config_of, edit_checkpoint, read_tensors, write_checkpoint
from tests.support.engine import decoded_logprobs, prompt_logprobs
from tests.support.float_formats import E4M3, FP4_FORMATS, GPT_OSS, QUARK, write_gpt_oss, write_stacks
from tests.support.models import reference_logprobs, write_model
from tests.support.plans import inspected
from tests.support.plugin import distance, load_model, model_of, w4a8_engine
from tests.support.reloading import differing, parameters, reloadable
from tests.support.twins import TOKENS, expected
from vllm_w4a8.checkpoints.formats import format_of
from vllm_w4a8.kernels.weights import fold_fp4
from vllm_w4a8.layers.select import stock_config
from vllm_w4a8.layers.target import Target
from vllm_w4a8.report import report

DTYPE, BACKEND = ("bfloat16", Target.here().backend("auto")) if ON_GPU else ("float32", "reference")
INT8, FP8 = (0.045, 0.09) if ON_GPU else (0.03, 0.08)  # what rounding the activations costs
EXPERT = "model.layers.0.mlp.experts.1.up_proj"


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """Its biases are as large as its products, and some of its gates reach the limit."""
    model = write_model(tmp_path_factory.mktemp("gpt-oss"), "gpt_oss", **GPT_OSS)
    tensors = {key: t for key, t in read_tensors(model).items() if ".experts." in key}
    gains = {"gate_up_proj": 3, "gate_up_proj_bias": 15, "down_proj": 0.2, "down_proj_bias": 5}
    return edit_checkpoint(
        model, model, {key: t * gains[key.rpartition(".")[2]] for key, t in tensors.items()}
    )


def serve(model, options=None, **arguments):
    with w4a8_engine(model, options, dtype=DTYPE, **arguments) as llm:
        return prompt_logprobs(llm, TOKENS), report(model_of(llm))


def with_config(model, folder, **changes):
    config = config_of(model)
    config["quantization_config"] |= changes
    return write_checkpoint(folder, config, read_tensors(model))


@pytest.mark.parametrize("name", FP4_FORMATS)
def test_the_engine_serves_the_stored_weights_and_no_misreading_of_them(source, tmp_path, name):
    form, kind = FP4_FORMATS[name], "NVFP4" if "nvfp4" in name else "MXFP4"
    model, twin = form.write(source, tmp_path)
    logprobs, summary = serve(model)
    assert distance(logprobs, expected(twin)) < INT8
    for fault in ("nibbles", "exponent", "inverse")[: 2 + (kind == "NVFP4")]:
        assert not distance(logprobs, expected(form.write(source, tmp_path / fault, fault)[1])) < 3 * INT8
    runs = f"{kind} x INT8 (per token) on {BACKEND}"
    assert [found.startswith(runs) for found in summary.layers["routed experts"]] == [True]
    if form.targets != float_formats.EXPERTS:
        assert (summary.layers["attention"], summary.layers["MLP"]) == ({runs: 4}, {runs: 2})
        assert summary.norms_hoisted == 4


@pytest.mark.parametrize("name", ["compressed-mxfp4", "modelopt-nvfp4"])
@pytest.mark.parametrize("options", [{"activations": "fp8"}, {"exact_scales": True}], ids=["fp8", "exact"])
def test_fp8_activations_and_exact_scales(source, tmp_path, name, options):
    model, twin = FP4_FORMATS[name].write(source, tmp_path)
    logprobs, summary = serve(model, options)
    (runs,) = summary.layers["routed experts"]
    assert ("(exact scales) x INT8" if "exact_scales" in options else "FP4 x FP8") in runs
    assert distance(logprobs, expected(twin)) < (FP8 if "activations" in options else INT8)


def test_gpt_oss_as_it_is_released(gpt_oss, tmp_path):
    """transformers decodes the same files. On a GPU the model is compiled, and decodes in CUDA graphs."""
    model, twin = write_gpt_oss(gpt_oss, tmp_path)
    decoded = AutoModelForCausalLM.from_pretrained(
        model, quantization_config=Mxfp4Config(dequantize=True)
    ).float()
    torch.testing.assert_close(reference_logprobs(decoded, TOKENS), expected(twin), atol=1e-4, rtol=0)
    graphs = dict(compilation_config={"mode": 3, "cudagraph_capture_sizes": [1, 48]}) if ON_GPU else {}
    with w4a8_engine(model, dtype=DTYPE, **graphs) as llm:
        logprobs, summary = decoded_logprobs(llm, [TOKENS], new_tokens=8)[0], report(model_of(llm))
    continued = reference_logprobs(decoded, [*TOKENS, *logprobs[-8:].argmax(-1).tolist()])
    assert distance(logprobs[:-8], continued[:-8]) < INT8 and distance(logprobs[-8:], continued[-8:]) < INT8
    for fault in "nibbles", "exponent":
        assert (
            distance(logprobs[:-8], expected(write_gpt_oss(gpt_oss, tmp_path / fault, fault)[1])) > 3 * INT8
        )
    (runs,) = summary.layers["routed experts"]
    assert runs.startswith(f"MXFP4 x INT8 (per token) on {BACKEND} with") and "own kernel" not in runs
    assert BACKEND == "triton" or runs.endswith("fused top-k")
    assert summary.norms_hoisted == 2 and summary.moe_hand_overs == summary.moe_calls > 0


@pytest.mark.cpu_mode
def test_gpt_oss_with_16_bit_activations(gpt_oss, tmp_path):
    """Its first layer is on the ignore list, and the experts of its second have a huge channel."""
    stack = "model.layers.1.mlp.experts"
    up = read_tensors(gpt_oss)[f"{stack}.gate_up_proj"]
    up[..., 11] *= 2**15
    source = edit_checkpoint(gpt_oss, tmp_path / "float", {f"{stack}.gate_up_proj": up})
    model, twin = write_gpt_oss(source, tmp_path)
    logprobs, summary = serve(model, quantization_config={"ignore": ["*.layers.0.*"]})
    assert {runs.partition(" on ")[0] for runs in summary.layers["routed experts"]} == {
        "unquantized",
        "MXFP4 (dequantized) x 16 bits",
    }
    assert distance(logprobs, expected(twin)) < 1e-3


@pytest.mark.cpu_mode
def test_gpt_oss_from_quark_or_modelopt(gpt_oss, tmp_path):
    released, _ = write_gpt_oss(gpt_oss, tmp_path / "released")
    quark, _ = write_stacks(
        gpt_oss, tmp_path, QUARK, lambda r: {".weight": r.packed, ".weight_scale": r.exponents}
    )
    biases = {key: t for key, t in read_tensors(quark).items() if key.endswith("proj_bias")}
    renamed = {key.replace("_bias", ".bias"): tensor for key, tensor in biases.items()}
    assert torch.equal(
        serve(edit_checkpoint(quark, quark, dict.fromkeys(biases), renamed))[0], serve(released)[0]
    )

    def k_first(r):
        return {"": r.packed.mT, "_weight_scale": r.scales.mT.to(E4M3), "_weight_scale_2": r.overall}

    model, twin = write_stacks(
        gpt_oss, tmp_path / "nv", FP4_FORMATS["modelopt-nvfp4"].config, k_first, size=16
    )
    assert distance(serve(model)[0], expected(twin)) < INT8


@pytest.mark.cpu_mode
def test_scales_too_uneven_for_int8_get_fp8(source, tmp_path):
    tensors = read_tensors(source)
    tensors[f"{EXPERT}.weight"][5, 32:] /= 256
    model, twin = FP4_FORMATS["quark"].write(edit_checkpoint(source, tmp_path / "float", tensors), tmp_path)
    logprobs, summary = serve(model)
    assert list(summary.layers["routed experts"]) == ["MXFP4 x FP8 (per token) on reference with fused top-k"]
    assert "FP8 activations for model.layers.0.mlp.experts: FP4 scales too uneven for INT8" in str(summary)
    assert distance(logprobs, expected(twin)) < FP8
    (runs,) = report(load_model(model, {"activations": "int8"})).layers["routed experts"]
    assert runs.startswith("MXFP4 (exact scales) x INT8")
    with (
        reloadable(FP4_FORMATS["quark"].write(source, tmp_path / "even")[0]) as (_, reload),
        pytest.raises(ValueError, match="too uneven to fold"),
    ):
        reload(model)


@pytest.mark.cpu_mode
def test_choosing_the_activations_measures_no_row_twice(gpt_oss, tmp_path, monkeypatch):
    model, _ = write_gpt_oss(gpt_oss, tmp_path)
    measure, rows = fold_fp4.row_errors, []

    def counted(*arguments):
        rows.append((errors := measure(*arguments)).numel())
        return errors

    monkeypatch.setattr(fold_fp4, "row_errors", counted)
    named = parameters(load_model(model, {"activations": "int8"}))
    once = sum(rows)
    assert differing(load_model(model), named) == []
    assert sum(rows) == 2 * once > 0


@pytest.mark.cpu_mode
@pytest.mark.parametrize("name", ["gpt-oss", "modelopt-nvfp4", "deepseek-v4"])
def test_a_reload_gives_what_a_start_gives(request, tmp_path, name):
    write = write_gpt_oss if name == "gpt-oss" else FP4_FORMATS[name].write
    floats = request.getfixturevalue("gpt_oss" if name == "gpt-oss" else "source")
    other = edit_checkpoint(
        floats, tmp_path / "other", {k: t.flip(-1) for k, t in read_tensors(floats).items()}
    )
    (first, _), (second, _) = write(floats, tmp_path / "first"), write(other, tmp_path / "second")
    wanted = parameters(load_model(second))
    for how in second, read_tensors(second):
        with reloadable(first) as (model, reload):
            assert differing(model, wanted)
            reload(how)
        assert differing(model, wanted) == []


@pytest.mark.cpu_mode
@pytest.mark.parametrize("name", ["gpt-oss", "modelopt-nvfp4"])
def test_a_card_with_fp4_tensor_cores_keeps_vllms_kernels(request, tmp_path, name):
    if name == "gpt-oss":
        (model, _), kind = write_gpt_oss(request.getfixturevalue("gpt_oss"), tmp_path), "MXFP4"
    else:
        (model, _), kind = FP4_FORMATS[name].write(request.getfixturevalue("source"), tmp_path), "NVFP4"

    def experts(capability, *arguments):
        found = inspected(model, "--capability", capability, *arguments)
        assert found.serves, found.problem
        return found.layers["model.layers.0.mlp.experts"]

    assert experts(9.0) == f"{kind} x INT8 (per token) on hopper with fused top-k"
    assert all("on vLLM's" in runs and "FP4 tensor cores" in runs for runs in (experts(10.0), experts(12.0)))
    assert experts(12.0, "--additional-config", '{"w4a8_moe": {"activations": "fp8"}}').startswith(
        f"{kind} x FP8"
    )


@pytest.mark.parametrize(
    ("config", "stock"),
    [
        (dict(quant_method="mxfp4"), "GptOssMxfp4Config"),
        (FP4_FORMATS["compressed-mxfp4"].config | dict(quant_method="mxfp4"), "CompressedTensorsConfig"),
        (FP4_FORMATS["compressed-nvfp4"].config, "CompressedTensorsConfig"),
        (FP4_FORMATS["modelopt-nvfp4"].config, "ModelOptNvFp4Config"),
        (FP4_FORMATS["ling"].config, "Fp8Config"),
        (QUARK, "QuarkConfig"),
    ],
)
def test_vllm_accepts_the_configs_for_such_a_card(config, stock):
    assert type(stock_config(format_of(config).scheme(EXPERT).stock)).__name__ == stock


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("name", "leaf", "value", "message"),
    [
        ("quark", "weight_scale", 255, "weight_scale: the scales hold NaN"),
        ("modelopt-nvfp4", "weight_scale", -1.0, "weight_scale: the scales hold NaN or a negative"),
        ("modelopt-nvfp4", "weight_scale_2", torch.inf, "weight_scale_2: it must be finite"),
        ("compressed-nvfp4", "weight_global_scale", 0.0, "weight_global_scale: it must be positive"),
        ("compressed-nvfp4", "weight_global_scale", None, f"lacks {EXPERT}.weight_global_scale"),
        ("deepseek-v4", "scale", None, f"lacks {EXPERT}.scale|lacks {EXPERT}.weight_scale"),
    ],
)
def test_a_bad_scale_is_named(source, tmp_path, name, leaf, value, message):
    model, _ = FP4_FORMATS[name].write(source, tmp_path)
    key = f"{EXPERT}.{leaf}"
    damaged = None if value is None else torch.full_like(read_tensors(model)[key], value)
    with pytest.raises(ValueError, match=message):
        load_model(edit_checkpoint(model, model, {key: damaged}))


@pytest.mark.parametrize(
    ("version", "sound"),
    [("0.13.0", False), ("0.13.1.a20260108", False), ("0.13.1.a20260115", True), ("0.14.0", True)],
)
def test_mxfp4_from_before_the_standard_exponents_is_refused(version, sound):
    config = FP4_FORMATS["compressed-mxfp4"].config | dict(version=version)
    if sound:
        assert format_of(config).scheme(EXPERT).weight.name == "MXFP4"
    else:
        with pytest.raises(ValueError, match="every exponent 2 too low"):
            format_of(config)


@pytest.mark.cpu_mode
def test_dummy_weights_need_only_the_config(gpt_oss, tmp_path):
    model, _ = write_gpt_oss(gpt_oss, tmp_path)
    (model / "model.safetensors").unlink()
    logprobs, summary = serve(model, load_format="dummy")
    assert logprobs.isfinite().all()
    assert summary.layers["routed experts"] == {"MXFP4 x INT8 (per token) on reference with fused top-k": 2}
