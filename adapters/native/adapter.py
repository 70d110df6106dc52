"""The adapter for a native decoder."""

import copy
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property

import torch
from torch import Tensor

from decodercheck.reference import Spec

from .. import probing
from ..devices import TF32_EPS
from ..errors import AdapterError, Misbehaviour, NativeError, Unsupported
from ..protocol import Adapter, Limits, Observation, Session, Traits
from ..reference import ReferenceAdapter, build_reference
from ..sites import Site, Structure
from ..timing import Shape, Timer
from ..weights import WeightRule
from .calls import NO_CALL, NativeSession, whole_pass
from .child import abi
from .engine import Engine, Instance, Weights
from .info import Info
from .taps import Taps, read_structure, tapped_sites
from .timing import NativeTimer

_NO_LOAD = "Its weights cannot be set. Define dc_load."
_NO_TAPS = "Its insides cannot be seen. Define dc_load, and tap each block and norm."
_SIZES_OF_WEIGHTS = ("width", "layers", "heads", "ff_width")
_LAST_PROJECTIONS = {"self-attention": "output", "feed-forward": "down"}


class NativeAdapter(Adapter):
    def __init__(self, engine: Engine, info: Info, runtime: str) -> None:
        self.engine, self.spec = engine, info.spec()
        self._twin: ReferenceAdapter | None = None  # the reference that holds its weights, or those that it can take
        if "dc_load" in engine.functions:
            if self.spec is None:
                raise AdapterError("It defines dc_load, but dc_describe does not say which weights it takes. Set spec.")
            sizes = (*_SIZES_OF_WEIGHTS, *["max_length"] * (self.spec.positions == "learned"))
            if missing := [name for name in sizes if name not in self.spec.model_fields_set]:
                raise AdapterError(
                    f"It defines dc_load, so dc_describe must state its sizes. Set {', '.join(missing)}."
                )
            if self.spec.cross_attention:
                raise AdapterError("The C interface has no input for cross-attention. Take it out of the spec.")
            self._twin = ReferenceAdapter(build_reference(self.spec)).variant(info.dtype)
            self.spec = self.spec.stating(Spec.model_fields)
        self._instance = Instance(info, None if info.has_weights else self._twin_weights())
        self.traits = _traits(engine, info, runtime, drawn=self._instance.weights is not None)
        self._insides = cache(self._read_insides)  # shared by every copy

    def _twin_weights(self) -> Weights | None:
        return Weights(self._twin.reference_weights()) if self._twin else None

    def prove_loading(self) -> None:
        self.engine.use(self._instance)

    def forward(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Tensor:
        output = probing.every_position(lambda end: whole_pass(self.engine, self._instance, x[:, :end]), x, self.traits)
        return self._widened(output)

    def _widened(self, output: Tensor) -> Tensor:
        return output.double() if self.traits.dtype == torch.float64 else output

    def session(self, batch: int, memory: Tensor | None = None) -> Session:
        return NativeSession(self.engine, self._instance, batch)

    def generate(self, prompt: Tensor, count: int, memory: Tensor | None = None) -> Tensor:
        raise Unsupported(NO_CALL)

    def forward_with_grad(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Tensor:
        raise Unsupported(NO_CALL)

    def timer(self, shape: Shape) -> Timer:
        return NativeTimer(self, shape, self._instance)

    def fresh(self) -> "NativeAdapter":
        other = copy.copy(self)
        other._instance = replace(self._instance)
        vars(other).pop("_for_sites", None)
        return other

    def restart(self) -> bool:
        self.engine.stop()
        return True

    def variant(self, dtype: torch.dtype | None = None, weight_rule: WeightRule | None = None) -> "NativeAdapter":
        other = self.fresh()
        if dtype:
            info = other._instance.info = self._info_for(dtype)
            coarser = torch.finfo(info.dtype).eps if info.dtype != dtype else None
            other.traits = replace(self.traits, dtype=dtype, rounding=_rounding(info) or coarser)
        is_loaded = self._instance.weights is not None
        if weight_rule and (not self._twin or (weight_rule.nudge and not is_loaded)):
            raise Unsupported(_NO_LOAD)
        other._twin = self._twin and self._twin.variant(dtype, weight_rule)
        other._instance.weights = other._twin_weights() if is_loaded or weight_rule else None
        return other

    def _info_for(self, dtype: torch.dtype) -> Info:
        """Beside half precision, float32 is wide enough to stand in for float64."""
        is_half = self._instance.info.dtype.itemsize == 2
        for wanted in (dtype, *[torch.float32] * (dtype == torch.float64 and is_half)):
            with suppress(Misbehaviour, NativeError):
                info = self.engine.describe(wanted)
                if info.dtype == wanted and not (wanted != dtype and info.tf32):
                    return info
        raise Unsupported(f"It does not compute in {dtype}.")

    def named_weights(self) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        return self.reference_weights(), {}

    def reference_weights(self) -> Mapping[str, Tensor]:
        if self._instance.weights is None:
            remedy = "leave has_weights at 0" if self._twin else "define dc_load"
            raise Unsupported(
                f"Its weights are not known. Give --against, a decoder that it should equal, or {remedy}."
            )
        return self._instance.weights.tensors

    def _read_insides(self) -> tuple[Structure, list[Site]] | str:
        if not (self._twin and self.spec):
            return _NO_TAPS
        x, probe, taps = probing.sample(self, 1, self.longest(2))[0], self.fresh()._instance, Taps(None)
        try:
            output = whole_pass(self.engine, probe, x, taps)
        except (Misbehaviour, NativeError):  # the laws that only call it report this
            return "Its insides cannot be seen, since the pass that looks for its taps fails."
        try:
            sites = tapped_sites(list(taps.seen), self.spec.layers)
            for site in (site for site in sites if site.kind in ("block", "norm") and not site.layer):
                fed = Taps([site], {site: torch.randn(*x.shape[:2], self.spec.width, generator=torch.Generator())})
                whole_pass(self.engine, probe, x, fed)
                before, after = (each.observation(site, *x.shape[:2]) for each in (taps, fed))
                if before and after and before.output.equal(after.output):
                    raise AdapterError(
                        f"Writing to the input of {site} has no effect. Tap the live buffer, not a copy."
                    )

            def is_discarded(block: Site) -> bool:
                return torch.equal(output, whole_pass(self.engine, probe, x, Taps(silence=[block])))

            weights = self._twin.reference_weights()
            return (read_structure(sites, self.spec, weights, is_discarded), sites) if sites else _NO_TAPS
        except (Misbehaviour, NativeError) as error:
            raise AdapterError(
                f"Cannot use the decoder's taps: with a tapped buffer overwritten, {error}\n"
                "Accept any finite values there, or remove the taps."
            ) from None

    def _seen_insides(self) -> tuple[Structure, list[Site]]:
        if isinstance(insides := self._insides(), str):
            raise Unsupported(insides)
        return insides

    def structure(self) -> Structure:
        return self._seen_insides()[0]

    def observe(
        self,
        x: Tensor,
        sites: Collection[Site],
        *,
        memory: Tensor | None = None,
        feed: Mapping[Site, Tensor] | None = None,
        silence: Collection[Site] = (),
    ) -> dict[Site, Observation]:
        untapped = {*sites, *silence} - set(self._seen_insides()[1])
        if not untapped <= set(silence):
            raise Unsupported("Its sublayers cannot be seen. Tap attention and feed_forward too.")
        instance, taps = self._without(untapped) if untapped else self._instance, Taps(sites, feed, silence)
        whole_pass(self.engine, instance, x, taps)
        silent = Observation(torch.empty(0), torch.zeros(*x.shape[:2], self.structure().width or 0))
        seen = {site: silent if site in untapped else taps.observation(site, *x.shape[:2]) for site in sites}
        return {site: observation for site, observation in seen.items() if observation}

    def _without(self, sublayers: Collection[Site]) -> Instance:
        """A sublayer with no tap is silenced by its weights."""
        instance = replace(self._instance)
        assert instance.weights
        names = tuple(f"{site.name}.{_LAST_PROJECTIONS[site.kind]}." for site in sublayers)
        zeros = {
            name: torch.zeros_like(each) for name, each in instance.weights.tensors.items() if name.startswith(names)
        }
        self.engine.load(instance, zeros)
        return instance

    @cached_property
    def _for_sites(self) -> Instance:
        """A decoder whose norms' weights may be overwritten."""
        return replace(self._instance)

    def run_site(self, site: Site, x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        self.engine.load(self._for_sites, {f"{site.name}.{role}": each for role, each in weights.items()})
        taps = Taps([site], {site: x})
        whole_pass(self.engine, self._for_sites, probing.sample(self, *x.shape[:2])[0], taps)
        if (observation := taps.observation(site, *x.shape[:2])) is None:
            raise Unsupported(f"On these inputs the decoder does not tap {site}.")
        return self._widened(observation.output)


def _rounding(info: Info) -> float | None:
    return TF32_EPS if info.tf32 and info.dtype == torch.float32 else None


def _traits(engine: Engine, info: Info, runtime: str, *, drawn: bool) -> Traits:
    settings, functions = engine.settings, engine.functions
    by_steps = "dc_forward" not in functions and info.steps == abi.ONE_TOKEN
    by_prefixes = bool(info.last_position_only) and not by_steps
    limits = Limits(
        length=settings.length.limit(info.sizes.get("max_length")),
        batch=settings.batch.limit(info.max_batch or None),
        chunk=None if info.steps == abi.ANY_CHUNKS else 1,
    )
    if 0 in (limits.length, limits.batch):
        raise AdapterError("The length or batch in the settings is past the limit from dc_describe. Correct one.")
    if by_prefixes and settings.length.multiple > 1:
        raise AdapterError("With last_position_only, pads would hide the real outputs. Leave out the length setting.")
    axes = {"batch": settings.batch, "length": settings.length}
    notes = [f"Inputs are padded to a {axis} that is {sizes}." for axis, sizes in axes.items() if sizes.multiple > 1]
    notes += [probing.BY_STEPS] * by_steps + [probing.BY_PREFIXES] * by_prefixes
    notes += ["Its own weights are the reference's initial ones, given through dc_load."] * drawn
    notes += ["It declares TF32, and is judged at that precision."] * bool(_rounding(info))
    calls = " and ".join(name for name in ("dc_forward", "dc_step") if name in functions)
    return Traits(
        name=engine.name,
        vocab=info.vocab,
        input_width=None if info.vocab else info.sizes["width"],
        output_width=info.output_shape(1, 1)[2],
        dtype=info.dtype,
        device="cpu" if engine.gpu is None and info.memory == abi.HOST else f"cuda:{engine.gpu or 0}",
        convention=f"{calls}, on {'tokens' if info.vocab else 'hidden states'}",
        by_prefixes=by_prefixes,
        by_steps=by_steps,
        weights=info.weights,
        layers=info.sizes.get("layers", 1),
        limits=limits,
        notes=tuple(notes),
        runtime=runtime,
        rounding=_rounding(info),
        is_native=True,
    )
