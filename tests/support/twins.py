"""A checkpoint in the engine, and what its float twin computes from the same tokens."""

import torch

from tests.support.engine import prompt_logprobs
from tests.support.models import load_reference, random_tokens, reference_logprobs
from tests.support.plugin import load_model, model_of, w4a8_engine
from vllm_w4a8.report import report

TOKENS = random_tokens(48)
INT8, FP8 = 0.03, 0.06  # what rounding the activations costs


def expected(twin):
    return reference_logprobs(load_reference(twin), TOKENS)


def serve(model, options=None, **arguments):
    with w4a8_engine(model, options, **arguments) as llm:
        return prompt_logprobs(llm, TOKENS), report(model_of(llm))


def same_weights(*models):
    first, *others = (load_model(model).state_dict() for model in models)
    kept = [key for key, tensor in first.items() if tensor.numel()]
    return all(torch.equal(first[key], other[key]) for other in others for key in kept)
