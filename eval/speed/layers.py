"""Lets single layers of vLLM's be built and called without an engine."""

import contextlib
import itertools
import os
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from vllm_w4a8.layers.select import SingleLayers
from vllm_w4a8.planning.building import answered_by

from . import humming_setup
from .plan import Job
from .timing import DEVICE, ON_GPU, GraphBenchmark
from .vllm_setup import engine_arguments


class LayerBenchmark(GraphBenchmark):
    def __init__(self, job: Job, experts: bool, gemm_rows: Collection[int]) -> None:
        super().__init__(job)
        self.backend = job.setting
        if self.backend.kernel == "humming" and ON_GPU:
            if job.capability:
                humming_setup.build_as(job.capability)
            humming_setup.compile_only(gemm_rows)
            os.nice(5)  # its compiler takes every core, and the others' work on one would finish last
        arguments = engine_arguments(job.folder, self.backend, experts)
        self.config = EngineArgs(
            enforce_eager=True,
            max_model_len=8192,
            max_num_batched_tokens=max(16384, *job.tokens),
            load_format="dummy",
            **arguments,
        ).create_engine_config()
        self.for_life = contextlib.ExitStack()
        self.for_life.enter_context(set_current_vllm_config(self.config))
        init_distributed_environment(1, 0, f"file://{job.folder}/rendezvous", 0, "gloo")
        initialize_model_parallel(1, 1)
        self.numbers = itertools.count()
        self.forget()

    def forget(self) -> None:
        self.config.compilation_config.static_forward_context.clear()
        reset_workspace_manager()
        init_workspace_manager(torch.device("cuda:0" if ON_GPU else "cpu"))
        super().forget()

    def build(self, create: Callable[[str], nn.Module], load: Callable[[Any], Any]) -> nn.Module:
        """vLLM's three steps. `create` takes a name; `load` returns the module that holds the weights."""
        with torch.inference_mode(False), torch.no_grad(), set_default_torch_dtype(torch.bfloat16):
            with torch.device(DEVICE), answered_by(SingleLayers()):
                layer = create(f"model.layers.{next(self.numbers)}.mlp")
            holder = load(layer)
            holder.quant_method.process_weights_after_loading(holder)
        if ON_GPU:
            torch.cuda.empty_cache()
        return layer
