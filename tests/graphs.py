"""ONNX decoders that share no code with the reference or with our exporter."""

import json
import warnings
from pathlib import Path

import numpy
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

V, D, H, LAYERS, POSITIONS = 50, 32, 4, 2, 80
CACHE = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.n1, self.qkv, self.out = nn.LayerNorm(D), nn.Linear(D, 3 * D), nn.Linear(D, D)
        self.n2, self.mlp = nn.LayerNorm(D), nn.Sequential(nn.Linear(D, 2 * D), nn.GELU(), nn.Linear(2 * D, D))

    def forward(self, x, visible, past_keys, past_values):
        q, k, v = (each.view(x.shape[0], -1, H, D // H).transpose(1, 2) for each in self.qkv(self.n1(x)).split(D, -1))
        k, v = torch.cat([past_keys, k], 2), torch.cat([past_values, v], 2)
        scores = (q @ k.transpose(2, 3) * (D // H) ** -0.5).masked_fill(~visible, torch.finfo(x.dtype).min)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.n2(x)), k, v


class Flat(nn.Module):
    """A decoder under optimum's convention, with at most one of the faults that exports have."""

    def __init__(self, fault=None):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.tokens, self.positions = nn.Embedding(V, D), nn.Embedding(POSITIONS, D)
            self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
            self.norm, self.head = nn.LayerNorm(D), nn.Linear(D, V)
        self.fault = fault

    def forward(self, tokens, mask, positions, *pasts):
        length, past = tokens.shape[1], pasts[0].shape[2]
        start = {"frozen past": int(past), "misaligned chunk": past * (length == 1)}.get(self.fault, past)
        keys = torch.arange(mask.shape[1])
        queries = torch.arange(length)[:, None] + start
        causal = keys <= (queries + 10**6 if self.fault == "no causal mask" else queries)
        real = mask >= 0 if self.fault == "ignored mask" else mask > 0
        if self.fault == "restarting positions":
            positions = (positions - past).clamp(min=0)
        x, presents = self.tokens(tokens) + self.positions(positions), []
        for index, layer in enumerate(self.layers):
            visible = (causal & real[:, None, None]) | (keys == queries)
            x, *present = layer(x, visible, *pasts[2 * index : 2 * index + 2])
            presents += present
        return self.head(self.norm(x)), *presents


class Source(nn.Module):
    """The same decoder as a module that decodercheck can drive."""

    def __init__(self):
        super().__init__()
        self.flat = Flat()

    def forward(self, tokens, attention_mask=None, position_ids=None, cache=None):
        cache = cache or [self.flat.head.weight.new_zeros(tokens.shape[0], H, 0, D // H)] * len(CACHE)
        past, total = cache[0].shape[2], cache[0].shape[2] + tokens.shape[1]
        mask = tokens.new_ones(tokens.shape[0], total) if attention_mask is None else attention_mask
        positions = torch.arange(past, total)[None] if position_ids is None else position_ids
        logits, *cache = self.flat(tokens, mask, positions, *cache)
        return logits, cache


def traced(model, path="model.onnx", *, length=3, past=2, fixed=(), names=None):
    """By torch's TorchScript exporter. `fixed` lists the axes that keep the example's size."""
    inputs = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in CACHE)]
    outputs = ["logits", *(f"present.{name}" for name in CACHE)]
    axes = [{0: "batch", 1: size} for size in ("length", "total", "length")] + [{0: "batch", 2: "past"}] * len(CACHE)
    axes += [{0: "batch", 1: "length"}] + [{0: "batch", 2: "total"}] * len(CACHE)
    inputs, outputs = ([(names or str)(name) for name in each] for each in (inputs, outputs))
    free = [{axis: size for axis, size in each.items() if size not in fixed} for each in axes]
    tokens = torch.ones(2, length, dtype=torch.long)
    pasts = [torch.zeros(2, H, past, D // H, dtype=model.head.weight.dtype) for _ in CACHE]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            (tokens, torch.ones(2, past + length, dtype=torch.long), tokens.clone(), *pasts),
            path,
            input_names=inputs,
            output_names=outputs,
            dynamic_axes=dict(zip(inputs + outputs, free, strict=True)),
            opset_version=18,
            dynamo=False,
        )
    return str(path)


def edited(path, change):
    model = onnx.load(path)
    change(model.graph)
    onnx.save(model, path)
    return path


def node_named(graph, name):
    return next(node for node in graph.node if node.name == name)


def fused(folder="fused", *, skip_from_norm=None, share_buffer=True):
    """A Llama in onnxruntime's contrib operators, laid out as onnxruntime-genai lays one out."""
    rng, weights, nodes = numpy.random.default_rng(0), [], []

    def weight(values):
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        return weights[-1].name

    def normal(*shape, mean=0.0):
        return weight(rng.normal(mean, shape[0] ** -0.5, shape).astype("float32"))

    def node(op, inputs, outputs=None, **settings):
        outputs = outputs or [f"v{len(nodes)}"]
        domain = "com.microsoft" if op.startswith(("Skip", "Group")) else ""
        nodes.append(helper.make_node(op, inputs, outputs, f"n{len(nodes)}", domain=domain, **settings))
        return outputs[0]

    def add_and_norm(stream, branch, name):
        outputs = [f"{name}.normed", "", "", f"{name}.sum"]
        node("SkipSimplifiedLayerNormalization", [stream, branch, normal(D, mean=1.0)], outputs, epsilon=1e-5)
        return outputs[0 if name == skip_from_norm else 3], outputs[0]

    one = weight(numpy.array([1]))
    last = node("Cast", [node("Sub", [node("ReduceSum", ["attention_mask", one], keepdims=0), one])], to=6)
    total = node("Cast", [node("Gather", [node("Shape", ["attention_mask"]), weight(numpy.array(1))])], to=6)
    angles = numpy.outer(numpy.arange(POSITIONS), 1e4 ** -(numpy.arange(8) / 8)).astype("float32")
    tables = [weight(numpy.cos(angles)), weight(numpy.sin(angles))]
    stream = node("Gather", [normal(V, D), "input_ids"])
    normed = node("SimplifiedLayerNormalization", [stream, normal(D, mean=1.0)], epsilon=1e-5)
    for layer in range(LAYERS):
        pasts, presents = ([f"{side}.{layer}.key", f"{side}.{layer}.value"] for side in ("past_key_values", "present"))
        inputs = [node("MatMul", [normed, normal(D, 2 * D)]), "", "", *pasts, last, total, *tables]
        attended = node(
            "GroupQueryAttention", inputs, [f"a{layer}", *presents], num_heads=2, kv_num_heads=1, do_rotary=1
        )
        stream, normed = add_and_norm(stream, node("MatMul", [attended, normal(D, D)]), f"{layer}.attention")
        inner = node("Relu", [node("MatMul", [normed, normal(D, 2 * D)])])
        stream, normed = add_and_norm(stream, node("MatMul", [inner, normal(2 * D, D)]), f"{layer}.mlp")
    node("MatMul", [normed, normal(D, V)], ["logits"])

    value = helper.make_tensor_value_info
    inputs = [value("input_ids", TensorProto.INT64, ["b", "t"]), value("attention_mask", TensorProto.INT64, ["b", "s"])]
    inputs += [value(f"past_key_values.{name}", TensorProto.FLOAT, ["b", 1, "past", "channels"]) for name in CACHE]
    outputs = [value("logits", TensorProto.FLOAT, ["b", "t", V])]
    outputs += [value(f"present.{name}", TensorProto.FLOAT, ["b", 1, "s", "channels"]) for name in CACHE]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "g", inputs, outputs, weights), opset_imports=opsets, ir_version=8
    )
    Path(folder).mkdir()
    onnx.save(model, f"{folder}/decoder.onnx", save_as_external_data=True, location="decoder.onnx.data")
    decoder = {"filename": "decoder.onnx", "session_options": {"graph_optimization_level": "ORT_ENABLE_EXTENDED"}}
    config = {
        "model": {"context_length": 70, "decoder": decoder},
        "search": {"past_present_share_buffer": share_buffer},
    }
    Path(folder, "genai_config.json").write_text(json.dumps(config))
    return folder
