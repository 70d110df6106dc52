"""onnxruntime sessions on exactly the provider that was asked for."""

import copy
import io
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

import onnxruntime
import torch
from onnx import TensorProto
from onnxruntime import GraphOptimizationLevel, InferenceSession, OrtValue
from torch import Tensor

from ..errors import AdapterError
from ..timing import Stopwatch
from .graph import CODES, DTYPES, Graph, op, port, view_as_numpy
from .retyping import build_type_probe, emulate_bfloat16
from .settings import Optimisation

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
# The Python binding accepts only True and False for these, although a session reports them as 1 and 0.
_TENSORRT_BOOLEANS = re.compile(
    "trt_(.*_enable|dump_.*|force_.*|int8_use_native_calibration_table|layer_norm_fp32_fallback|detailed_build_log|"
    "engine_hw_compatible)"
)
LEVELS: dict[Optimisation, Any] = {
    "none": GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": GraphOptimizationLevel.ORT_ENABLE_ALL,
}
SESSION_NUMBERS = (
    *("intra_op_num_threads", "inter_op_num_threads", "enable_cpu_mem_arena", "enable_mem_pattern"),
    *("enable_mem_reuse", "use_deterministic_compute"),
)
_FATAL_ONLY = 4  # every error also comes as an exception
# The runtime keeps arithmetic on shapes on the CPU by design.
_ON_SHAPES = re.compile(
    "Shape|Size|Gather|Unsqueeze|Squeeze|Concat|Slice|Split|Cast|Reshape|Add|Sub|Mul|Div|Mod|Neg|Max|Min|Where|Range|"
    "Equal|Less.*|Greater.*|And|Or|Not|Sqrt|Expand|ConstantOfShape|Identity|If|Memcpy.*"
)
Value: TypeAlias = Tensor | OrtValue


