"""The models that the quantizer knows, and how their checkpoints name what transformers' modules hold."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Architecture:
    renames: dict[str, str] = field(default_factory=dict)  # a parameter's prefix -> the checkpoint's
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of one stored expert
    norm_offset: float = 0.0  # its norms multiply by this plus their weight

    def stored(self, name: str) -> str:
        for prefix, stored in self.renames.items():
            if name.startswith(prefix):
                return stored + name.removeprefix(prefix)
        return name


# Keyed by the `model_type` of the text model.
ARCHITECTURES = {
    "deepseek_v3": Architecture(),
    "granitemoe": Architecture(
        {
            "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
            "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
            "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
        }
    ),
    "llama": Architecture(),
    "mixtral": Architecture({"mlp.": "block_sparse_moe."}, ("w1", "w3", "w2")),
    "olmoe": Architecture(),
    "qwen3": Architecture(),
    "qwen3_5_moe_text": Architecture(norm_offset=1.0),
    "qwen3_moe": Architecture(),
}
