"""Which modules are norms, and what each declares about itself."""

import re
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..sites import NormSite, Site
from .interception import Function
from .tensors import main_output
from .trace import Call, Trace, is_plain_group_norm

NORMALISING = {"native_layer_norm", "fused_rms_norm", "rsqrt", "sqrt", "std", "var", "var_mean", "linalg_vector_norm"}
_BIAS_NAME = re.compile(r"bias|beta|shift|offset|^b(_|\d|$)")
_GAIN_NAME = re.compile(r"weight|gain|gamma|scale")
RunNorm = Callable[[nn.Module, Tensor, Mapping[str, Tensor]], Tensor]


def get_declared_name(module: nn.Module) -> str:
    """The name of the nearest class that calls itself a norm."""
    if isinstance(module, Function):
        return module.function.__name__.lower()
    names = [base.__name__.lower() for base in type(module).__mro__]
    return next((name for name in names if "norm" in name), names[0])


def is_named_norm(module: nn.Module) -> bool:
    plain = not hasattr(module, "running_mean") and not (isinstance(module, nn.GroupNorm) and module.num_groups > 1)
    return plain and "norm" in get_declared_name(module) and all(p.ndim <= 2 for p in module.parameters())


class _LastAxisGroupNorm(nn.Module):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x.flatten(0, -2)).view_as(x)


def wrap_group_norm(module: nn.Module) -> nn.Module:
    """Return a module that takes `[batch, length, channels]`, as every norm but torch's GroupNorm already does."""
    return _LastAxisGroupNorm(module) if is_plain_group_norm(module) else module


def norms_under(call: Call, trace: Trace) -> Iterator[Call]:
    """By name too, since a norm that fails to normalise is still one."""
    inner = [norm for child in call.children for norm in norms_under(child, trace)]
    # A module may leave the statistics to a function or to a norm with no weights, and apply the gain itself.
    is_named = is_named_norm(call.module) and not isinstance(call.module, Function)
    delegates = all(
        isinstance(norm.module, Function) or (is_named and not list(norm.module.parameters())) for norm in inner
    )
    nodes = trace.inside(call)
    if (
        (not inner or (delegates and len(inner) == 1 and (call.arguments == 1 or is_named)))
        and call.input is not None
        and call.input.active
        and call.input_shape == call.output_shape
        and not any(node.matrices and node.op not in NORMALISING for node in nodes)
        and (is_named or any(node.active and node.op in NORMALISING for node in nodes))
    ):
        yield call
    else:
        yield from inner


def idle_norms(call: Call, trace: Trace) -> tuple[str, ...]:
    """Those that a module holds, and that did not run during its call or ran for nothing."""
    called = {each.module for each in call.walk() if not trace.is_discarded(each.output)}
    held = call.module.named_modules(prefix=call.name)
    applied = {name for node in trace.used for name in node.parameters}  # it may only hold a function's weights
    return tuple(
        name
        for name, module in held
        if module not in called and is_named_norm(module) and applied.isdisjoint(dict(module.named_parameters(name)))
    )


def affine_names(module: nn.Module) -> dict[str, str]:
    """The names of a norm's `gain` and `bias`. Behaviour decides, unless the names declare the roles."""
    parameters = dict(module.named_parameters())
    declared = {"bias" if _BIAS_NAME.search(name) else "gain": name for name in parameters}
    if len(declared) == 2 or len({parameter.numel() for parameter in parameters.values()}) != 1:
        return declared
    if len(parameters) == 1 and _GAIN_NAME.search(declared.get("gain", "")):
        return declared
    try:
        return {"bias" if _is_additive(module, name) else "gain": name for name in parameters}
    except (TypeError, RuntimeError, ValueError, IndexError, AssertionError):  # it takes other arguments or shapes
        return declared


def _is_additive(module: nn.Module, name: str) -> bool:
    """Return whether the parameter shifts the outputs of two different tokens by the same amount."""
    ones = {key: torch.ones_like(parameter) for key, parameter in module.named_parameters()}
    x = torch.randn(1, 2, ones[name].numel(), generator=torch.Generator().manual_seed(0)).to(ones[name])
    with torch.no_grad():
        low, high = (
            main_output(torch.func.functional_call(module, ones | {name: ones[name] * scale}, (x.clone(),)))
            for scale in (1, 2)
        )
    shift = (high - low).float().flatten(0, -2)
    return bool((shift[0] - shift[-1]).norm() < 0.1 * shift[0].norm())


def describe_norm(
    call: Call,
    site: Site,
    run: RunNorm,
    dtype: torch.dtype,
    *,
    on_stream: bool,
    traced_eps: float | None,
    declared_name: str | None = None,
) -> NormSite | None:
    """None for a norm that is not a plain function of its input's last axis: gated, grouped or conditioned."""
    module, width = call.module, call.input_shape[-1]
    names, parameters = affine_names(module), list(module.parameters())
    if call.arguments > 1 or len(parameters) > len(names) or any(p.numel() != width for p in parameters):
        return None
    if any("group" in name and type(value) is int and value != 1 for name, value in vars(module).items()):
        return None
    x = (torch.randn(1, 2, width, generator=torch.Generator().manual_seed(0)) + 3).to(dtype)
    zeros = {role: torch.zeros(width) for role in names}
    module = wrap_group_norm(module)
    offset = float("gain" in names and bool(run(module, x, zeros).any()))
    keys = ("eps", "variance_epsilon", "epsilon", "norm_eps")
    epsilons = (getattr(each, key, None) for each in module.modules() for key in keys)
    eps = next((value for value in epsilons if isinstance(value, float)), None)
    name = get_declared_name(module) if declared_name is None else declared_name
    if "rms" in name or isinstance(module, nn.RMSNorm):
        centres = False
    elif isinstance(module, nn.LayerNorm) or ("layer" in name and "bias" in names):
        centres = True
    else:
        # T5's "LayerNorm" is an RMSNorm, so here only behaviour tells which of the two is meant.
        y = run(module, x, zeros | ({"gain": torch.full([width], 1 - offset)} if "gain" in names else {})).float()
        centres = bool(y.mean().abs() < 0.5 * y.square().mean().sqrt())
        scales_to_unit_length = 0.8 < y.square().sum(-1).mean() < 1.25
        scales_to_unit_rms = 0.8 < y.square().mean() < 1.25
        if "layer" not in name and not scales_to_unit_rms and (eps is None or scales_to_unit_length):
            return None  # another kind of norm altogether
    eps = traced_eps if eps is None else eps
    weights = tuple((role, f"{site.name}.{leaf}") for role, leaf in names.items())
    return NormSite(site, width, centres, eps, "gain" in names, "bias" in names, offset, on_stream, weights)
