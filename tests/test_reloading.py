"""New weights, and sleep, in a model that is being served. The yardstick is a fresh start, bit for bit."""

import json
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from vllm.compilation.counter import compilation_counter
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload import start_reload
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from tests.support.compressed import (
    FP8_STATIC,
    INT8_STATIC,
    edit_checkpoint,
    quantization_config,
    read_tensors,
    write_compressed,
)
from tests.support.engine import decoded_logprobs, generate
from tests.support.formats import FORMATS
from tests.support.models import random_tokens, write_model
from tests.support.plugin import layer_context, load_model, model_of, plugin_log, w4a8_engine
from tests.support.transfer import TRANSFER, update_weights
from vllm_w4a8.report import report

PROMPTS = [random_tokens(length, seed=length) for length in (5, 19)]
# A dense layer, and one with experts. The biases are parameters that vLLM reloads in a way of their own.
SHAPE = dict(mlp_only_layers=[0], num_experts=4, attention_bias=True)
LAYER = "model.layers.1"
EXPERT, O_PROJ = f"{LAYER}.mlp.experts.2.up_proj", f"{LAYER}.self_attn.o_proj"
K_PROJ = f"{LAYER}.self_attn.k_proj"


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    pair = [write_model(tmp_path_factory.mktemp("float"), "qwen3_moe", seed=s, **SHAPE) for s in (0, 1)]
    unused = {f"model.layers.{index}.self_attn.o_proj.bias": None for index in range(2)}  # vLLM has none
    return [edit_checkpoint(checkpoint, checkpoint, unused) for checkpoint in pair]


def static_pair(floats, folder, inputs=INT8_STATIC):
    """The second has other input scales too."""
    config = quantization_config(inputs=inputs, symmetric=False)
    first, second = (write_compressed(source, folder / source.name, config) for source in floats)
    wider = {key: 1.3 * scale for key, scale in read_tensors(second).items() if key.endswith("input_scale")}
    return first, edit_checkpoint(second, second, wider)


def parameters(model):
    return {name: parameter.detach().cpu().clone() for name, parameter in model.named_parameters()}


def differing(model, expected):
    found = parameters(model)
    assert found.keys() == expected.keys()
    as_bytes = {name: [t[name].flatten().view(torch.uint8) for t in (found, expected)] for name in found}
    return [name for name, pair in as_bytes.items() if not torch.equal(*pair)]


def answers(llm):
    return torch.cat([decoded_logprobs(llm, [prompt])[0] for prompt in PROMPTS])


def go_through_a_lifetime(pair, folder, on_gpu, options=None, **arguments):
    """An engine that started from the second checkpoint takes each in turn, by every way that there is."""
    arguments |= dict(dtype="bfloat16", **TRANSFER)
    fresh, served = {}, folder / "served"  # under one path, the second engine reuses the compiled code
    shutil.copytree(pair[0], served)
    with w4a8_engine(served, options, **arguments) as llm:
        fresh[pair[0]] = answers(llm), parameters(model_of(llm))
    shutil.copytree(pair[1], served, dirs_exist_ok=True)
    with w4a8_engine(served, options, enable_sleep_mode=on_gpu, **arguments) as llm:
        model, graphs = model_of(llm), compilation_counter.clone()
        fresh[pair[1]] = answers(llm), parameters(model)
        assert (fresh[pair[0]][0] - fresh[pair[1]][0]).abs().mean() > 0.5
        gaps = {}

        def compare(step, checkpoint):
            assert differing(model, fresh[checkpoint][1]) == [], step
            gaps[step, pair.index(checkpoint)] = (answers(llm) - fresh[checkpoint][0]).abs().max().item()
            print(step, pair.index(checkpoint), "differs by", gaps[step, pair.index(checkpoint)])

        def reload(checkpoint):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(checkpoint)})

        for checkpoint in pair:
            reload(checkpoint)
            compare("reload", checkpoint)
        for checkpoint in pair:
            llm.collective_rpc("reset_weights")  # as sleep at level 2 does, which needs a GPU
            update_weights(llm, checkpoint)
            compare("weight update", checkpoint)
        for checkpoint in pair if on_gpu else ():
            sleep(llm, level=2)
            llm.wake_up(tags=["weights"])
            reload(checkpoint)
            llm.wake_up(tags=["kv_cache"])
            compare("sleep at level 2", checkpoint)
            sleep(llm, level=1)
            llm.wake_up()
            compare("sleep at level 1", checkpoint)

        assert not any(gaps.values()), gaps
        assert compilation_counter == graphs
        summary = report(model)
        if "enable_lora" not in arguments:
            assert summary.norms_hoisted == 4 and summary.moe_hand_overs == summary.moe_calls
        if on_gpu:
            generate(llm, PROMPTS[:1])
            assert report(model).moe_calls == summary.moe_calls  # graphs were replayed, and no Python ran


