"""Runs a user's module as a step needs it to run: on a copy, in the step's precision, and without randomness."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from policyport.contract.errors import InputError, PolicyportError

# Keeps the logarithm of a probability that has underflowed finite.
_SMALLEST_PROBABILITY = 1e-30


class OwnCode(nn.Module):
    """One method of a copy of the module, on the CPU and in eval mode."""

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        super().__init__()
        with running(f"Copying the {type(module).__name__}"), _DetachingCopies():
            self.module = copy.deepcopy(module).cpu().float().eval()
        self.method = method
        for layer, name in ((self.module, method), *((layer, "forward") for layer in self.module.modules())):
            _free_batch_size(layer, name)
        # A buffer follows .double(), which is how the check gets its float64 reference.
        self.precision = nn.Buffer(torch.zeros(1), persistent=False)

    def forward(self, *args: Any) -> Any:
        method = self.module if self.method == "forward" else getattr(self.module, self.method)
        with _Widening() if self.precision.dtype == torch.float64 else nullcontext():
            return method(*args)


def _free_batch_size(layer: nn.Module, name: str) -> None:
    """`len(x)` is a plain int, which exporting bakes in. The copy's method gets a `len` that is `x.size(0)`."""
    function = getattr(getattr(layer, name), "__func__", None)
    if isinstance(function, FunctionType) and "len" in function.__code__.co_names:
        names = {"len": _length} | function.__globals__
        freed = FunctionType(function.__code__, names, name, function.__defaults__, function.__closure__)
        freed.__kwdefaults__ = function.__kwdefaults__
        setattr(layer, name, MethodType(freed, layer))


def _length(value: Any) -> int:
    return value.size(0) if isinstance(value, Tensor) else len(value)


@contextmanager
def running(doing: str, advice: str = "") -> Iterator[None]:
    """A user's code can raise anything. Its traceback stays chained for those who call from Python."""
    try:
        yield
    except PolicyportError:
        raise
    except Exception as error:
        raise InputError(f"{doing} raised {type(error).__name__}: {str(error)[:300]}. {advice}".strip()) from error


class _Mode(TorchFunctionMode):
    """Sees every torch call that its own thread makes inside it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _DetachingCopies(_Mode):
    """Modules keep their last distribution or activations, which deepcopy refuses while they have gradients."""

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (
            args[0].detach().clone() if func is Tensor.__deepcopy__ and not args[0].is_leaf else func(*args, **kwargs)
        )


class _Widening(_Mode):
    """`.double()` does not reach a `.float()` in the code, or a tensor that is neither parameter nor buffer."""

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is Tensor.float:
            return args[0].double()
        args, kwargs = _widened((args, kwargs))
        result = func(*args, **kwargs)
        return _widened(result) if isinstance(result, Tensor) else result


def _widened(value: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.double() if x.dtype == torch.float32 else x, value)


class Greedy(_Mode):
    """Every draw from a distribution gives its mode. `seen` keeps what each choice was made from, by kind."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[str, list[Tensor]] = defaultdict(list)

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in (torch._is_all_true, Tensor._is_all_true):
            return _VALID
        if args and args[0] is _VALID:
            return True if func is Tensor.__bool__ else _VALID
        if func is torch.normal and len(args) == 2 and all(isinstance(part, Tensor) for part in args):
            self.seen["mean"].append(args[0])
            self.seen["std"].append(args[1])
            return args[0]
        if func in (Tensor.normal_, torch.randn_like):
            return torch.zeros_like(args[0])
        if func in (torch.multinomial, Tensor.multinomial):
            self.seen["drawn"].append(args[0].clamp(min=_SMALLEST_PROBABILITY).log())
            return args[0].argmax(-1, keepdim=True)
        if func in (torch.bernoulli, Tensor.bernoulli):
            self.seen["bits"].append(args[0] - 0.5)
            return args[0].round()
        if func in _WATCHED and args:
            self.seen[_WATCHED[func]].append(args[0])
        return func(*args, **kwargs)


# Distributions validate their arguments, then branch on the answer or assert it. Neither may reach the graph.
_VALID = torch.tensor(True)
_WATCHED: dict[Any, str] = {
    Tensor.logsumexp: "logits",  # Categorical normalises its logits with it.
    **dict.fromkeys((functional.softmax, torch.softmax, Tensor.softmax), "softmax"),
    **dict.fromkeys((torch.argmax, Tensor.argmax), "argmax"),
}
