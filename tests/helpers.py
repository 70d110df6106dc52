from pathlib import Path
from unittest import mock

import pytest
import transformers

from decodercheck import check
from decodercheck.diagnosis.diagnostician import Diagnosis, Diagnostician

IS_OLD = transformers.__version__.startswith("4.")
EXAMPLES = Path(__file__).parent.parent / "examples"
CORE = {"shape", "causal", "residual", "norm", "cache"}
# Their faults, and the graphs that pass them, are in test_graphs.py and test_graph_runtime.py.
FOR_GRAPHS = {"runtime.plain", "runtime.range", "parity.contents"}
# Likewise in test_kernels.py and test_native.py.
FOR_KERNELS = {
    f"kernel.{name}" for name in ("tiles", "sizes", "views", "groups", "offsets", "scores", "mixed", "causal", "edges")
}
# Likewise in test_ports.py.
FOR_PORTS = {"parity.sublayers", "parity.weights"}
# Likewise in test_generation_arguments.py. The reference's generate has none of these arguments.
FOR_CUSTOM_GENERATE = {"sampling.min_p", "sampling.penalty", "sampling.stop"}
NOT_FOR_MODULES = FOR_GRAPHS | FOR_KERNELS | FOR_PORTS | FOR_CUSTOM_GENERATE
# What a plain Llama with its own weight map has no use for.
NOT_FOR_LLAMA = {f"cross.{name}" for name in ("source", "pads", "amount", "cached")} | NOT_FOR_MODULES
NOT_FOR_LLAMA |= {"shape.width", "shape.weights", "causal.window", "causal.bidirectional", "grad.loss"}
# The reference takes neither argument. Their faults are in test_row_arguments.py.
FOR_ROW_ARGUMENTS = {"batch.positions", "padding.lengths"}
NOT_FOR_LLAMA |= FOR_ROW_ARGUMENTS
# transformers 4 packs no documents, and some of its caches are tuples.
NOT_IN_OLD_TRANSFORMERS = {"padding.documents", "padding.packed", "cache.reorder", "cache.rewind", "batch.leave"}


def skipped_under(spec):
    absolute = {"position.shift"} if spec.positions in ("learned", "sinusoidal") else set()
    return NOT_FOR_LLAMA - ({"causal.window"} if spec.window else set()) | absolute


def laws_with(report, status):
    return {result.law for result in report.results if result.status == status}


def families_held(report):
    return {result.family for result in report.results if result.status == "pass"}


def result_of(report, law):
    return next(result for result in report.results if result.law == law)


def run_law(model, law, profile="quick", **options):
    """The result of one law, without the diagnosis, which takes most of a failure's time."""
    with mock.patch.object(Diagnostician, "diagnose", return_value=Diagnosis(None, None)):
        return result_of(check(model, laws=law, profile=profile, **options), law)


def tiny(model_type, **changes):
    sizes = {"vocab_size": 90, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 80, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    if model_type not in ("gpt2", "bloom", "opt", "gpt_neox", "bert"):
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {model_type}")
    if IS_OLD and (rope := dict(changes.pop("rope_parameters", {}))):
        changes |= {"rope_theta": rope.pop("rope_theta", 10_000.0), "rope_scaling": rope}
    config = transformers.AutoConfig.for_model(model_type, **sizes | changes)
    return transformers.AutoModelForCausalLM.from_config(config)
