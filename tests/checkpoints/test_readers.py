"""What each format's reader makes of a config and of single tensors, with no model."""

import re

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from vllm.model_executor.layers.quantization.w4afp8 import W4AFP8Config

from tests.support import formats
from tests.support.formats import FORMATS, GPTQ
from vllm_w4a8.checkpoints import format_of
from vllm_w4a8.checkpoints.checkpoint import Checkpoint
from vllm_w4a8.checkpoints.headers import Header
from vllm_w4a8.checkpoints.scheme import Kind, Role, Site
from vllm_w4a8.kernels.weights import unpack_nibbles
from vllm_w4a8.options import Options
from vllm_w4a8.selection import stock_config

pytestmark = pytest.mark.cpu_mode


def zero_points(name, weight, **label):
    """As written in this format, and as they are read under another label."""
    rounded = FORMATS[name].round("proj", weight)
    scheme = format_of(FORMATS[name].config | label).scheme("proj")
    stored = FORMATS[name].tensors(rounded)["qzeros"]
    return rounded.zeros, scheme.kept(Role.ZEROS).read(stored, scheme.matrix(*weight.shape)).long()


@pytest.mark.parametrize(
    ("name", "label"), [("gptq", "gptq_v2"), ("gptqmodel", "gptq_v2"), ("gptq-v2", "gptq")]
)
def test_asymmetric_zero_points_show_a_wrong_version(name, label):
    weight = torch.randn(512, 1024, generator=formats.seeded(name))
    assert torch.equal(*zero_points(name, weight))
    with pytest.raises(ValueError, match=r"says GPTQ version \d, but these are version"):
        zero_points(name, weight, checkpoint_format=label)
    written, read = zero_points(name, weight, checkpoint_format=label, trust_checkpoint_format=True)
    assert (written != read).float().mean() > 0.99


def test_rows_that_share_a_component_are_not_taken_for_a_wrong_version():
    """As a router's or an embedding's do. These true zero points average one more than is usual."""
    noise = torch.randn(512, 512, generator=formats.seeded("noise"))
    shared = torch.tensor([-0.8, 0.2, -0.7, 0.1, -0.6, 0.0, -0.5, -0.2]).repeat_interleave(64)
    written, read = zero_points("gptq", noise + shared)
    assert 8.3 < written.float().mean() < 8.7 and torch.equal(written, read)


@pytest.mark.parametrize("rule", [dict(bits=8, sym=False), dict(bits=8, desc_act=True), dict(bits=3)])
def test_gptq_layers_that_vllm_cannot_run_either_are_named(rule):
    name = "model.layers.0.self_attn.o_proj"
    checkpoint = Checkpoint(GPTQ | dict(dynamic={".*o_proj": rule}))
    with pytest.raises(ValueError, match=rf"GPTQ weights of \d bits .* in {name}"):
        checkpoint.scheme(Site(name, Kind.ATTENTION, (name,), False), Options())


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
    assert form.scheme(body).static_input and not form.scheme(draft).static_input
    assert form.scheme("model.layers.0.self_attn.o_proj").config["activation_scheme"] == "dynamic"


def test_awqs_older_field_names_are_read():
    assert format_of(dict(quant_method="awq", w_bit=4, q_group_size=64)).scheme("proj").group_size == 64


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
        ("awq", dict(version="gemv"), "AWQ version 'gemv'"),
        ("auto-round", dict(data_type="mx_fp"), "data_type 'mx_fp'"),
        ("modelopt", dict(quant_algo="W4A16_AWQ"), "quant_algo 'W4A16_AWQ'"),
        ("modelopt", dict(has_zero_point=True), "has_zero_point"),
    ],
)
def test_an_unsupported_field_is_named(name, fields, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        format_of(FORMATS[name].config | fields)
