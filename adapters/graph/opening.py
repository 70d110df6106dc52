"""From a file, a folder or a session to an adapter."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import torch
from onnxruntime import InferenceSession

from ..errors import AdapterError
from ..protocol import Traits
from ..settings import split_target
from .adapter import GraphAdapter
from .files import Deployment, graph_files
from .graph import CODES, DTYPES, Graph, op, port
from .layout import Layout
from .loading import ModelFile
from .proving import Proving
from .quantisation import quantisation_of
from .runtime import CPU, CUDA, Runner, Runtime, provider_named, select_provider
from .session import Stage
from .settings import GraphSettings, read_settings
from .signature import Port, Signature, read_signatures
from .stated import get_metadata_names


def open_graph(subject: object, device: torch.device | None) -> GraphAdapter:
    given = subject if isinstance(subject, InferenceSession) else None
    sources: Sequence[Path | bytes]
    if given is None:
        target, pairs = split_target(str(subject))
        sources = graph_files(Path(target).expanduser())
    else:
        sources, pairs = [_model_of(given)], []
    path = sources[-1] if isinstance(sources[-1], Path) else None
    settings = read_settings(path.parent if path else Path(), pairs)
    deployment = Deployment.beside(path.parent, path.name) if path else None
    if deployment:
        settings = deployment.under(settings, device)
    runtime = _runtime(settings, device) if given is None else Runtime.of(given)
    if given and device and select_provider(runtime.provider, device) != runtime.provider:
        raise AdapterError(f"The session runs on {runtime.provider}, not on {device}. Make it with that provider.")
    if given and given.get_provider_options().get(runtime.provider, {}).get("enable_cuda_graph") == "1":
        raise AdapterError("The session replays one captured CUDA graph. Give one without enable_cuda_graph.")

    title = str(subject) if given is None else "InferenceSession"
    files = [ModelFile.read(source) for source in sources]
    runners = _open_runners(runtime, sources, files) if given is None else [Runner(given, runtime)]
    ports = [
        ([Port.of(each) for each in file.inputs], [Port.of(each) for each in file.model.graph.output]) for file in files
    ]
    metadata = files[0].metadata
    signatures = read_signatures(ports, get_metadata_names(metadata) | settings.names, title)
    graphs = [graph for file in files for graph in file.graphs()]
    # A merged model is both the prefill and the step.
    signatures, runners = signatures * (len(graphs) // len(signatures)), runners * (len(graphs) // len(runners))
    stages = [Stage(*pair) for pair in zip(signatures, runners, strict=True)]
    del files

    adapter = GraphAdapter(_traits(title, graphs, stages[0].signature), graphs, stages, Layout({}), runtime)
    adapter.sources, adapter.timed_runners = sources, [stage.runner for stage in stages if given]
    proving = Proving(adapter, stages, settings)
    proving.find_layout(deployment.head_size if deployment else None)
    proving.prove_decoder()
    proving.state_limits(metadata, path, deployment)
    proving.describe_runtime()
    proving.describe_quantisation()
    if path and (tokenizer := path.with_name("tokenizer.json")).is_file() and importlib.util.find_spec("tokenizers"):
        adapter.tokenizer = tokenizer
    return adapter


def _open_runners(runtime: Runtime, sources: Sequence[Path | bytes], files: Sequence[ModelFile]) -> list[Runner]:
    """One for each file, or for each graph where bfloat16 must be emulated."""
    try:
        return [runtime.open(source) for source in sources]
    except AdapterError:
        if runtime.provider != CPU or not any(file.has_bfloat16 for file in files):
            raise
    return [runtime.open(graph) for file in files for graph in file.graphs()]


def prove_device(device: torch.device | None) -> None:
    """Raises what opening a graph there would."""
    empty = Graph((op("Identity", ["x"], "y"),), {}, {}, (port("x", CODES[torch.float32]),), ("y",), {"": 18})
    _runtime(read_settings(Path(), []), device).open(empty)


def _model_of(session: InferenceSession) -> Path | bytes:
    """onnxruntime has no public way to ask."""
    path, content = getattr(session, "_model_path", None), getattr(session, "_model_bytes", None)
    if not content and not (path and Path(path).is_file()):
        raise AdapterError("The session's model file is gone or unknown. Keep it until the check is over.")
    return content or Path(str(path))


def _runtime(settings: GraphSettings, device: torch.device | None) -> Runtime:
    provider, options = select_provider(settings.provider, device), dict(settings.provider_options)
    if settings.provider and provider_named(settings.provider) != provider:
        options = {}  # they belong to the overridden provider
    if device and device.type == "cuda" and device.index is not None:
        options["device_id"] = str(device.index)
    if provider == CUDA:
        # Off by default, so that float32 is judged as float32.
        options.setdefault("use_tf32", settings.session_options.get("ep.cuda.use_tf32", "0"))
    return Runtime(provider, options, settings.session_options, settings.optimisation or "all")


def _traits(name: str, graphs: Sequence[Graph], signature: Signature) -> Traits:
    graph, x, memory = graphs[0], signature.x, signature.port("memory")
    vocab = None if x.is_real else _table_size(graph, x.name) or signature.output.fixed(-1)
    if not (vocab or (x.is_real and x.fixed(-1))) or (memory and not memory.fixed(-1)):
        raise AdapterError(f"{name} is not a decoder, or it declares neither a vocabulary nor a width. It takes {x}.")
    weights = [weight for weight in graph.weights.values() if weight.is_floating_point()]
    ports = [DTYPES[each.code] for each in (*signature.pasts.values(), signature.output) if each.is_real]
    half_dtypes = [
        dtype
        for dtype in (torch.float16, torch.bfloat16)
        if 2 * sum(weight.numel() for weight in weights if weight.dtype == dtype) > sum(map(torch.numel, weights))
    ]
    return Traits(
        name=name,
        vocab=vocab,
        input_width=x.fixed(-1) if x.is_real else None,
        output_width=signature.output.fixed(-1),
        memory_width=memory.fixed(-1) if memory else None,
        # A half-precision graph often keeps its inputs and outputs in float32.
        dtype=half_dtypes[0] if half_dtypes else ports[-1],
        weights=sum(weight.numel() for weight in graph.weights.values()),
        is_export=True,
        quantisation=quantisation_of(graph, vocab),
    )


def _table_size(graph: Graph, tokens: str) -> int | None:
    """Of the first table that the tokens are looked up in."""
    active = graph.downstream([tokens])
    for node in graph.nodes:
        looks_up = node.op_type in ("Gather", "GatherBlockQuantized") and node.input[1] in active
        if looks_up and (shape := graph.stored_shape(node.input[0])):
            return shape[0]
    return None
