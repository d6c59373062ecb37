"""Tiny random Hugging Face checkpoints, and what transformers computes from them."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

VOCAB_SIZE = 512

_COMMON = dict(
    vocab_size=VOCAB_SIZE,
    hidden_size=256,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,  # of size 64, which the GPU's attention kernels accept
    num_key_value_heads=2,
    max_position_embeddings=512,
    tie_word_embeddings=False,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=None,
)

# Keyed by transformers' `model_type`.
ARCHITECTURES = {
    "llama": {},
    "qwen3": dict(head_dim=64),
    "qwen3_moe": dict(head_dim=64, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=128),
    "mixtral": dict(num_local_experts=4, num_experts_per_tok=2),
    "olmoe": dict(num_experts=8, num_experts_per_tok=2, intermediate_size=128, num_key_value_heads=4),
    "granitemoe": dict(
        num_local_experts=8,
        num_experts_per_tok=2,
        intermediate_size=128,
        attention_multiplier=0.125,
        embedding_multiplier=1.5,
        residual_multiplier=0.75,
    ),
}


def write_model(directory, architecture, *, dtype=torch.bfloat16, seed=0, around=None, **overrides) -> Path:
    """Write a checkpoint with no tokenizer to `directory`. `overrides` are fields of its config.

    Every matrix keeps its input's variance, so each layer moves the logits about as much as the embedding
    does, and no norm weight is trivial. A model type that has no row above gets the common fields.
    `around` has the fields of a model with a vision tower, of which the others describe the text part.
    """
    fields = _COMMON | ARCHITECTURES.get(architecture, {}) | overrides
    config = AutoConfig.for_model(architecture, **(around | {"text_config": fields} if around else fields))
    auto = AutoModelForImageTextToText if around else AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.float32)
    embedding = model.get_input_embeddings().weight
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(0.0 if name.endswith("bias") else 1.0, 0.2, generator=generator)
            elif parameter is embedding and not config.tie_word_embeddings:
                parameter.normal_(generator=generator)
            else:
                parameter.normal_(std=parameter.shape[-1] ** -0.5, generator=generator)
    model.to(dtype).save_pretrained(directory)
    return Path(directory)


def write_tokenizer(directory, chat_template=None) -> None:
    """Add a tokenizer to a checkpoint. Token `i` is the word `w<i>`; any other word is token 0."""
    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(VOCAB_SIZE)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template).save_pretrained(
        directory
    )


def words(tokens) -> str:
    """The text that `write_tokenizer`'s tokenizer reads as `tokens`."""
    return " ".join(f"w{token}" for token in tokens)


def random_tokens(length, seed=0) -> list[int]:
    """A prompt without special tokens."""
    return torch.randint(3, VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def load_reference(directory):
    """The checkpoint as a float32 transformers model."""
    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).eval()


@torch.no_grad()
def reference_logprobs(model, tokens) -> torch.Tensor:
    """`[len(tokens) - 1, vocab]`: row `i` is a transformers model's distribution of `tokens[i + 1]`."""
    return model(torch.tensor([tokens])).logits[0, :-1].float().log_softmax(dim=-1)
