"""onnxruntime-genai's configs and graph interfaces, and the choice of provider."""

import json
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from graphs import fused
from helpers import laws_with
from torch import nn

from decodercheck import DecoderCheckError, check
from decodercheck.adapters import adapt
from decodercheck.adapters.graph import runtime
from decodercheck.adapters.graph.runtime import CPU, CUDA, TENSORRT

pytestmark = pytest.mark.filterwarnings("ignore")
WIDTH, STATE_LENGTH, VOCAB_SIZE, ROPE_BOUNDARY, MAX_LENGTH = 16, 2, 40, 12, 32


class ConvDecoder(nn.Module):
    """A short convolution with a state, as in LFM2, and positions that change past a total length, as in Phi-3."""

    def __init__(self, has_stale_state):
        super().__init__()
        self.embedding, self.position_table = nn.Embedding(VOCAB_SIZE, WIDTH), nn.Embedding(MAX_LENGTH, WIDTH)
        self.conv, self.head = nn.Conv1d(WIDTH, WIDTH, STATE_LENGTH + 1), nn.Linear(WIDTH, VOCAB_SIZE)
        self.has_stale_state = has_stale_state

    def forward(self, input_ids, total_length, state):
        positions = torch.arange(input_ids.shape[1]) + total_length - input_ids.shape[1]
        x = self.embedding(input_ids) + self.position_table(positions) * (1 + (total_length > ROPE_BOUNDARY))
        history = torch.cat([state, x.transpose(1, 2)], 2)
        present = history[..., :STATE_LENGTH] if self.has_stale_state else history[..., -STATE_LENGTH:]
        return self.head(x + self.conv(history).transpose(1, 2)), present


def export_conv_decoder(*, has_stale_state):
    examples = torch.ones(2, 3, dtype=torch.long), torch.tensor(3), torch.zeros(2, WIDTH, STATE_LENGTH)
    inputs, outputs = ["input_ids", "context", "old_0"], ["logits", "carry_0"]
    axes = {"input_ids": {0: "batch", 1: "length"}, "old_0": {0: "batch"}, "carry_0": {0: "batch"}}
    names = {"input_names": inputs, "output_names": outputs}
    torch.onnx.export(ConvDecoder(has_stale_state), examples, "model.onnx", dynamic_axes=axes, dynamo=False, **names)
    model = onnx.load("model.onnx")
    state_shape = model.graph.input[2].type.tensor_type.shape
    model.graph.output[1].type.tensor_type.shape.CopyFrom(state_shape)
    metadata = {"rope_context_length_input": "context", "original_context_length": str(ROPE_BOUNDARY)}
    onnx.helper.set_model_props(model, {f"com.microsoft.genai.{key}": value for key, value in metadata.items()})
    onnx.save(model, "model.onnx")
    decoder = {
        "filename": "model.onnx",
        "inputs": {"past_conv_names": "old_%d"},
        "outputs": {"present_conv_names": "carry_%d"},
    }
    config = {
        "model": {"context_length": MAX_LENGTH, "decoder": decoder},
        "search": {"past_present_share_buffer": True},
    }
    Path("genai_config.json").write_text(json.dumps(config))
    return "."


def test_a_conv_state_and_a_total_length_input_are_driven():
    laws = {"cache.steps", "cache.chunked", "causal.future"}
    report = check(export_conv_decoder(has_stale_state=False), laws=sorted(laws), profile="quick")
    assert laws_with(report, "pass") == laws, report
    assert {result.law: result.longest for result in report.results}["causal.future"] > ROPE_BOUNDARY


def test_a_stale_conv_state_fails():
    assert check(export_conv_decoder(has_stale_state=True), laws="cache.steps", profile="quick").verdict == "fail"


def configure_session(session_options):
    path = Path(fused(), "genai_config.json")
    config = json.loads(path.read_text())
    config["model"]["decoder"]["session_options"] = session_options
    path.write_text(json.dumps(config))
    return str(path.parent)


def test_provider_entries_are_kept_unless_they_capture_a_graph_or_write_files():
    kept = {"ep.cuda.fpa_intb_gemm": "1", "ep.cuda.qmoe_row_tile_size": "8"}
    dropped = {"ep.cuda.enable_cuda_graph": "1", "ep.context_enable": "1", "ep.cuda.gemm_tactic_cache_dir": "cache"}
    dropped["session.optimized_model_filepath"] = "optimised.onnx"
    assert adapt(configure_session(kept | dropped)).runtime.session_options == kept


@pytest.mark.parametrize("provider", ["webgpu", "dml", "NvTensorRtRtx", "cuda"])
def test_device_cpu_overrides_any_provider(provider):
    directory = configure_session({"provider_options": [{provider: {"validationMode": "basic"}}]})
    for target in (directory, f"{directory},provider={provider},provider_options.validationMode=basic"):
        selected = adapt(target, None, torch.device("cpu")).runtime
        assert (selected.provider, selected.provider_options) == (CPU, {})


@pytest.fixture
def requested_providers(monkeypatch):
    """Records what onnxruntime is asked for, and then refuses to create the session."""
    requests = []

    def record_request(model, options, providers, **_):
        requests.extend(providers)
        raise RuntimeError("no GPU")

    monkeypatch.setattr(runtime, "InferenceSession", record_request)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    return requests


def test_tensorrt_gets_its_booleans_as_true_and_false(requested_providers):
    options = {"trt_fp16_enable": "true", "trt_layer_norm_fp32_fallback": "0", "device_id": "1"}
    settings = ",".join(f"provider_options.{key}={value}" for key, value in options.items())
    with pytest.raises(DecoderCheckError, match="no GPU"):
        check(f"{fused()},provider=tensorrt,{settings}", device="cuda")
    expected = {"trt_fp16_enable": "True", "trt_layer_norm_fp32_fallback": "False", "device_id": "1"}
    assert requested_providers == [(TENSORRT, expected)]


def test_a_session_entry_turns_tf32_on(requested_providers):
    with pytest.raises(DecoderCheckError, match="no GPU"):
        check(configure_session({"ep.cuda.use_tf32": "1", "provider_options": [{"cuda": {}}]}))
    assert requested_providers == [(CUDA, {"use_tf32": "1"})]
