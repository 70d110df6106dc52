"""A wrong attention or RoPE kernel's signature: the reference's own step on the same arguments, with a fault in it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from ..adapters.protocol import KernelArguments, KernelTraits
from ..cases import Case
from ..causes import Cause, Explanation
from ..laws.kernel import draw_arguments
from ..reference import Spec
from ..reference.attention import SelfAttention
from ..reference.context import Context
from ..subject import Subject
from ..trial import Trial
from .suspects import CLEAR, Suspect, best_explanation, suspects_in
from .symptoms import LENGTH, Symptom


def explain_kernel(subject: Subject, symptom: Symptom) -> Explanation | None:
    case, kernel = symptom.case, subject.traits.kernel
    assert kernel and case.kernel
    if symptom.is_not_finite:
        return Explanation(Cause.SOFTMAX_OVERFLOW) if _is_finite_with_small_scores(subject, case) else None
    # Faults look alike on a token or two.
    more = LENGTH * kernel.length_multiple
    call = case.kernel.but(past=case.kernel.past and case.kernel.past + more)
    longer = case.but(length=case.length + more, kernel=call)
    with suppress(Exception):  # the kernel may refuse that length, or crash on it
        return _by_signature(Trial(subject, longer), kernel)
    return None


def _is_finite_with_small_scores(subject: Subject, case: Case) -> bool:
    assert case.kernel
    if case.kernel.scores == 1:
        return False
    trial = Trial(subject, case.but(kernel=case.kernel.but(scores=1)))
    return bool(trial.adapter.run_kernel(draw_arguments(trial)[0], dict(case.kernel.views))[0].isfinite().all())


def _by_signature(trial: Trial, kernel: KernelTraits) -> Explanation | None:
    assert trial.case.kernel
    call, (arguments, [expected]) = trial.case.kernel, draw_arguments(trial)
    seen = trial.adapter.run_kernel(arguments, dict(call.views))[0].double()
    size, noise = float((seen - expected.values).norm()), float(expected.floor.norm()) * call.size**0.5
    if not size > CLEAR * noise:
        return None
    fields: dict[str, object] = {"heads": call.heads, "kv_heads": call.heads // call.group, "head_size": call.size}
    if kernel.kind == "rope":
        pairing = "adjacent" if kernel.adjacent else "halves"
        fields |= {"positions": "rope", "rope_base": kernel.base, "rope_pairing": pairing}
    with torch.device("meta"):
        attention = SelfAttention(Spec.of(fields), 0)
    attention.add_module("output", nn.Identity())
    run = partial(_turned if kernel.kind == "rope" else _attended, attention, _as_heads(arguments))
    return best_explanation(suspects_in(SelfAttention), partial(_left, attention, run, seen), size, noise)


def _as_heads(arguments: KernelArguments) -> dict[str, Tensor]:
    tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
    return {name: each.double().transpose(1, 2) if each.ndim == 4 else each for name, each in tensors.items()}


def _attended(attention: SelfAttention, given: dict[str, Tensor]) -> Tensor:
    q, k, v = given["q"], given["k"], given["v"]
    context = Context.plain(torch.arange(k.shape[2]).expand(len(k), -1))
    return attention.attend(q, k, v, attention.visible(q.shape[2], context))


def _turned(attention: SelfAttention, given: dict[str, Tensor]) -> Tensor:
    return attention.placed(given["x"], given["x"], Context.plain(given["positions"]))[0].transpose(1, 2)


def _left(attention: SelfAttention, run: Callable[[], Tensor], seen: Tensor, suspect: Suspect) -> Tensor | None:
    with suppress(Exception), suspect.planted(attention):  # a fault that needs more than this step is no suspect
        return seen.flatten() - run().flatten()
    return None