@dataclass(frozen=True)
class Runtime:
    provider: str = CPU
    provider_options: Mapping[str, str] = field(default_factory=dict)
    session_options: Mapping[str, str] = field(default_factory=dict)
    optimisation: Optimisation = "all"

    @classmethod
    def of(cls, session: InferenceSession) -> "Runtime":
        """As far as a session lets its settings be read."""
        provider, options = session.get_providers()[0], session.get_session_options()
        level: Optimisation = next(
            (name for name, each in LEVELS.items() if each == options.graph_optimization_level), "all"
        )
        # Some of the provider's options are addresses that belong to this session.
        own = {
            key: value
            for key, value in session.get_provider_options().get(provider, {}).items()
            if value and not re.search("external|stream|cuda_graph", key)
        }
        return cls(provider, own, {name: str(int(getattr(options, name))) for name in SESSION_NUMBERS}, level)

    @property
    def device(self) -> str:
        on_cuda = self.provider in (CUDA, TENSORRT)
        return f"cuda:{self.provider_options.get('device_id', 0)}" if on_cuda else "cpu"

    @property
    def uses_tf32(self) -> bool:
        return self.device != "cpu" and self.provider_options.get("use_tf32", "1") != "0"

    def unoptimised(self) -> "Runtime":
        return replace(self, optimisation="none")

    def describe(self) -> str:
        parts = [f"onnxruntime {onnxruntime.__version__}", self.provider, f"optimisation {self.optimisation}"]
        return ", ".join(parts + ([f"TF32 {'on' if self.uses_tf32 else 'off'}"] if self.device != "cpu" else []))

    def open(self, model: Path | bytes | Graph, profile_to: Path | None = None) -> "Runner":
        """A `Graph` whose bfloat16 operators have no CPU kernel is emulated."""
        try:
            return self._create_runner(model, profile_to)
        except AdapterError:
            if self.provider != CPU or not isinstance(model, Graph) or not model.has_bfloat16:
                raise
        probe_types = PLAIN._create_runner(build_type_probe(model)).types
        bfloat16_values = {name for name, code in probe_types.items() if code == TensorProto.FLOAT16}
        runner = self._create_runner(emulate_bfloat16(model, bfloat16_values))
        runner.is_emulated, runner.emulated_values = True, bfloat16_values & runner.types.keys()
        runner.types |= dict.fromkeys(runner.emulated_values, TensorProto.BFLOAT16)
        return runner

    def _create_runner(self, model: Path | bytes | Graph, profile_to: Path | None = None) -> "Runner":
        why_not = self._prepare_provider()
        options = self._options()
        if profile_to:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
        external: dict[str, Tensor] = {}
        fed: dict[str, Tensor] = {}
        if isinstance(model, Graph):
            options.enable_cpu_mem_arena = False  # an arena never shrinks
            model, external, fed = model.model()
        held = [_create_ort_value(weight) for weight in external.values()]
        if held:
            options.add_external_initializers(list(external), held)
        providers = [(self.provider, self._format_provider_options())]
        try:
            session = InferenceSession(model, options, providers=providers, enable_fallback=0)
        except Exception as error:
            raise AdapterError(f"onnxruntime cannot load the graph on {self.provider}: {_cause(error)}") from error
        if session.get_providers()[0] != self.provider:  # it moves to the CPU without an exception
            raise AdapterError(
                f"{self.provider} did not start, and the check does not fall back to the CPU. {why_not} "
                "It needs a GPU, its driver, and the libraries that this build of onnxruntime was made for."
            )
        return Runner(session, self, fed, held)

    def _format_provider_options(self) -> dict[str, str]:
        booleans = {"1": "True", "0": "False"}
        return {
            key: booleans.get(value, value) if _TENSORRT_BOOLEANS.fullmatch(key) else value
            for key, value in self.provider_options.items()
        }

    def _prepare_provider(self) -> str:
        """What is known to stand in the provider's way."""
        available = onnxruntime.get_available_providers()
        if self.provider not in available:
            advice = f"Choose from {', '.join(available)}."
            if self.provider == CUDA:
                installed = any(True for _ in metadata.distributions(name="onnxruntime-gpu"))
                advice = "onnxruntime has overwritten onnxruntime-gpu. " * installed
                advice += "Uninstall onnxruntime, then install decodercheck's [gpu] extra."
            raise AdapterError(f"This onnxruntime has no {self.provider}. {advice}")
        if self.device == "cpu":
            return ""
        with redirect_stdout(io.StringIO()) as printed:
            onnxruntime.preload_dlls()
        missing = re.findall(r"Failed to load (\S+):", printed.getvalue())
        return f"These CUDA libraries are missing: {', '.join(missing)}." if missing else "No usable GPU was found."

    def _options(self) -> onnxruntime.SessionOptions:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = LEVELS[self.optimisation], _FATAL_ONLY
        defaults = {"intra_op_num_threads": str(torch.get_num_threads()), "session.intra_op.allow_spinning": "0"}
        if self.provider != CPU:
            defaults["session.record_ep_graph_assignment_info"] = "1"
        for key, value in (defaults | dict(self.session_options)).items():
            if "." in key:
                options.add_session_config_entry(key, value)
            elif key in SESSION_NUMBERS and value.isdecimal():
                setattr(options, key, type(getattr(options, key))(int(value)))
            else:
                raise AdapterError(
                    f"The session option {key} = {value} is not known. Give a config entry, whose name has a dot, "
                    f"or a whole number for one of: {', '.join(SESSION_NUMBERS)}."
                )
        return options


PLAIN = Runtime(optimisation="none")


def provider_named(name: str) -> str:
    known = {each.lower(): each for each in onnxruntime.get_all_providers()}
    return known.get(name.lower()) or known.get(f"{name.lower()}executionprovider", name)


def select_provider(name: str | None, device: torch.device | None) -> str:
    """`device` overrides the provider `name`, except that TensorRT also satisfies a request for cuda."""
    provider = provider_named(name or CPU)
    if device is None or (provider, device.type) == (TENSORRT, "cuda"):
        return provider
    if device.type not in ("cpu", "cuda"):
        raise AdapterError(f"A graph cannot run on {device}. Choose cpu or cuda, or set provider.")
    return provider_named(device.type)


def _cause(error: Exception) -> str:
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .* failed:", "", str(error)).strip()[:600]
    if re.search("not a registered function/op|Could not find an implementation|No Op registered", text):
        return f"it lacks an operator. {text}"
    return text


