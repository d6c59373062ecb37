"""The speed benchmark's summaries, tables and plots."""

import json
from pathlib import Path

from eval.speed import clocks, compare, plan, plot, results, tables, timing
from eval.speed.summary import summary

ROOT = Path(__file__).parents[2]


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


def test_older_code_is_never_reported_as_the_cards_own(tmp_path):
    """The times are made up."""
    jobs = plan.make_jobs(["ampere-moe"], ["ours-int8", "marlin-w4a16"], ["mixtral"], [1], capability="8.0")
    record = results.Recorder(tmp_path, jobs, {"name": "a card"}, "a command")
    for job, time in zip(jobs[1:], (10, 15), strict=True):
        row = dict(shape="mixtral", routing="even", tokens=1, weights=8e6, operations=1e8, error=0.01)
        record(job, row | {"microseconds": time})
    record(jobs[0], {"gb_per_s": 1000, "tops": 100})
    files, place = results.read(tmp_path), "on a card, running sm_80 code"
    assert summary(files).startswith(f"ampere-moe {place}\n  ours-int8, even: 1.50x the fastest peer")
    assert place in tables.markdown(files)
    assert next(plot.figures(files["ampere-moe"]))[1].get_suptitle().endswith(place)


def test_fp8_attention_is_a_contest_of_its_own(tmp_path):
    """The times are made up: by the wall clock, and by the GPU's."""
    times = {"ours-int8": (4, 4), "ours-int8-8bit": (2, 1), "stock": (6, 6), "humming-w4a8-int8": (8, 5)}
    times["stock-fp8-attention"] = 3, 3
    jobs = plan.make_jobs(["glm"], list(times), ["glm-4.5-air"], [1])
    record = results.Recorder(tmp_path, jobs, {"name": "a card"}, "a command")
    for job, (wall, gpu) in zip(jobs, times.values(), strict=True):
        row = dict(shape="glm-4.5-air", weight_bytes=1, error=0.1, spread={}, fallbacks=["without a package"])
        record(job, row | dict(batch_1_ms=wall, samples={"batch_1_ms": [wall]}, gpu={"batch_1_ms": gpu}))
    page = tables.markdown(results.read(tmp_path))
    assert [line.partition(";")[0] for line in page.splitlines() if "over the best" in line] == [
        "- ours-int8 over the best peer: batch 1 1.500x (stock)",
        "- ours-int8 over the best peer, in GPU time: batch 1 1.250x (humming-w4a8-int8)",
        "- ours-int8-8bit over the best peer: batch 1 3.000x (stock)",
        "- ours-int8-8bit over the best peer, in GPU time: batch 1 5.000x (humming-w4a8-int8)",
        "- ours-int8-8bit over the best peer with FP8 attention: batch 1 1.500x (stock-fp8-attention)",
        "- ours-int8-8bit over the best peer with FP8 attention, in GPU time: "
        "batch 1 3.000x (stock-fp8-attention)",
    ]
    assert "| glm-4.5-air | ours-int8-8bit | 1 |" in page and "- without a package" in page
    assert "### Points lost\n\nNone." in page and "### Missing" not in page
