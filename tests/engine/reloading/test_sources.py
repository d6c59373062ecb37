"""A folder is checked by its config and its headers before anything is written."""

import inspect
import json
import shutil

import pytest
import torch
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from tests.engine.test_speculation import MTP, load_draft, write_with_mtp
from tests.support.compressed import (
    edit_checkpoint,
    read_tensors,
)
from tests.support.formats import FORMATS
from tests.support.plugin import layer_context
from tests.support.reloading import (
    differing,
    parameters,
    reloadable,
)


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
        with pytest.raises(ValueError, match="is quantized, but config"):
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
def test_a_draft_is_planned_from_its_own_folder(tmp_path):
    first, _ = write_with_mtp(tmp_path / "first", "glm4_moe")
    norm = "model.layers.1.enorm.weight"
    second = edit_checkpoint(first, tmp_path / "second", {norm: 2 * read_tensors(first)[norm]})
    lacking = edit_checkpoint(
        second, tmp_path / "lacking", {"model.layers.1.mlp.experts.2.up_proj.weight": None}
    )
    with layer_context(first) as config:
        draft = load_draft(config, **MTP)
        before, own = parameters(draft), config.speculative_config.draft_model_config
        if "model_config" not in inspect.signature(reload_weights).parameters:
            pytest.skip("this vLLM does not reload drafts")
        with pytest.raises(ValueError, match=r"lacks .*experts\.2\.up_proj"):
            reload_weights(config, draft, None, str(lacking), True, model_config=own)
        assert own.model == str(first) and differing(draft, before) == []
        reload_weights(config, draft, None, str(second), True, model_config=own)
    assert own.model == str(second) and differing(draft, before) == [norm]


@pytest.mark.cpu_mode
def test_weights_for_other_arithmetic_are_refused(floats, tmp_path):
    config = json.loads((floats[1] / "config.json").read_text())
    del config["rope_parameters"]
    shutil.copytree(floats[1], tmp_path, dirs_exist_ok=True)
    with reloadable(floats[0]) as (model, reload):
        before = parameters(model)
        for field, value in dict(rope_theta=123.0, num_experts_per_tok=1).items():
            (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
            with pytest.raises(ValueError, match=f"has {field} {value}, and the engine started"):
                reload(tmp_path)
    assert differing(model, before) == []
