"""A bad tensor is named, and the next reload starts afresh."""

import re

import pytest
import torch
from vllm.model_executor.model_loader.reload import start_reload

from tests.support.compressed import (
    edit_checkpoint,
    quantization_config,
    read_tensors,
    write_compressed,
)
from tests.support.formats import FORMATS
from tests.support.models import write_model
from tests.support.plugin import load_model
from tests.support.reloading import (
    EXPERT,
    K_PROJ,
    LAYER,
    O_PROJ,
    differing,
    parameters,
    reloadable,
    without,
)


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
def test_an_input_order_cannot_appear(floats, tmp_path):
    ordered, _ = FORMATS["gptq-act-order"].write(floats[0], tmp_path)
    orders = {key: order for key, order in read_tensors(ordered).items() if key.endswith("g_idx")}
    plain = edit_checkpoint(ordered, tmp_path / "plain", {key: t.sort().values for key, t in orders.items()})
    with (
        reloadable(plain) as (_, reload),
        pytest.raises(ValueError, match="input_order, and the engine started"),
    ):
        reload(ordered)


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


@pytest.mark.cpu_mode
def test_what_vllm_would_fill_with_zeros_or_cut_to_size_is_refused(floats, tmp_path):
    """Only the first layer is quantized, so the second's attention and experts are vLLM's own."""
    config = quantization_config(ignore=[f"re:{LAYER}.*"])
    checkpoint = write_compressed(floats[0], tmp_path, config, skip=LAYER)
    tensors, head = read_tensors(checkpoint), "lm_head.weight"
    query = f"{LAYER}.self_attn.q_proj.weight"
    faults = {
        f"lack {LAYER}.self_attn.qkv_proj.weight.": {
            k: t for k, t in tensors.items() if k.endswith(".bias") and LAYER in k
        },
        "w13_weight.2.w3": without(tensors, f"{EXPERT}.weight"),
        "w2_weight. Send": without(tensors, "down_proj.weight"),
        f"{query} is [512, 256], not [256, 256]": {query: tensors[query].repeat(2, 1)},
    }
    with reloadable(checkpoint) as (model, reload):
        expected = parameters(model)
        for message, damaged in faults.items():
            with pytest.raises(ValueError, match=re.escape(message)):
                reload(damaged)
        reload(without(tensors, head))
    assert differing(model, expected) == []
