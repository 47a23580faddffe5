"""A pair of kernels as PyTorch sees it: under autograd, and as the operators ``fastnorm::name`` and its backward."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from fastnorm.torch._bridge.autocast import CASTS
from fastnorm.torch._bridge.flops import FLOPS
from fastnorm.torch._bridge.host import FLOATS, arrays, on_torch_threads
from fastnorm.torch._bridge.routes import are_ordinary, is_captured, is_transformed, require

Needs = Sequence[bool]
Tensors = Sequence[Any]  # each a tensor or None

_library = torch.library.Library("fastnorm", "DEF")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


class Operator:
    """Its arguments are tensors and then options. Eager calls go round PyTorch's dispatcher, which is slow for Python.

    A subclass defines these methods, in which `arguments` are those of the call:

    - `result(*arguments)` allocates `y`, and so is also the fake kernel.
    - `forward(y, *arguments)` runs on arrays, and returns the statistics.
    - `backward(out, needs, dy, *kept, *options)` runs on arrays.
    - `in_pytorch(*arguments)` gives the same result by operators that can be differentiated again.
    """

    tensors: ClassVar[str]  # as in a schema; those with a gradient come first
    options: ClassVar[str] = ""
    gradients: ClassVar[int] = 1
    result: Any
    forward: Any
    backward: Any
    in_pytorch: Any

    def __init__(self, name: str) -> None:
        self._count, options = self.tensors.count("Tensor"), f", {self.options}" if self.options else ""
        self._registered = _define(name, self.tensors + options, self._listed, self._fake, self._under_autograd)
        self._registered_backward = _define(
            f"{name}_backward",
            f"Tensor dy, Tensor?[] kept, bool[] needs{options}",
            lambda dy, kept, needs, *rest: _present(self._gradients(dy, kept, needs, rest)),
            lambda dy, kept, needs, *rest: _present(self.new_gradients(dy, kept, needs)),
            self._backward_under_autograd,
        )

    def statistics(self, *arguments: Any) -> list[Tensor]:
        """Fakes of what `forward` returns."""
        return []

    def keep(self, needs: Needs, tensors: Tensors, y: Tensor, statistics: Tensors) -> Tensors:
        """What the backward pass reads."""
        return *tensors, *statistics

    def new_gradients(self, dy: Tensor, kept: Tensors, needs: Needs) -> list[Tensor | None]:
        return [torch.empty_like(like) if need else None for like, need in zip(kept, needs, strict=False)]

    def differentiable_gradients(self, dy: Tensor, kept: Tensors, needs: Needs, *options: Any) -> Tensors:
        """For second derivatives, and for a `dy` that the kernels cannot read."""
        again = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            inputs = [_alias(each) if need else each for each, need in zip(kept, needs, strict=False)]
            y = self.in_pytorch(*inputs, *kept[len(needs) : self._count], *options)
            wanted = [each for each, need in zip(inputs, needs, strict=True) if need]
            return _spread(torch.autograd.grad(y, wanted, dy, create_graph=again), needs)

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        """`y`, and then the statistics."""
        require(arguments[0].dtype in FLOATS)
        if is_captured():
            results: Sequence[Tensor] = self._registered(*arguments)
            return results
        y, statistics = self._run(arguments)
        if _wants_gradient(*arguments):
            y = _Attach.apply(*arguments, (self, y, statistics))
        return y, *statistics

    def _run(self, arguments: Sequence[Any]) -> tuple[Tensor, list[Tensor]]:
        inputs, y = arrays.of(*arguments), self.result(*arguments)
        return y, [*map(torch.from_numpy, on_torch_threads(self.forward, *arrays.of(y), *inputs))]

    def _listed(self, *arguments: Any) -> list[Tensor]:
        y, statistics = self._run(arguments)
        return [y, *statistics]

    def _fake(self, *arguments: Any) -> list[Tensor]:
        return [self.result(*arguments), *self.statistics(*arguments)]

    def _under_autograd(self, keys: Any, *arguments: Any) -> list[Tensor]:
        """``register_autograd`` would drop the tangents of forward mode in silence."""
        y, *statistics = _beneath_autograd(self._registered, keys, *arguments)
        if _has_tangent(arguments):
            y = self.in_pytorch(*arguments)
        elif _wants_gradient(*arguments):
            y = _Attach.apply(*arguments, (self, y, statistics))
        return [y, *statistics]

    def _backward_under_autograd(self, keys: Any, dy: Tensor, kept: Tensors, *rest: Any) -> list[Tensor]:
        if _has_tangent((dy, *kept)):
            raise NotImplementedError(f"{self._registered_backward} has no forward-mode derivative")
        if _wants_gradient(dy, *kept):
            return _present(self.differentiable_gradients(dy, kept, *rest))
        return _beneath_autograd(self._registered_backward, keys, dy, kept, *rest)

    def remember(self, ctx: Any, arguments: Sequence[Any], y: Tensor, statistics: Tensors) -> None:
        ctx.needs = [each is not None and each.requires_grad for each in arguments[: self.gradients]]
        ctx.options = arguments[self._count :]
        ctx.save_for_backward(*self.keep(ctx.needs, arguments[: self._count], y, statistics))

    def _gradients(self, dy: Tensor, kept: Tensors, needs: Needs, options: Sequence[Any]) -> list[Tensor | None]:
        dy = dy.clone() if dy._is_zerotensor() else dy  # autograd's zeros have no memory
        inputs, out = arrays.of(dy, *kept), self.new_gradients(dy, kept, needs)
        on_torch_threads(self.backward, arrays.of(*out), needs, *inputs, *options)
        return out

    def differentiate(self, ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kept, needs, options = ctx.saved_tensors, ctx.needs, ctx.options
        try:
            require(not torch.is_grad_enabled() and not is_transformed() and are_ordinary((dy, *kept)))
            if is_captured():
                gradients = _spread(self._registered_backward(dy, kept, needs, *options), needs)
            else:
                gradients = self._gradients(dy, kept, needs, options)
        except NotImplementedError:
            gradients = self.differentiable_gradients(dy, kept, needs, *options)
        return *gradients, *[None] * (self._count - self.gradients + len(options))


class _Attach(torch.autograd.Function):
    """Gives a finished result its place in the graph."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.operator, y, statistics = arguments[-1]
        ctx.operator.remember(ctx, arguments[:-1], y, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.operator.differentiate(ctx, dy), None


def _define(name: str, parameters: str, kernel: Any, fake: Any, under_autograd: Any) -> Any:
    _library.define(f"{name}({parameters}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    overloads = getattr(torch.ops.fastnorm, name)
    _library.impl(name, kernel, "CPU")
    _library.impl(name, under_autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(f"fastnorm::{name}", fake, lib=_library)
    if name in CASTS:
        _library.impl(name, functools.partial(_under_autocast, overloads.default, CASTS[name]), "AutocastCPU")
    if name in FLOPS:
        register_flop_formula(overloads)(FLOPS[name])
    return overloads.default


def _under_autocast(operator: Any, cast: Any, *arguments: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return operator(*cast(*arguments))


def _beneath_autograd(operator: Any, keys: Any, *arguments: Any) -> list[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return list(operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments))


def _wants_gradient(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def _has_tangent(arguments: Sequence[Any]) -> bool:
    return any(isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in arguments)


def _alias(x: Tensor) -> Tensor:
    """With a gradient of its own, even if `x` is passed twice or is a stand-in."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _present(gradients: Tensors) -> list[Tensor]:
    return [each for each in gradients if each is not None]


def _spread(gradients: Tensors, needs: Needs) -> Tensors:
    each = iter(gradients)
    return [next(each) if need else None for need in needs]
