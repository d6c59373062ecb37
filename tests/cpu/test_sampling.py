"""Sampling parameters mean in CPU mode what they mean on a GPU."""

import pytest
import torch

from tests.support.engine import engine, generate, prompt_logprobs
from tests.support.models import random_tokens, write_model

pytestmark = pytest.mark.cpu_mode

PROMPT = random_tokens(5)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=1)
    with engine(model, dtype="float32", max_num_seqs=64) as running:
        yield running


def test_a_seed_decides_the_answer_whatever_the_batch(llm):
    (alone,) = generate(llm, [PROMPT], temperature=1, seed=1)
    assert generate(llm, [random_tokens(9, seed=1), PROMPT], temperature=1, seed=1)[1] == alone
    assert generate(llm, [PROMPT], temperature=1, seed=2) != [alone]


def test_samples_follow_the_distribution_at_its_temperature(llm):
    logprobs = prompt_logprobs(llm, [*PROMPT, 0])[-1]
    allowed = logprobs.argsort(descending=True)[[0, 5, 40]]
    drawn = generate(llm, [PROMPT] * 400, max_tokens=1, temperature=0.5, allowed_token_ids=allowed.tolist())
    counts = (torch.tensor(drawn) == allowed).sum(0)
    assert counts.sum() == 400
    torch.testing.assert_close(counts / 400, (logprobs[allowed] / 0.5).softmax(0), atol=0.08, rtol=0)


def test_min_tokens_holds_back_a_biased_stop_token(llm):
    stopping = dict(logit_bias={7: 100.0}, stop_token_ids=[7], ignore_eos=False)
    assert generate(llm, [PROMPT], **stopping) == [[7]]
    (answer,) = generate(llm, [PROMPT], min_tokens=3, **stopping)
    assert answer.index(7) == 3


def test_penalties_count_the_generated_tokens(llm):
    pair = dict(allowed_token_ids=[7, 8], max_tokens=40)
    (free,) = generate(llm, [PROMPT], logit_bias={7: 10.0}, **pair)
    (penalized,) = generate(llm, [PROMPT], logit_bias={7: 10.0}, frequency_penalty=2.0, **pair)
    assert free.count(8) == 0 and 15 <= penalized.count(8) <= 20
