"""Stand-ins for tensors, which record or refuse what those of `torch.fx` would get wrong in silence."""

import operator
from typing import Any, NoReturn

from torch import fx

from fastnorm.torch._purity import UntraceableError


def in_place(name: str, target: Any, other: Any) -> Any:
    """``target += other`` and the like, which `torch.fx` would record as ``target + other``."""
    return getattr(operator, name)(target, other)


class Proxy(fx.Proxy):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Attribute(self, name)

    def __rpow__(self, base: Any) -> Any:
        """For the operator, `torch.fx` would write ``(-2) ** x`` without its brackets."""
        return self.tracer.create_proxy("call_function", pow, (base, self), {})

    def __hash__(self) -> NoReturn:
        raise UntraceableError("it looks a value up in a set or a dict")

    def __repr__(self) -> NoReturn:
        raise UntraceableError("it turns a value into text")


class _Attribute(Proxy):
    """Read at once, since a later operation in place may change it."""

    def __init__(self, owner: Proxy, name: str) -> None:
        super().__init__(owner.tracer.create_node("call_function", getattr, (owner.node, name), {}), owner.tracer)
        self._owner, self._name = owner, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", self._name, (self._owner, *args), kwargs)


def _recording(name: str) -> Any:
    return lambda target, other: target.tracer.create_proxy("call_function", in_place, (name, target, other), {})


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift":
    setattr(Proxy, f"__i{_name}__", _recording(f"i{_name}"))
