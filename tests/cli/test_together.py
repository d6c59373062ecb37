"""`quantize` with no data, `compare` and `bench` as a user runs them, side by side on a generated MoE model.

Each engine has a small cache of a fixed size, so they can share a card. The commands' logs stay in pytest's
temporary directory.
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.kernels import ON_GPU
from tests.support.large_model import QWEN3_30B_A3B, write_qwen3_moe
from tests.support.models import write_tokenizer
from tests.support.quantizer import TEMPLATE
from vllm_w4a8.quantize.settings import CHATS
from vllm_w4a8.quantize.target import REPORT

pytestmark = [] if ON_GPU else pytest.mark.slow

WIDTH = 512 if ON_GPU else 128
SHAPE = QWEN3_30B_A3B | dict(hidden_size=2 * WIDTH, moe_intermediate_size=WIDTH, num_experts=16)
SHAPE |= dict(num_experts_per_tok=4, num_attention_heads=4, num_key_value_heads=1)
ENGINE = ["--enforce-eager", "--max-num-seqs=32", "--max-num-batched-tokens=1024"]
ENGINE += [f"--kv-cache-memory-bytes={2**26}", "--gpu-memory-utilization=0.02"]
SCORED = 512


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Futures, so that a command's failure fails only its own test."""
    work, logs = tmp_path_factory.mktemp("commands"), tmp_path_factory.mktemp("command-logs")
    model, out, cache = write_qwen3_moe(work / "model", SHAPE), work / "out", work / "cache"
    write_tokenizer(model, TEMPLATE)

    def command(name, *arguments):
        words = [sys.executable, "-c", "from vllm_w4a8.cli import main; main()", *arguments, *ENGINE]
        with (log := logs / f"{name}.log").open("w") as errors:
            done = subprocess.run(words, stdout=subprocess.PIPE, stderr=errors, text=True)
            errors.write(done.stdout)
        assert done.returncode == 0, log.read_text()[-3000:]
        return done.stdout

    def quantize():
        command("quantize", "quantize", model, out, "--samples=16", "--length=256")
        return json.loads((out / REPORT).read_text()), (out / CHATS).read_text().splitlines()

    def compare(name, checkpoint, *more):
        if checkpoint == out:
            found["quantize"].result()
            # The first comparison records the reference, which the others then read.
            while not found["on load"].done() and not any(cache.glob(f"{'?' * 64}.json")):
                time.sleep(0.2)
        sizes = f"--tokens={SCORED}", "--window=64"
        printed = command(name, "compare", model, checkpoint, *sizes, "--cache", cache, "--json", *more)
        return json.loads(printed)["checkpoints"][str(checkpoint)]["texts"]["chats"]

    with ThreadPoolExecutor(5) as pool:
        found = {"quantize": pool.submit(quantize), "on load": pool.submit(compare, "on-load", model)}
        sizes = "--batch=8", "--prompt-tokens=64", "--answer-tokens=8", "--rounds=2"
        found["bench"] = pool.submit(command, "bench", "bench", model, *sizes, "--json")
        found["calibrated"] = pool.submit(compare, "calibrated", out)
        if ON_GPU:
            found["stock"] = pool.submit(compare, "stock", out, "--stock")
        yield found


def test_the_model_is_quantized_on_its_own_chats(runs):
    report, chats = runs["quantize"].result()
    settings = report["settings"]
    assert (settings["samples"], settings["group_size"], settings["symmetric"]) == (16, 64, False)
    assert (report["device"] != "cpu") == ON_GPU and len(set(chats)) == len(chats) > 8
    assert not report["totals"]["failed_factorizations"]
    assert all(0 < module["error"] < 0.02 for module in report["modules"])


@pytest.mark.parametrize("name", ["on load", "calibrated", pytest.param("stock", marks=pytest.mark.gpu)])
def test_four_bits_are_near_the_model(runs, name):
    found = runs[name].result()
    assert sum(found["tokens_by_window"]) == SCORED
    assert 0 < found["kl"] < 0.15 and found["top1_agreement"] > 0.5


def test_both_engines_are_timed(runs):
    result = json.loads(runs["bench"].result())
    ours, stock = result["w4a8_moe"], result["stock"]
    assert "failure" not in stock, stock["failure"]
    assert min(ours["prefill_tokens_per_s"], stock["prefill_tokens_per_s"]) > 0
    assert 0 < ours["weights_gib"] < stock["weights_gib"]
