"""The layers of an optimised model that run on packed weights.

Pickles name this module, its public classes, and their attributes `_packed`, `_kind` and `_quantize`.
"""

from typing import Any

from torch import Tensor, nn

from fastnorm.torch._convolutions import ConvLayer, ConvTransposeLayer, geometry_of
from fastnorm.torch._layer import Layer, mixed, original_class
from fastnorm.torch._linear import Linear, linear
from fastnorm.torch._packed import PackedConvolution, PackedLinear
from fastnorm.torch._routes import REFUSALS, is_inference, require
from fastnorm.torch._standard import OURS, torch_class
from fastnorm.torch._transformer import MultiheadAttention

_PACKED_IN = {
    *("weight", "bias", "in_proj_weight", "in_proj_bias", "q_proj_weight", "k_proj_weight", "v_proj_weight"),
    *("stride", "padding", "padding_mode", "output_padding", "dilation", "groups"),
}


class Frozen(Layer):
    def _freeze(self, quantize: str | None) -> None:
        """Pack the weights of a module that has just taken on this class."""

    def _thaw(self) -> None:
        """Undo that, but for what quantising lost."""
        del self._packed

    def _before_changing(self, name: str) -> None:
        """Become a layer as `convert` makes them, which reads its attributes at each call."""
        if name in _PACKED_IN and "_is_replica" not in vars(self):  # DataParallel assigns copies of the same weights
            self._thaw()
            self.__class__ = mixed(OURS[torch_class(self)], original_class(self))

    def __setattr__(self, name: str, value: Any) -> None:
        self._before_changing(name)
        original_class(self).__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._before_changing(name)
        original_class(self).__delattr__(self, name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._before_changing(name)
        original_class(self).register_parameter(self, name, param)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        raise RuntimeError("an optimised model is frozen: load the weights into the original, and optimize it again")

    def __prepare_scriptable__(self) -> nn.Module:
        plain = super().__prepare_scriptable__()
        plain._parameters = dict(self._parameters)
        type(self)._thaw(plain)  # type: ignore[arg-type]
        return plain


def _unpack(module: Any) -> None:
    module._packed.unpack(like=module._kind)


_unpack._dynamo_marked_constant = True  # type: ignore[attr-defined]  # assume_constant_result, less its slow import


class FrozenLinear(Frozen, Linear):
    """Holds its weight only in packed form, until something asks for `weight`."""

    def _freeze(self, quantize: str | None) -> None:
        weight: Any = self._parameters.pop("weight")
        self._packed = PackedLinear(weight, self.bias, quantize)
        self._kind = nn.Parameter(weight.new_empty(0), requires_grad=False)  # follows the model's `to`

    def _thaw(self) -> None:
        _unpack(self)
        self._parameters["weight"] = nn.Parameter(self._packed.plain, requires_grad=False)
        del self._packed, self._kind

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        _unpack(self)
        weight: Tensor = self._packed.plain
        return weight

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "_kind"]

    def forward(self, input: Tensor) -> Tensor:
        try:
            return self._packed(input)
        except REFUSALS:
            pass
        return linear(input, self.weight, self.bias)


class _FrozenFilter(Frozen, nn.modules.conv._ConvNd):
    def _freeze(self, quantize: str | None) -> None:
        extra = self.output_padding if self.transposed else None
        geometry = geometry_of(self.kernel_size, self.stride, self.padding, extra, self.dilation, self.groups)
        self._packed = PackedConvolution(self.weight, self.bias, geometry)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """Pack again after `to`, from the weight as it then is."""
        weight, form = self.weight, (self.weight.dtype, self.weight.stride())
        super()._apply(*arguments, **keywords)
        if self.weight is not weight or (weight.dtype, weight.stride()) != form:
            self._freeze(None)
        return self

    def forward(self, input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if not arguments and not keywords:
            try:
                return self._packed(input)
            except REFUSALS:
                pass
        y: Tensor = super().forward(input, *arguments, **keywords)
        return y


class FrozenConv(_FrozenFilter, ConvLayer):
    pass


class FrozenConvTranspose(_FrozenFilter, ConvTransposeLayer):
    pass


class FrozenAttention(Frozen, MultiheadAttention):
    """Packs a projection when it is first used, since self-attention needs all three in one."""

    _smallest = 0, 0

    def _freeze(self, quantize: str | None) -> None:
        self._packed: dict[int | None, PackedLinear] = {}
        self._quantize = quantize

    def _project(self, x: Tensor, part: int | None) -> Tensor:
        try:
            if part not in self._packed:
                require(is_inference(x))
                self._packed[part] = PackedLinear(*self._in_projection(part), self._quantize)
            return self._packed[part](x)
        except REFUSALS:
            pass
        return super()._project(x, part)

    def _project_out(self, x: Tensor) -> Tensor:
        return self.out_proj.forward(x) if isinstance(self.out_proj, FrozenLinear) else super()._project_out(x)
