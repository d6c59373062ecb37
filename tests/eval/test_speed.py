"""The speed benchmark's plan, processes and layers. Nothing here asserts a time."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

from eval.speed import compare, humming_setup, plan, processes, results, tables, timing
from eval.speed.backends import BACKENDS, GROUP
from eval.speed.shapes import ROUTINGS
from eval.speed.weights import Matrix

ROOT = Path(__file__).parents[2]


def test_the_command_checks_and_times_a_layer_through_vllm(tmp_path):
    arguments = ["moe", "--shapes", "tiny", "--tokens", "1,9", "--backends", "ours-int8", "--out", tmp_path]
    done = subprocess.run([sys.executable, "-m", "eval.speed", *arguments], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    data = results.read(tmp_path)["moe"]
    assert {(row["routing"], row["tokens"]) for row in data["rows"]} == {
        (routing, tokens) for routing in ROUTINGS for tokens in (1, 9)
    }
    assert all(0 < row["error"] < 0.06 and "W4A8" in row["kernel"] for row in data["rows"])
    one_token = compare.good_rows(data, tokens=1)[0]
    assert one_token["weights"] == 2 * 3 * 256 * 256
    assert "vllm" in data["versions"] and "tops" in data["card"] and "--tokens 1,9" in data["command"]


@pytest.mark.parametrize(
    ("suites", "shapes", "points"),
    [
        ("moe untuned mxfp4 nvfp4", "tiny,tiny-grouped,tiny-gemma,tiny-gpt-oss", [6, 2, 4, 2]),
        pytest.param("ampere-moe ampere-dense", "tiny", [2, 1], marks=pytest.mark.slow),
        pytest.param("gpt-oss", "tiny", [1], marks=pytest.mark.slow),
    ],
)
def test_other_routers_activations_and_types_agree_with_their_references(tmp_path, suites, shapes, points):
    arguments = [
        *suites.split(),
        "--shapes",
        shapes,
        "--tokens",
        "9",
        "--backends",
        "ours-int8",
        "--out",
        tmp_path,
    ]
    done = subprocess.run([sys.executable, "-m", "eval.speed", *arguments], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    files = results.read(tmp_path)
    assert [len(data["rows"]) for data in files.values()] == points
    assert all(
        0 < row["error"] < 0.06 and "W4A8" in row["kernel"] for data in files.values() for row in data["rows"]
    )
    assert all(f"## {tables.TITLES[suite]}" in tables.markdown(files) for suite in suites.split())


def test_a_late_job_is_recorded_and_stopped(tmp_path):
    rows = []
    processes.run([plan.Job("card", "ceilings")], tmp_path, 8, 0, lambda job, row: rows.append(row))
    assert rows == [{"failure": "warm: late: not done after 0 s"}]


def test_a_job_that_fails_does_not_lose_the_others(tmp_path):
    rows = {}
    jobs = [plan.Job("absent", "broken"), plan.Job("card", "ceilings")]
    processes.run(jobs, tmp_path, 80, 600, lambda job, row: rows.setdefault(job.suite, {}).update(row))
    assert "ModuleNotFoundError" in rows["absent"]["failure"]
    assert "Traceback" in (tmp_path / "absent-broken.log").read_text()
    assert set(rows["card"]) == {"gb_per_s", "tops", "tops_by_type"}


def test_groups_fit_in_memory_and_always_advance():
    assert processes.next_group([23, 23, 23, 23, 6], 78) == [0, 1, 2, 4]
    assert processes.next_group([90, 6], 78) == [0]


def test_each_suite_takes_the_names_that_it_knows():
    jobs = plan.make_jobs(["moe", "dense"], ["bf16", "machete-w4a16"], ["mixtral", "llama3-8b-o"], [1, 8])
    assert [(str(job), job.shapes) for job in jobs[1:]] == [
        ("moe-bf16", ("mixtral",)),
        ("dense-machete-w4a16", ("llama3-8b-o",)),
    ]
    with pytest.raises(ValueError, match="unknown back end 'marlin'; choose from ours-int8"):
        plan.make_jobs(["moe"], ["marlin"], [], [1])
    with pytest.raises(ValueError, match="dense has none of mixtral"):
        plan.make_jobs(["moe", "dense"], [], ["mixtral"], [1])


def test_every_checkpoint_holds_the_references_weights():
    matrix = Matrix.generate("any", 64, 256)
    floats = matrix.floats()
    assert abs(floats.mean()) < 0.03 * floats.std()

    int4 = dict(matrix.stored(BACKENDS["marlin-w4a16"]))
    values = unpack_from_int32(int4["weight_packed"], 4, floats.shape)
    assert torch.equal(values * int4["weight_scale"].float().repeat_interleave(GROUP, -1), floats)
    fp8 = dict(matrix.stored(BACKENDS["fp8-w8a8"]))
    assert timing.worst_row_error(fp8["weight"].float() * fp8["weight_scale"], floats) < 0.04


@pytest.mark.parametrize("fault", [0.0, math.nan])
def test_one_bad_row_is_a_wrong_output(fault):
    expected = torch.randn(2000, 8)
    output = expected.clone()
    assert timing.verdict(timing.worst_row_error(output, expected), timing.TOLERANCE) == {"error": 0}
    output[1500] = fault
    assert "failure" in timing.verdict(timing.worst_row_error(output, expected), timing.TOLERANCE)


def test_hummings_table_keeps_the_kernels_that_are_timed():
    table = [[0, 8, "a"], [8, 64, "b"], [64, 512, "c"], [512, 4096, "d"], [4096, 2**30, "e"]]
    assert humming_setup.narrowed(table, [512], False) == [table[0], table[2]]
    assert humming_setup.narrowed(table, [512], True) == [[0, 8, "a"], [8, 2**30, "c"]]


def test_only_the_ampere_suites_run_older_code():
    names = ["ours-int8", "ours-int8-triton", "humming-w4a16"]
    jobs = plan.make_jobs(["moe", "ampere-moe"], names, ["mixtral"], [1], capability="8.6")
    assert [(job.setting.options.get("kernels"), job.environment) for job in jobs[1:]] == [
        (None, {}),
        ("triton", {}),
        (None, {}),
        ("ampere", {"W4A8_CAPABILITY": "8.6"}),
        ("triton", {"W4A8_CAPABILITY": "8.6"}),
        (None, {"TRITON_OVERRIDE_ARCH": "sm86"}),
    ]
    on_a_real_card = plan.make_jobs(["ampere-dense"], ["ours-int8"], [], [1])[1]
    assert on_a_real_card.setting.options == {"kernels": "ampere"} and not on_a_real_card.environment


def test_a_job_sets_its_environment_before_the_plugin_is_imported():
    code = "import sys, eval.speed.processes; print({'vllm', 'vllm_w4a8', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