def sleep(llm, level):
    """vLLM asserts that the card has more free memory afterwards, which another process can spoil."""
    for _ in range(3):
        try:
            return llm.sleep(level)
        except AssertionError as error:
            if "Memory usage increased" not in str(error):
                raise
            llm.collective_rpc("wake_up")
    pytest.fail("other processes keep taking the memory that sleep frees")


@pytest.mark.cpu_mode
def test_a_float_checkpoint_is_replaced(floats, tmp_path):
    go_through_a_lifetime(floats, tmp_path, on_gpu=False)


@pytest.mark.cpu_mode
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_4_bit_checkpoint_is_replaced(floats, tmp_path, compiled):
    arguments = (
        dict(compilation_config={"mode": 3, "backend": "eager", "custom_ops": ["none"]}) if compiled else {}
    )
    go_through_a_lifetime(static_pair(floats, tmp_path), tmp_path, on_gpu=False, **arguments)


GROUPED = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=128, first_k_dense_replace=1)


@pytest.mark.cpu_mode
@pytest.mark.slow
@pytest.mark.parametrize("quantized", [False, True], ids=["float", "awq"])
@pytest.mark.parametrize(
    ("architecture", "shape", "arguments"),
    [
        ("llama", {}, {}),
        ("olmoe", {}, {}),
        ("mixtral", {}, {}),
        ("glm4_moe", GROUPED | dict(head_dim=64), {}),
        ("qwen3_moe", {}, dict(enable_lora=True)),
    ],
    ids=["llama", "olmoe", "mixtral", "glm4_moe", "lora"],
)
def test_models_with_loaders_of_their_own_are_replaced(tmp_path, architecture, shape, arguments, quantized):
    pair = [write_model(tmp_path / str(seed), architecture, seed=seed, **shape) for seed in (0, 1)]
    if quantized:
        pair = [FORMATS["awq"].write(source, tmp_path / f"awq{source.name}")[0] for source in pair]
    go_through_a_lifetime(pair, tmp_path, on_gpu=False, **arguments)


IN_GRAPHS = dict(compilation_config={"cudagraph_capture_sizes": [1, 8, 32]}, kv_cache_memory_bytes=2**30)


@pytest.mark.gpu
def test_a_float_checkpoint_is_replaced_under_cuda_graphs(floats, tmp_path):
    go_through_a_lifetime(floats, tmp_path, on_gpu=True, **IN_GRAPHS)


@pytest.mark.gpu
def test_a_4_bit_checkpoint_is_replaced_under_cuda_graphs(floats, tmp_path):
    inputs = FP8_STATIC if torch.cuda.get_device_capability() >= (8, 9) else INT8_STATIC
    go_through_a_lifetime(static_pair(floats, tmp_path, inputs), tmp_path, on_gpu=True, **IN_GRAPHS)


