"""`vllm serve` after a failed reload, with its engine and its ranks in processes of their own."""

import pytest

from tests.support.reloading import (
    PROMPTS,
)
from tests.support.server import Server

pytestmark = [pytest.mark.cpu_mode, pytest.mark.slow]

COMMON = f"""
    --quantization w4a8_moe --skip-tokenizer-init --max-model-len 512 --max-num-seqs 8 --dtype float32
    --kv-cache-memory-bytes {2**26} --enforce-eager --gpu-memory-utilization 0.03
    --worker-extension-cls tests.support.transfer.Trainer
"""
REQUEST = dict(prompt=PROMPTS[1], temperature=0, ignore_eos=True, return_token_ids=True)


@pytest.mark.parametrize(
    ("ranks", "engines", "written"),
    [
        ("", 1, "lm_head"),
        ("--tensor-parallel-size 2 --enable-expert-parallel", 1, "model.norm"),
        ("--data-parallel-size 2 --enable-expert-parallel", 2, "model.norm"),
    ],
    ids=["one", "expert", "data-and-expert"],
)
def test_health_and_requests_fail_until_a_whole_reload(floats, damaged, tmp_path, ranks, engines, written):
    """Of two ranks, one holds the expert with NaN. Only the other, which succeeds, gets to `written`."""
    server = Server(floats[0], (COMMON + ranks).split(), tmp_path / "server.log", tmp_path / "cache", 400)

    def tokens(count=8):
        return server.post("/v1/completions", max_tokens=count, **REQUEST)["choices"][0]["token_ids"]

    def call(method, **kwargs):
        return server.status("/collective_rpc", method=method, kwargs={k: str(v) for k, v in kwargs.items()})

    def statuses():
        requests = (server.status("/v1/completions", rank=rank, **REQUEST) for rank in range(engines))
        return {server.status("/health"), *requests}

    try:
        old = tokens()
        assert call("reload_weights", weights_path=damaged["half"]) == 500
        assert server.status("/health") == 200 and tokens() == old
        with server.open("/v1/completions", max_tokens=480, stream=True, **REQUEST) as running:
            running.readline()
            assert call("reload_weights", weights_path=damaged["nan"]) == 500
            assert "a reload failed" in running.read().decode()
        assert statuses() == {503}
        assert call("send_all_but", directory=floats[0], part=written) == 200
        assert statuses() == {503}
        assert call("reload_weights", weights_path=floats[1]) == 200
        assert statuses() == {200} and tokens() != old
        assert call("reload_weights", weights_path=floats[0]) == 200
        assert tokens() == old
    finally:
        server.stop()
