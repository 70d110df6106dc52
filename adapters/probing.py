"""Small calls that find out how any adapter's subject behaves."""

import dis
import re
from collections.abc import Callable, Collection, Container
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .errors import AdapterError, Misbehaviour, SubjectExit, Unsupported, describe, is_out_of_memory, is_outage
from .protocol import Adapter, Traits

# Sizes that differ, so that no axis can be mistaken for another.
BATCH, LENGTH, SOURCE_LENGTH = 2, 5, 3
MAX_BATCH = 8  # the largest that any law asks for
SPECIAL_IDS = 4  # vocabularies start with their special tokens
ROUTING = {"topk", "sort", "argmax", "nonzero"}
BY_STEPS = "Whole passes are built from single steps, so only parity can show a fault that all steps share."
BY_PREFIXES = (
    "Only the last position is returned, so the others are rebuilt from prefixes. causal.future then holds "
    "by construction, and a leak shows only in causal.blocks, cache or parity."
)
_OPERATOR_LIBRARIES = ("torch.", "numpy.", "einops.")  # their argument checks are not the subject's
_MIXING = re.compile("bmm|attention|transformer|conv|cumsum|softmax|stack|cat|roll|fft|rnn|sum|mean")


def sample(adapter: Adapter, batch: int = BATCH, length: int = LENGTH) -> tuple[Tensor, Tensor | None]:
    """A valid input and memory."""
    traits, generator = adapter.traits, torch.Generator().manual_seed(0)
    memory = None
    if traits.memory_width:
        memory = torch.randn(batch, SOURCE_LENGTH, traits.memory_width, generator=generator).to(traits.dtype)
    if traits.vocab:
        ids = torch.tensor(
            [token for token in range(min(traits.vocab, 100)) if token not in traits.limits.reserved_ids]
        )
        # Counting down, so that neighbours differ and tokens cannot be mistaken for positions.
        return ids[(-1 - torch.arange(batch * length)) % len(ids)].view(batch, length), memory
    assert traits.input_width
    return torch.randn(batch, length, traits.input_width, generator=generator).to(traits.dtype), memory


def as_sum(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two terms whose sum is exactly `x`, and neither of which can be left out unseen."""
    even = torch.arange(x.shape[-1]) % 2 == 0
    return x.masked_fill(~even, 0), x.masked_fill(even, 0)


def raised_by(call: Callable[[], object]) -> Exception | None:
    """A lack of memory is passed on, or it would read as a capability that the subject lacks."""
    try:
        call()
    except Exception as error:
        if is_out_of_memory(error) or is_outage(error):
            raise
        return error
    return None


def is_explicit(error: Exception) -> bool:
    """Whether the subject's own code refused, as opposed to an operator failing beneath it."""
    if hasattr(error, "is_explicit"):  # it was raised on another rank
        return error.is_explicit
    entry = error.__traceback__
    if entry is None or isinstance(error, Misbehaviour) or is_out_of_memory(error):
        return False
    while entry.tb_next:
        entry = entry.tb_next
    if entry.tb_frame.f_globals.get("__name__", "").startswith(_OPERATOR_LIBRARIES):
        return False
    # Both `raise` and `assert` compile to this instruction.
    opcode = entry.tb_frame.f_code.co_code[entry.tb_lasti]
    return isinstance(error, NotImplementedError) or dis.opname[opcode] == "RAISE_VARARGS"


def is_not_implemented(error: Exception | None) -> bool:
    return isinstance(error, NotImplementedError) and is_explicit(error)


def is_argument_check(error: Exception) -> bool:
    """Whether the subject validated its arguments and rejected them, so that the caller may be at fault."""
    return isinstance(error, AssertionError | ValueError | TypeError) and is_explicit(error)


def classify_error(error: Exception, call: str, remedy: str) -> Exception:
    """The exception that gives a law its status when `call`, a feature that the subject declares, raised `error`.

    `NotImplementedError` skips the law. A failed argument check is an error that `remedy` resolves. The rest fail it.
    """
    if isinstance(error, Unsupported | AdapterError) or is_out_of_memory(error):
        return error
    if isinstance(error, Misbehaviour):
        return Misbehaviour(f"{call}: {error}")
    message = f"{call} raised {describe(error)}"
    if is_not_implemented(error):
        return Unsupported(f"{message}.")
    return AdapterError(f"{message}. {remedy}") if is_argument_check(error) else Misbehaviour(message)


def largest_accepted(call: Callable[[int], object], least: int, wanted: int, table_sizes: Container[int]) -> int:
    """The size past which calls are refused, if a table's size or an explicit check explains it; else `wanted`."""
    try:
        return _largest_accepted(call, least, wanted, table_sizes)
    except Exception as error:
        if is_out_of_memory(error):
            return wanted  # the laws that go so far will say so
        raise


def _largest_accepted(call: Callable[[int], object], least: int, wanted: int, table_sizes: Container[int]) -> int:
    error = raised_by(partial(call, wanted))
    if error is None or raised_by(partial(call, least)):
        return wanted
    accepted, refused = least, wanted
    while refused - accepted > 1:
        middle = (accepted + refused) // 2
        if refusal := raised_by(partial(call, middle)):
            refused, error = middle, refusal
        else:
            accepted = middle
    is_limit = is_explicit(error) or (accepted in table_sizes and not isinstance(error, SubjectExit))
    return accepted if is_limit else wanted


def accepting(traits: Traits, output: Tensor, batch: int) -> Traits:
    """The traits of a subject that gave this output for a sample."""
    last_only = (
        bool(traits.vocab) and output.shape[:-1] in ((batch,), (batch, 1)) and output.shape[-1] >= (traits.vocab or 0)
    )
    if not output.is_floating_point() or (output.ndim != 3 and not last_only):
        raise AdapterError(
            f"{traits.name} is not a decoder: for {batch} sequences of length {LENGTH} it returned "
            f"{output.dtype} {list(output.shape)}. Return logits or hidden states, [batch, length, width]."
        )
    if not last_only:
        return traits
    return replace(traits, by_prefixes=True, notes=(*traits.notes, BY_PREFIXES))


def every_position(upto: Callable[[int], Tensor], x: Tensor, traits: Traits) -> Tensor:
    """`upto(n)` is the subject's output for the first n tokens of `x`."""
    if not traits.by_prefixes:
        return upto(x.shape[1])
    return torch.stack([upto(end + 1).reshape(len(x), -1) for end in range(x.shape[1])], 1)


def prove_decoder(adapter: Adapter, operators: Collection[str]) -> None:
    if any(map(_MIXING.search, operators)):
        return
    x, memory = sample(adapter, 1)
    other = torch.cat([x[:, :-1].flip(1), x[:, -1:]], 1)
    if torch.equal(*(adapter.fresh().forward(each, None, memory)[:, -1] for each in (x, other))):
        raise AdapterError(
            f"{adapter.traits.name} is not a decoder: it has no attention, and no position affects another. "
            "Give the whole model."
        )