@contextmanager
def reloadable(checkpoint, options=None, **arguments):
    """Yield a model with no engine, and its reload: of a folder, a dict of tensors, or its own path."""
    with layer_context(checkpoint, options, **arguments) as config:
        model = get_model(vllm_config=config)

        def reload(source=None):
            given = (source.items(), None) if isinstance(source, dict) else (None, source and str(source))
            reload_weights(config, model, *given, is_checkpoint_format=True)

        yield model, reload


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    "name", ["gptq-symmetric", "compressed-act-order", "awq", "w4afp8", "modelopt-by-expert"]
)
def test_each_format_reloads_in_place(floats, tmp_path, name):
    first, second = (FORMATS[name].write(source, tmp_path / source.name)[0] for source in floats)
    expected = parameters(load_model(second))
    with reloadable(first) as (model, reload):
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        reload(second)
    assert differing(model, expected) == []
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


@pytest.mark.cpu_mode
@pytest.mark.slow
def test_a_packed_router_may_come_a_tensor_at_a_time(tmp_path):
    form = replace(FORMATS["gptq"], targets=r"(_proj|mlp\.gate)$")
    sources = [
        write_model(tmp_path / str(seed), "qwen3_moe", seed=seed, num_hidden_layers=1) for seed in (0, 1)
    ]
    first, second = (form.write(source, source / "packed")[0] for source in sources)
    with w4a8_engine(second) as llm:
        expected = answers(llm)
    with w4a8_engine(first, **TRANSFER) as llm:
        update_weights(llm, second)
        assert torch.equal(answers(llm), expected)
        partial = edit_checkpoint(second, tmp_path / "partial", {"model.layers.0.mlp.gate.scales": None})
        with pytest.raises(ValueError, match=r"of model\.layers\.0\.mlp\.gate there came only"):
            update_weights(llm, partial)


@pytest.fixture(scope="module")
def packed(floats, tmp_path_factory):
    return static_pair(floats, tmp_path_factory.mktemp("packed"))


@pytest.mark.cpu_mode
@pytest.mark.parametrize("kind", ["floats", "packed"])
def test_an_engine_may_start_with_dummy_weights(request, kind):
    checkpoint = request.getfixturevalue(kind)[0]
    tensors, expected = read_tensors(checkpoint), parameters(load_model(checkpoint))
    with reloadable(checkpoint, load_format="dummy") as (model, reload):
        with pytest.raises(ValueError, match=re.escape(f"lacks {EXPERT}")):
            reload({key: tensor for key, tensor in tensors.items() if not key.startswith(EXPERT)})
        reload(tensors)
    assert differing(model, expected) == []


def without(tensors, ending):
    return {key: tensor for key, tensor in tensors.items() if not key.endswith(ending)}


def with_uneven_scales(checkpoint):
    tensors = read_tensors(checkpoint)
    return tensors | {
        f"{O_PROJ}.weight_scale": tensors[f"{O_PROJ}.weight_scale"] * torch.tensor([1.0, 300.0])
    }


@pytest.mark.cpu_mode
def test_a_bad_reload_is_named_and_the_next_one_repairs_it(packed):
    tensors, expected = read_tensors(packed[1]), parameters(load_model(packed[1]))
    scale, norm = f"{EXPERT}.weight_scale", f"{LAYER}.input_layernorm.weight"
    faults = {
        f"the checkpoint lacks {scale}": without(tensors, scale),
        f"the checkpoint lacks {K_PROJ}.bias": without(tensors, f"{K_PROJ}.bias"),
        "the checkpoint lacks model.layers.0.self_attn.q_proj.bias": without(tensors, ".bias"),
        f"{scale}: expected floats": tensors | {scale: torch.ones(3, 3)},
        f"{norm}: it holds NaN": tensors | {norm: tensors[norm] * torch.nan},
        f"{O_PROJ} are too uneven to fold": with_uneven_scales(packed[1]),
    }
    with reloadable(packed[0]) as (model, reload):
        for message, damaged in faults.items():
            with pytest.raises(ValueError, match=re.escape(message)):
                reload(damaged)
            assert not any(parameter.is_meta for parameter in model.parameters())
        reload(tensors)
        assert differing(model, expected) == []
        with pytest.raises(ValueError, match="after it was packed"):
            model.load_weights([(scale, tensors[scale])])


