"""Seeing and changing what modules and norm functions take and return, however they are called."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from torch import nn
from torch.nn import functional

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Enter = Callable[[str, nn.Module, Arguments], Arguments]
Leave = Callable[[str, Any], Any]


class Function(nn.Module):
    """One call of a function, which can be made again on another first argument."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        super().__init__()
        self.function, self.others = function, (arguments[0][1:], arguments[1])
        given = inspect.signature(function).bind(*arguments[0], **arguments[1])
        given.apply_defaults()
        self.eps = given.arguments.get("eps")

    def forward(self, x: Any) -> Any:
        return self.function(x, *self.others[0], **self.others[1])


@contextmanager
def intercepting(
    modules: Mapping[str, nn.Module],
    enter: Enter = lambda name, module, arguments: arguments,
    leave: Leave = lambda name, result: result,
    *,
    functions: bool = False,
    method: str = "forward",
) -> Iterator[None]:
    """`method` is that by which the root is called. With `functions`, `modules` must be all of them."""
    taps = _Taps(enter, leave)
    with ExitStack() as stack:
        for name, module in modules.items():
            taps.attach(stack, name, module, "forward" if name else method)
        for namespace, key in _norm_functions(modules) if functions else ():
            stack.enter_context(_patched(namespace, key, taps.around_function(key, namespace[key])))
        yield


class _Taps:
    def __init__(self, enter: Enter, leave: Leave) -> None:
        self._enter, self._leave = enter, leave
        self._open: list[tuple[str, list[str]]] = []  # each with the functions that it has called
        self._hooked: nn.Module | None = None
        self._in_function = False

    def enter(self, name: str, module: nn.Module, arguments: Arguments) -> Arguments:
        self._open.append((name, []))
        return self._enter(name, module, arguments)

    def leave(self, name: str, result: Any) -> Any:
        self._open.pop()
        return self._leave(name, result)

    def attach(self, stack: ExitStack, name: str, module: nn.Module, method: str) -> None:
        """Hooks take in the user's own hooks, but `module.forward(x)` skips them, so that is wrapped too."""
        original = getattr(module, method)

        def before(_: nn.Module, args: Any, kwargs: Any) -> Arguments:
            self._hooked = module
            return self.enter(name, module, (args, kwargs))

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            hooked, self._hooked = self._hooked, None
            if hooked is module:
                return original(*args, **kwargs)
            args, kwargs = self.enter(name, module, (args, kwargs))
            return self.leave(name, original(*args, **kwargs))

        stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        stack.enter_context(module.register_forward_hook(lambda _, args, result: self.leave(name, result)))
        stack.enter_context(_patched(vars(module), method, wrapper))

    def around_function(self, key: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._in_function or not (self._open and args):
                return function(*args, **kwargs)
            caller, called = self._open[-1]
            called.append(key)
            name = f"{caller}.{key}() call {called.count(key)}".lstrip(".")
            args, kwargs = self.enter(name, Function(function, (args, kwargs)), (args, kwargs))
            self._in_function = True
            try:
                result = function(*args, **kwargs)
            finally:
                self._in_function = False
            return self.leave(name, result)

        return wrapper


def _norm_functions(modules: Mapping[str, nn.Module]) -> list[tuple[dict[str, Any], str]]:
    """torch's two, and those that the modules' own files call a norm."""
    files = (getattr(inspect.unwrap(type(each).forward), "__globals__", {}) for each in modules.values())
    own = {id(each): each for each in files if not each.get("__name__", "torch.").startswith("torch.")}
    return [(vars(functional), key) for key in ("layer_norm", "rms_norm")] + [
        (namespace, key)
        for namespace in own.values()
        for key, value in namespace.items()
        if "norm" in key.lower() and inspect.isfunction(value)
    ]


@contextmanager
def _patched(namespace: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    before = {key: namespace[key]} if key in namespace else {}
    namespace[key] = value
    try:
        yield
    finally:
        namespace.pop(key, None)
        namespace.update(before)
