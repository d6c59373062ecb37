"""What the linear and the MoE method have in common."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import nn
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

from ..checkpoints.names import Kind
from ..checkpoints.scheme import Role, Scheme
from ..compat.internals import set_input_quant_key
from ..errors import NAME, logger
from ..kernels import backends, ops
from ..kernels.quant_types import FP8, INT8, Element, QuantType
from ..kernels.weights import Fp4Weight, InputMap, Int4Weight, KernelWeight, NibbleWeight, WeightFormat
from ..loading.shard import Loaded, set_optional, set_parameter
from ..planning.layers import LayerInfo
from .outliers import LIMITS, Outlier, Remedy
from .producers import Producers
from .quant_activation import QUANT_KEYS
from .reloadable import Reloadable
from .target import Target


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What all layers of an engine share."""

    target: Target
    kernels: str = "auto"  # the option's value
    adapts: bool = False  # no option names the activations
    unseen: bool = False  # the weights are dummies, and a trainer will send the real ones
    exact: bool = False  # even scales that would fold stay exact
    batch_invariant: bool = False
    strict: bool = True  # a missing tensor is an error


class W4A8Method(Reloadable):
    """One layer's scheme, and what became of its weights."""

    def __init__(self, info: LayerInfo, scheme: Scheme, settings: Settings) -> None:
        Reloadable.__init__(self, info)
        self.adapts = settings.adapts and scheme.leaves_inputs_open  # its activations are ours to choose
        # A reload cannot change the type, so weights that cannot be judged get the one that bears more.
        first = FP8 if settings.unseen and settings.target.has(FP8) else settings.target.default_activations
        self.scheme = _with_activations(scheme, first) if self.adapts else scheme
        self.settings = settings
        self.backend = settings.target.backend(settings.kernels)  # `formats` have the outcome
        self.reference = self.backend == backends.REFERENCE.name
        self.uses_meta_device = scheme.rounds
        self.formats: dict[str, WeightFormat] = {}  # of the 4-bit weights, by their parameters' prefix
        self.reorders = False  # the input's columns are permuted as they are quantized
        self.scale_rows = 0  # of its pre-quant scale: none, one for all, or one for each expert
        self.measures = False  # it records the sizes of its rows, for a layer that adapts
        self.waits = False  # until `settle`, its weights stay in the canonical form, as `taken`
        self.taken: dict[str, Loaded] = {}
        self.folding: dict[str, Element] = {}  # for which activations each of those was found to fold
        self.producers: Producers | None = None
        self.remedies: dict[Remedy, Outlier] = {}

    @property
    def wide(self) -> bool:
        """Whether its activations keep 16 bits."""
        return Remedy.WIDE in self.remedies

    def advertise(self, layer: nn.Module) -> None:
        """Tell producers which quantized input the layer takes."""
        self.key: QuantKey | None = None if self.wide else QUANT_KEYS[self.scheme.activation]
        set_input_quant_key(layer, self.key)

    def take(self, layer: nn.Module, prefix: str) -> Loaded:
        """One whole matrix, off the layer. Subclasses measure it here."""
        return self.stagings[prefix].take(layer, self.settings.exact)

    def loaded(self, layer: nn.Module, prefix: str) -> Loaded:
        """For `build`: the matrix that has waited, or else the staged one."""
        if prefix in self.taken:
            return _with_scales(self.taken.pop(prefix), on_host=False)
        return self.take(layer, prefix)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if not self.waits:
            super().process_weights_after_loading(layer)
        elif not self.taken:
            self.taken = {p: _with_scales(self.take(layer, p), self.scheme.rounds) for p in self.stagings}

    def predicted(self) -> Outlier:
        """The worst among the inputs that it quantizes on this rank, and the scales that wait to fold."""
        found = self.producers.outlier() if self.producers else Outlier()
        return max(found, Outlier.in_scales_of(self.info.name)) if self._only_fp8_folds() else found

    def _only_fp8_folds(self) -> bool:
        """FP8 spans more of FP4's exponents than INT8 does, and is much faster than exact scales."""
        if self.settings.exact or self.scheme.activation.element != INT8 or not self.settings.target.has(FP8):
            return False
        uneven = [prefix for prefix in self.taken if not self._folds(prefix, INT8)]
        return bool(uneven) and all(self._folds(prefix, FP8) for prefix in uneven)

    def _folds(self, prefix: str, element: Element) -> bool:
        """Only FP4's answer depends on the activations enough to choose them by."""
        if not isinstance(weight := self.taken[prefix].weight, Fp4Weight):
            return True
        if folds := ops.folds(weight, QuantType(element)):
            self.folding[prefix] = element
        return folds

    def settle(self, layer: nn.Module, outlier: Outlier) -> None:
        """Take the activations that bear this outlier, and build the layer for them."""
        if outlier.weighted > LIMITS[self.scheme.activation.element]:
            if self.settings.target.has(FP8) and outlier.weighted <= LIMITS[FP8]:
                self.scheme, self.remedies[Remedy.FP8] = _with_activations(self.scheme, FP8), outlier
            else:
                self.remedies[Remedy.WIDE] = outlier
            self.advertise(layer)
        self.waits = False
        self.process_weights_after_loading(layer)
        self.folding.clear()  # a reload brings other weights

    def prepare(self, layer: nn.Module, prefix: str, weight: NibbleWeight, gated: bool = False) -> None:
        """Lay a 4-bit weight out for the ops, and put it on the layer."""
        first = self.formats.get(prefix)  # if this is a reload, the format that compiled code expects
        exact = first.exact if first else self.settings.exact
        prepared = ops.prepare(
            weight,
            self.scheme.activation,
            backend=self.backend,
            gated=gated,
            exact=exact,
            batch_invariant=self.settings.batch_invariant,
            known_to_fold=self.folding.get(prefix) == self.scheme.activation.element,
        )
        if first:
            self.check_same_format(first, prepared.format)
        store_kernel_weight(layer, prefix, prepared)
        self.formats.setdefault(prefix, prepared.format)
        if prepared.format.exact and not exact:
            matrix = f" ({prefix.rstrip('_')})" if self.info.kind is Kind.EXPERTS else ""
            logger.info(
                "%s: %s%s keeps exact group scales, which is slower: they are too uneven to fold",
                *(NAME, self.info.name, matrix),
            )

    def foresee(self, layer: nn.Module, leaves: Collection[str]) -> list[str]:
        """Take on what `build` will find, from shapes and a part's `leaves`. Returns what that assumes."""
        raise NotImplementedError

    def _foresee_format(
        self, prefix: str, experts: int, n: int, k: int, weight: QuantType, gated: bool = False
    ) -> None:
        self.formats[prefix] = ops.weight_format(
            experts=experts,
            n=n,
            k=k,
            weight=weight,
            activation=self.scheme.activation,
            backend=self.backend,
            gated=gated,
            exact=self.settings.exact,
            batch_invariant=self.settings.batch_invariant,
        )

    def _foresee_inputs(self, layer: nn.Module, reorders: bool, leaves: Collection[str]) -> list[str]:
        scales = self.scheme.kept(Role.FACTORS)
        self._map_inputs(layer, reorders, int(scales is not None and scales.name in leaves))
        assumed = {
            "no norm weight or row makes an outlier channel": self.adapts,
            "group scales fold": self.formats and not self.settings.exact,
            "the activation order moves columns, alike in fused projections": self.scheme.kept(Role.GROUPS),
            "fused projections and experts share their pre-quant scale": self.scale_rows,
        }
        return [assumption for assumption, applies in assumed.items() if applies]

    @property
    def maps_inputs(self) -> bool:
        """Whether the input is scaled or reordered as it is quantized."""
        return self.reorders or self.scale_rows > 0

    @property
    def gathers(self) -> bool:
        """Whether that is more than a norm can do."""
        return self.reorders or self.scale_rows > 1

    @property
    def exact(self) -> bool:
        return any(form.exact for form in self.formats.values())

    @property
    def packed_bytes(self) -> int:
        """Of this rank's weights on a GPU."""
        return sum(form.packed_bytes for form in self.formats.values())

    def traced_facts(self) -> tuple[object, ...]:
        """All that a compiled graph may depend on."""
        return (
            self.scheme.weight,
            self.scheme.activation,
            (self.scheme.down or self.scheme).activation,
            self.wide,
            self.formats,
            self.reorders,
            self.scale_rows,
            self.backends(),
        )

    def describe(self) -> str:
        """What the layer runs, for the start-up summary."""
        notes = {
            "exact scales": self.exact,
            "reordered inputs": self.reorders,
            "pre-quant scale": self.scale_rows == 1,
            "pre-quant scale for each expert": self.scale_rows > 1,
        }
        return f"{self.scheme.describe(*filter(notes.get, notes))} on {' and '.join(self.backends())}"

    def keep_inputs(self, layer: nn.Module, inputs: InputMap) -> None:
        """Put the input's map on the layer."""
        scales = inputs.pre_quant_scale
        set_optional(layer, "input_order", inputs.perm)
        set_optional(layer, "input_factors", scales)
        if not self.layout:  # a reload must bring a map of the same shape, and the rest follows from that
            self._map_inputs(layer, inputs.perm is not None, 0 if scales is None else len(scales))

    def _map_inputs(self, layer: nn.Module, reorders: bool, scale_rows: int) -> None:
        """Only a producer that knows of the map may quantize for the layer."""
        self.reorders, self.scale_rows = reorders, scale_rows
        if self.maps_inputs:
            set_input_quant_key(layer, None)

    def backends(self) -> list[str]:
        """What multiplies the layer's matrices. One with exact scales can differ from its neighbour."""
        return sorted({form.backend for form in self.formats.values()})


