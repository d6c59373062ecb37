"""What a plan needs to know about one of vLLM's layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from ..checkpoints.names import EXPERT, Kind, kind_of_name, needs_floats

# Where a checkpoint has this beside the experts and not in the router, vLLM's loaders pass over it.
ROUTING_BIAS = "e_score_correction_bias"
WEIGHTED = (LinearBase, RoutedExperts, VocabParallelEmbedding)

# A layer's name, and how many layers had it before. Some models give several the same one, or none.
Key = tuple[str, int]
# A place for one projection: a linear's shard id, or an expert's number and shard id.
Slot = Any
Sizes = Mapping[Slot, tuple[int, int]]


class Takes(Enum):
    """The weights that a layer can be given."""

    ANY = auto()
    STOCK = auto()  # floats, or a scheme of vLLM's: its own code reads this weight
    FLOATS = auto()


class Obstacle(Enum):
    """Why a layer that could be ours runs at 16 bits. The values are for the log."""

    MIXED = "the parts of {} differ in their schemes"
    NO_KERNEL = "no kernel takes {} as it is stored"
    REORDERED = "vLLM reorders {} as if it were floats"
    COPIED = "vLLM copies the weights of {} straight into place"
    STACKED = "{} stacks its projections in an unknown way"


class Part(NamedTuple):
    """A module of the checkpoint, and where in the layer it goes."""

    module: str
    slots: tuple[Slot, ...]
    shape: tuple[int, ...] | None = None  # of its floats as they reach the layer, if that is known
    absent: bool = False  # the layer needs it, and does not get it


@dataclass(frozen=True)
class LayerInfo:
    name: str
    kind: Kind
    parts: tuple[Part, ...]
    sizes: Sizes  # N and K for each slot, before sharding
    has_bias: bool = False
    takes: Takes = Takes.ANY
    obstacle: Obstacle | None = None

    @property
    def modules(self) -> list[str]:
        """Those that decide on the layer's scheme."""
        present = [part for part in self.parts if not part.absent]
        return list(dict.fromkeys(part.module for part in present or self.parts))

    @property
    def family(self) -> str | None:
        """What the checkpoint calls this layer, if it is one of experts."""
        expert = self.kind is Kind.EXPERTS and self.parts and EXPERT.fullmatch(self.parts[0].module)
        return expert["layer"] if expert else None


def describe_layer(layer: Any, name: str, parts: tuple[Part, ...], obstacle: Obstacle | None) -> LayerInfo:
    kind, sizes = kind_of(layer, name), sizes_of(layer)
    if isinstance(layer, VocabParallelEmbedding):
        takes = Takes.STOCK if isinstance(layer, ParallelLMHead) else Takes.FLOATS
        return LayerInfo(name, kind, parts, sizes, has_bias=True, takes=takes)
    takes = Takes.FLOATS if kind is Kind.ROUTER else Takes.STOCK if needs_floats(name) else Takes.ANY
    if isinstance(layer, RoutedExperts):
        return LayerInfo(name, kind, parts, sizes, layer.moe_config.has_bias, takes, obstacle)
    known = tuple(sizes) == tuple(getattr(layer, "shard_ids", (None,)))
    return LayerInfo(name, kind, parts, sizes, layer.has_bias, takes, obstacle if known else Obstacle.STACKED)


def kind_of(layer: nn.Module, name: str) -> Kind:
    """The job of a linear or of a set of experts."""
    if isinstance(layer, RoutedExperts):
        return Kind.EXPERTS
    if isinstance(layer, GateLinear):
        return Kind.ROUTER
    kind = kind_of_name(name)
    return Kind.MLP if kind is Kind.EXPERTS else kind  # some models build each expert from linears


def sizes_of(layer: Any) -> Sizes:
    if isinstance(layer, VocabParallelEmbedding):
        return {None: (layer.org_vocab_size, layer.embedding_dim)}
    if isinstance(layer, RoutedExperts):
        moe: Any = layer.moe_config
        n, k = intermediate_size(moe), moe.hidden_dim_unpadded
        shards = {"w1": (n, k), "w3": (n, k), "w2": (k, n)}
        return {(e, s): shards[s] for e in range(moe.num_logical_experts) for s in projections_of(layer)}
    rows: dict[Slot, int] = {None: layer.output_size}
    if isinstance(layer, QKVParallelLinear):
        rows = {
            "q": layer.total_num_heads * layer.head_size,
            "k": layer.total_num_kv_heads * layer.head_size,
            "v": layer.total_num_kv_heads * layer.v_head_size,
        }
    elif isinstance(layer, MergedColumnParallelLinear):
        rows = dict(enumerate(layer.output_sizes))
    return {slot: (n, layer.input_size) for slot, n in rows.items()}


def intermediate_size(moe: Any) -> int:
    """An expert's, as it is stored. Kimi K3 pads narrow shards for vLLM's kernels."""
    return moe.intermediate_size_per_partition_unpadded * moe.tp_size


def expert_parameters(layer: nn.Module) -> list[nn.Parameter]:
    """Not the router's bias, which the layer holds too."""
    return [p for name, p in layer.named_parameters(recurse=False) if name.startswith(("w13_", "w2_"))]


def projections_of(layer: RoutedExperts) -> dict[str, str]:
    """What the model calls an expert's projections, by vLLM's shard id."""
    leaves = {"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name, "w2": layer.ckpt_down_proj_name}
    return {shard: leaf for shard, leaf in leaves.items() if leaf}
