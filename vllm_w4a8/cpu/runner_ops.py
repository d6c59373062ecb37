"""The model runner's bookkeeping and sampling ops. Names and parameters are those of `vllm._cpu_ops`.

The runner keeps each request's state in one row of its tables; `idx_mapping` gives that row for each
request of the batch. The batch's tokens are concatenated, and `query_start_loc` bounds each request's.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def _requests(idx_mapping: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's row, its first token in the batch and the token after its last."""
    bounds = query_start_loc.tolist()
    return zip(idx_mapping.tolist(), bounds, bounds[1:], strict=False)


def gather_block_table_cpu(
    block_table: Tensor, output: Tensor, idx_mapping: Tensor, num_blocks: Tensor, num_reqs_padded: int
) -> None:
    for request, row in enumerate(idx_mapping.tolist()):
        used = int(num_blocks[row])
        output[request, :used] = block_table[row, :used]


def compute_slot_mapping_cpu(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    slot_mapping.fill_(pad_slot_id)
    if mapping_enabled:
        rows = idx_mapping.repeat_interleave(query_start_loc[: len(idx_mapping) + 1].diff())
        positions = positions[: len(rows)]
        blocks = block_table[rows, positions // block_size].long()
        slot_mapping[: len(rows)] = blocks * block_size + positions % block_size


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    for row, start, stop in _requests(idx_mapping, query_start_loc):
        done, prompt_length = int(num_computed_tokens[row]), int(prefill_len[row])
        if done < prompt_length:
            end = done + stop - start
            input_ids[start:stop] = all_token_ids[row, done:end]
            next_prefill_tokens[..., row] = all_token_ids[row, end] if end < prompt_length else 0


def prepare_pos_seq_lens_cpu(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, pos: Tensor, seq_lens: Tensor
) -> None:
    seq_lens.zero_()
    for request, (row, start, stop) in enumerate(_requests(idx_mapping, query_start_loc)):
        done = int(num_computed_tokens[row])
        seq_lens[request] = done + stop - start
        pos[start:stop] = torch.arange(done, done + stop - start)


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    """Feed decoding requests their last sampled token, and return the tokens that need logits.

    There are never drafts: vLLM refuses speculative decoding on this runner.
    """
    last_tokens = query_start_loc[1 : len(idx_mapping) + 1].long() - 1
    decoding = seq_lens[: len(idx_mapping)] > prefill_len[idx_mapping]
    input_ids[last_tokens[decoding]] = (
        last_sampled_tokens[idx_mapping[decoding]].flatten().to(input_ids.dtype)
    )
    return last_tokens


def post_update_cpu(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    for request, row in enumerate(idx_mapping.tolist()):
        if row < 0:
            continue
        for token in sampled_tokens[request, : num_sampled[request]].tolist():
            last_sampled_tokens[row] = all_token_ids[row, total_len[row]] = token
            total_len[row] += 1
            if output_bin_counts is not None:
                output_bin_counts[row, token] += 1
        fed = 0 if query_start_loc is None else query_start_loc[request + 1] - query_start_loc[request]
        num_computed_tokens[row] += fed - num_rejected[request]


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """The token that follows each token of the batch."""
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for row, start, stop in _requests(idx_mapping, query_start_loc):
        tokens = all_token_ids[row, int(num_computed_tokens[row]) + 1 :][: stop - start]
        following[start : start + len(tokens)] = tokens
    return following


def gumbel_sample_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Sample by adding Gumbel noise, which depends only on the request's seed and position."""
    sampled = logits.argmax(dim=-1)
    for request, row in enumerate(expanded_idx_mapping.tolist()):
        if temperature[row] != 0:
            generator = np.random.default_rng([int(seeds[row]) % 2**64, int(positions[request])])
            noise = torch.from_numpy(generator.gumbel(size=logits.shape[1]))
            scaled = logits[request] / temperature[row] if apply_temperature else logits[request]
            sampled[request] = (scaled + noise).argmax()
    return sampled


def apply_logit_bias_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order."""
    for scores, row, position in zip(logits, expanded_idx_mapping.tolist(), positions.tolist(), strict=False):
        if num_allowed_token_ids[row]:
            allowed = allowed_token_ids[row, : num_allowed_token_ids[row]]
            kept = scores[allowed]
            scores.fill_(-torch.inf)
            scores[allowed] = kept
        biased = int(num_logit_bias[row])
        scores[logit_bias_token_ids[row, :biased]] += logit_bias[row, :biased]
        if position + 1 < min_lens[row]:
            stops = stop_token_ids[row, : num_stop_token_ids[row]]
            stop_scores = scores[stops]
            scores[stops] = -torch.inf
            if check_all_masked_rows and restore_when_all_masked[row] and scores.isneginf().all():
                scores[stops] = stop_scores  # a finished grammar allows nothing but stopping
