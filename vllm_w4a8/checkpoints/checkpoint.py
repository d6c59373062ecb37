"""A quantized checkpoint: its format's reader, held against the tensors that are really there."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ..options import ACTIVATION_DTYPES, NAME, Options
from . import format_of
from .common import damaged, refuse
from .headers import Header
from .layout import Layout, is_float, surplus, synonym
from .names import DOWN, EXPERT, REARRANGED, needs_floats, split_name
from .scheme import Foreign, Kind, Matrix, Role, Scheme, Site

_BESIDE_ANY_WEIGHT = {"bias", "e_score_correction_bias", "output_scale"}
_BESIDE_ANY_WEIGHT |= {f"{x}_{what}" for x in "qkv" for what in ("scale", "zero_point")}


def check_experts_can_load(model_type: str) -> None:
    """For a layer of experts that is ours."""
    if model_type == "gpt_oss":
        refuse("gpt-oss's experts, which its loader in vLLM copies straight into place")


class Checkpoint:
    """Where a config and the tensors disagree on what is quantized, the tensors are right.

    Without `headers`, as with dummy weights, the config decides.
    """

    def __init__(
        self, config: dict[str, Any], headers: Mapping[str, Header] | None = None, model_type: str = ""
    ) -> None:
        self.format, self.model_type = format_of(config, headers), model_type
        self.layout = Layout(self.format, headers or {})
        self.modules: dict[str, dict[str, Header]] = {}  # as vLLM will get them: see `Layout`
        self.origins: dict[str, str] = {}  # of the modules that are pieces of another
        for module, tensors in self.layout.stored.items():
            self._add(module, tensors)
        self.last_experts = _last_experts(self.modules)
        self.in_model = {module: module for module in self.modules}  # by the name that vLLM's model has
        self.widened: set[str] = set()  # INT4 modules that a layer of ours cannot take as they are
        self.biasless: set[str] = set()  # INT4 modules whose layer in the model has no bias
        self._check_some_expert_is_quantized()

    def _add(self, module: str, tensors: dict[str, Header]) -> None:
        if not self.layout.is_rearranged(module):
            self.modules.setdefault(module, {}).update(tensors)
            return
        for leaf, header in tensors.items():
            for piece, part in self.layout.pieces(module, leaf, torch.empty(header.shape, device="meta")):
                self.modules.setdefault(piece, {})[leaf] = Header(header.dtype, tuple(part.shape))
                if tensors.keys() != {"input_scale"}:
                    self.origins[piece] = module

    def _check_some_expert_is_quantized(self) -> None:
        experts = [module for module in self.modules if EXPERT.fullmatch(module)]
        if experts and all(is_float(self.modules[m]) and self.format.covers(m) for m in experts):
            refuse(
                f"a config that quantizes the experts, but only float tensors for them, such as {experts[0]}",
                "The quantizer skipped them: quantize again, or serve the unquantized model under this flag.",
            )

    def rename(self, rename: Callable[[str], str | None]) -> None:
        """Learn what a model calls the modules, from what it calls their tensors."""
        for name, module in list(self.in_model.items()):
            if renamed := rename(f"{name}.weight"):
                self.in_model[split_name(renamed)[0]] = module

    def scheme_of(self, module: str) -> Scheme | Foreign | None:
        """How one of the checkpoint's modules is stored. None means as floats."""
        if module in self.modules:
            quantized = not is_float(self.modules[module])
        else:
            quantized = self.format.covers(module) and not needs_floats(module)
        return self.format.scheme(self.origins.get(module, module)) if quantized else None

    def block_scheme(self) -> Foreign | None:
        """That of the first linear in block FP8."""
        schemes = (self.scheme_of(module) for module in self.modules if not EXPERT.fullmatch(module))
        return next((s for s in schemes if isinstance(s, Foreign) and s.label.startswith("block")), None)

    def is_widened(self, module: str) -> bool:
        """Whether the module is INT4 on disk, but must reach vLLM as floats."""
        wanted = module in self.widened or needs_floats(module)
        return wanted and isinstance(self.scheme_of(module), Scheme)

    def scheme(self, site: Site, options: Options) -> Scheme | Foreign | None:
        """What a layer of the model runs. None means that it gets floats."""
        for key in ("group_size", "attention_bits"):
            if getattr(options, key) is not None:
                raise ValueError(f"{NAME}: option {key!r} is for unquantized checkpoints; this one fixes it")
        modules = self.modules_of(site)
        if site.kind is Kind.EXPERTS:
            self._check_experts(modules)
        # A part may be another's copy, as Gemma 4's v is its k's. Loading names one that is missing.
        modules = [module for module in modules if module in self.modules] or modules
        found = {module: self.scheme_of(module) for module in modules}
        for module, scheme in found.items():
            if isinstance(scheme, Scheme):
                self.check_names(module, scheme)
            elif scheme and scheme.fault:
                refuse(
                    f"{scheme.fault} in {module}", "Quantize it to 4 bits, or to 8 with sym and no desc_act."
                )
        if not site.has_bias:
            self.biasless.update(module for module in modules if isinstance(found[module], Scheme))
        agreed = _agreed(found, site.kind)
        if isinstance(agreed, Foreign):
            return agreed
        as_floats = site.kind is Kind.ROUTER or needs_floats(site.name) or any(map(self.is_misread, modules))
        if agreed and not as_floats:
            return _with_options(agreed, options)
        quantized = [module for module, scheme in found.items() if scheme]
        if any(isinstance(found[module], Foreign) or module not in self.modules for module in quantized):
            other = next((module for module in modules if found[module] != found[quantized[0]]), None)
            if other:
                refuse(f"different schemes for {quantized[0]} and {other}, which vLLM runs as one layer")
        self.widened.update(quantized)
        return None

    def is_misread(self, module: str) -> bool:
        """Whether the model's own loader would scramble this INT4 module."""
        if module.rpartition(".")[2] not in REARRANGED.get(self.model_type, ()):
            return False
        if not isinstance(scheme := self.scheme_of(module), Scheme):
            return False
        moved = {stored.name for stored in scheme.tensors if stored.kept and stored.has_rows}
        # Llama 4's loader knows these two, whose rows are the weight's.
        return self.model_type != "llama4_text" or moved != {"weight_packed", "weight_scale"}

    def modules_of(self, site: Site) -> list[str]:
        """The checkpoint's modules behind a layer. Those that it does not have keep the model's names."""
        found = [self._find(part) or self._find(site.name) for part in site.parts]
        return list(dict.fromkeys(module or part for module, part in zip(found, site.parts, strict=True)))

    def _find(self, name: str) -> str | None:
        name = name.replace(".mtp_block.", ".")  # a level that only vLLM's draft models have
        candidates = [name, f"{name}.layer"]
        if expert := EXPERT.fullmatch(name):
            layer, projection = expert["layer"], expert["projection"]
            fused = "down_proj" if projection in DOWN else "gate_up_proj"
            for other in (name, f"{layer}.{expert['number']}.{fused}", f"{layer}.{fused}"):
                candidates += [other, synonym(other)]
        return next(
            (self.in_model[candidate] for candidate in candidates if candidate in self.in_model), None
        )

    def _check_experts(self, modules: list[str]) -> None:
        """vLLM's own methods would pass over a missing expert without a word, and all over a surplus one."""
        leaves: dict[tuple[str, bool], set[str]] = defaultdict(set)
        for expert in filter(None, map(EXPERT.fullmatch, modules)):
            if expert["number"] and (tensors := self.modules.get(expert[0])):
                leaves[expert["projection"], is_float(tensors)] |= tensors.keys()
        for module in modules if leaves else ():
            if (tensors := self.modules.get(module)) is None:
                damaged(f"the checkpoint lacks the tensors of {module}")
            if not isinstance(self.scheme_of(module), Scheme):  # ours say which tensor it is as they load
                for leaf in sorted(leaves[module.rpartition(".")[2], is_float(tensors)] - tensors.keys()):
                    damaged(f"the checkpoint lacks {module}.{leaf}")
        for layer, (number, _) in _last_experts(modules).items():
            if (last := self.last_experts.get(layer)) and last[0] > number:
                damaged(f"{last[1]} is one more expert than the model's config has")

    def check_names(self, module: str, scheme: Scheme) -> None:
        if (tensors := self.modules.get(module)) is None:
            return
        for stored in scheme.tensors:
            if stored.required and stored.name not in tensors:
                damaged(f"the checkpoint lacks {module}.{stored.name}")
        for leaf in sorted(tensors.keys() - _BESIDE_ANY_WEIGHT - {stored.name for stored in scheme.tensors}):
            surplus(module, leaf)

    def matrix_of(self, module: str, scheme: Scheme) -> Matrix:
        """A module's size by its own tensors, which must agree on it. Packing may round its columns up."""
        self.check_names(module, scheme)
        tensors, codes, scales = self.modules[module], scheme.kept(Role.CODES), scheme.kept(Role.SCALES)
        assert codes and scales
        sizes = []
        for stored, axis in (scales, 0), (codes, 1):
            shape = tensors[stored.name].shape
            if len(shape) != 2 or 0 in shape:
                damaged(f"{module}.{stored.name} is not a matrix: {list(shape)}")
            sizes.append(shape[axis ^ stored.transposed] * stored.packing[axis])
        matrix = scheme.matrix(*sizes)
        for stored in scheme.tensors:
            try:
                if stored.name in tensors:
                    stored.check(*tensors[stored.name], matrix)
            except ValueError as error:
                damaged(f"cannot load {module}.{stored.name}: {error}")
        return matrix


