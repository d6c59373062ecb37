"""The speed benchmark's plan, checks and reports. Nothing here asserts a time."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

from eval.speed import clocks, compare, plan, plot, processes, results, tables, timing
from eval.speed.backends import BACKENDS, GROUP
from eval.speed.summary import summary
from eval.speed.weights import Matrix

ROOT = Path(__file__).parents[2]


def test_the_command_checks_and_times_a_layer_through_vllm(tmp_path):
    arguments = ["moe", "--shapes", "tiny", "--tokens", "1,9", "--backends", "ours-int8", "--out", tmp_path]
    done = subprocess.run([sys.executable, "-m", "eval.speed", *arguments], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    data = results.read(tmp_path)["moe"]
    assert {(row["routing"], row["tokens"]) for row in data["rows"]} == {
        (routing, tokens) for routing in plan.ROUTINGS for tokens in (1, 9)
    }
    assert all(0 < row["error"] < 0.06 and "W4A8" in row["kernel"] for row in data["rows"])
    one_token = compare.good_rows(data, tokens=1)[0]
    assert one_token["weights"] == 2 * 3 * 256 * 256
    assert "vllm" in data["versions"] and "tops" in data["card"] and "--tokens 1,9" in data["command"]


@pytest.mark.parametrize(
    ("suites", "shapes", "points"),
    [
        ("moe mxfp4 nvfp4", "tiny,tiny-grouped,tiny-gemma,tiny-gpt-oss", [6, 4, 2]),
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
    assert "FP4" in tables.markdown(files)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "norms"), [("tiny", 2), ("tiny-int4-attention", 4)])
def test_engines_are_checked_and_then_sampled_in_turns(tmp_path, shape, norms):
    arguments = [
        "engine",
        "--shapes",
        shape,
        "--backends",
        "ours-int8,ours-int8-unhoisted",
        "--out",
        tmp_path,
    ]
    command = [sys.executable, "-m", "eval.speed", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    turns = ["unhoisted" in line for line in done.stdout.splitlines() if ": sample," in line]
    assert turns == [False, True] * 7
    rows = results.read(tmp_path)["engine"]["rows"]
    assert [row["norms_hoisted"] for row in rows] == [norms, 0]
    assert all(0 < row["error"] < 0.2 and len(row["samples"]["batch_1_ms"]) == 7 for row in rows)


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


def test_reports_take_the_fastest_right_peer_and_name_what_is_lost(tmp_path):
    """The times are made up, to give round ratios."""
    times = {"ours-int8": (10, 200), "bf16": (80, 100), "marlin-w4a16": (1, 400)}
    jobs = plan.make_jobs(["moe"], list(times), ["mixtral"], [1, 8])
    record = results.Recorder(tmp_path, jobs, {"name": "a card"}, "a command")
    record(jobs[0], {"gb_per_s": 1000, "tops": 100})
    for job in jobs[1:]:
        for tokens, time in zip((1, 8), times[job.backend], strict=True):
            row = dict(shape="mixtral", routing="even", tokens=tokens, weights=8e6, operations=tokens * 1e8)
            record(job, row | {"microseconds": time} | timing.verdict(1.0 if time == 1 else 0.01, 0.2))
    data = json.loads((tmp_path / "moe.json").read_text())

    assert [point.speedup for point in compare.points(data, "ours-int8", "even")] == [8, 0.5]
    assert [compare.floor_microseconds(row, data["card"]) for row in data["rows"][:2]] == [4.125, 8]
    assert "ours-int8, even: 2.00x the fastest peer over 2 of 2 points; 1 lost" in summary({"moe": data})

    plot.main([str(tmp_path)])
    page = (tmp_path / "tables.md").read_text()
    assert "| mixtral | 1 | 4.1 | 8.00x | 412 | 10 | 10.0 | 80.0 | - |" in page
    assert "- ours-int8, even: 0.50x at mixtral/8 (bf16)" in page
    assert "- marlin-w4a16: wrong output: error 1, above 0.2 (at mixtral/even/1)" in page
    assert "- bf16: has 2 of 4 points" in page
    assert {path.stem for path in tmp_path.glob("*.png")} == {"headline", "moe-even", "moe-skewed"}


def test_the_published_tables_are_those_of_the_published_data():
    data = results.read(ROOT / "eval/results/speed")
    assert (ROOT / "docs/speed/tables.md").read_text() == tables.markdown(data)


def test_the_engine_is_held_against_the_best_peer_at_each_figure():
    ours = {"prefill_tokens_per_s": 300, "batch_1_ms": 2}
    peers = [{"prefill_tokens_per_s": 200, "batch_1_ms": 8}, {"prefill_tokens_per_s": 100, "batch_1_ms": 4}]
    assert compare.engine_speedup(ours, peers, "prefill_tokens_per_s") == (1.5, peers[0])
    assert compare.engine_speedup(ours, peers, "batch_1_ms") == (2, peers[1])


def test_gpu_time_leaves_out_the_wait_for_the_host():
    row = {"prefill_tokens_per_s": 300, "batch_1_ms": 2}
    alone = compare.gpu_figures(row | {"gpu_busy": dict.fromkeys(row, 0.5)})
    assert (alone["prefill_tokens_per_s"], alone["batch_1_ms"]) == (600, 1)


def test_overlapped_kernels_count_once_toward_the_gpus_busy_time():
    spans = [(8, 9, "a"), (0, 4, "a"), (1, 2, "b"), (3, 6, "c")]
    assert clocks.own_times(spans) == {"a": 5, "b": 0, "c": 2}
