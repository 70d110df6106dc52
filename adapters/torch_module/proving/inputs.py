"""Finding a whole pass that runs: what the input is, the order of its axes, and what must go with it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice, product
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ...errors import AdapterError, describe
from ...probing import BATCH, BY_STEPS, LENGTH, accepting, is_explicit, raised_by, sample
from ...protocol import Traits
from .. import caching, masks, signature
from ..convention import Axes, Convention
from ..interception import Arguments, intercepting
from ..probes import influence, run
from ..tensors import NoOutput, main_output, outputs_in
from .encoders import prove_encoder

if TYPE_CHECKING:
    from ..adapter import ModuleAdapter

ANY_BATCH = "Set the cache up for a batch of 1, or let it take smaller batches"
_WIDTHS, _READINGS = 4, 16  # how many are tried
_ORDERS: tuple[Axes, ...] = ("batch first", "time first")


class OnlyWraps(AdapterError):
    """The module gives no outputs of its own to check, as when it returns a loss."""


class _Unfit(AdapterError):
    """A call ran, and what it returned rules the guess out."""


def prove_stated_inputs(adapter: "ModuleAdapter", traits: Traits) -> None:
    """Where a config says what the decoder takes."""
    search = _Search(adapter)
    if not search.runs(adapter.convention, lambda: [traits], exact=False):
        search.give_up(adapter.convention)


def prove_inputs(adapter: "ModuleAdapter") -> None:
    module, search = adapter.module, _Search(adapter)
    if not (signature.has_forward(module) or hasattr(module, "decode")):
        raise OnlyWraps(f"{adapter.traits.name} has no forward method. Give the decoder inside it.")
    readings = list(islice(signature.readings(module), _READINGS))
    if not search.finds(readings):
        search.give_up(readings[0])
        return
    _prove_axes(adapter)
    if adapter.convention.encoder:
        prove_encoder(adapter)


class _Search:
    def __init__(self, adapter: "ModuleAdapter") -> None:
        lists = [len(each) for each in adapter.module.modules() if isinstance(each, nn.ModuleList)]
        self.adapter, self.start = adapter, replace(adapter.traits, layers=next(iter(lists), 1) or 1)
        self.errors: list[Exception] = []
        self.first_guess: Traits | None = None
        sizes = [size for weight in adapter.module.parameters() for size in weight.shape if size > 1]
        self.widths = sorted(set(sizes), key=lambda size: (-sizes.count(size), size))[:_WIDTHS]

    def finds(self, readings: list[Convention]) -> bool:
        """Plainer ways first, since a stranger one might run by accident."""
        for axes, reading in product(_ORDERS, readings):
            # A plain call that returns the wrong shape is for the laws to report.
            exact = axes != "batch first" or reading is not readings[0] or bool(reading.encoder)
            if self.runs(replace(reading, axes=axes), self._guesses, exact=exact):
                return True
        if any(self.runs(way, self._guesses) for reading in readings for way in self._with_caches(reading)):
            return True
        if any(self._runs_masked(reading) for reading in readings):
            return True
        return any(self.runs(replace(reading, axes="unbatched"), self._guesses) for reading in readings)

    def _with_caches(self, reading: Convention) -> Iterator[Convention]:
        """For a decoder that cannot run without its cache."""
        # A position that is optional in the signature may still be needed in every call.
        for name in filter(None, (reading.slots, reading.offset)):
            yield replace(reading, required=reading.required | {name})
        if reading.setup:
            yield replace(reading, passes="prefill")
        if reading.cache in reading.required:
            for start in caching.starts(self.adapter.module, reading, self.start.layers):
                yield replace(reading, **start, passes="prefill")
        if reading.has_cache and not reading.cache and any(map(_is_refusal, self.errors)):
            yield replace(reading, passes="steps")

    def _runs_masked(self, reading: Convention) -> bool:
        """Any form that runs will do, as each mask is proved later. One that hides nothing by mistake is better."""
        ways = [way for axes in _ORDERS for way in _with_masks(replace(reading, axes=axes))]
        if reading.setup:
            ways += _with_masks(replace(reading, passes="prefill", square_spans_room=True))
        fallback = None
        for way in ways:
            if self.runs(way, lambda: self._guesses(1)) and (way.has_cache or not raised_by(self._other_sizes)):
                if run(self.adapter, 1, LENGTH).isfinite().all():
                    return True
                fallback = fallback or way
        return fallback is not None and self.runs(fallback, lambda: self._guesses(1))

    def _other_sizes(self) -> None:
        """A mask of the wrong shape broadcasts where sizes coincide."""
        run(self.adapter, 3, 2)

    def _guesses(self, breadth: int = _WIDTHS) -> Iterator[Traits]:
        """Tokens, then hidden states of each width that the weights suggest."""
        convention, widths = self.adapter.convention, self.widths[:breadth]
        memory_widths: list[int | None] = [*widths] if convention.memory else [None]
        if convention.memory and convention.memory not in convention.required and not convention.encoder:
            memory_widths.append(None)
        for memory_width in memory_widths:
            self._assume(replace(self.start, vocab=2, memory_width=memory_width))
            if vocab := _vocabulary(self.adapter, self.errors):
                yield replace(self.start, vocab=vocab, memory_width=memory_width)
        for width, memory_width in product(widths, memory_widths):
            yield replace(self.start, input_width=width, memory_width=memory_width)

    def _assume(self, traits: Traits) -> None:
        adapter, convention = self.adapter, self.adapter.convention
        adapter.traits = replace(traits, by_steps=convention.passes == "steps")
        if convention.encoder and convention.encoder.width:
            adapter.amend(encoder=replace(convention.encoder, width=traits.memory_width))
        if convention.axes == "unbatched":
            adapter.limit(batch=1)

    def runs(self, convention: Convention, guesses: Callable[[], Iterable[Traits]], *, exact: bool = True) -> bool:
        """If it does, the adapter is left with this convention and the traits that fit."""
        self.adapter.convention, is_first = convention, not self.errors
        batches = (1,) if convention.axes == "unbatched" else (1, BATCH) if convention.has_cache else (BATCH, 1)
        tried: list[Traits] = []
        for batch in batches:
            for traits in tried[:] or guesses():
                tried += [traits] * (batch == batches[0])
                self.adapter.convention = convention
                self._assume(traits)
                if is_first:
                    self.first_guess = self.first_guess or traits
                if not (error := raised_by(lambda: self._accept(batch, exact=exact))):  # noqa: B023
                    return True
                self.errors.append(error)
        return False

    def _accept(self, batch: int, *, exact: bool) -> None:
        adapter = self.adapter
        output = _output(adapter, batch)
        if output.ndim == 2 and len(output) == batch * LENGTH and output.is_floating_point() and batch > 1:
            adapter.amend(flattens=True)
            output = run(adapter, batch, LENGTH)
        if adapter.convention.has_cache and (batch > 1 or len(output) != batch):
            raise _Unfit(f"{adapter.traits.name} runs only at the batch size of its cache. {ANY_BATCH}.")
        try:
            adapter.traits = accepting(adapter.traits, output, batch)
        except AdapterError as error:
            raise _Unfit(str(error)) from None
        if exact and not adapter.traits.by_prefixes and output.shape[:2] != (batch, LENGTH):
            raise ValueError(f"an input of {batch} by {LENGTH} gave an output of shape {list(output.shape)}")
        if adapter.convention.axes == "time first" and not influence(adapter, batch, (0, 0))[0, -1].ne(0):
            raise ValueError("it takes the tokens for rows of a batch")
        if adapter.traits.by_steps:
            adapter.note(BY_STEPS)
            adapter.limit(chunk=1)

    def give_up(self, plain: Convention) -> None:
        """Unless an operator inside fails on a plain call, which the laws will report."""
        name, first = self.start.name, next(iter(self.errors), None)
        unknown = [each for each, value in plain.fixed.items() if value is None]
        unknown += [plain.memory] if plain.memory and not signature.MEMORY_LIKE.search(plain.memory) else []
        if isinstance(first, NoOutput):
            raise OnlyWraps(f"{name} cannot be checked: its {first}. Give the decoder inside it.")
        if unfit := next((error for error in self.errors if isinstance(error, _Unfit)), None):
            raise AdapterError(str(unfit))
        needs_nothing_else = not (plain.has_cache or unknown or plain.not_passed("mask|pos"))
        takes_tokens = self.first_guess and self.first_guess.vocab
        if self.first_guess and takes_tokens and needs_nothing_else and _is_breakage(first):
            self.adapter.convention, self.adapter.traits = plain, self.first_guess
            return
        cause = f": it raised {describe(first)}" if first else ""
        if unknown:
            raise AdapterError(
                f"{name}.{plain.method} needs {', '.join(unknown)}, and nothing that was tried there runs{cause}. "
                "`decodercheck init` writes a wrapper to fill in."
            )
        raise AdapterError(
            f"{name} cannot be called with tokens [batch, length] or hidden states [batch, length, "
            f"width]{cause}. Wrap it in a module that takes one of those; `decodercheck init` writes one to fill in."
        )


def _output(adapter: "ModuleAdapter", batch: int) -> Tensor:
    """The logits, even where hidden states, attention weights or a cache are returned before them."""
    if adapter.traits.by_steps:
        return run(adapter, batch, LENGTH)
    x, memory = sample(adapter, batch)
    result, vocab = adapter.fresh().call(x, None, memory), adapter.traits.vocab or 0
    grid = adapter.convention.arrange(x if vocab else x[..., 0]).shape
    shaped = [each for each in outputs_in(result) if each.shape[:-1] == grid and each.is_floating_point()]
    first = main_output(result)
    # The first may be flattened, or for the last position alone.
    candidates = [first, *shaped] if first.ndim <= 3 else [*shaped, first]
    best = max(candidates, key=lambda each: (each.shape[-1] == vocab, each.shape[-1] >= vocab))
    if best is not first:
        adapter.amend(output_width=best.shape[-1])
    return adapter.convention.output(result, x)


def _is_refusal(error: Exception) -> bool:
    return not isinstance(error, _Unfit) and is_explicit(error)


def _is_breakage(error: Exception | None) -> bool:
    return type(error) is RuntimeError and not is_explicit(error)


def _with_masks(reading: Convention) -> Iterator[Convention]:
    """Each way to fill the masks that cannot be left out, all with one meaning."""
    names = [name for name in reading.fixed if "mask" in name]
    names += reading.not_passed("^mask$") * reading.square_spans_room
    options = []
    for name in names:
        if reading.memory and signature.SOURCE_MASK.search(name):
            options.append([("memory_mask", axes) for axes in masks.SOURCES])
        else:
            squares = [("square", axes) for axes in masks.SQUARES] * ("pad" not in name)
            options.append(squares + [("mask", axes) for axes in masks.KEYS])
    for roles, encoding in product(product(*options), masks.ENCODINGS[:3]) if 0 < len(names) <= 3 else ():
        forms: dict[str, Any] = {
            role: masks.MaskForm(name, axes, *encoding) for name, (role, axes) in zip(names, roles, strict=True)
        }
        yield replace(reading, **forms)


def _vocabulary(adapter: "ModuleAdapter", errors: list[Exception]) -> int | None:
    """The size of the table that tokens are looked up in, or failing that the number of logits."""
    probe, sizes = adapter.fresh(), []
    x, memory = sample(adapter, 1)
    tables = {name: each for name, each in adapter.module.named_modules() if isinstance(each, nn.Embedding)}

    def look(name: str, table: nn.Module, arguments: Arguments) -> Arguments:
        if arguments[0] and arguments[0][0].flatten().tolist() == x.flatten().tolist():
            sizes.append(tables[name].num_embeddings)
        return arguments

    with probe.running(x), intercepting(tables, look):
        error = raised_by(lambda: sizes.append(probe.forward(x, None, memory).shape[-1]))
    if error and not sizes and tables and not _is_breakage(error):
        errors.append(error)
    return sizes[0] if sizes else None


def _prove_axes(adapter: "ModuleAdapter") -> None:
    """A module often runs either way round. It is time first if tokens reach one another down the first axis alone."""

    def flows() -> tuple[bool, bool]:
        moved = influence(adapter, BATCH, (0, 0))
        along, across = float(moved[0, -1]), float(moved[1].max())
        return across < along / 1000, along < across / 1000

    given = adapter.convention
    if given.axes != "batch first" or adapter.traits.by_prefixes or adapter.traits.by_steps:
        return
    try:
        if flows()[1]:
            adapter.amend(axes="time first")
            adapter.convention = adapter.convention if flows()[0] else given
    except Exception:  # it takes one row only, or has a fault that the laws will report
        adapter.convention = given
