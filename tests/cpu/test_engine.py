"""The unquantized engine in CPU mode computes what transformers does."""

import pytest
import torch

from tests.support.engine import batch_prompt_logprobs, engine, generate
from tests.support.models import ARCHITECTURES, load_reference, random_tokens, reference_logprobs, write_model

pytestmark = pytest.mark.cpu_mode

PROMPTS = [random_tokens(length, seed=length) for length in (2, 37, 90)]
# Small enough that prompts are cut into chunks, span blocks, and share steps with decoding requests.
SMALL_STEPS = dict(dtype="float32", max_num_batched_tokens=48, block_size=16)


def assert_equals_transformers(llm, directory):
    reference = load_reference(directory)
    for prompt, logprobs in zip(PROMPTS, batch_prompt_logprobs(llm, PROMPTS), strict=True):
        torch.testing.assert_close(logprobs, reference_logprobs(reference, prompt), atol=2e-4, rtol=0)
    for prompt, answer in zip(PROMPTS, generate(llm, PROMPTS), strict=True):
        assert answer == reference_logprobs(reference, prompt + answer)[-len(answer) :].argmax(-1).tolist()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture(tmp_path, architecture):
    with engine(write_model(tmp_path, architecture), **SMALL_STEPS) as llm:
        assert_equals_transformers(llm, tmp_path)


def test_sliding_window(tmp_path):
    with engine(write_model(tmp_path, "mistral", sliding_window=20), **SMALL_STEPS) as llm:
        assert_equals_transformers(llm, tmp_path)


@pytest.mark.parametrize(("given", "mode"), [({}, 0), ({"mode": 3}, 3)])
def test_nothing_is_compiled_unless_that_is_asked_for(tmp_path, given, mode):
    from vllm import EngineArgs

    arguments = EngineArgs(
        str(write_model(tmp_path, "llama")), compilation_config=given, skip_tokenizer_init=True
    )
    assert arguments.create_engine_config().compilation_config.mode == mode


@pytest.mark.slow
def test_piecewise_compilation(tmp_path):
    with engine(write_model(tmp_path, "qwen3_moe"), compilation_config={"mode": 3}, **SMALL_STEPS) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.mode == 3
        assert_equals_transformers(llm, tmp_path)
