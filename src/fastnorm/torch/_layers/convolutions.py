"""Convolutions of 1 to 3 axes, ordinary and transposed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

import fastnorm
from fastnorm.torch._bridge.host import arrays, is_channels_last, new_image, on_torch_threads
from fastnorm.torch._bridge.operator import Needs, Operator, Tensors
from fastnorm.torch._bridge.packed import PackedTensor, filter_of, traceable
from fastnorm.torch._bridge.routes import MIRRORS, factors, is_inference, is_small, mirrors, require
from fastnorm.torch._layers.layer import Layer, Smallest, weight_and_bias
from fastnorm.torch._layers.windows import Sizes, for_each_axis

# By whether it is transposed, and then by rank.
IN_PYTORCH = (F.conv1d, F.conv2d, F.conv3d), (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_FORWARD: Any = (
    (fastnorm.conv1d, fastnorm.conv2d, fastnorm.conv3d),
    (fastnorm.conv_transpose1d, fastnorm.conv_transpose2d, fastnorm.conv_transpose3d),
)
_BACKWARD: Any = (
    (fastnorm.conv1d_backward, fastnorm.conv2d_backward, fastnorm.conv3d_backward),
    (fastnorm.conv_transpose1d_backward, fastnorm.conv_transpose2d_backward, fastnorm.conv_transpose3d_backward),
)


class Geometry(NamedTuple):
    """A convolution's options, with a size for each axis."""

    stride: Sequence[int]
    before: Sequence[int]  # the padding on either side
    after: Sequence[int]
    dilation: Sequence[int]
    output_padding: Sequence[int] | None  # None unless it is transposed
    groups: int

    @property
    def kind(self) -> tuple[bool, int]:
        return bool(self.output_padding), len(self.stride) - 1

    def keywords(self) -> dict[str, Any]:
        """For the array functions."""
        padding = self.before if self.before == self.after else tuple(zip(self.before, self.after, strict=True))
        keywords = {"stride": self.stride, "padding": padding, "dilation": self.dilation, "groups": self.groups}
        return keywords | {"output_padding": self.output_padding} if self.output_padding else keywords

    def result_shape(self, x: Sequence[int], weight: Sequence[int]) -> tuple[int, ...]:
        rank, sizes = len(self.stride), []
        for axis, (size, taps) in enumerate(zip(x[-rank:], weight[2:], strict=True)):
            overhang = (taps - 1) * self.dilation[axis] + 1 - self.before[axis] - self.after[axis]
            if self.output_padding:
                sizes.append((size - 1) * self.stride[axis] + overhang + self.output_padding[axis])
            else:
                sizes.append((size - overhang) // self.stride[axis] + 1)
        if any(size < 1 for size in sizes):
            raise ValueError(f"input has shape {tuple(x)}, expected room for a weight of shape {tuple(weight)}")
        return *x[: -rank - 1], weight[1] * self.groups if self.output_padding else weight[0], *sizes

    def forward(self, x: Any, weight: Any, bias: Any, out: Any) -> None:
        transposed, rank = self.kind
        _FORWARD[transposed][rank](x, weight, bias, **self.keywords(), out=out)

    def in_pytorch(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        (transposed, rank), keywords = self.kind, self.keywords()
        convolve = IN_PYTORCH[transposed][rank]
        if self.before == self.after:
            return convolve(x, weight, bias, **keywords)
        sides = [side for pair in keywords.pop("padding")[::-1] for side in pair]
        if not transposed:
            return convolve(F.pad(x, sides), weight, bias, **keywords)
        y = F.pad(convolve(x, weight, None, **keywords), [-side for side in sides])  # its padding crops the result
        return y if bias is None else y + bias.view(-1, *[1] * len(self.stride))


def geometry_of(
    kernel: Sequence[int],
    stride: Sizes,
    padding: Sizes | str,
    output_padding: Sizes | None,
    dilation: Sizes,
    groups: int,
) -> Geometry:
    rank = len(kernel)
    stride, dilation = for_each_axis("stride", stride, rank, 1), for_each_axis("dilation", dilation, rank, 1)
    extra = None if output_padding is None else for_each_axis("output_padding", output_padding, rank, 0)
    if not isinstance(padding, str):
        before = after = for_each_axis("padding", padding, rank, 0)
    elif padding == "valid" or (padding == "same" and max(stride) == 1):
        totals = [(taps - 1) * gap if padding == "same" else 0 for taps, gap in zip(kernel, dilation, strict=True)]
        before, after = tuple([total // 2 for total in totals]), tuple([total - total // 2 for total in totals])
    else:
        raise ValueError(f"padding is {padding!r}, expected sizes, 'valid', or 'same' with a stride of 1")
    return Geometry(stride, before, after, dilation, extra, groups)


class _Convolution(Operator):
    tensors, gradients = "Tensor input, Tensor weight, Tensor? bias", 3
    options = "int[] stride, int[] before, int[] after, int[] dilation, int[]? output_padding, int groups"

    def result(self, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
        shape = Geometry(*options).result_shape(x.shape, weight.shape)
        return new_image(x, shape, x.dim() == weight.dim() and (is_channels_last(x) or is_channels_last(weight)))

    def forward(self, y: Any, x: Any, weight: Any, bias: Any, *options: Any) -> Tensors:
        Geometry(*options).forward(x, weight, bias, out=y)
        return ()

    def backward(self, out: Any, needs: Needs, dy: Any, x: Any, weight: Any, bias: Any, *options: Any) -> None:
        geometry = Geometry(*options)
        transposed, rank = geometry.kind
        _BACKWARD[transposed][rank](dy, x, weight, **geometry.keywords(), needs=needs, out=out)

    def in_pytorch(self, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
        return Geometry(*options).in_pytorch(x, weight.to(x.dtype), bias if bias is None else bias.to(x.dtype))


_convolution = _Convolution("convolution")


def _packed_convolution(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    require(is_inference(x, weight, bias))
    packed = filter_of(x, weight, bias).packed()
    geometry = geometry_of(packed.shape[2:], *options)
    y = new_image(x, geometry.result_shape(x.shape, packed.shape), is_channels_last(x) or is_channels_last(weight))
    source, bias, out = arrays.of(x, bias, y)
    on_torch_threads(geometry.forward, source, packed, bias, out=out)
    return y


def _convolve(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    require(weight.dim() == rank + 2 and x.dim() in (rank + 1, rank + 2))
    if type(weight) is PackedTensor:
        return _packed_convolution(x, weight, bias, *options)
    x, weight, bias = factors(x, weight, bias)
    require(x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype))
    return _convolution(x, weight, bias, *geometry_of(weight.shape[2:], *options))[0]


def _convolve_transposed(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    _, padding, output_padding, _, _ = options
    require(not isinstance(padding, str) and output_padding is not None)  # which are an ordinary convolution's
    return _convolve(rank, x, weight, bias, *options)


@mirrors(F.conv1d)
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Apply a 1-D convolution, as ``torch.nn.functional.conv1d`` does."""
    return _convolve(1, input, weight, bias, stride, padding, None, dilation, groups)


@mirrors(F.conv2d)
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Apply a 2-D convolution, as ``torch.nn.functional.conv2d`` does."""
    return _convolve(2, input, weight, bias, stride, padding, None, dilation, groups)


@mirrors(F.conv3d)
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Apply a 3-D convolution, as ``torch.nn.functional.conv3d`` does."""
    return _convolve(3, input, weight, bias, stride, padding, None, dilation, groups)


@mirrors(F.conv_transpose1d)
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply a transposed 1-D convolution, as ``torch.nn.functional.conv_transpose1d`` does."""
    return _convolve_transposed(1, input, weight, bias, stride, padding, output_padding, dilation, groups)


@mirrors(F.conv_transpose2d)
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply a transposed 2-D convolution, as ``torch.nn.functional.conv_transpose2d`` does."""
    return _convolve_transposed(2, input, weight, bias, stride, padding, output_padding, dilation, groups)


@mirrors(F.conv_transpose3d)
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply a transposed 3-D convolution, as ``torch.nn.functional.conv_transpose3d`` does."""
    return _convolve_transposed(3, input, weight, bias, stride, padding, output_padding, dilation, groups)


def _run(layer: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """On PyTorch's function or ours, whichever is faster."""
    theirs = IN_PYTORCH[layer.transposed][len(layer.stride) - 1]
    uses = layer.out_channels * math.prod(layer.kernel_size)
    is_theirs = is_small(x, Smallest.CONVOLUTION, uses) and x.itemsize > 2  # it rounds 16-bit sums more often
    function: Any = theirs if is_theirs and type(weight) is not PackedTensor else MIRRORS[theirs]
    y: Tensor = function(x, traceable(weight), *rest)
    return y


class ConvLayer(Layer, nn.modules.conv._ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        if self.padding_mode != "zeros":
            return self._conv_forward(input, weight, bias)
        return _run(self, input, weight, bias, self.stride, self.padding, self.dilation, self.groups)


class ConvTransposeLayer(Layer, nn.modules.conv._ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        sizes: list[Any] = [self.stride, self.padding, self.kernel_size, len(self.stride), self.dilation]
        extra = self.output_padding if output_size is None else self._output_padding(input, output_size, *sizes)
        return _run(self, input, *weight_and_bias(self), self.stride, self.padding, extra, self.groups, self.dilation)


class Conv1d(ConvLayer, nn.Conv1d):
    """``torch.nn.Conv1d`` on fastnorm's kernels."""


class Conv2d(ConvLayer, nn.Conv2d):
    """``torch.nn.Conv2d`` on fastnorm's kernels."""


class Conv3d(ConvLayer, nn.Conv3d):
    """``torch.nn.Conv3d`` on fastnorm's kernels."""


class ConvTranspose1d(ConvTransposeLayer, nn.ConvTranspose1d):
    """``torch.nn.ConvTranspose1d`` on fastnorm's kernels."""


class ConvTranspose2d(ConvTransposeLayer, nn.ConvTranspose2d):
    """``torch.nn.ConvTranspose2d`` on fastnorm's kernels."""


class ConvTranspose3d(ConvTransposeLayer, nn.ConvTranspose3d):
    """``torch.nn.ConvTranspose3d`` on fastnorm's kernels."""
