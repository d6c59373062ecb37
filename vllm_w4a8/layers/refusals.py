"""What stops start-up, whatever the checkpoint. `loading/moe_support.py` has the experts' own refusals."""

from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig

from ..compat.releases import starts_from_a_placement
from ..errors import NAME
from ..kernels.quant_types import Element
from .target import Target

# These write into the parameters, as if those still had the checkpoint's layout.
_IN_PLACE_TRANSFERS = ("sparse_nccl", "sparse_disk", "sharded_rdt")
_PROCESSED_FORMATS = ("sharded_state", "runai_streamer_sharded", "ipc_cache", "model_share")


def check_card(target: Target, activations: Element) -> None:
    if not target.has(activations):
        raise ValueError(
            f"{NAME}: {activations} activations need compute capability 8.9, and this GPU has "
            f'{(target.capability or 0) / 10}; set "activations": "int8"'
        )


def check_engine(config: VllmConfig, reference: bool) -> None:
    """For an engine with a layer that the plugin's own kernels, or its `reference`, will run."""
    offload, parallel, invariant = config.offload_config, config.parallel_config, envs.VLLM_BATCH_INVARIANT
    transfer = config.weight_transfer_config and config.weight_transfer_config.backend
    load_format = config.load_config.load_format
    graphs = config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    refused = {
        '"kernels": "reference" in CUDA graphs; add --enforce-eager': reference and graphs,
        'VLLM_BATCH_INVARIANT with "kernels": "reference"': invariant and reference,
        "VLLM_BATCH_INVARIANT with --enable-eplb, which moves terms between the ranks' sums": invariant
        and parallel.enable_eplb,
        "initial_placement in --eplb-config": starts_from_a_placement(parallel),
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "VLLM_RELOAD_MODE=direct; leave it unset": envs.VLLM_RELOAD_MODE == "direct",
        f"the weight transfer back end {transfer!r}; use 'nccl' or 'ipc'": transfer in _IN_PLACE_TRANSFERS,
        f"--load-format {load_format}": load_format in _PROCESSED_FORMATS,
    }
    for feature, present in refused.items():
        if present:
            raise ValueError(f"{NAME} does not support {feature}")
