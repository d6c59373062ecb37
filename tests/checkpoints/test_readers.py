"""What each format's reader makes of a config and of single tensors, with no model."""

import re

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from vllm.model_executor.layers.quantization.w4afp8 import W4AFP8Config

from tests.support.formats import FORMATS, GPTQ
from tests.support.plans import linear_info, scheme_for
from vllm_w4a8.checkpoints.checkpoint import Checkpoint
from vllm_w4a8.checkpoints.formats import format_of
from vllm_w4a8.checkpoints.headers import Header
from vllm_w4a8.checkpoints.scheme import Role
from vllm_w4a8.kernels.weights import unpack_nibbles
from vllm_w4a8.layers.select import stock_config

pytestmark = pytest.mark.cpu_mode


@pytest.mark.parametrize("rule", [dict(bits=8, sym=False), dict(bits=8, desc_act=True), dict(bits=3)])
def test_gptq_layers_without_a_kernel_are_named_if_their_tensors_are_unknown(rule):
    name = "model.layers.0.self_attn.o_proj"
    checkpoint = Checkpoint(GPTQ | dict(dynamic={".*o_proj": rule}))
    with pytest.raises(ValueError, match=rf"GPTQ weights of \d bits .* in {name}"):
        scheme_for(checkpoint, linear_info(name))


def test_vllm_is_told_that_an_8_bit_head_is_quantized():
    scheme = format_of(GPTQ | dict(dynamic={"lm_head": dict(bits=8)})).scheme("lm_head")
    assert stock_config(scheme).lm_head_quantized


def test_w4afp8_is_read_as_vllms_own_reader_has_it():
    """That one turns it into compressed-tensors' packing, which that library then unpacks."""
    module, config = "model.layers.0.mlp.experts.0.up_proj", FORMATS["w4afp8"].config
    stored = torch.arange(-128, 128, dtype=torch.int8).view(4, 64)
    mapper = W4AFP8Config.from_config(config).get_checkpoint_weight_mapper()
    theirs = dict(
        mapper.apply([(f"{module}.weight", stored), (f"{module}.weight_scale_inv", torch.ones(4, 1))])
    )
    assert theirs[f"{module}.weight_scale"].shape == (4, 1)  # a multiplier there too
    scheme = format_of(config).scheme(module)
    codes = scheme.kept(Role.CODES).read(stored, scheme.matrix(4, 128))
    expected = unpack_from_int32(theirs[f"{module}.weight_packed"], 4, torch.Size([4, 128]))
    assert torch.equal(unpack_nibbles(codes).int() - 8, expected.int())


def test_w4afp8_is_static_only_for_the_experts_that_were_calibrated():
    body, draft = (f"model.layers.{layer}.mlp.experts.0.up_proj" for layer in (60, 61))
    headers = {body.replace("up_proj", "w3.input_scale"): Header(torch.float32, (1,))}
    form = format_of(FORMATS["w4afp8"].config | dict(activation_scheme="static"), headers)
    assert form.scheme(body).activation.static and not form.scheme(draft).activation.static
    assert form.scheme("model.layers.0.self_attn.o_proj").config["activation_scheme"] == "dynamic"


def test_awqs_older_field_names_are_read():
    assert format_of(dict(quant_method="awq", w_bit=4, q_group_size=64)).scheme("proj").weight.group.k == 64


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gptq", dict(checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        ("gptq", dict(pack_dtype="int16"), "pack_dtype 'int16'"),
        ("gptq", dict(rotation="hadamard"), "rotation"),
        ("auto-round", dict(rotation_config=dict(hadamard_type="hadamard")), "rotation_config"),
        ("awq", dict(spinquant_config=dict(r1=True)), "spinquant_config"),
        ("gptq", dict(group_size=16), "group_size 16"),
        ("gptq", dict(bits="4"), "bits='4'"),
        ("gptq", dict(dynamic={"-:(": {}}), "the invalid pattern '('"),
        ("gptq", dict(group_size=2**70), f"group_size {2**70}"),
        ("w4afp8", dict(weight_block_size=[0, 128]), "weight_block_size=[0, 128]"),
        ("awq", dict(pack_method="shuffle"), "pack_method 'shuffle'"),
        ("awq", dict(export=dict(weight_format="fake_quantized")), "weight_format 'fake_quantized'"),
        ("gptq", dict(dynamic={"x": dict(pack_dtype="int8")}), "pack_dtype 'int8'"),
        ("w4afp8", dict(fmt="e5m2"), "fmt 'e5m2'"),
        ("awq", dict(version="gemv"), "AWQ version 'gemv'"),
        ("auto-round", dict(data_type="mx_fp"), "data_type 'mx_fp'"),
        ("modelopt", dict(quant_algo="W4A16_AWQ"), "quant_algo 'W4A16_AWQ'"),
        ("modelopt", dict(has_zero_point=True), "has_zero_point"),
    ],
)
def test_an_unsupported_field_is_named(name, fields, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        format_of(FORMATS[name].config | fields)
