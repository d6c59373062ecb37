"""The whole engine, with torch.compile and CUDA graphs: prefill throughput, decode latency and memory."""

import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm import LLM
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from vllm_w4a8.cli.bench import weight_bytes
from vllm_w4a8.offline.timing import (
    Clock,
    decode_ms_per_token,
    generate,
    greedy,
    prefill_tokens_per_s,
    random_prompts,
    wall_seconds,
)

from . import humming_setup
from .backends import Backend, is_ours
from .clocks import busy_seconds
from .compare import time_ratio
from .fallbacks import fall_back
from .model import checkpoint
from .model_config import config_fields
from .model_reference import logprobs
from .plan import Job, Row
from .processes import describe_error
from .reference import route
from .shapes import BATCH, GPT_OSS, STEP_TOKENS, Model
from .timing import ON_GPU, release_memory, verdict
from .vllm_setup import engine_arguments, graph_arguments, kernels_of, without_graphs, write_headers

TOLERANCE = 0.45  # nats, root mean square. Rounding flips some choices of expert, so this is not small


def register_loader(model: Model, backend: Backend) -> str:
    """Returns the load format that gives vLLM this model's generated weights."""

    @register_model_loader("generated")
    class GeneratedLoader(DefaultModelLoader):
        def get_all_weights(self, *unused: Any) -> Any:
            return checkpoint(model, backend)

    return "generated"


