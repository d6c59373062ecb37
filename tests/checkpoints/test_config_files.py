"""A quantization config that comes from elsewhere than config.json: a tool's own file, or an override."""

import json

import pytest
import torch

from tests.support.compressed import config_of, edit_checkpoint, read_tensors, write_checkpoint
from tests.support.formats import FORMATS
from tests.support.plans import inspected
from tests.support.plugin import engine_config, load_model
from tests.support.twins import same_weights
from vllm_w4a8.report import report

pytestmark = pytest.mark.cpu_mode


def move_config_out(model, directory, content, name="hf_quant_config.json"):
    config = config_of(model)
    del config["quantization_config"]
    moved = write_checkpoint(directory, config, read_tensors(model))
    (moved / name).write_text(json.dumps(content))
    return moved


def test_modelopts_older_config_file_is_read(source, tmp_path):
    model, _ = FORMATS["modelopt"].write(source, tmp_path)
    fields = dict(
        quant_algo="W4A8_AWQ", kv_cache_quant_algo=None, group_size=128, exclude_modules=["lm_head"]
    )
    older = move_config_out(
        model, tmp_path / "older", dict(producer=dict(name="modelopt"), quantization=fields)
    )
    assert same_weights(model, older)
    with pytest.raises(ValueError, match="ModelOpt"):
        engine_config(older, quantization=None)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("gptq-symmetric", "quantize_config.json", dict(bits=4, group_size=128, sym=True)),
        ("awq", "quant_config.json", dict(w_bit=4, q_group_size=64, version="GEMM")),
    ],
)
def test_an_older_tools_own_config_file_is_read(source, tmp_path, name, file, content):
    model, _ = FORMATS[name].write(source, tmp_path)
    older = move_config_out(model, tmp_path / "older", content, file)
    assert same_weights(model, older)
    assert inspected(older).layers == inspected(model).layers != {}
    stray = edit_checkpoint(source, tmp_path / "float", {})
    (stray / file).write_text(json.dumps(content))
    assert inspected(stray).format == "unquantized"


def test_w4afp8_as_nvidias_script_writes_it(source, tmp_path):
    model, _ = FORMATS["w4afp8"].write(source, tmp_path)
    scales = {key: tensor for key, tensor in read_tensors(model).items() if key.endswith("input_scale")}
    renamed = {
        key.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2"): tensor
        for key, tensor in scales.items()
    }
    edited = edit_checkpoint(model, tmp_path / "renamed", dict.fromkeys(scales), added=renamed)
    content = dict(quantization=dict(quant_algo="MIXED_PRECISION", kv_cache_quant_algo=None))
    assert same_weights(model, move_config_out(edited, tmp_path / "nvidia", content))
    uncalibrated = load_model(edit_checkpoint(model, tmp_path / "dynamic", dict.fromkeys(scales)))
    assert "x FP8 (per token)" in next(iter(report(uncalibrated).layers["routed experts"]))


def test_a_rotation_in_the_weights_serves_and_an_unknown_field_can_be_overridden(source, tmp_path):
    model, _ = FORMATS["compressed"].write(source, tmp_path)
    apply = [dict(targets=["re:.*o_proj"], location="weight_output", inverse=False, ignore=[])]
    config = FORMATS["compressed"].config | dict(
        transform_config=dict(config_groups=dict(R1=dict(apply=apply)))
    )
    noted = config_of(model) | dict(quantization_config=config | dict(note="mine"))
    edited = write_checkpoint(tmp_path / "noted", noted, read_tensors(model))
    with pytest.raises(ValueError, match=r"unknown field 'note'.*--hf-overrides"):
        load_model(edited)
    loaded = load_model(edited, hf_overrides=dict(quantization_config=config))
    torch.testing.assert_close(loaded.state_dict(), load_model(model).state_dict(), rtol=0, atol=0)
