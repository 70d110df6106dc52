"""The adapter for a kernel."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ..devices import TF32_EPS, can_compute, product_rounding
from ..errors import AdapterError, Misbehaviour, Refused, describe
from ..probing import as_sum
from ..protocol import Adapter, KernelArguments, KernelTraits, Limits, Traits, View
from ..sites import NormSite, Site, Structure
from ..timing import Shape, Timer
from ..torch_module.execution import prove_attention
from .calling import Caller, Kernel
from .timing import KernelTimer

_CALLS = {
    "attention": "q, k, v",
    "norm": "x, weight, bias, eps",
    "add_norm": "x, residual, weight, bias, eps",
    "rope": "x, positions",
}
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_EPSILONS = (1e-5, 1e-6, 1e-3)
_MIDDLING_WIDTH = 1024


class _Fatal(Exception):
    """A probe has left the device unusable."""


class KernelAdapter(Adapter):
    def __init__(self, kernel: Kernel, dtype: torch.dtype, device: str, sdpa: str | None) -> None:
        self.kernel = kernel
        self.caller = Caller(kernel, dtype, device, sdpa)
        layout = f", laid out as {kernel.layout}" * (kernel.traits.kind in ("attention", "rope"))
        self.traits = Traits(
            name=kernel.__name__,
            dtype=dtype,
            device=device,
            convention=f"{kernel.__name__}({_CALLS[kernel.traits.kind]}){layout}",
            runtime=sdpa and f"the {sdpa} attention backend",
            limits=Limits(length=kernel.traits.longest_past if kernel.traits.kind == "rope" else None),
            kernel=kernel.traits,
        )
        self._norms: dict[Site, NormSite] = {}
        self._fatal: Misbehaviour | None = None
        try:
            self._prove(sdpa)
        except _Fatal as error:
            self._fatal = Misbehaviour(str(error))  # for the first law to report

    def _prove(self, sdpa: str | None) -> None:
        proven = self._first_shape_accepted()
        if sdpa:
            sample = self.sample(proven.sizes[0], proven.length_multiple)
            prove_attention(self.traits.name, partial(self._probe, sample))
        self.traits = replace(self.traits, kernel=proven)
        if "norm" in proven.kind:
            self._norms = self._norm_sites(proven)
        may_use_tf32 = proven.kind == "attention" and self.traits.dtype == torch.float32 and self.traits.device != "cpu"
        if may_use_tf32 and self._drops_bits(proven):
            note = "It multiplies with 10 bits, as TF32 does, and is judged at that precision."
            self.traits = replace(self.traits, rounding=TF32_EPS, notes=(note,))

    def _probe(self, arguments: KernelArguments) -> Tensor | Exception:
        try:
            return self.caller.call(arguments, {})[0]
        except AdapterError:
            raise
        except Exception as error:
            if self.is_lost():
                shape = next(list(each.shape) for each in arguments.values() if isinstance(each, Tensor))
                raise _Fatal(f"a call before this case, on {shape}, raised {describe(error)}") from None
            return error

    def sample(self, size: int, length: int, batch: int = 1, heads: int = 2) -> KernelArguments:
        generator, kind = torch.Generator().manual_seed(0), self.kernel.traits.kind
        shape = (batch, length, size) if "norm" in kind else (batch, length, heads, size)
        draw = partial(torch.randn, shape, generator=generator)
        arguments: dict[str, Tensor | float | None] = {name: draw() for name in _CALLS[kind].split(", ")}
        if "norm" in kind:
            bias = torch.zeros(size) if self.kernel.traits.centres else None
            return arguments | {"weight": torch.ones(size), "bias": bias, "eps": _EPSILONS[0]}
        return arguments | ({"positions": torch.arange(length).repeat(batch, 1)} if kind == "rope" else {})

    def _first_shape_accepted(self) -> KernelTraits:
        """An exception that is no refusal changes nothing: if anything runs at all, the laws will report it."""
        given, errors, chosen = self.kernel.traits, [], None
        multiples = _MULTIPLES if given.length_multiple == 1 else (given.length_multiple,)
        for size, multiple in product(given.sizes, multiples):
            found = self._probe(self.sample(size, self.longest(3 * multiple)))
            if not isinstance(found, Refused):
                sizes = tuple(dict.fromkeys([size, *given.sizes]))
                chosen = chosen or replace(given, sizes=sizes, length_multiple=multiple)
            if isinstance(found, Tensor | Misbehaviour):
                assert chosen
                return chosen
            errors.append(found)
            if chosen and multiple == multiples[-1]:
                break
        cause = str(errors[0]) if isinstance(errors[0], Refused) else f"It raised {describe(errors[0])}."
        raise AdapterError(
            f"{self.traits.convention} runs on no shape in {self.traits.dtype} on {self.traits.device}. {cause} "
            "Make it take those arguments, or give the --dtype and --device that it needs."
        )

    def _drops_bits(self, proven: KernelTraits) -> bool:
        """Triton's dot does by default. One that drops more than TF32 is not excused."""
        sample = self.sample(proven.sizes[0], max(64, proven.length_multiple))
        signs = {name: each.sign() for name, each in sample.items() if isinstance(each, Tensor)}

        def ignores(name: str, change: float) -> bool:
            before, after = (self._probe(signs | {name: signs[name] * by}) for by in (1, 1 + change))
            return isinstance(before, Tensor) and isinstance(after, Tensor) and before.equal(after)

        dropped = any(ignores(name, TF32_EPS / 64) and not ignores(name, TF32_EPS) for name in "kv")
        return dropped or product_rounding(self.traits.device) is not None

    def _norm_sites(self, proven: KernelTraits) -> dict[Site, NormSite]:
        """The norm laws see the usual width and a middling one, under three epsilons. kernel.mixed goes wider."""
        usual = proven.sizes[0]
        fitting = (size for size in sorted(proven.sizes, reverse=True) if size <= _MIDDLING_WIDTH)
        middling = next((size for size in fitting if isinstance(self._probe(self.sample(size, 3)), Tensor)), usual)
        sites = {}
        for width, eps in zip((usual, middling, usual), _EPSILONS, strict=True):
            site = Site(f"width {width}, epsilon {eps:g}", "norm", None)
            sites[site] = NormSite(site, width, proven.centres, eps, has_gain=True, has_bias=proven.centres)
        return sites

    def run_kernel(self, arguments: KernelArguments, views: Mapping[str, View] = {}) -> list[Tensor]:
        if fatal := self._fatal:
            self._fatal = None
            raise fatal
        return self.caller.call(arguments, views)

    def timer(self, shape: Shape) -> Timer:
        return KernelTimer(self, shape)

    def is_lost(self) -> bool:
        return not self._fatal and not can_compute(self.traits.device)

    def structure(self) -> Structure:
        return Structure(None, (), tuple(self._norms.values()))

    def run_site(self, site: Site, x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        terms = (
            dict(zip(("x", "residual"), as_sum(x), strict=True)) if self.kernel.traits.kind == "add_norm" else {"x": x}
        )
        rest = {"weight": weights["gain"], "bias": weights.get("bias"), "eps": self._norms[site].eps}
        return self.run_kernel({**terms, **rest})[0]
