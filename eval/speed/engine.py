"""The whole engine, with torch.compile and CUDA graphs: prefill throughput, decode latency and memory."""

import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from . import model as generated
from .backends import is_ours
from .clocks import busy_seconds, wall_seconds
from .compare import time_ratio
from .plan import ENGINE_SUITES, Job, Row
from .processes import describe_error
from .timing import ON_GPU, release_memory, verdict
from .vllm_setup import engine_arguments, graph_arguments, kernels_of, without_graphs, write_headers

_BATCH = 64
_STEP_TOKENS = 8192
_TOLERANCE = 0.45  # nats, root mean square. Rounding flips some choices of expert, so this is not small


def _weight_bytes(worker: Any) -> int:
    if ON_GPU:
        return int(worker.model_runner.model_memory_usage)
    # On a CPU, vLLM's count includes other processes.
    return sum(parameter.nbytes for parameter in worker.get_model().parameters())


class Benchmark:
    def __init__(self, job: Job) -> None:
        self.job, self.model = job, ENGINE_SUITES[job.suite][job.shapes[0]]
        self.backend = replace(job.setting, attention=self.model.int4_attention)
        self.samples: list[dict[str, float]] = []
        self.row: Row = {"shape": job.shapes[0]}

    def warm(self) -> None:
        """An engine compiles as it starts, which takes all its memory."""

    def prepare(self) -> None:
        self.llm = self._start()
        self.row["kernel"] = self.llm.apply_model(kernels_of)[0]
        self.row["weight_bytes"] = self.llm.collective_rpc(_weight_bytes)[0]
        try:
            self.row |= verdict(self._error(), _TOLERANCE) | self._spread()
        except Exception as error:  # the engine may still be fit to time
            self.row["failure"] = f"not checked: {describe_error(error)}"
        if is_ours(self.job.backend):
            from vllm_w4a8.report import report

            summary = self.llm.apply_model(report)[0]
            counts = "norms_hoisted", "routers_hoisted", "moe_calls", "moe_hand_overs"
            self.row |= {key: getattr(summary, key) for key in counts}
        self._sample()  # whatever still has to compile does so now
        release_memory()

    def sample(self) -> None:
        self.samples.append(self._sample())

    def measure(self) -> Iterator[Row]:
        series = {key: [round(sample[key], 4) for sample in self.samples] for key in self.samples[0]}
        medians = {key: statistics.median(values) for key, values in series.items()}
        yield self.row | medians | {"samples": series} | ({"gpu_busy": self._busy(medians)} if ON_GPU else {})

    def _busy(self, medians: dict[str, float]) -> Row | str:
        """For each figure, the share of its time in which the GPU works. The rest is the host's."""
        try:
            alone = self._sample(busy_seconds)
        except Exception as error:  # a machine may forbid profiling
            return f"not measured: {describe_error(error)}"
        return {key: round(time_ratio(key, alone[key], medians[key]), 3) for key in medians}

    def _start(self) -> LLM:
        model, backend = self.model, self.backend

        @register_model_loader("generated")
        class GeneratedLoader(DefaultModelLoader):
            def get_all_weights(self, *unused: Any) -> Any:
                return generated.checkpoint(model, backend)

        if model.experts.is_gpt_oss:
            write_headers(self.job.folder, generated.checkpoint(model, backend))
        longest = max(model.prefill[1], model.prompt + model.generated) + 16
        cached_tokens = _BATCH * (model.prompt + model.generated + 16) + _STEP_TOKENS
        return LLM(
            **engine_arguments(self.job.folder, backend, True, **generated.config_fields(model)),
            **graph_arguments([model.prompt, _STEP_TOKENS], [1, _BATCH]),
            load_format="generated",
            max_model_len=longest,
            max_num_seqs=_BATCH,
            max_num_batched_tokens=_STEP_TOKENS,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=cached_tokens * model.layers * 4 * model.kv_heads * model.head_size,
            gpu_memory_utilization=0.05,  # only the share that must be free; other engines start beside it
        )

    def _prompts(self, count: int, length: int) -> list[list[int]]:
        draw = random.Random(length)
        return [draw.choices(range(self.model.vocabulary), k=length) for _ in range(count)]

    def _generate(self, prompts: list[list[int]], tokens: int, **sampling: Any) -> list[Any]:
        params = SamplingParams(
            max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **sampling
        )
        requests: list[Any] = [{"prompt_token_ids": prompt} for prompt in prompts]
        return list(self.llm.generate(requests, params, use_tqdm=False))

    def _sample(self, clock: Callable[[Callable[[], object]], float] = wall_seconds) -> dict[str, float]:
        def seconds(count: int, length: int, tokens: int) -> float:
            print(f"Batch {count}: {length} tokens in and {tokens} out for each request")
            return clock(partial(self._generate, self._prompts(count, length), tokens))

        count, length = self.model.prefill
        with without_graphs(self.llm):
            sample = {"prefill_tokens_per_s": count * length / seconds(count, length, 1)}
        sample["graph_prefill_tokens_per_s"] = count * length / seconds(count, length, 1)
        for batch in (1, _BATCH):  # the difference leaves out the prompts and the first steps
            short, long = (seconds(batch, self.model.prompt, 2 + n) for n in (0, self.model.generated))
            sample[f"batch_{batch}_ms"] = 1e3 * (long - short) / self.model.generated
        return sample

    def _error(self) -> float:
        """Against float32, over one request's prompt or over its decoded tokens, whichever is worse."""
        [prompt] = self._prompts(1, self.model.prompt)
        [result] = self._generate([prompt], self.model.generated, prompt_logprobs=0, logprobs=0)
        tokens = [*prompt, *result.outputs[0].token_ids]
        tables = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        got = torch.tensor([table[token].logprob for table, token in zip(tables, tokens[1:], strict=True)])
        squares = (got - generated.logprobs(self.model, tokens).cpu()).square()
        return float(
            torch.stack([part.mean() for part in squares.tensor_split([len(prompt) - 1])]).max().sqrt()
        )

    def _spread(self) -> Row:
        """How tokens fall on experts, as means over the layers.

        A CUDA graph shows Python nothing, so the decoded sequences go through once more without, as prompts.
        """
        size, prompts = self.model.experts, self._prompts(_BATCH, self.model.prompt)
        results = self._generate(prompts, self.model.generated)
        sequences = [[*p, *r.outputs[0].token_ids][-len(p) :] for p, r in zip(prompts, results, strict=True)]
        seen: dict[nn.Module, list[Tensor]] = {}

        def note(router: nn.Module, inputs: Any, output: Any) -> None:
            seen.setdefault(router, []).append(output[0].topk(size.top_k).indices)

        def watch(model: nn.Module) -> list[Any]:
            return [
                m.register_forward_hook(note) for name, m in model.named_modules() if name.endswith(".gate")
            ]

        [hooks] = self.llm.apply_model(watch)
        with without_graphs(self.llm):
            self._generate(sequences, 1)
        for hook in hooks:
            hook.remove()
        if not seen:
            return {"spread": "not measured: no router was called as a module"}
        layers = [torch.cat(steps)[: _BATCH * self.model.prompt] for steps in seen.values()]
        loads = torch.stack([ids.flatten().bincount(minlength=size.number) for ids in layers]).float()
        last_steps = [ids[self.model.prompt - 1 :: self.model.prompt] for ids in layers]
        spread = {
            "experts_used": float((loads > 0).sum(1).float().mean()),
            "busiest_over_mean": float((loads.amax(1) / loads.mean(1)).mean()),
            "experts_in_a_batch_64_step": statistics.mean(len(ids.unique()) for ids in last_steps),
        }
        return {"spread": {key: round(value, 2) for key, value in spread.items()}}
