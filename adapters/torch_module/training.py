"""Gradients and optimiser steps on a copy of a module."""

import copy
import re
import traceback
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import probing
from ..dataflow.nodes import Node, upstream
from ..errors import AdapterError, Misbehaviour, Unsupported, describe, is_out_of_memory, without_logging
from ..randomness import reseed_all, seeded
from ..sites import Site
from ..training import Gradients, Loss, Mode, Training, Update
from .checkpointing import reruns, set_checkpointing
from .estimators import EstimatorMode
from .interception import intercepting
from .modes import find_losses, find_required_labels, set_mode_arguments
from .precision import HALF
from .tensors import main_output
from .trace import Trace

if TYPE_CHECKING:
    from .adapter import ModuleAdapter

_STEPPED = ("round", "floor", "sign")
_STATIC = "The decoder writes to a static cache in place, so it is made for inference alone."
# How torch turns down code that was written for inference alone. It has no exception type for that.
_FOR_INFERENCE = re.compile(
    "in-?place|inference ?(tensor|mode)|not implemented|must implement|no autograd formula|automatic differentiation"
    "|that requires grad|train\\(\\)",
    re.IGNORECASE,
)


class ModuleTraining(Training):
    """Compiled modules run eagerly here, since every shape would compile a backward pass of its own."""

    def __init__(self, adapter: "ModuleAdapter") -> None:
        self.adapter, self.module = adapter, adapter.module
        self._mode = Mode()
        self._trainable = {name: each for name, each in adapter.named_weights()[0].items() if each.requires_grad}
        self._tables = {name: each for name, each in self.module.named_modules() if isinstance(each, nn.Embedding)}
        if adapter.convention.passes != "plain":
            raise Unsupported(_STATIC)
        if not self._trainable:
            raise Unsupported("Every weight is frozen. Call requires_grad_() to have gradients checked.")

    def in_mode(self, mode: Mode) -> "ModuleTraining":
        other = copy.copy(self)
        other._mode = mode
        return other

    @contextmanager
    def _running(
        self, x: Tensor, memory: Tensor | None, checkpointing: bool | None = None
    ) -> Iterator["ModuleAdapter"]:
        """A fresh copy that records gradients in this mode."""
        mode = self._mode
        run = self.adapter.with_private_weights() if mode.is_training else self.adapter.fresh()
        if mode.labels is None and (mode.is_training or checkpointing is not None):
            run.amend(labels=find_required_labels(run, x, memory) or run.convention.labels)
        set_mode_arguments(run, mode.is_training, mode.labels)
        # causal.training judges a forward pass that raises in another mode.
        may_fail = mode.is_training or mode.labels is not None
        recording = _recording(run, x, may_fail=may_fail, checkpointing=checkpointing)
        with recording, seeded(mode.seed), without_logging(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if mode.is_training:
                self.module.train()
            yield run

    def _run_forward(self, run: "ModuleAdapter", x: Tensor, memory: Tensor | None) -> Tensor:
        if self._mode.labels is None:
            return _forward(run, x, memory)
        result = run.invoke(run.to_device(x).clone(), None, run.to_device(memory))
        return find_losses(result, x)[self._mode.loss_index].view(1, 1, 1)

    def _trace_estimators(self, x: Tensor, memory: Tensor | None) -> EstimatorMode:
        with self._running(x, memory) as run:
            inputs = [tensor for tensor in (x, memory) if tensor is not None]
            with EstimatorMode(run.state.parameters(), inputs) as estimators:
                self._run_forward(run, x, memory)
        return estimators

    def find_quantized_weights(self, x: Tensor, memory: Tensor | None) -> set[str]:
        estimators = self._trace_estimators(x, memory)
        if not self._mode.is_training:
            return estimators.quantized_weights
        if estimators.rounds_activations:
            raise Unsupported("It rounds activations, which has no slope.")
        if self.adapter.traits.routes:
            baseline = self.in_mode(self._mode._replace(is_training=False))._trace_estimators(x, memory)
            if estimators.stop_gradient_count > baseline.stop_gradient_count:
                raise Unsupported("It routes tokens and overrides gradients, as a router's gradient estimator does.")
        with self._running(x, memory) as run:
            first = self._run_forward(run, x, memory).detach().clone()
            reseed_all(self._mode.seed)
            second = self._run_forward(run, x, memory)
        if not torch.allclose(first, second, rtol=1e-10, atol=1e-12, equal_nan=True):
            raise Unsupported("A pass updates state that the output depends on, as spectral normalization does.")
        return estimators.quantized_weights

    def trainable(self) -> Mapping[str, Tensor]:
        return {name: each.detach() for name, each in self._trainable.items()}

    def trains_inputs(self) -> bool:
        if not self.adapter.traits.vocab:
            return len(self._trainable) == len(self.adapter.named_weights()[0])
        return all(f"{name}.weight" in self._trainable for name in self._tables)

    def gradients(
        self, x: Tensor, memory: Tensor | None, loss: Loss, names: Collection[str], *, checkpointing: bool | None = None
    ) -> Gradients:
        with self._running(x, memory, checkpointing) as run:
            # A tap would hide that reentrant checkpointing passes no gradient on from frozen embeddings.
            is_tapped = checkpointing is None or self.trains_inputs()
            weights = self._wanting(run, names) if is_tapped else {name: run.state.parameters()[name] for name in names}
            if checkpointing is not None:
                set_checkpointing(self.module, checkpointing)
            taps = _Taps(run.to_device(x), self._tables.values(), is_tapped)
            outputs = self._run_forward(run, taps.x, memory)
            with reruns(self.module.modules() if checkpointing else ()) as again:
                (_backward_in_training if self._mode.is_training else _backward)(loss(outputs))
        found = Gradients(outputs.detach().cpu(), _gradients_of(weights), taps.gradient(), bool(again))
        if run.traits.dtype == torch.float16:
            _require_in_range([*found.weights.values(), *([] if found.inputs is None else [found.inputs])])
        return found

    def _wanting(self, run: "ModuleAdapter", names: Collection[str]) -> dict[str, Tensor]:
        """Freezes the matrices whose gradients would be thrown away, if the inputs' tap stands in for them."""
        weights = run.state.parameters()
        wanted = {id(weights[name]) for name in names}
        for weight in weights.values():
            if id(weight) not in wanted and weight.ndim > 1 and (self._tables or not run.traits.vocab):
                weight.requires_grad_(False)
        return {name: weights[name] for name in names}

    def outputs(self, x: Tensor, memory: Tensor | None, shifts: Mapping[str, Tensor]) -> Tensor:
        with self._running(x, memory) as run:
            weights = run.state.parameters()  # after `train()`, which may unmerge an adapter from them
            for name, shift in shifts.items():
                weights[name].data = weights[name].data + shift.to(weights[name])
            return self._run_forward(run, x, memory).detach().cpu()

    def site_gradient(self, site: Site, x: Tensor, loss: Loss) -> Tensor:
        run = self.adapter.fresh()
        with _recording(run, None):
            leaf = run.to_device(x).detach().requires_grad_()
            _backward(loss(main_output(run.site_module(site)(leaf.clone()))))
        return _gradients_of({"": leaf})[""]

    def losses(
        self, x: Tensor, memory: Tensor | None, loss: Loss, names: Collection[str], update: Update, steps: int
    ) -> list[Tensor]:
        dtype, device = self.adapter.traits.dtype, torch.device(self.adapter.traits.device).type
        mixed = dtype in HALF
        run = self.adapter.variant(torch.float32) if mixed else self.adapter.fresh()
        x = x.float() if mixed and x.is_floating_point() else x
        memory = memory.float() if mixed and memory is not None else memory
        weights = {name: each for name, each in run.state.parameters().items() if name in names}
        for weight in weights.values():
            weight.data = weight.data.clone()  # copies of a state share their weights' memory
        found = []
        for step in range(steps + 1):
            with _recording(run, x, may_fail=mixed), seeded(0):
                with torch.autocast(device, dtype if mixed else None, enabled=mixed):
                    outputs = _forward(run, x, memory)
                terms = loss(outputs)
                if step < steps:
                    _backward(terms)
            found.append(terms.detach().cpu())
            if step < steps:
                gradients = _gradients_of(weights, cpu=False)
                if dtype == torch.float16:
                    _require_in_range(list(gradients.values()))
                with torch.no_grad():
                    update(weights, gradients)
                for weight in run.state.parameters().values():
                    weight.grad = None
        return found


def why_inexact(probe: "ModuleAdapter", trace: Trace) -> str | None:
    """Evidence, apart from any gradient, that the backward pass is meant to differ from the forward slope."""
    if any(node.op in _STEPPED and node in trace.used and node.width and _is_hidden(node) for node in trace.nodes):
        return "It rounds activations, which has no slope"
    looped = {call.name for call in trace.root.walk() if call.occurrence and isinstance(call.module, nn.Linear)}
    modules = {name: each for name, each in probe.module.named_modules() if name in looped}
    modes: dict[str, list[bool]] = {name: [] for name in modules}

    def leave(name: str, result: Any) -> Any:
        modes[name].append(torch.is_grad_enabled())
        return result

    if modules:
        x, memory = probing.sample(probe, 1, 2)
        with probe.running(x), intercepting(modules, leave=leave):
            probing.raised_by(partial(probe.call, x, None, memory, grad=True))
    if any(each[:1] == [False] and each[-1] for each in modes.values()):
        return "It loops over its blocks, and takes gradients in the last rounds only"
    return None


def _is_hidden(node: Node) -> bool:
    return any(each.matrices for each in upstream([node]))


class _Taps:
    """Zeros added to the hidden states, or to each embedding, whose gradients are those of the inputs."""

    def __init__(self, x: Tensor, tables: Collection[nn.Module], active: bool) -> None:
        """The adapter must be running, so that the hooks stay with its state."""
        self._tokens = x
        self._zeros: list[Tensor] = []
        self.x = x + self._zero(x) if x.is_floating_point() and active else x
        for table in tables if active else ():
            table.register_forward_hook(self._tap)

    def _zero(self, like: Tensor) -> Tensor:
        self._zeros.append(torch.zeros_like(like, requires_grad=True))
        return self._zeros[-1]

    def _tap(self, table: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        ids, tokens = args[0] if args else None, self._tokens
        if isinstance(ids, Tensor) and not tokens.is_floating_point() and output.shape[:-1] == ids.shape:
            if (ids := ids.to(tokens.device)).equal(tokens):
                return output + self._zero(output)
            if ids.equal(tokens.T):
                return output + self._zero(output.transpose(0, 1)).transpose(0, 1)
        return output + output.new_zeros((), requires_grad=True)

    def gradient(self) -> Tensor | None:
        found = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._zeros]
        return torch.cat([each.cpu() for each in found], -1) if found else None


class _PlainGroupedProducts(torch.overrides.TorchFunctionMode):
    """Each expert's rows times its matrix, since the grouped product has no backward pass in float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ends = (kwargs or {}).get("offs")
        if "grouped_mm" not in getattr(func, "__name__", "") or ends is None or kwargs.get("bias") is not None:
            return func(*args, **(kwargs or {}))
        rows, matrices = args
        *groups, spare = rows.tensor_split(ends.tolist())
        products = [group @ matrix for group, matrix in zip(groups, matrices, strict=True)]
        return torch.cat([*products, spare.new_zeros(len(spare), matrices.shape[-1])])


@contextmanager
def _recording(
    run: "ModuleAdapter", x: Tensor | None, *, may_fail: bool = False, checkpointing: bool | None = None
) -> Iterator[None]:
    """Tells code that cannot be trained from code that is wrong."""
    try:
        by_groups = run.traits.routes and run.traits.dtype == torch.float64
        with run.running(x, grad=True, hooked=True), _PlainGroupedProducts() if by_groups else nullcontext():
            yield
    except (Unsupported, Misbehaviour):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if run.traits.dtype == torch.float64:
            raise Unsupported(f"Training the float64 copy raised {describe(error)}.") from error
        if checkpointing and not probing.is_not_implemented(error):  # the same call has run without it
            raise Misbehaviour(f"taking gradients with checkpointing enabled raised {describe(error)}") from error
        if may_fail or _is_for_inference(error):
            raise Unsupported(f"The decoder cannot be trained this way: {describe(error)}") from error
        if checkpointing is False:
            raise AdapterError(
                f"Checkpointing cannot be checked, as training mode raised {describe(error)}. "
                "Return logits [batch, length, width] in training mode."
            ) from error
        raise Misbehaviour(f"taking gradients on a valid input raised {describe(error)}") from error


def _is_for_inference(error: Exception) -> bool:
    """A check in the subject's forward pass is a refusal, whatever its message. One in its backward pass is not."""
    if isinstance(error, NotImplementedError):
        return True
    if probing.is_explicit(error):
        return all(frame.f_code is not _backward.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))
    return bool(_FOR_INFERENCE.search(str(error)))


