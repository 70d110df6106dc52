"""Which mask is which, in what form. A form is right if hiding a key with it takes that key's influence away."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ...errors import Unsupported, describe
from ...probing import BATCH, LENGTH, SOURCE_LENGTH, is_argument_check, is_not_implemented, raised_by, sample
from ...protocol import Layout
from ...weights import WeightRule
from ..convention import Convention, room
from ..encoder import Encoder
from ..masks import KEYS, SOURCES, SQUARES, MaskForm, forms, triangle
from ..precision import OperatorMode
from ..probes import adopt_first_that_runs, influence, run
from ..signature import SOURCE_MASK, find_labels_argument
from ..tensors import tensors_in

if TYPE_CHECKING:
    from ..adapter import ModuleAdapter

CALLER_MASK_NOTE = "It is causal only because it is given {}. The code that calls it is not checked."
# The names of a mask of the decoder's own tokens, as opposed to `loss_mask` or `head_mask`.
_OWN_MASK = re.compile("((self|attn?|attention|pad|padding|causal|input|key|src|tgt|trg|dec|decoder)_)*masks?|keep")
_HIDDEN = 1  # not the first key, which is all that the first query sees
_EFFECTIVE = 0.9  # one layer that ignores the mask leaves some influence, and is for the laws to find
Masked = Callable[[Tensor, int], "ModuleAdapter"]  # given the keys to keep, for an input of some length


class _Fit(NamedTuple):
    leak: float  # the share of a key's influence that is left once it is hidden
    form: MaskForm


def prove_masks(adapter: "ModuleAdapter") -> None:
    declared, error = adapter.convention.mask, _prove_stated(adapter)
    convention = adapter.convention
    stated = {form.name for form in (convention.mask, convention.memory_mask) if form and form.stated}
    names = [name for name in (*sorted(convention.required), *convention.optional) if "mask" in name]
    names, flags = [name for name in names if name not in stated], convention.not_passed("(^|_)causal$")
    if (names or flags or convention.encoder) and not adapter.traits.by_steps:
        _prove_unstated(adapter, names, flags)
    is_used = declared and declared.name in _get_mask_names(adapter.convention)
    if declared and error and not (is_used or is_not_implemented(error)):
        if is_argument_check(error):
            adapter.mask_error = (
                f"{declared.name} as a mask [batch, length] raised {describe(error)}. "
                "Accept it in that form, or wrap the decoder."
            )
        else:
            adapter.mask_error = None
            adapter.amend(mask=declared)  # the padded laws make the call again, and fail


def _get_mask_names(convention: Convention) -> set[str]:
    return {form.name for form in (convention.mask, convention.square, convention.memory_mask) if form}


def _prove_unstated(adapter: "ModuleAdapter", names: list[str], flags: list[str]) -> None:
    convention, prover = adapter.convention, _Prover(adapter)
    sources = [name for name in names if convention.memory and SOURCE_MASK.search(name)]
    sources += [name for name in names if name not in sources and not prover.prove_own(name)]
    if adapter.traits.memory_width:
        prover.prove_source(sources)
    causal_by = prover.square if prover.probe.convention.square_for == "every call" else None
    causal_by = causal_by or next(filter(prover.prove_flag, flags), None)
    adapter.convention = prover.probe.convention
    if causal_by:
        adapter.caller_mask = causal_by
        adapter.note(CALLER_MASK_NOTE.format(causal_by))
        is_optional = causal_by in flags or (causal_by in convention.optional and prover.can_omit(causal_by))
        adapter.traits = replace(adapter.traits, needs_caller_mask=bool(adapter.traits.vocab) and is_optional)
    for name in filter(_OWN_MASK.fullmatch, names):
        is_for_source = convention.memory and SOURCE_MASK.search(name)
        if not is_for_source and name not in _get_mask_names(adapter.convention):
            adapter.mask_error = adapter.mask_error or prover.explain_unusable(name, flags)
    for form in prover.forms_that_give_nan():
        adapter.note(f"Where {form}, which is not what the laws pass, pads on the left turn real tokens into NaN.")
    if adapter.convention != convention:
        adapter.read_insides()


def _prove_stated(adapter: "ModuleAdapter") -> Exception | None:
    """If the mask raises in the form that its name states, it is left for other forms to be tried."""
    convention, mask = adapter.convention, adapter.convention.mask
    if not (mask and mask.stated):
        return None
    keep = (torch.arange(LENGTH) < torch.tensor([[3], [LENGTH]]))[: adapter.traits.limits.batch]
    guesses = [convention, replace(convention, mask=replace(mask, dtype=torch.bool))]
    if error := adopt_first_that_runs(adapter, guesses, lambda: run(adapter, len(keep), LENGTH, keep)):
        adapter.amend(mask=None)
    return error


class _Prover:
    """It works on redrawn weights, since stock ones may start with attention shut."""

    def __init__(self, adapter: "ModuleAdapter") -> None:
        try:
            self.probe = adapter.variant(weight_rule=WeightRule(seed=0))
        except Unsupported:
            self.probe = adapter.fresh()
        self.square: str | None = None
        self.has_mask = bool(adapter.convention.mask and adapter.convention.mask.stated)
        # A mask of the wrong shape broadcasts where sizes coincide.
        sizes = [size for size in ((BATCH, LENGTH), (3, 2)) if not raised_by(lambda: run(adapter, *size))]  # noqa: B023
        self.sizes = sizes or [(1, LENGTH)]
        self.batch = self.sizes[0][0]

    def prove_own(self, name: str) -> bool:
        """Whether it masks the decoder's own tokens."""
        square = None if self.square or "pad" in name else self._best(forms(name, SQUARES), self._own)
        unmasked = self._given(name, None)
        can_omit = self.can_omit(name)
        if square and self._is_unmasked(unmasked if can_omit else self._open(square.form)):
            self._adopt(name, square=square.form, square_for="every call")
            self.square = name
            return True
        key = None if self.has_mask else self._best(forms(name, KEYS), self._own)
        if key and self._masks_pads(key):
            self._adopt(name, mask=key.form)
            self.has_mask = True
        elif square and not can_omit:
            self._adopt(name, square=square.form, square_for="every call")
        elif square and square.leak < _EFFECTIVE:  # it may replace a window, so only a step that needs it gets it
            self._adopt(name, square=square.form, square_for="nothing")
        return bool(square or key)

    def can_omit(self, name: str) -> bool:
        return not raised_by(lambda: run(self._given(name, None), self.batch, LENGTH))

    def explain_unusable(self, name: str, causal_flags: list[str]) -> str | None:
        """Why a mask argument that was not adopted cannot be checked. None if it works, or is not implemented."""
        original, fits = self.probe, []
        # Attention may refuse a mask while its causal flag is set.
        for self.probe in [original, *(self._given(flag, False) for flag in causal_flags)]:
            fits.append(self._best(forms(name, SQUARES + KEYS), self._own))
        self.probe, leaks = original, [fit.leak for fit in fits if fit]
        if not leaks:
            masked = self._own(MaskForm(name))(torch.arange(LENGTH).expand(self.batch, -1) != _HIDDEN, LENGTH)
            error = raised_by(lambda: run(masked, self.batch, LENGTH))
            if not error or is_not_implemented(error) or not self.can_omit(name):
                return None
            return (
                f"{name} raised in every form that was tried, and as [batch, length] it raised {describe(error)}. "
                "Fix that call, or wrap the decoder in a module that takes attention_mask."
            )
        if not _EFFECTIVE <= min(leaks) < math.inf or self._weighs_loss(name):
            return None
        return f"{name} hides no token from attention in any form that was tried. Apply it, or remove the argument."

    def _weighs_loss(self, name: str) -> bool:
        labels, results = find_labels_argument(self.probe.convention), []
        x, memory = sample(self.probe, self.batch)

        def run_with_labels(hidden_index: int) -> None:
            masked = self._showing(MaskForm(name), torch.arange(LENGTH).expand(self.batch, -1) != hidden_index)
            results.append(list(tensors_in(masked.amended(labels=labels).call(x, None, memory), attributes=1)))

        if not labels or raised_by(lambda: list(map(run_with_labels, (1, 2)))):
            return False
        return not all(map(torch.equal, *results))

    def _masks_pads(self, fit: _Fit) -> bool:
        """With more axes it may stand in for the causal mask, and with no effect it may be the loss's."""
        name = fit.form.name
        if "pad" in name:
            return True
        if fit.form.axes == "bk":
            return fit.leak < _EFFECTIVE or "att" in name
        return fit.leak < _EFFECTIVE and (self.square is not None or not self._is_unmasked(self._open(fit.form)))

    def forms_that_give_nan(self) -> list[MaskForm]:
        """Other forms of the causal mask that it takes too, and that may lead it down another path."""
        chosen, keep = self.probe.convention.square, (torch.arange(LENGTH) > 0).expand(self.batch, -1)
        if not (chosen and self.square and self.probe.convention.mask):
            return []

        def is_finite(form: MaskForm) -> bool:
            return bool(run(self.probe.amended(square=form), self.batch, LENGTH, keep)[:, -1].isfinite().all())

        fits = (self._best([form], self._own) for form in forms(chosen.name, (chosen.axes,)) if form != chosen)
        return [fit.form for fit in fits if fit and fit.leak == 0 and is_finite(chosen) > is_finite(fit.form)]

    def prove_flag(self, name: str) -> bool:
        causal = self._given(name, True)
        if not self._is_unmasked(self.probe) or raised_by(lambda: run(causal, self.batch, LENGTH)):
            return False
        self.probe = causal
        return True

    def prove_source(self, names: list[str]) -> None:
        convention = self.probe.convention
        if not (convention.memory_mask and convention.memory_mask.stated):
            fits = filter(None, (self._best(forms(name, SOURCES), self._source, source=True) for name in names))
            if fit := min(fits, key=lambda fit: fit.leak, default=None):
                self._adopt(fit.form.name, memory_mask=fit.form)
                return
        if (encoder := convention.encoder) and not encoder.width and not convention.memory_mask:
            with _Comparisons(self.batch * SOURCE_LENGTH) as seen:
                raised_by(lambda: run(self.probe, self.batch, LENGTH))
            if seen.ids:
                self.probe.amend(encoder=replace(encoder, pad=min(seen.ids)))

    def _given(self, name: str, value: object) -> "ModuleAdapter":
        return self.probe.amended(**self._without(name), fixed={**self.probe.convention.fixed, name: value})

    def _without(self, name: str) -> dict[str, None]:
        roles = {role: getattr(self.probe.convention, role) for role in ("mask", "square", "memory_mask")}
        return {role: None for role, form in roles.items() if form and form.name == name}

    def _adopt(self, name: str, **changes: object) -> None:
        self.probe.amend(**{**self._without(name), **changes})

    def _own(self, form: MaskForm) -> Masked:
        def masked(keep: Tensor, length: int) -> "ModuleAdapter":
            keys = room(self.probe.traits) if self.probe.convention.square_spans_room else length
            return self._showing(form, triangle(keep, length, keys) if "q" in form.axes else keep)

        return masked

    def _open(self, form: MaskForm) -> "ModuleAdapter":
        keys = room(self.probe.traits) if self.probe.convention.square_spans_room else LENGTH
        return self._showing(form, (torch.arange(keys) < LENGTH).expand(self.batch, LENGTH, keys))

    def _showing(self, form: MaskForm, visible: Tensor) -> "ModuleAdapter":
        return self._given(form.name, form.of(self.probe.to_device(visible), self.probe.traits.dtype))

    def _source(self, form: MaskForm) -> Masked:
        return lambda keep, _: _with_source(
            self.probe.amended(**{**self._without(form.name), "memory_mask": form}), keep
        )

    def _best(
        self, candidates: Iterable[MaskForm], way: Callable[[MaskForm], Masked], *, source: bool = False
    ) -> _Fit | None:
        """The first that runs, unless another does better."""
        best = None
        for form in candidates:
            masked = way(form)
            try:
                for batch, length in self.sizes:
                    keep = torch.ones(batch, SOURCE_LENGTH if source else length, dtype=torch.bool)
                    if run(masked(keep, length), batch, length).shape != run(self.probe, batch, length).shape:
                        raise ValueError("the mask has changed the output's shape")
                leak = self._leak(masked, form, source=source)
            except Exception:
                continue
            if best is None or leak < min(best.leak * _EFFECTIVE, _EFFECTIVE):
                best = _Fit(leak, form)
            if leak == 0:
                break
        return best

    def _leak(self, masked: Masked, form: MaskForm, *, source: bool) -> float:
        shown = torch.ones(self.batch, SOURCE_LENGTH if source else LENGTH, dtype=torch.bool)
        hidden = shown.clone()
        # Row by row only where that tells two forms apart: to use one row's pads for all is a fault.
        hidden[-1 if {"b", "q"} <= set(form.axes) else slice(None), _HIDDEN] = False
        before, after = (
            influence(masked(keep, LENGTH), self.batch, (-1, _HIDDEN), source=source)[-1, -1]
            for keep in (shown, hidden)
        )
        return float((after / before).nan_to_num(math.inf, math.inf))

    def _is_unmasked(self, probe: "ModuleAdapter") -> bool:
        """Both ways, in every layer, and in training too. Anything less is a mask of its own, with a fault."""
        training = probe.fresh()
        with training.running():
            for each in probe.module.modules():
                each.training = True
        try:
            in_training = any(self._reaches(training.as_it_is(), -1, 0))  # it may drop a layer at random
        except Exception:  # training may want labels
            in_training = True
        return in_training and all(self._reaches(probe, -1, 0) + self._reaches(probe, 0, -1))

    def _reaches(self, probe: "ModuleAdapter", key: int, query: int) -> list[bool]:
        """For each block that attends, or failing those for the whole decoder."""
        blocks = [
            block.site
            for block in (probe.structure().blocks if probe.stream_width else ())
            if block.opaque or any(each.exit.kind == "self-attention" for each in block.sublayers)
        ]
        if not blocks:
            return [bool(influence(probe, self.batch, (0, key))[0, query] > 0)]
        x, memory = sample(probe, self.batch)
        fed = torch.randn(*x.shape[:2], probe.stream_width or 0, generator=torch.Generator().manual_seed(0))
        outputs = []
        for _ in range(2):
            with torch.random.fork_rng(devices=[]):
                seen = probe.fresh().observe(x, blocks, memory=memory, feed=dict.fromkeys(blocks, fed))
            outputs.append(torch.stack([seen[site].output[:, query] for site in blocks]))
            fed[:, key] *= -1
        return ((outputs[0] - outputs[1]).flatten(1).abs().amax(1) > 1e-4).tolist()


class _Comparisons(OperatorMode):
    """The ids that a source of so many tokens is searched for."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.ids = size, set[int]()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket.__name__ in ("eq", "ne", "gt") and type(args[1]) is int:
            is_source = args[0].numel() == self.size and bool((args[0] == Encoder.token).all())
            self.ids |= {args[1]} if is_source else set()
        return func(*args, **kwargs)


def _with_source(probe: "ModuleAdapter", keep: Tensor) -> "ModuleAdapter":
    return probe.given(Layout(memory_keep=keep))