class Benchmark:
    def __init__(self, job: Job) -> None:
        self.job, self.model, self.backend = job, job.model, job.setting
        self.samples: list[dict[str, float]] = []
        self.row: Row = {"shape": job.shapes[0]}

    def warm(self) -> None:
        """An engine compiles as it starts, which takes all its memory."""

    def prepare(self) -> None:
        self.llm = self._start()
        release_memory()
        self.row["kernel"] = self.llm.apply_model(kernels_of)[0]
        self.row["weight_bytes"] = self.llm.collective_rpc(weight_bytes)[0]
        self.row |= verdict(self._error(), TOLERANCE) | self._spread()
        if is_ours(self.job.backend):
            from vllm_w4a8.report import report

            summary = self.llm.apply_model(report)[0]
            hoisted = "norms_hoisted", "norms_unquantized", "routers_hoisted"
            counts = "layers", "floats_on_gemv", *hoisted, "moe_calls", "moe_hand_overs", "moe_fused_norms"
            self.row |= {key: getattr(summary, key) for key in counts}
        self._sample(wall_seconds)  # whatever still has to compile does so now
        release_memory()

    def sample(self) -> None:
        self.samples.append(self._sample(wall_seconds))

    def measure(self) -> Iterator[Row]:
        series = {key: [round(sample[key], 4) for sample in self.samples] for key in self.samples[0]}
        medians = {key: statistics.median(values) for key, values in series.items()}
        yield self.row | medians | {"samples": series} | (self._in_gpu_time(medians) if ON_GPU else {})

    def _in_gpu_time(self, medians: dict[str, float]) -> Row:
        """The figures by the GPU's work alone, and that work's share of the wall clock."""
        try:
            alone = self._sample(busy_seconds)
        except Exception as error:  # a machine may forbid profiling
            return {"gpu_busy": f"not measured: {describe_error(error)}"}
        return {
            "gpu": {key: round(value, 4) for key, value in alone.items()},
            "gpu_busy": {key: round(time_ratio(key, alone[key], medians[key]), 3) for key in medians},
        }

    def _start(self) -> LLM:
        model, backend = self.model, self.backend
        if model.family == GPT_OSS:
            write_headers(self.job.folder, checkpoint(model, backend))
        arguments = engine_arguments(self.job.folder, backend, True, **config_fields(model))
        prefill_steps, decode_steps = [model.prompt, STEP_TOKENS], [1, BATCH]
        if ON_GPU:
            self.row["fallbacks"] = fall_back(model, arguments)
        if ON_GPU and backend.may_be_humming:
            steps = *prefill_steps, *decode_steps
            rows = {tokens * each for tokens in steps for each in (1, model.experts.top_k)}
            humming_setup.compile_only(rows, cover_the_rest=True)
        return LLM(
            **arguments,
            **graph_arguments(prefill_steps, decode_steps),
            load_format=register_loader(model, backend),
            max_model_len=max(model.prefill[1], model.prompt + model.generated) + 16,
            max_num_seqs=BATCH,
            max_num_batched_tokens=STEP_TOKENS,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=model.cache_bytes,
            gpu_memory_utilization=0.05,  # only the share that must be free; other engines start beside it
        )

    def _sample(self, clock: Clock) -> dict[str, float]:
        """What it prints heads the profiler's lists of kernels in the log."""
        llm, model = self.llm, self.model

        def prefill() -> float:
            generate(llm, [[0]], greedy(1))  # after any call to the workers, an 8-bit head is rounded again
            return prefill_tokens_per_s(llm, *model.prefill, clock)

        print("Prefill, without graphs and then with")
        with without_graphs(llm):
            sample = {"prefill_tokens_per_s": prefill()}
        sample["graph_prefill_tokens_per_s"] = prefill()
        for batch in 1, BATCH:
            print(f"Batch {batch}: a short answer, and then {model.generated} more tokens")
            sample[f"batch_{batch}_ms"] = decode_ms_per_token(
                llm, batch, model.prompt, model.generated, clock
            )
        return sample

    def _error(self) -> float:
        """Against float32: the worst of prefill and decode, for a request alone and for one in a batch.

        Those are the sizes that are timed, and each has kernels of its own.
        """
        model, sequences, got = self.model, [], []
        watched = greedy(model.generated, prompt_logprobs=0, logprobs=0)
        for batch in 1, BATCH:
            prompts = random_prompts(self.llm, batch, model.prompt)
            others = [greedy(model.generated) for _ in prompts[1:]]
            result = generate(self.llm, prompts, [*others, watched])[-1]
            tokens = [*prompts[-1], *result.outputs[0].token_ids]
            tables = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
            got.append([table[token].logprob for table, token in zip(tables, tokens[1:], strict=True)])
            sequences.append(tokens)
        squares = (torch.tensor(got) - logprobs(model, sequences).cpu()).square()
        errors = torch.stack([part.mean(1) for part in squares.tensor_split([model.prompt - 1], 1)]).sqrt()
        print(f"Errors in prefill and in decode, alone and in a batch: {errors.tolist()}")
        return float(errors.max())

    def _spread(self) -> Row:
        """How tokens fall on experts, as means over the layers.

        A CUDA graph shows Python nothing, so the decoded sequences go through once more without, as prompts.
        """
        size, prompts = self.model.experts, random_prompts(self.llm, BATCH, self.model.prompt)
        results = generate(self.llm, prompts, greedy(self.model.generated))
        sequences = [[*p, *r.outputs[0].token_ids][-len(p) :] for p, r in zip(prompts, results, strict=True)]
        seen: dict[nn.Module, list[Tensor]] = {}

        def note(router: nn.Module, inputs: Any, output: Any) -> None:
            logits = output[0] if isinstance(output, tuple) else output
            if logits.numel():  # a hoisted router gives the model's own code nothing
                seen.setdefault(router, []).append(route(logits, size)[1])

        def watch(model: nn.Module) -> list[Any]:
            return [
                m.register_forward_hook(note)
                for name, m in model.named_modules()
                if name.endswith(self.model.router_name)
            ]

        [hooks] = self.llm.apply_model(watch)
        try:
            with without_graphs(self.llm):
                generate(self.llm, sequences, greedy(1))
        finally:
            for hook in hooks:
                hook.remove()
        if not seen:
            return {"spread": "not measured: no router was called as a module"}
        layers = [torch.cat(steps)[: BATCH * self.model.prompt] for steps in seen.values()]
        loads = torch.stack([ids.flatten().bincount(minlength=size.number) for ids in layers]).float()
        last_steps = [ids[self.model.prompt - 1 :: self.model.prompt] for ids in layers]
        spread = {
            "experts_used": float((loads > 0).sum(1).float().mean()),
            "busiest_over_mean": float((loads.amax(1) / loads.mean(1)).mean()),
            "experts_in_a_batch_64_step": statistics.mean(len(ids.unique()) for ids in last_steps),
        }
        return {"spread": {key: round(value, 2) for key, value in spread.items()}}