def _with_activations(scheme: Scheme, element: Element) -> Scheme:
    """vLLM's GEMMs for 8-bit weights need both operands of one type."""
    weight = scheme.weight if scheme.weight.element.bits == 4 else QuantType(element)
    return replace(scheme.per_token(element), weight=weight)


def _with_scales(loaded: Loaded, on_host: bool) -> Loaded:
    """Float32 group scales are larger than packed ones. Kept on the device, they would raise its peak."""
    if not isinstance(weight := loaded.weight, Int4Weight):
        return loaded
    scales = weight.scales.to("cpu" if on_host else weight.codes.device)
    return replace(loaded, weight=replace(weight, scales=scales))


def methods_of(model: nn.Module) -> list[W4A8Method]:
    """Each once, although a wrapper may show its layer's."""
    methods = (getattr(layer, "quant_method", None) for layer in model.modules())
    return list(dict.fromkeys(method for method in methods if isinstance(method, W4A8Method)))


def store_kernel_weight(layer: nn.Module, prefix: str, weight: KernelWeight) -> None:
    """As parameters, the tensors take part in vLLM's sleep, offloading and reloading."""
    set_parameter(layer, prefix + "values", weight.values)
    set_parameter(layer, prefix + "group_scales", weight.group_scales)
    set_parameter(layer, prefix + "channel_scales", weight.channel_scales)


def kernel_weight(layer: nn.Module, prefix: str, form: WeightFormat) -> KernelWeight:
    """Looked up for each call, because vLLM may swap a layer's parameters."""
    return KernelWeight(
        getattr(layer, prefix + "values"),
        getattr(layer, prefix + "group_scales"),
        getattr(layer, prefix + "channel_scales"),
        form,
    )
