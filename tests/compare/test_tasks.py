"""lm-eval's tasks on local files, and their error bars."""

import json

import numpy as np
import pytest

from vllm_w4a8.compare import tasks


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
    with pytest.raises(ValueError, match=message):
        tasks.load_tasks([spec], tmp_path, same_examples=False)
