import pytest

from tests.support.models import write_model
from vllm_w4a8 import cli
from vllm_w4a8.kernels.runtime import launch_cache
from vllm_w4a8.kernels.tuning import files as tuning_files
from vllm_w4a8.kernels.tuning import plans


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("W4A8_TUNING_FILE", str(tmp_path / "tuned.json"))
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")
    return tuning_files.user_file()


@pytest.mark.cpu_mode
def test_without_gpu_kernels_there_is_nothing_to_tune(tmp_path, tuning_file):
    model = write_model(tmp_path / "model", "qwen3_moe")
    with pytest.raises(SystemExit, match="kinds of 4-bit layer run on the reference ops"):
        cli.main(["tune", str(model), "--dtype", "bfloat16"])
    assert not tuning_file.exists()


@pytest.mark.gpu
def test_tuning_writes_the_keys_that_the_server_looks_up(tmp_path, tuning_file, monkeypatch):
    for forget in plans.choose.cache_clear, plans._tuned.cache_clear, launch_cache.forget:
        forget()  # a process looks a layer up once
    looked_up, look_up = set(), tuning_files.look_up
    monkeypatch.setattr(tuning_files, "look_up", lambda key, *rest: looked_up.add(key) or look_up(key, *rest))
    cli.main(["tune", str(write_model(tmp_path / "model", "qwen3_moe")), "--dtype", "bfloat16"])
    (key,) = tuning_files.read(tuning_file)
    assert looked_up == {key, key.replace("/64", "/128")}  # the second stands in while the first is not tuned
