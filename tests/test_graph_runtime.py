"""Sessions, providers and settings."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import pytest
from graphs import Flat, Source, fused, traced
from helpers import laws_with, result_of

from decodercheck import DecoderCheckError, check
from decodercheck.adapters.graph import runtime
from decodercheck.adapters.graph.runtime import CPU, CUDA

APPROXIMATE = "optimization.enable_gelu_approximation"


def test_an_optimiser_that_changes_the_result_is_blamed():
    path = traced(Flat())
    assert check(path, laws="runtime.plain")
    report = check(f"{path},session_options.{APPROXIMATE}=1", against=Source, laws=["runtime.plain", "parity.forward"])
    assert [result.at_fault.partition(":")[0] for result in report.failures] == ["the optimiser"] * 2


def test_a_bug_in_a_kernel_is_blamed_on_the_runtime(monkeypatch):
    class SessionWithWrongErf(onnxruntime.InferenceSession):
        def __init__(self, source, *arguments, **keywords):
            model = onnx.load_from_string(source if isinstance(source, bytes) else source.read_bytes())
            for node in model.graph.node:
                node.op_type = "Tanh" if node.op_type == "Erf" else node.op_type
            super().__init__(model.SerializeToString(), *arguments, **keywords)

    monkeypatch.setattr(runtime, "InferenceSession", SessionWithWrongErf)
    result = check(traced(Flat()), against=Source, laws="parity.forward", profile="quick").results[0]
    assert result.at_fault.startswith(f"the runtime, onnxruntime {onnxruntime.__version__}")


def test_a_fault_among_contrib_operators_is_blamed_on_the_export():
    result = check(fused(skip_from_norm="1.attention"), laws="residual.identity", profile="quick").results[0]
    assert result.at_fault.startswith("the export")


def test_each_side_has_its_own_settings():
    path = traced(Flat())
    report = check(path, against=f"{path},optimisation=none", laws="parity", profile="quick")
    assert "parity.blocks" in laws_with(report, "pass")
    assert report.subjects[0].runtime.endswith("all") and report.subjects[0].against_runtime.endswith("none")


@pytest.mark.parametrize("in_memory", [False, True])
def test_the_users_own_session_is_what_runs(in_memory):
    path = traced(Flat())
    model, options = Path(path).read_bytes() if in_memory else path, onnxruntime.SessionOptions()
    assert check(onnxruntime.InferenceSession(model), profile="quick")
    options.add_session_config_entry(APPROXIMATE, "1")
    assert check(onnxruntime.InferenceSession(model, options), laws="runtime.plain").verdict == "fail"


def test_cuda_is_refused_by_a_cpu_build_and_by_a_cpu_session():
    path = traced(Flat())
    if CUDA not in onnxruntime.get_available_providers():
        with pytest.raises(DecoderCheckError, match=r"no CUDAExecutionProvider.*\[gpu\]"):
            check(path, device="cuda")
    with pytest.raises(DecoderCheckError, match="runs on CPUExecutionProvider"):
        check(onnxruntime.InferenceSession(path, providers=[CPU]), device="cuda")


@pytest.fixture
def gpu(monkeypatch):
    """A stand-in for onnxruntime-gpu that computes on the CPU. It shows our logic, and nothing about CUDA."""
    state = SimpleNamespace(starts=True, on_cpu=[], error=0.0, options=None)

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **rest):
            self.on_gpu = providers[0][0] == CUDA and state.starts
            state.options = providers[0][1] if self.on_gpu else state.options
            super().__init__(model, options, providers=[CPU], **rest)

        def get_providers(self):
            return [CUDA] * self.on_gpu + [CPU]

        def get_provider_graph_assignment_info(self):
            nodes = [SimpleNamespace(name=name, op_type=op_type) for name, op_type in state.on_cpu]
            return [SimpleNamespace(ep_name=CPU, get_nodes=lambda: nodes), SimpleNamespace(ep_name=CUDA)]

    start, run = runtime.Runner.__init__, runtime.Runner.run

    def start_on_cpu(self, session, _, *rest):
        start(self, session, runtime.PLAIN, *rest)

    def run_with_error(self, *args):
        results = run(self, *args)
        if self.session.on_gpu and "logits" in results:
            results["logits"] *= 1 + state.error
        return results

    monkeypatch.setattr(runtime, "InferenceSession", Session)
    monkeypatch.setattr(runtime.Runner, "__init__", start_on_cpu)
    monkeypatch.setattr(runtime.Runner, "run", run_with_error)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcudnn.so.9: no such file"))
    return state


def test_a_provider_that_does_not_start_is_an_error(gpu):
    gpu.starts = False
    with pytest.raises(DecoderCheckError, match=r"does not fall back.*libcudnn\.so\.9"):
        check(traced(Flat()), device="cuda")


def test_the_report_states_the_provider_tf32_and_nodes_on_the_cpu(gpu):
    gpu.on_cpu = [("/Add", "Add"), ("/Shape", "Shape"), ("/layers.0/Add", "Add"), ("fused", "Softmax")]
    report = check(traced(Flat()), against=Source, device="cuda:1", profile="quick")
    assert report.verdict == "pass", report
    assert (report.subjects[0].device, gpu.options) == ("cuda:1", {"device_id": "1", "use_tf32": "0"})
    assert report.subjects[0].runtime.endswith(
        f"{CUDA}, optimisation all, TF32 off; compute nodes on the CPU: 1 Add, 1 Softmax"
    )


def test_a_wrong_provider_is_blamed_and_tf32_has_its_own_floor(gpu):
    gpu.error, path = 5e-4, traced(Flat())
    laws = {"against": Source, "device": "cuda", "laws": ["runtime.plain", "parity.forward"]}
    assert [each.at_fault.partition(",")[0] for each in check(path, **laws).failures] == ["the provider"] * 2
    assert check(f"{path},provider_options.use_tf32=1", **laws)
    gpu.error = 0.05
    assert result_of(check(f"{path},provider_options.use_tf32=1", **laws), "runtime.plain").status == "fail"


def test_pytest_reads_the_projects_graph_settings(pytester):
    traced(Flat(), pytester.path / "model.onnx", names=lambda name: name.replace("attention_mask", "m"))
    pytester.makepyprojecttoml(
        '[tool.decodercheck]\ntargets = "model.onnx,optimisation=basic"\nlaws = "padding"\nprofile = "quick"\n'
        '[tool.decodercheck.onnx.names]\nm = "attention_mask"\n'
    )
    pytester.runpytest().assert_outcomes(passed=3, skipped=3)


def test_a_torch_check_needs_no_onnx():
    script = "import sys, decodercheck; decodercheck.check('reference:gpt2', laws='shape.dtype'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in loaded and not {"onnx", "onnxruntime"} & set(loaded)
