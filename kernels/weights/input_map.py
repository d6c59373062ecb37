"""What activation ordering and smoothing ask of a weight's input."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class InputMap:
    """Column j of what a weight meets is x[perm[j]] * pre_quant_scale[j], or zero where perm[j] is -1.

    Each tensor is contiguous, and has a row for each expert or one for all. An empty map is false.
    """

    perm: Tensor | None = None  # int32
    pre_quant_scale: Tensor | None = None  # float32

    def __bool__(self) -> bool:
        return self.perm is not None or self.pre_quant_scale is not None

    @property
    def gathers(self) -> bool:
        """Whether it takes more than one row of scales, which is all that the fused norm can apply."""
        return self.perm is not None or (self.pre_quant_scale is not None and len(self.pre_quant_scale) > 1)

    def shared(self) -> "InputMap":
        """The same map, with one row of scales if every expert has that row, and none if they are all 1."""
        scales = self.pre_quant_scale
        if scales is None or bool((scales == 1).all()):
            return InputMap(self.perm)
        return InputMap(self.perm, scales[:1].clone()) if bool((scales == scales[0]).all()) else self