@pytest.mark.cpu_mode
def test_an_update_that_broke_off_leaves_nothing_to_the_next(floats):
    old, new = (read_tensors(checkpoint) for checkpoint in floats)
    with reloadable(floats[1]) as (model, reload):
        expected = parameters(model)
        with pytest.raises(ValueError, match=re.escape(f"lacks {K_PROJ}.bias")):
            reload(without(old, f"{K_PROJ}.bias"))
        for source in new, floats[1]:
            start_reload(model)
            model.load_weights((k, t) for k, t in old.items() if "v_proj" in k or ".experts.3." in k)
            reload(source)
            assert differing(model, expected) == []


@pytest.mark.cpu_mode
def test_part_of_a_fused_projection_is_missed(floats, tmp_path):
    with pytest.raises(ValueError, match=re.escape(f"lacks {K_PROJ}.bias")):
        load_model(edit_checkpoint(floats[0], tmp_path, {f"{K_PROJ}.bias": None}))
    with (
        reloadable(floats[0], {"attention_bits": 16}) as (_, reload),
        pytest.raises(ValueError, match=re.escape(f"lack {LAYER}.self_attn.qkv_proj.weight.k")),
    ):
        reload(without(read_tensors(floats[1]), f"{K_PROJ}.weight"))


@pytest.mark.cpu_mode
def test_exact_scales_take_any_weights(packed, tmp_path):
    uneven = edit_checkpoint(packed[1], tmp_path, with_uneven_scales(packed[1]))
    expected = parameters(load_model(uneven, {"exact_scales": True}))
    with reloadable(packed[0], {"exact_scales": True}) as (model, reload):
        reload(uneven)
    assert differing(model, expected) == []
    # A matrix that started with exact scales keeps them, although its new ones would fold.
    with reloadable(uneven) as (model, reload):
        reload(packed[1])
    assert torch.equal(*(t[f"{O_PROJ}.weight_values"] for t in (parameters(model), expected)))


@pytest.mark.cpu_mode
def test_layers_that_a_reload_leaves_out_keep_their_weights(packed):
    new = parameters(load_model(packed[1]))
    with reloadable(packed[0]) as (model, reload), plugin_log() as log:
        old = parameters(model)
        reload({key: tensor for key, tensor in read_tensors(packed[1]).items() if ".experts." not in key})
    assert differing(model, {key: (old if ".experts." in key else new)[key] for key in new}) == []
    assert f"the reload had no tensors for {LAYER}.mlp.experts" in log.getvalue()


@pytest.mark.cpu_mode
def test_an_input_order_cannot_appear(floats, tmp_path):
    ordered, _ = FORMATS["gptq-act-order"].write(floats[0], tmp_path)
    orders = {key: order for key, order in read_tensors(ordered).items() if key.endswith("g_idx")}
    plain = edit_checkpoint(ordered, tmp_path / "plain", {key: t.sort().values for key, t in orders.items()})
    with (
        reloadable(plain) as (_, reload),
        pytest.raises(ValueError, match="input_order, and the engine started"),
    ):
        reload(ordered)


def redeclared(source, folder, files):
    """A copy of a checkpoint whose quantization config is where `files` puts it."""
    shutil.copytree(source, folder)
    config = json.loads((source / "config.json").read_text())
    for name, fields in ({"config": {}} | files(config.pop("quantization_config"))).items():
        (folder / f"{name}.json").write_text(json.dumps(config | fields if name == "config" else fields))
    return folder


