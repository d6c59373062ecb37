"""The private state of vLLM's reloads, in a model and in its worker."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from vllm.model_executor.model_loader.reload import layerwise, lifecycle, meta

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

# Tensors that stay in place during a reload, so that loaders write straight into them.
STAY_IN_PLACE = meta.SKIP_TENSORS
# Those of them whose loaders vLLM does not wrap.
UNWATCHED = meta.SKIP_LOAD_TENSORS

Note = Callable[[str, Mapping[str, Any]], None]


def reload_layerwise(model: nn.Module) -> None:
    """vLLM's direct reload would write a checkpoint's tensors straight over our packed ones."""
    if hasattr(model, "_ckpt_param_names"):
        del model._ckpt_param_names


class StartMark:
    """vLLM tells no one of a reload, but marks every module. One without tensors has no use for its mark."""

    def __init__(self, model: nn.Module) -> None:
        self.layer = next(layer for layer in model.modules() if not layerwise.get_layer_tensors(layer))

    def is_set(self) -> bool:
        """Whether vLLM has begun a layerwise reload of the whole model since `take`."""
        return layerwise.get_layerwise_info(self.layer).can_load()

    def take(self) -> bool:
        started = self.is_set()
        layerwise.get_layerwise_info(self.layer).reset()
        return started


def served_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that requests read, although a reload may have set them aside."""
    if aside := layerwise.get_layerwise_info(layer).kernel_tensors:
        return aside[0] | aside[1]
    return layerwise.get_layer_tensors(layer)


def checkpoint_parameters(layer: nn.Module) -> list[str]:
    """What a reload makes anew for the layer, and fills with zeros where no tensor comes."""
    parameters = layerwise.get_layerwise_info(layer).restore_metadata[0]
    return [name for name, parameter in parameters.items() if parameter.numel()]


class _Arrivals(list[Any]):
    def __init__(self, note: Note) -> None:
        self.note = note

    def append(self, arrival: Any) -> None:
        self.note(arrival[0], arrival[1].arguments)
        super().append(arrival)


def watch_arrivals(layer: nn.Module, note: Note) -> bool:
    """`note` gets each parameter's name and its loader's arguments, before any write. False if it cannot."""
    info = layerwise.get_layerwise_info(layer)
    info.loaded_weights = _Arrivals(note)
    return info.can_load()


def reload_has_brought(layer: nn.Module, name: str) -> bool:
    """Whether any part of this parameter has come, for a layer that is being reloaded."""
    return any(loaded == name for loaded, _ in layerwise.get_layerwise_info(layer).loaded_weights)


def abandon_reload(model: nn.Module) -> None:
    """Give every layer that is being reloaded its tensors back, and drop what has come for it."""
    for layer in model.modules():
        info = layerwise.get_layerwise_info(layer)
        if info.kernel_tensors is not None:
            layerwise._place_kernel_tensors(layer, info)
            info.reset()
    layerwise.LOADING_LAYERS.clear()
    lifecycle._weight_update_active = False
    vars(model).pop("_direct_reload_begun", None)


def model_in_update(worker: "Worker") -> nn.Module | None:
    """The model between a worker's `start_weight_update` and its `finish_weight_update`."""
    if not worker._weight_update_active:
        return None
    return worker.get_draft_model() if worker._weight_update_is_draft else worker.get_model()


def end_update(worker: "Worker") -> None:
    """As the worker does when a chunk fails. Otherwise it refuses to start another update."""
    if worker._weight_update_active:
        worker._end_weight_update(refresh=False)


def draft_update_is_incomplete(worker: "Worker") -> bool:
    return True in worker._incomplete_weight_updates


def discarded_by_sleep(worker: "Worker") -> Callable[[Tensor], bool]:
    """Whether sleep at level 2 drops a tensor. It frees only the memory of vLLM's own allocator."""
    pooled = worker.model_config.enable_cumem_allocator
    storages = worker._discardable_parameters(worker.get_model()) if pooled else ()
    return lambda tensor: tensor.untyped_storage().data_ptr() in storages
