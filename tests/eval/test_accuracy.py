"""eval/accuracy.py, on a tiny model and local files."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from eval import accuracy, tasks
from eval.variants import parse_variants
from tests.support.models import words
from tests.support.quantizer import run, text_tokens, write_source


def test_error_bars_are_paired():
    baseline = np.tile([0.0, 1.0], 200)
    worse = np.concatenate((np.zeros(8), baseline[8:]))
    figures = tasks.summarize({"acc,none": worse}, {"acc,none": baseline})["acc,none"]
    assert (figures["value"], figures["change"], figures["documents"]) == (0.49, -0.01, 400)
    assert figures["standard_error"] == pytest.approx(0.5 / 20, rel=0.1)
    assert figures["change_standard_error"] == pytest.approx(0.1 / 20, rel=0.1)


def test_perplexity_weighs_documents_by_length():
    samples = {"word_perplexity,none": np.array([[-10.0, 10], [-90.0, 30]])}
    assert tasks.summarize(samples, samples)["word_perplexity,none"]["value"] == pytest.approx(np.exp(2.5))


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("gsm8k", "Question: two?\nAnswer: 1 + 1\n#### 2\n\nQuestion: three?\nAnswer:"),
        ("gsm8k_llama", "Given the following problem"),  # its file is called gsm8k.yaml too
    ],
)
def test_local_files_get_the_prompt_of_the_task_that_is_named(tmp_path, name, prompt):
    test, examples = tmp_path / "test.jsonl", tmp_path / "examples.jsonl"
    test.write_text(json.dumps({"question": "three?", "answer": "#### 3"}))
    examples.write_text(json.dumps({"question": "two?", "answer": "1 + 1\n#### 2"}))
    (task,) = tasks.load_tasks([f"{name}={test},{examples}"], tmp_path, same_examples=True).values()
    assert task.fewshot_context(task.eval_docs[0], 1).startswith(prompt)


@pytest.mark.parametrize(
    ("spec", "message"), [("gsm9k", "no task gsm9k"), ("mmlu=a.jsonl", "a group of tasks")]
)
def test_a_task_that_cannot_run_is_named(tmp_path, spec, message):
    with pytest.raises(SystemExit, match=message):
        tasks.load_tasks([spec], tmp_path, same_examples=False)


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
