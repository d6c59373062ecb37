"""Keeps vLLM from unpickling a model's weights, which it does for a checkpoint without safetensors."""

from pathlib import Path

from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.model_loader.weight_utils import filter_files_not_needed_for_inference
from vllm.transformers_utils.repo_utils import list_filtered_repo_files

from .options import NAME

_ALWAYS, _AS_A_LAST_RESORT = ("pt", "npcache"), ("auto", "hf")


def check_no_pickles(model: ModelConfig, load: LoadConfig) -> None:
    if load.load_format in _ALWAYS:
        raise ValueError(f"{NAME} does not unpickle weights, as --load-format {load.load_format} would")
    if load.load_format not in _AS_A_LAST_RESORT:
        return
    top = _top_files(model)
    pickles = filter_files_not_needed_for_inference([name for name in top if name.endswith((".bin", ".pt"))])
    if pickles and not any(name.endswith(".safetensors") for name in top):
        raise ValueError(
            f"{NAME} does not unpickle weights, and {model.model} has {min(pickles)} "
            "in place of safetensors. Save the model as safetensors."
        )


def _top_files(model: ModelConfig) -> list[str]:
    if (folder := Path(model.model)).is_dir():  # vLLM lists a path once, and a folder may have changed since
        return [file.name for file in folder.iterdir() if file.is_file()]
    return [name for name in list_filtered_repo_files(model.model, ["*"], model.revision) if "/" not in name]
