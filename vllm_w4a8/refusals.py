"""What stops start-up, whatever the checkpoint. `moe_features.py` has the experts' own refusals."""

import os
import re

import torch
import vllm
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig

from .options import NAME

TESTED_VLLM = "0.35"
ALLOW_UNTESTED = "W4A8_ALLOW_UNTESTED_VLLM"

# These write into the parameters, as if those still had the checkpoint's layout.
_IN_PLACE_TRANSFERS = ("sparse_nccl", "sparse_disk", "sharded_rdt")
_PROCESSED_FORMATS = ("sharded_state", "runai_streamer_sharded", "ipc_cache")


def accepts_vllm_version() -> bool:
    """A development build that bears the tested number is not that release."""
    tested = re.fullmatch(rf"{re.escape(TESTED_VLLM)}\.\d+(\.post\d+)?(\+.*)?", vllm.__version__)
    return bool(tested) or os.environ.get(ALLOW_UNTESTED) == "1"


def check_vllm_version() -> None:
    if not accepts_vllm_version():
        raise ValueError(
            f"{NAME} is tested with vLLM {TESTED_VLLM}, not {vllm.__version__}, and relies on its internals. "
            f"Install vllm=={TESTED_VLLM}.*, or set {ALLOW_UNTESTED}=1 to go on anyway."
        )


def check_card(capability: int, activations: torch.dtype) -> None:
    if activations == torch.float8_e4m3fn and capability < 89:
        raise ValueError(
            f"{NAME}: FP8 activations need compute capability 8.9, and this GPU has {capability / 10}; "
            'set "activations": "int8"'
        )


def check_engine(config: VllmConfig, reference: bool) -> None:
    """For an engine with a layer that the plugin's own kernels, or its `reference`, will run."""
    from .vllm_internals import builds_serialized_model  # not for every process that checks the version

    offload, parallel, invariant = config.offload_config, config.parallel_config, envs.VLLM_BATCH_INVARIANT
    transfer = config.weight_transfer_config and config.weight_transfer_config.backend
    load_format = config.load_config.load_format
    graphs = config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    serialized = load_format == "tensorizer" and builds_serialized_model()
    refused = {
        '"kernels": "reference" in CUDA graphs; add --enforce-eager': reference and graphs,
        'VLLM_BATCH_INVARIANT with "kernels": "reference"': invariant and reference,
        "VLLM_BATCH_INVARIANT with --enable-eplb, which moves terms between the ranks' sums": invariant
        and parallel.enable_eplb,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "VLLM_RELOAD_MODE=direct; leave it unset": envs.VLLM_RELOAD_MODE == "direct",
        f"the weight transfer back end {transfer!r}; use 'nccl' or 'ipc'": transfer in _IN_PLACE_TRANSFERS,
        f"--load-format {load_format}": load_format in _PROCESSED_FORMATS,
        "--load-format tensorizer for a model that vLLM serialized; load the checkpoint itself": serialized,
    }
    for feature, present in refused.items():
        if present:
            raise ValueError(f"{NAME} does not support {feature}")
