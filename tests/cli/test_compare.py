"""`vllm-w4a8 compare`."""

import json
import re

import pytest
from transformers import AutoTokenizer

from tests.support.models import load_reference, reference_logprobs, words
from tests.support.quantizer import float_model, run, text_tokens, write_source
from vllm_w4a8.cli import main
from vllm_w4a8.compare import comparison

SMALL = ["--tokens=120", "--window=40", "--gpu-memory-utilization", "0.1"]


@pytest.fixture
def model(tmp_path):
    # Every expert is chosen, so that no near tie in routing adds noise.
    return write_source(tmp_path, "mixtral", num_experts_per_tok=4, num_hidden_layers=1)


def compare(*arguments):
    main(["compare", *map(str, arguments), *SMALL])


def test_checkpoints_are_scored_on_chats_and_text_and_the_cache_is_used(tmp_path, model, capfd, monkeypatch):
    run(model, out := tmp_path / "gptq", layers="all")
    (text := tmp_path / "other.txt").write_text(words(tokens := text_tokens(101, seed=1)))
    arguments = [model, out, model, "--text", "chats", text, "--cache", tmp_path / "cache"]
    compare(*arguments, "--json")
    printed = capfd.readouterr()
    ours, on_load = (row["texts"] for row in json.loads(printed.out)["checkpoints"].values())
    assert "Answering" in printed.err and "under the flag" in printed.err
    assert sum(ours["chats"]["tokens_by_window"]) == 120 and ours[str(text)]["tokens_by_window"] == [
        40,
        40,
        20,
    ]
    for name, each in on_load.items():
        assert each["kl"] > each["kl_standard_error"] > 0 and 0.5 < each["top1_agreement"] <= 1
        assert each["kl_change"] == pytest.approx(each["kl"] - ours[name]["kl"], abs=2e-5)

    networks = load_reference(model), float_model(out)
    expected, actual = (reference_logprobs(network, tokens[40:81]) for network in networks)
    weights_only = (expected.exp() * (expected - actual)).sum(-1).mean()
    assert 0.9 * weights_only < ours[str(text)]["kl_by_window"][1] < 2 * weights_only

    def note(measure, job, settings):
        raise ValueError(f"ran {len(job.texts)} {job.is_reference}")

    monkeypatch.setattr(comparison, "in_new_process", note)
    compare(*arguments)
    table = capfd.readouterr().out
    assert "Its own answers in chats: 120 tokens" in table
    assert re.search(rf"^rounded on load +{on_load['chats']['kl']:.4f} ± .*% +[-+]0\.", table, re.MULTILINE)
    with pytest.raises(SystemExit, match="gptq: ran 2 False"):
        compare(*arguments, "--additional-config", '{"w4a8_moe": {"activations": "fp8"}}')
    (out / "config.json").touch()
    with pytest.raises(SystemExit, match="gptq: ran 2 False"):
        compare(*arguments)
    text.write_text(words(tokens[::-1]))
    with pytest.raises(SystemExit, match="model: ran 1 True"):
        compare(*arguments)


def test_the_reference_s_key_holds_only_what_was_given(model):
    """Some of vLLM's defaults are drawn anew in each process."""
    given = ["--dtype=float16", "--additional-config", '{"w4a8_moe": {"hoist": false}}']
    assert comparison._for_stock(str(model), given) == {"dtype": "'float16'"}


@pytest.mark.slow
def test_tasks_are_paired_with_the_model_s(tmp_path, model, capfd):
    AutoTokenizer.from_pretrained(model, eos_token="w500").save_pretrained(model)  # lm-eval needs one
    (text := tmp_path / "test.txt").write_text("\n".join(words(text_tokens(100, s)) for s in range(1, 30)))
    compare(model, "--text", text, "--tasks", f"wikitext={text}", "--limit=3", "--json", "--enforce-eager")
    result = json.loads(capfd.readouterr().out)
    before, after = (
        row["tasks"]["wikitext_local"]["metrics"]["bits_per_byte,none"]
        for row in (result, result["checkpoints"][str(model)])
    )
    assert (
        before["change"] == 0 != after["change"] == pytest.approx(after["value"] - before["value"], abs=2e-5)
    )


def test_bad_input_is_refused_before_an_engine_starts(tmp_path, model, monkeypatch):
    monkeypatch.setattr(comparison, "in_new_process", lambda *_: pytest.fail("an engine started"))
    other = write_source(tmp_path / "other", "llama", vocab_size=600)
    (short := tmp_path / "short.txt").write_text("w3 w4")
    for message, *arguments in (
        ("vocabulary of 600", other),
        ("absent", tmp_path / "absent"),
        (r"short\.txt is too short: it has 2 tokens", "--text", short),
        (r"typo\.txt is not a file", "--text", "typo.txt"),
        ("--limit is for --tasks", "--limit=3"),
        ("--stock needs a CHECKPOINT", "--stock"),
        ("unrecognized arguments: --tokns", "--tokns=3"),
        ("--window 40 needs", "--max-model-len=41"),
    ):
        with pytest.raises(SystemExit, match=f"(?s)compare: .*{message}"):
            compare(model, *arguments)