def _forward(run: "ModuleAdapter", x: Tensor, memory: Tensor | None) -> Tensor:
    """The adapter must be running."""

    def upto(end: int) -> Tensor:
        result = run.invoke(run.to_device(x)[:, :end].clone(), None, run.to_device(memory))
        return run.convention.output(result, x[:, :end])

    stores = [each for each in run.state.held() if each.is_floating_point() and each.ndim > 2]
    sums = partial(map, lambda each: float(each.detach().nan_to_num(0, 0, 0).clamp(-1, 1).sum(dtype=torch.float32)))
    before = list(sums(stores))
    outputs = probing.every_position(upto, x, run.traits)
    if list(sums(stores)) != before:
        raise Unsupported(_STATIC)
    return outputs


def _backward(terms: Tensor) -> None:
    if not terms.requires_grad:
        raise Unsupported("The decoder records no gradients. Take no_grad or inference_mode off its forward.")
    terms.sum().backward()


def _backward_in_training(terms: Tensor) -> None:
    """Training mode is no code for inference, so an error such as an overwritten saved tensor is a fault."""
    error = probing.raised_by(partial(_backward, terms))
    if isinstance(error, RuntimeError) and terms.dtype != torch.float64 and not probing.is_not_implemented(error):
        raise Misbehaviour(f"the backward pass in training mode raised {describe(error)}") from error
    if error:
        raise error


def _gradients_of(weights: Mapping[str, Tensor], *, cpu: bool = True) -> dict[str, Tensor]:
    found = {
        name: torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for name, each in weights.items()
    }
    return {name: each.cpu() for name, each in found.items()} if cpu else found


def _require_in_range(gradients: list[Tensor]) -> None:
    if not all(each.isfinite().all() for each in gradients):
        raise Unsupported("Gradients overflow float16, which loss scaling allows for. Check in a wider dtype.")
