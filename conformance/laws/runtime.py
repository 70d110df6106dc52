"""A decoder computes what it says, wherever and however it is run."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import floors
from ..adapters import Adapter, NotApplicable, Unsupported
from ..adapters.errors import describe
from ..cases import Plan
from ..claims import Claim, Close, Finite, Floor, Output
from ..trial import Trial, whole_pass
from .registry import law


def _on_a_copy(trial: Trial, copy: Adapter) -> Tensor:
    try:
        return whole_pass(copy, trial.inputs)
    except Exception as error:
        raise Unsupported(f"A plain copy raised {describe(error)}.") from error


@law("runtime.plain", Plan(reach="far", for_exports=True))
def plain(trial: Trial) -> Iterator[Claim]:
    """An optimiser, a compiler or a backend must not change what the decoder computes."""
    inputs, trusted = trial.inputs, trial.adapter.plain()
    if trial.subject.traits.quantisation:
        raise Unsupported("A runtime may round a quantised graph's activations as it sees fit.")
    observed = trial.forward(inputs)
    truth = _on_a_copy(trial, trial.subject.variants.get(trial.case.regime, wide=True))
    if trial.case.wide:  # the float64 copy is the plain graph, so here nothing can differ
        yield Close(truth, observed)
        return

    def floor() -> Floor:
        return floors.of_trusted_run(trial.subject, _on_a_copy(trial, trusted), truth, "the plain copy")

    yield Close(observed, Output.of(truth, floor))


@law("runtime.range", Plan(regimes=("own",), essential=True, for_exports=True))
def in_range(trial: Trial) -> Iterator[Claim]:
    """A float16 graph must stay finite when every node rounds to float16, as on a GPU."""
    if not trial.subject.traits.is_export:
        raise NotApplicable("It applies to ONNX graphs.")
    if trial.dtype != torch.float16:
        raise NotApplicable("It applies to float16 graphs.")
    yield Finite(bool(_on_a_copy(trial, trial.adapter.plain()).isfinite().all()), "the output is not finite")
