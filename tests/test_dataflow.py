"""The rules that read a graph read a torch trace too."""

import pytest
import styles
import torch

from decodercheck.adapters import Sublayer
from decodercheck.adapters.dataflow.nodes import Flow
from decodercheck.adapters.dataflow.norms import find_norms
from decodercheck.adapters.dataflow.stream import StreamReader
from decodercheck.adapters.torch_module.convention import Convention
from decodercheck.adapters.torch_module.trace import Trace

PRE = ["norm", "self-attention", "norm", "feed-forward"]


@pytest.mark.parametrize(
    ("build", "layout"),
    [
        (styles.Model, PRE),
        (styles.NoBlockModules, PRE),
        (lambda: styles.Model(styles.Sandwich), PRE),
        (lambda: styles.Model(styles.Parallel), ["norm", "self-attention", "parallel norm", "feed-forward"]),
        (lambda: styles.Model(styles.PostNorm), ["self-attention", "post-norm", "feed-forward", "post-norm"]),
    ],
)
def test_blocks_are_found_from_operators_alone(build, layout):
    model, tokens = build().eval(), torch.randint(styles.V, (2, 5))
    trace = Trace(model, tokens, None, lambda: model(tokens), Convention())
    flow = Flow([trace.input, *trace.nodes])
    blocks = StreamReader(flow, find_norms(flow), trace.output).blocks

    def name(step):
        if isinstance(step, Sublayer):
            return step.exit.kind
        return "post-norm" if step.replaces else "parallel norm" if step.parallel else "norm"

    assert [[name(step) for step in block.steps] for block in blocks] == [layout] * 2