class Runner:
    """Calls through an IOBinding, so that a cache stays on the device between steps."""

    def __init__(
        self, session: InferenceSession, runtime: Runtime, weights: Mapping[str, Tensor] = {}, held: object = None
    ) -> None:
        self.session, self._held = session, held
        self._device = torch.device(runtime.device)
        self.types = {each.name: _code(each.type) for each in (*session.get_inputs(), *session.get_outputs())}
        self.is_emulated = False
        self.emulated_values: Collection[str] = ()  # bfloat16 in the graph, and float32 in the session
        self._weights = {name: self._on_device(weight) for name, weight in weights.items()}
        self._quiet = onnxruntime.RunOptions()
        self._quiet.log_severity_level = _FATAL_ONLY
        self._stopwatch: Stopwatch | None = None

    def timed(self, stopwatch: Stopwatch) -> "Runner":
        """The same session, whose runs fetch nothing: they give empty tensors."""
        other = copy.copy(self)
        other._stopwatch = stopwatch
        return other

    def place(self, name: str, tensor: Tensor) -> OrtValue:
        """A copy on the device, for the input of this name."""
        return self._on_device(self._cast_input(name, tensor).clone())

    def _cast_input(self, name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.to(DTYPES[self.types[name]])
        return tensor.float() if name in self.emulated_values else tensor

    def _on_device(self, tensor: Tensor) -> OrtValue:
        if self._device.type == "cpu":
            return _create_ort_value(tensor)
        if tensor.dtype == torch.bfloat16:
            return _open_bfloat16_cast(self._device, torch.bfloat16).run({"x": tensor}, (), {"y": None})["y"]
        return OrtValue.ortvalue_from_numpy(tensor.contiguous().numpy(), self._device.type, self._device.index or 0)

    def run(
        self, feeds: Mapping[str, Value], fetch: Sequence[str], keep: Mapping[str, OrtValue | None] = {}
    ) -> dict[str, Value]:
        """`fetch` comes back as tensors. `keep` stays on the device, in the buffer given if there is one."""
        if self._stopwatch and fetch:
            return self.run(feeds, (), {**keep, **dict.fromkeys(fetch)}) | dict.fromkeys(fetch, torch.empty(0, 0, 0))
        binding = self.session.io_binding()
        # A binding does not keep its inputs alive.
        inputs = self._weights | {
            name: _create_ort_value(self._cast_input(name, value)) if isinstance(value, Tensor) else value
            for name, value in feeds.items()
        }
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for name in fetch:
            binding.bind_output(name)
        for name, buffer in keep.items():
            if buffer is None:
                binding.bind_output(name, self._device.type, self._device.index or 0)
            else:
                binding.bind_ortvalue_output(name, buffer)
        binding.synchronize_inputs()
        with self._stopwatch or nullcontext():
            self.session.run_with_iobinding(binding, self._quiet)
            binding.synchronize_outputs()
        results = dict(zip([*fetch, *keep], binding.get_outputs(), strict=True))
        kept = {name: results[name] if buffer is None else buffer for name, buffer in keep.items()}
        return {name: as_tensor(results[name]).to(DTYPES[self.types[name]]) for name in fetch} | kept

    def compute_on_cpu(self, computing: Collection[str]) -> Counter[str] | None:
        """Operators that the provider left to the CPU, given the nodes that see the input. None if not recorded."""
        try:
            parts = self.session.get_provider_graph_assignment_info()
        except Exception:
            return None
        nodes = [node for part in parts if part.ep_name == CPU for node in part.get_nodes()]
        return Counter(n.op_type for n in nodes if n.name in computing or not _ON_SHAPES.fullmatch(n.op_type))

    def all_on_cpu(self) -> bool:
        return all(part.ep_name == CPU for part in self.session.get_provider_graph_assignment_info())


def _create_ort_value(tensor: Tensor) -> OrtValue:
    """On the CPU, sharing the memory of a contiguous `tensor`."""
    if tensor.dtype == torch.bfloat16:
        return OrtValue.ortvalue_from_numpy_with_onnx_type(view_as_numpy(tensor), TensorProto.BFLOAT16)
    return OrtValue.ortvalue_from_numpy(view_as_numpy(tensor))


@cache
def _open_bfloat16_cast(device: torch.device, dtype: torch.dtype) -> Runner:
    """onnxruntime moves tensors to and from a device through numpy, which has no bfloat16. A session can move them."""
    runtime = PLAIN if device.type == "cpu" else Runtime(CUDA, {"device_id": str(device.index or 0)})
    cast = op("Cast", ["x"], "y", to=CODES[dtype])
    return runtime.open(Graph((cast,), {}, {}, (port("x", TensorProto.BFLOAT16),), ("y",), {"": 18}))


def as_tensor(value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if value.element_type() == TensorProto.BFLOAT16:
        cast = _open_bfloat16_cast(torch.device(value.device_name()), torch.float32)
        return as_tensor(cast.run({"x": value}, ["y"])["y"]).bfloat16()
    return torch.from_numpy(value.numpy().copy())


def shape_of(value: Value) -> list[int]:
    return list(value.shape if isinstance(value, Tensor) else value.shape())


def _code(name: str) -> int:
    """`tensor(float)` to its number. A sequence or a map is undefined."""
    kind = name.removeprefix("tensor(").removesuffix(")").upper()
    return getattr(TensorProto, kind, TensorProto.UNDEFINED)
