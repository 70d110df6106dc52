"""Full forward passes of a module in training mode, and with labels."""

import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from .. import probing
from ..errors import AdapterError, Misbehaviour, Refused, Unsupported, describe, is_out_of_memory, without_logging
from ..randomness import seeded
from ..training import ModeRunner
from .decisions import DecisionMode
from .interception import intercepting
from .signature import TRAINING_FLAGS, find_labels_argument
from .tensors import first_float, outputs_in, tensors_in

if TYPE_CHECKING:
    from .adapter import ModuleAdapter

LabelShape = Literal["every position", "all but the last", "one a row"]
_LABEL_SHAPES: tuple[LabelShape, ...] = ("every position", "all but the last", "one a row")
_ROUNDING_ULPS = 64
Tap = tuple[str, int]  # a module's name, and the index of its call


@dataclass(frozen=True)
class ModeCall:
    is_training: bool
    labels: str | None  # the argument's name
    output_width: int  # of the plain call
    label_shape: LabelShape = "every position"
    records_gradients: bool = True
    tap: Tap | None = None  # whose output is read, if the call does not return every position's

    def __str__(self) -> str:
        mode = "in training mode" if self.is_training else "in evaluation mode"
        return f"{mode} with {self.labels}" if self.labels else mode


class ModuleModeRunner(ModeRunner):
    def __init__(self, adapter: "ModuleAdapter", call: ModeCall) -> None:
        self.adapter, self.call = adapter, call
        self.description, self.is_training = str(call), call.is_training
        self.takes_labels = call.labels is not None and call.label_shape != "one a row"
        self.omits_last_label = call.label_shape == "all but the last"

    def run_forward(
        self, x: Tensor, keep: Tensor | None, memory: Tensor | None, seed: int, *, routed_as: Tensor | None = None
    ) -> Tensor:
        run = partial(_run_call, self.adapter, self.call, keep=keep, memory=memory, seed=seed)
        try:
            recorder = None
            if routed_as is not None:
                run(routed_as, decisions=(recorder := DecisionMode()))
            output, taps, _ = run(x, decisions=recorder and DecisionMode(recorder.decisions))
        except Exception as error:
            if probing.is_argument_check(error):  # a smaller call has run, so this is a limit
                raise Refused(f"{_name_call(self.adapter, self.call)} raised {describe(error)}.") from error
            raise _classify_error(self.adapter, self.call, error) from error
        output = taps.get(self.call.tap) if self.call.tap else output
        if output is None:
            raise Refused(f"{_name_call(self.adapter, self.call)} computed no output for each position.")
        return output

    def compute_losses(
        self, x: Tensor, labels: Tensor, memory: Tensor | None, seed: int, *, needs_logits: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        adapter, call = self.adapter, self.call
        if adapter.traits.device != "cpu":  # a label that is out of range would leave a GPU unusable
            adapter = adapter.on_device(torch.device("cpu"))
        try:
            output, taps, losses = _run_call(adapter, call, x, labels=labels, memory=memory, seed=seed)
        except Exception as error:
            if isinstance(error, Misbehaviour) or is_out_of_memory(error):
                raise
            raise Unsupported(f"{_name_call(adapter, call)} raised {describe(error)}.") from error
        if needs_logits and output is None:
            plain = replace(call, is_training=False, labels=None)
            output, plain_taps, _ = _run_call(adapter, plain, x, memory=memory)
            tap = call.tap or ("", 0)
            if tap not in taps.keys() & plain_taps.keys() or not _is_same_prefix(taps[tap], plain_taps[tap]):
                raise Unsupported("It returns no logits, and its hidden states are not those of the plain call.")
            output = adapter.fresh().forward(x, None, memory) if output is None else output
        return torch.tensor(losses, dtype=torch.float64), output


def _is_same_prefix(output: Tensor, full_output: Tensor) -> bool:
    return torch.allclose(output, full_output[:, : output.shape[1]], rtol=1e-10, atol=1e-12)


def find_losses(result: Any, x: Tensor) -> list[Tensor]:
    """The sum of each tensor in `result` that has at most one value for each position."""
    return [
        tensor.sum()
        for tensor in tensors_in(result, attributes=1)
        if tensor.is_floating_point() and tensor.ndim <= 2 and tensor.numel() <= x.numel()
    ]


def set_mode_arguments(run: "ModuleAdapter", is_training: bool, labels: Tensor | None) -> None:
    """Makes the calls of `run` pass `labels`, and any argument that selects training mode."""
    convention, fixed = run.convention, dict(run.convention.fixed)
    if is_training:
        fixed |= {name: True for name in TRAINING_FLAGS if name in (*convention.optional, *fixed)}
    if labels is not None and (name := find_labels_argument(convention)):
        labels = run.to_device(labels).clone(memory_format=torch.contiguous_format)
        fixed[name] = convention.arrange(labels) if labels.ndim == 2 else labels
    run.amend(fixed=fixed, labels=convention.labels if labels is None else None)


def find_mode_calls(adapter: "ModuleAdapter") -> list[ModeCall]:
    """The modes that run. A mode that raises fails the law, unless the module declares that it lacks that mode."""
    if adapter.traits.by_steps:
        raise Unsupported("The decoder takes one token a call, so it has no pass for training.")
    x, memory = probing.sample(adapter, min(probing.BATCH, adapter.traits.limits.batch or probing.BATCH))
    width = adapter.fresh().forward(x, None, memory).shape[-1]
    labels = find_labels_argument(adapter.convention) if adapter.traits.vocab else None
    modes = [(True, labels), (False, labels), (True, None)] if labels else [(True, None)]
    calls: list[ModeCall] = []
    skipped = "It returns only the last position, and no module computes the others."
    for is_training, name in modes:
        call = _find_running_call(adapter, ModeCall(is_training, name, width), x, memory)
        if isinstance(call, ModeCall):
            calls += filter(None, [_locate_output(adapter, call, x, memory)])
            continue
        # Training may need labels, and labels may be for training alone.
        needs_other_mode = any(other.is_training for other in calls)
        if needs_other_mode and (is_training or probing.is_explicit(call)):
            continue
        failed = ModeCall(is_training, name, width)
        if probing.is_not_implemented(call) or (is_training and _refuses_training(adapter, failed, x, memory)):
            skipped = f"{_name_call(adapter, failed)} raised {describe(call)}."
            continue
        raise _classify_error(adapter, failed, call) from call
    if not calls:
        raise Unsupported(skipped)
    return calls


def find_required_labels(adapter: "ModuleAdapter", x: Tensor, memory: Tensor | None) -> str | None:
    """The argument for labels, if training mode raises without it."""
    labels, call = find_labels_argument(adapter.convention), ModeCall(True, None, 0, records_gradients=False)
    return labels if labels and probing.raised_by(partial(_run_call, adapter, call, x, memory=memory)) else None


def _refuses_training(adapter: "ModuleAdapter", call: ModeCall, x: Tensor, memory: Tensor | None) -> bool:
    """Whether a check of the module's own, such as `assert not self.training`, says that it is for inference."""
    error = probing.raised_by(partial(_run_call, adapter, replace(call, labels=None), x, memory=memory))
    return error is not None and probing.is_explicit(error)


def _find_running_call(
    adapter: "ModuleAdapter", start: ModeCall, x: Tensor, memory: Tensor | None
) -> ModeCall | Exception:
    errors = []
    for records_gradients, label_shape in product((True, False), _LABEL_SHAPES if start.labels else _LABEL_SHAPES[:1]):
        call = replace(start, label_shape=label_shape, records_gradients=records_gradients)
        if (error := probing.raised_by(partial(_run_call, adapter, call, x, memory=memory))) is None:
            return call
        errors.append(error)
    return errors[0]


def _locate_output(adapter: "ModuleAdapter", call: ModeCall, x: Tensor, memory: Tensor | None) -> ModeCall | None:
    """If no logits are returned, tap the last module that the plain call runs too: auxiliary heads may look ahead."""
    output, taps, _ = _run_call(adapter, call, x, memory=memory)
    if output is None:
        plain, other_x = ModeCall(False, None, call.output_width, records_gradients=False), x.clone()
        other_x[:, 0] = x[:, 1]
        before, after = (_run_call(adapter, plain, tokens, memory=memory)[1] for tokens in (x, other_x))
        # An embedding's output would pass whatever attention does.
        mixing = [
            tap for tap in before if tap in after and tap in taps and not before[tap][:, 1].equal(after[tap][:, 1])
        ]
        if not mixing:
            if not call.labels and adapter.traits.by_prefixes:
                return None
            raise AdapterError(
                f"{_name_call(adapter, call)} returns no output for each position. Return the logits too."
            )
        call, output = replace(call, tap=mixing[-1]), taps[mixing[-1]]
    again, taps, _ = _run_call(adapter, call, x, memory=memory)
    again = taps.get(call.tap) if call.tap else again
    # Atomic sums differ by rounding, which the judge allows for.
    if again is None or (again - output).norm() > _ROUNDING_ULPS * torch.finfo(output.dtype).eps * output.norm():
        raise AdapterError(
            f"{_name_call(adapter, call)} differs between two calls with the same seed. "
            "Draw from the global generator of torch, NumPy or Python."
        )
    return call


def _name_call(adapter: "ModuleAdapter", call: ModeCall) -> str:
    return f"{adapter.convention.method}() {call}"


def _classify_error(adapter: "ModuleAdapter", call: ModeCall, error: Exception) -> Exception:
    remedy = f"Accept {call.labels} as token ids [batch, length]." if call.labels else "Let it run in that mode."
    return adapter.classify_error(error, _name_call(adapter, call), remedy)


def _build_labels(x: Tensor, call: ModeCall) -> Tensor:
    """Each position's next token, so that an output which reads its own label moves with a later token."""
    labels = torch.cat([x[:, 1:], x[:, -1:]], 1) % call.output_width
    if call.label_shape == "one a row":
        return labels[:, -1].contiguous()
    return labels if call.label_shape == "every position" else labels[:, :-1].contiguous()


def _run_call(
    adapter: "ModuleAdapter",
    call: ModeCall,
    x: Tensor,
    *,
    labels: Tensor | None = None,
    keep: Tensor | None = None,
    memory: Tensor | None = None,
    seed: int = 0,
    decisions: DecisionMode | None = None,
) -> tuple[Tensor | None, dict[Tap, Tensor], list[float]]:
    """The returned output if it has every position, the modules' outputs that do in call order, and the losses."""
    run, convention = adapter.with_private_weights(), adapter.convention
    set_mode_arguments(run, call.is_training, _build_labels(x, call) if call.labels and labels is None else labels)
    taps: dict[Tap, Tensor] = {}
    call_counts: Counter[str] = Counter()

    def record_output(name: str, result: Any) -> Any:
        tap, output = (name, call_counts[name]), first_float(result)
        call_counts[name] += 1
        if (
            call.tap in (None, tap)
            and output is not None
            and (output := _to_batch_first(adapter, output, x)) is not None
        ):
            taps[tap] = output.detach().to("cpu", copy=True)
        return result

    # Every module is tapped only on the probe's input, which is small.
    is_probe = x.shape[1] == probing.LENGTH
    tapped = {
        name: module
        for name, module in run.module.named_modules()
        if name and (name == call.tap[0] if call.tap else is_probe)
    }
    with (
        run.running(x, grad=call.records_gradients, hooked=True),
        seeded(seed),
        without_logging(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        if call.is_training:
            run.module.train()
        with intercepting(tapped, leave=record_output), decisions or nullcontext():
            result = run.invoke(run.to_device(x).clone(), run.to_device(keep), run.to_device(memory))
    floats = (tensor for tensor in outputs_in(result) if tensor.is_floating_point())
    output = next((tensor for tensor in floats if tensor.shape[-1:] == (call.output_width,)), None)
    if output is not None:
        output = _to_batch_first(adapter, output[:, -x.shape[1] :] if convention.trims else output, x)
    # With a length of 2, the last position alone has the shape of all but the last.
    is_complete = output is not None and output.shape[1] == x.shape[1]
    output = output.detach().to("cpu", copy=True) if output is not None and is_complete else None
    return output, taps, [loss.item() for loss in find_losses(result, x)]


def _to_batch_first(adapter: "ModuleAdapter", output: Tensor, x: Tensor) -> Tensor | None:
    """`output` as `[B, T, width]`, or without the last position, which has no label. None for any other shape."""
    batch, length = x.shape[:2]
    if adapter.convention.axes == "unbatched":
        output = output[None]
    elif output.ndim == 2 and len(output) == batch * length and adapter.convention.flattens:
        return adapter.convention.output(output, x)
    elif adapter.convention.axes == "time first" and output.ndim == 3:
        output = output.transpose(0, 1)
    return output if output.ndim == 3 and output.shape[:2] in ((batch, length), (batch, length - 1)) else None
