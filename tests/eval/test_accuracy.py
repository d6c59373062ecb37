"""eval/accuracy.py, on a tiny model and local files."""

import json

import pytest
from transformers import AutoTokenizer

from eval import accuracy
from eval.variants import parse_variants
from tests.support.models import words
from tests.support.quantizer import run, text_tokens, write_source


@pytest.mark.slow
def test_one_command_compares_a_checkpoint_with_its_model(tmp_path, capsys, monkeypatch):
    # Every expert is chosen, so that no near tie in routing adds noise.
    model = write_source(tmp_path, "mixtral", num_experts_per_tok=4, num_hidden_layers=1)
    AutoTokenizer.from_pretrained(model, eos_token="w500").save_pretrained(model)  # lm-eval needs one
    run(model, out := tmp_path / "gptq", static_inputs="fp8")
    assert list(parse_variants([str(out)])) == ["gptq:weights-only", "gptq:int8", "gptq:fp8", "gptq:static"]
    for name, message in (
        (f"{out}:int4", "not as int4"),
        ("int3", "not a variant"),
        (model, "not a compressed"),
    ):
        with pytest.raises(SystemExit, match=message):
            parse_variants([str(name)])

    text, questions, output = tmp_path / "test.txt", tmp_path / "questions.jsonl", tmp_path / "result.json"
    text.write_text("\n".join(words(text_tokens(100, seed)) for seed in range(1, 15)))
    questions.write_text(
        "".join(json.dumps({"question": f"w{n}", "answer": f"#### {n}"}) + "\n" for n in range(8))
    )
    arguments = [str(model), str(text), f"--output={output}", f"--cache={tmp_path / 'cache'}"]
    arguments += ["--tasks", f"wikitext={text}", f"gsm8k={questions},{questions}", "--same-examples"]
    arguments += ["--gpu-memory=0.1", '--engine={"block_size": 16}']
    arguments += ["--tokens=200", "--window=100", "--max-length=256", "--answer-tokens=2", "--limit=3"]
    variants = ["unquantized", *(f"{out}:{mode}" for mode in ("weights-only", "fp8", "static"))]
    accuracy.main([*arguments, "--variants", *variants])
    plain, weights, dynamic, static = json.loads(output.read_text())["variants"].values()
    assert (
        0 < 2 * plain["kl"] < weights["kl"] < min(dynamic["kl"], static["kl"])
        and dynamic["kl"] != static["kl"]
    )
    before, after = (
        row["tasks"]["wikitext_local"]["metrics"]["bits_per_byte,none"] for row in (plain, static)
    )
    assert (
        before["change"] == 0 != after["change"] == pytest.approx(after["value"] - before["value"], abs=2e-5)
    )
    answers = static["tasks"]["gsm8k_local"]
    assert answers["metrics"]["exact_match,strict-match"]["documents"] == answers["cut_short"] == 3
    assert f"weights {weights['kl']:.4f}, activations +" in capsys.readouterr().out

    measured = []

    def note(arguments, variant, missing, *rest):
        measured.extend(missing)
        raise KeyboardInterrupt

    monkeypatch.setattr(accuracy, "measure", note)
    accuracy.main([*arguments, "--variants", "unquantized", f"{out}:static"])
    assert list(json.loads(output.read_text())["variants"].values()) == [plain, static]
    questions.write_text(questions.read_text().replace("w1", "w9"))
    with pytest.raises(KeyboardInterrupt):
        accuracy.main([*arguments, "--variants", "unquantized"])
    assert measured == ["gsm8k_local"]
