"""What does not work stops start-up, by name."""

import re
from dataclasses import replace

import pytest
import vllm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import get_model_cls
from vllm.model_executor.model_loader.tensorizer import TensorizerConfig, init_tensorizer_model

from tests.support.models import write_model
from tests.support.plugin import engine_config, layer_context, load_model
from vllm_w4a8.compat import version
from vllm_w4a8.kernels.quant_types import FP8, INT8
from vllm_w4a8.layers import refusals
from vllm_w4a8.layers.moe_modular import W4A8Experts
from vllm_w4a8.layers.target import Target
from vllm_w4a8.loading.moe_support import unsupported_feature
from vllm_w4a8.planning.building import answered_by

pytestmark = pytest.mark.cpu_mode


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("float"), "qwen3_moe", num_hidden_layers=1)


def test_an_untested_vllm_needs_the_users_word(model, monkeypatch):
    monkeypatch.setattr(version, "TESTED_VLLM", ("0.2", "0.3"))
    message = (
        rf"tested with vLLM 0\.2 and 0\.3, not {re.escape(vllm.__version__)}.* W4A8_ALLOW_UNTESTED_VLLM=1"
    )
    with pytest.raises(ValueError, match=message):
        engine_config(model)
    assert engine_config(model, quantization=None).quant_config is None
    monkeypatch.setenv("W4A8_ALLOW_UNTESTED_VLLM", "1")
    assert engine_config(model).quant_config.get_name() == "w4a8_moe"


def test_fp8_needs_a_card_that_has_it():
    with pytest.raises(ValueError, match=r'this GPU has 8\.6; set "activations": "int8"'):
        refusals.check_card(Target(86), FP8)
    refusals.check_card(Target(89), FP8)
    refusals.check_card(Target(80), INT8)


@pytest.mark.parametrize(
    ("arguments", "environment", "feature"),
    [
        (dict(cpu_offload_gb=1), {}, "--cpu-offload-gb"),
        (dict(offload_group_size=2), {}, "--offload-group-size"),
        (dict(load_format="sharded_state"), {}, "--load-format sharded_state"),
        (
            dict(weight_transfer_config={"backend": "sparse_nccl"}),
            {},
            "the weight transfer back end 'sparse_nccl'",
        ),
        ({}, {"VLLM_RELOAD_MODE": "direct"}, "VLLM_RELOAD_MODE=direct"),
        ({}, {"VLLM_BATCH_INVARIANT": "1"}, "VLLM_BATCH_INVARIANT"),  # in CPU mode
    ],
)
def test_a_feature_that_does_not_work_is_named(model, monkeypatch, arguments, environment, feature):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises((ValueError, NotImplementedError), match=re.escape(f"does not support {feature}")):
        load_model(model, **arguments)


@pytest.mark.skipif(vllm.__version__.startswith("0.35"), reason="vLLM 0.35 has neither")
def test_what_starts_from_another_engines_layout_is_named(model):
    with pytest.raises(ValueError, match="does not support --load-format model_share"):
        refusals.check_engine(engine_config(model, load_format="model_share"), reference=False)
    config = engine_config(model)
    config.parallel_config.eplb_config.initial_placement = "plan.json"
    with pytest.raises(ValueError, match="does not support initial_placement"):
        refusals.check_engine(config, reference=False)


def test_a_layer_of_ours_cannot_be_built_past_start_up(model):
    refused = pytest.raises(ValueError, match="up_proj is built outside vLLM's loading")
    with layer_context(model) as config, answered_by(None), refused:
        ReplicatedLinear(128, 128, quant_config=config.quant_config, prefix="up_proj")


def test_tensorizer_is_refused_only_for_a_model_that_vllm_serialized(model):
    with layer_context(model, load_format="tensorizer") as config:
        refusals.check_engine(config, reference=False)
        saved = TensorizerConfig(tensorizer_uri=str(model / "model.tensors"))
        saved.model_class, saved.hf_config = get_model_cls(config.model_config), config.model_config.hf_config
        with (
            pytest.raises(ValueError, match="tensorizer for a model that vLLM serialized"),
            answered_by(None),
        ):
            init_tensorizer_model(saved, config)


@pytest.mark.parametrize(
    ("flag", "reference", "feature"),
    [
        ("enable_elastic_ep", False, "--enable-elastic-ep"),
        ("enable_eplb", False, "VLLM_BATCH_INVARIANT with --enable-eplb"),
        (None, True, 'VLLM_BATCH_INVARIANT with "kernels": "reference"'),
    ],
)
def test_a_combination_on_gpus_is_named(model, monkeypatch, flag, reference, feature):
    """Without a GPU, vLLM would not make these configs itself."""
    config = engine_config(model)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    if flag:
        setattr(config.parallel_config, flag, True)
    with pytest.raises(ValueError, match=re.escape(f"does not support {feature}")):
        refusals.check_engine(config, reference)


@pytest.mark.parametrize(("backend", "accepted"), [("deepep_v2", True), ("deepep_low_latency", False)])
def test_an_all_to_all_back_end_is_taken_if_its_tokens_come_in_rows(model, backend, accepted):
    """The back ends themselves need several GPUs."""
    layer = load_model(model).model.layers[0].mlp.experts.routed_experts
    moe = layer.moe_config
    moe.moe_parallel_config = replace(
        moe.moe_parallel_config, use_ep=True, dp_size=2, all2all_backend=backend
    )
    assert unsupported_feature(layer) == (None if accepted else f"--all2all-backend {backend}")
    assert (W4A8Experts.activation_format() == moe.activation_format) == accepted