def _last_experts(modules: Iterable[str]) -> dict[str, tuple[int, str]]:
    """For each layer, its highest expert's number and one of that expert's modules."""
    experts = (expert for expert in map(EXPERT.fullmatch, modules) if expert and expert["number"])
    return dict(sorted((expert["layer"], (int(expert["number"]), expert[0])) for expert in experts))


def _agreed(found: Mapping[str, Scheme | Foreign | None], kind: Kind) -> Scheme | Foreign | None:
    """The scheme that a layer's parts share. The experts' down projections may have weights of their own."""
    downs = [scheme for module, scheme in found.items() if module.endswith(DOWN) and kind is Kind.EXPERTS]
    others = [scheme for module, scheme in found.items() if not (downs and module.endswith(DOWN))] or downs
    first, down = others[0], (downs or others)[0]
    if any(scheme != first for scheme in others) or any(scheme != down for scheme in downs):
        return None
    if first == down:
        return first
    if isinstance(first, Scheme) and isinstance(down, Scheme):
        alike = (first.activation_dtype, first.static_input) == (down.activation_dtype, down.static_input)
        return replace(first, down=down, input_fault=first.input_fault or down.input_fault) if alike else None
    return None


def _with_options(scheme: Scheme, options: Options) -> Scheme:
    if options.activations is None:
        if scheme.input_fault:
            refuse(scheme.input_fault, 'Set the option "activations" to run per-token INT8 or FP8 instead.')
        return scheme
    dtype = ACTIVATION_DTYPES[options.activations]
    # Scales calibrated for one type say little about another, so an override makes them dynamic.
    return scheme if dtype == scheme.activation_dtype else replace(scheme.per_token(), activation_dtype=dtype)
