"""New weights, and sleep, in a model that is being served. The yardstick is a fresh start, bit for bit."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
from vllm.compilation.counter import compilation_counter

from tests.support.compressed import (
    FP8_STATIC,
    INT8_STATIC,
    edit_checkpoint,
    read_tensors,
)
from tests.support.engine import generate
from tests.support.formats import FORMATS
from tests.support.models import write_model
from tests.support.plugin import load_model, model_of, plugin_log, w4a8_engine
from tests.support.reloading import (
    EXPERT,
    IN_GRAPHS,
    LAYER,
    PROMPTS,
    answers,
    differing,
    parameters,
    reload_folder,
    reloadable,
    sleep,
    static_pair,
    with_uneven_column,
)
from tests.support.transfer import TRANSFER, update_weights
from vllm_w4a8.report import report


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

        for checkpoint in pair:
            reload_folder(llm, checkpoint)
            compare("reload", checkpoint)
        for checkpoint in pair:
            llm.collective_rpc("reset_weights")  # as sleep at level 2 does, which needs a GPU
            update_weights(llm, checkpoint)
            compare("weight update", checkpoint)
        for checkpoint in pair if on_gpu else ():
            sleep(llm, level=2)
            llm.wake_up(tags=["weights"])
            reload_folder(llm, checkpoint)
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


@pytest.mark.gpu
def test_a_float_checkpoint_is_replaced_under_cuda_graphs(floats, tmp_path):
    go_through_a_lifetime(floats, tmp_path, on_gpu=True, **IN_GRAPHS)


@pytest.mark.gpu
def test_a_4_bit_checkpoint_is_replaced_under_cuda_graphs(floats, tmp_path):
    inputs = FP8_STATIC if torch.cuda.get_device_capability() >= (8, 9) else INT8_STATIC
    go_through_a_lifetime(static_pair(floats, tmp_path, inputs), tmp_path, on_gpu=True, **IN_GRAPHS)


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


@pytest.mark.cpu_mode
def test_layers_that_a_reload_leaves_out_keep_their_weights(packed):
    new = parameters(load_model(packed[1]))
    with reloadable(packed[0]) as (model, reload), plugin_log() as log:
        old = parameters(model)
        reload({key: tensor for key, tensor in read_tensors(packed[1]).items() if ".experts." not in key})
    assert differing(model, {key: (old if ".experts." in key else new)[key] for key in new}) == []
    assert f"the reload had no tensors for {LAYER}.mlp.experts" in log.getvalue()


@pytest.mark.cpu_mode
@pytest.mark.parametrize("options", [{}, {"exact_scales": True}], ids=["folded", "exact"])
def test_uneven_floats_reload_as_they_start(floats, tmp_path, options):
    uneven = with_uneven_column(floats[1], tmp_path)
    with plugin_log() as log:
        expected = parameters(load_model(uneven, options))
    assert (f"rows of {LAYER}.mlp.experts are too uneven" in log.getvalue()) == (not options)
    with reloadable(floats[0], options) as (model, reload):
        reload(uneven)
    assert differing(model, expected) == []