@pytest.fixture(scope="module")
def gptq_versions(floats, tmp_path_factory):
    return [FORMATS[name].write(floats[0], tmp_path_factory.mktemp(name))[0] for name in ("gptq", "gptq-v2")]


@pytest.mark.cpu_mode
def test_another_format_is_refused_before_anything_is_written(floats, gptq_versions, tmp_path):
    first, second = gptq_versions
    places = {
        "file": lambda declared: {"hf_quant_config": declared},
        "older": lambda declared: {"quantize_config": declared},
        "text": lambda declared: {"config": {"text_config": {"quantization_config": declared}}},
        "compression": lambda declared: {"config": {"compression_config": declared}},
    }
    others = [second, second, floats[1], *(redeclared(second, tmp_path / k, v) for k, v in places.items())]
    served = shutil.copytree(first, tmp_path / "served")
    arguments = dict(hf_overrides={"max_position_embeddings": 1024}, revision="pinned", model_weights="kept")
    with reloadable(served, **arguments) as (model, reload):
        before, source = parameters(model), model.model.vllm_config.model_config
        for other in others:
            with pytest.raises(ValueError, match="otherwise than the first checkpoint"):
                reload(other)
            assert (source.model, source.revision, source.model_weights) == (str(served), "pinned", "kept")
        shutil.copytree(second, served, dirs_exist_ok=True)
        with pytest.raises(ValueError, match="otherwise than the first checkpoint"):
            reload()
        assert differing(model, before) == []
        reload(read_tensors(first))  # tensors that do not come from that folder
        reload(redeclared(first, tmp_path / "bare", lambda _: {}))
    assert differing(model, before) == []


@pytest.mark.cpu_mode
def test_a_config_that_the_user_corrected_stays_corrected(gptq_versions, tmp_path):
    first, second = gptq_versions
    mislabelled = shutil.copytree(second, tmp_path / "mislabelled")
    shutil.copy(first / "config.json", mislabelled)
    right = json.loads((second / "config.json").read_text())["quantization_config"]
    with reloadable(mislabelled, hf_overrides={"quantization_config": right}) as (model, reload):
        before = parameters(model)
        for source in None, second:
            reload(source)
            assert differing(model, before) == []


@pytest.mark.cpu_mode
def test_a_float_engine_takes_a_folder_only_of_float_safetensors(floats, packed, tmp_path):
    served = shutil.copytree(floats[0], tmp_path / "served")
    with reloadable(served) as (model, reload):
        before = parameters(model)
        with pytest.raises(ValueError, match="otherwise than the first checkpoint"):
            reload(redeclared(packed[1], tmp_path / "bare", lambda _: {}))
        (served / "model.safetensors").unlink()
        for folder in served, tmp_path:
            torch.save(read_tensors(floats[1]), folder / "pytorch_model.bin")
            with pytest.raises(ValueError, match="does not unpickle weights"):
                reload(folder)
        assert differing(model, before) == []
        shutil.copy(floats[1] / "model.safetensors", tmp_path)
        reload(tmp_path)
        assert differing(model, before)


@pytest.mark.cpu_mode
def test_layers_that_share_a_norms_output_must_keep_sharing_its_scale(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    latent = dict(q_lora_rank=None, kv_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=32, v_head_dim=64)
    latent |= dict(num_hidden_layers=1, num_key_value_heads=4, first_k_dense_replace=1)
    apart, _ = FORMATS["modelopt"].write(write_model(tmp_path / "float", "deepseek_v2", **latent), tmp_path)
    query, key = (f"model.layers.0.self_attn.{x}.pre_quant_scale" for x in ("q_proj", "kv_a_proj_with_mqa"))
    alike = edit_checkpoint(apart, tmp_path / "alike", {key: read_tensors(apart)[query].clone()})
    with (
        reloadable(alike) as (_, reload),
        pytest.raises(ValueError, match="no longer share their input scales"),
    ):
        reload(apart)
