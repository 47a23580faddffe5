"""Plain float64 NumPy twins of every operation: the specification that the kernels are tested against.

Each twin takes the arguments of its namesake, less ``out`` and ``needs``, and returns float64; `dropout`
takes the mask instead of drawing one. The twins are written to be read: they check nothing, and they allocate freely.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Ints = int | Sequence[int]
Padding = Ints | Sequence[Sequence[int]] | str

# NaN and inf are ordinary values here, as they are in the kernels.
_quiet = np.errstate(all="ignore")


class _Packed(Protocol):
    def unpack(self) -> NDArray[Any]: ...


def _wide(x: ArrayLike) -> Array:
    return np.asarray(x).astype(np.float64, order="C")


def _axes(axis: Ints | None, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim) if axis is None else sorted(normalize_axis_tuple(axis, ndim)))


def _kept(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    """The shape that a reduction over `axes` leaves with ``keepdims=True``."""
    return tuple(1 if i in axes else n for i, n in enumerate(shape))


# Reductions and broadcasting


@_quiet
def sum(x: ArrayLike, axis: Ints | None = None, *, keepdims: bool = False) -> Array:
    """The sum over `axis`."""
    axes = _axes(axis, np.ndim(x))
    last = tuple(range(-len(axes), 0))
    # NumPy sums pairwise only along contiguous axes. Along the others its error grows with the length.
    total: Array = _wide(np.moveaxis(np.asarray(x), axes, last)).sum(last)
    return np.expand_dims(total, axes) if keepdims else total


@_quiet
def mean(x: ArrayLike, axis: Ints | None = None, *, keepdims: bool = False) -> Array:
    """The mean over `axis`; NaN if there is nothing to average."""
    return sum(x, axis, keepdims=keepdims) / math.prod(np.shape(x)[i] for i in _axes(axis, np.ndim(x)))


def broadcast_to(x: ArrayLike, shape: Sequence[int]) -> Array:
    """`x` repeated to fill `shape`."""
    return np.broadcast_to(_wide(x), shape)


def sum_backward(dy: ArrayLike, shape: Sequence[int], axis: Ints | None = None) -> Array:
    """`dy` repeated along the summed axes."""
    return broadcast_to(_wide(dy).reshape(_kept(shape, _axes(axis, len(shape)))), shape).copy()


@_quiet
def mean_backward(dy: ArrayLike, shape: Sequence[int], axis: Ints | None = None) -> Array:
    """`dy` shared out along the averaged axes."""
    return sum_backward(dy, shape, axis) / math.prod(shape[i] for i in _axes(axis, len(shape)))


def broadcast_to_backward(dy: ArrayLike, shape: Sequence[int]) -> Array:
    """`dy` summed over the axes along which an array of `shape` was repeated."""
    aligned = (1,) * (np.ndim(dy) - len(shape)) + tuple(shape)
    return np.asarray(sum(dy, [i for i, n in enumerate(aligned) if n == 1])).reshape(shape)


# Norms


def _standardise(x: Array, axes: tuple[int, ...], eps: float, centre: bool) -> tuple[Array, Array, Array]:
    """``h = (x - mean) * rstd``, `mean` and `rstd`. The mean counts as 0 unless `centre`."""
    # Measured in a power of two near its largest value, a row has squares that neither overflow nor vanish.
    unit = np.ldexp(0.5, np.frexp(np.abs(x).max(axes, keepdims=True, initial=0))[1])
    d, middle = x / unit, np.zeros_like(unit)
    if centre:
        for _ in range(2):  # the second pass removes the rounding error of the first mean
            shift = mean(d, axes, keepdims=True)
            d, middle = d - shift, middle + shift
    spread = np.sqrt(mean(d * d, axes, keepdims=True))
    return d / np.hypot(spread, math.sqrt(eps) / unit), middle * unit, 1 / np.hypot(spread * unit, math.sqrt(eps))


def _along(parameter: ArrayLike, shape: Sequence[int], axes: Sequence[int]) -> Array:
    """A weight or bias, shaped to broadcast along `axes` of an array of `shape`."""
    return _wide(parameter).reshape([n if i in axes else 1 for i, n in enumerate(shape)])


def _affine(h: Array, weight: ArrayLike | None, bias: ArrayLike | None, axes: Sequence[int]) -> Array:
    y = h if weight is None else h * _along(weight, h.shape, axes)
    return y if bias is None else y + _along(bias, h.shape, axes)


@_quiet
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Ints = -1,
    eps: float = 1e-5,
    return_stats: bool = False,
) -> Any:
    """``(x - mean) / sqrt(variance + eps) * weight + bias``; with `return_stats`, ``(y, mean, rstd)``."""
    axes = _axes(axis, np.ndim(x))
    h, middle, rstd = _standardise(_wide(x), axes, eps, centre=True)
    y = _affine(h, weight, bias, axes)
    return (y, middle, rstd) if return_stats else y


@_quiet
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Ints = -1,
    eps: float = 1e-5,
    return_stats: bool = False,
) -> Any:
    """``x / sqrt(mean(x * x) + eps) * weight + bias``; with `return_stats`, ``(y, rstd)``."""
    axes = _axes(axis, np.ndim(x))
    h, _, rstd = _standardise(_wide(x), axes, eps, centre=False)
    y = _affine(h, weight, bias, axes)
    return (y, rstd) if return_stats else y


@_quiet
def deep_norm(
    x: ArrayLike,
    gx: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    alpha: float,
    axis: Ints = -1,
    eps: float = 1e-6,
    return_stats: bool = False,
) -> Any:
    """``layer_norm(alpha * x + gx)``."""
    return layer_norm(alpha * _wide(x) + _wide(gx), weight, bias, axis=axis, eps=eps, return_stats=return_stats)


@_quiet
def _norm_backward(
    dy: Array,
    x: Array,
    weight: ArrayLike | None,
    given_mean: ArrayLike | None,
    given_rstd: ArrayLike | None,
    axis: Ints,
    eps: float,
    centre: bool,
) -> tuple[Array, Array, Array]:
    axes = _axes(axis, x.ndim)
    h, middle, rstd = _standardise(x, axes, eps, centre)
    if given_mean is not None or given_rstd is not None:
        middle = middle if given_mean is None else _wide(given_mean).reshape(middle.shape)
        rstd = rstd if given_rstd is None else _wide(given_rstd).reshape(rstd.shape)
        h = (x - middle) * rstd
    g = _affine(dy, weight, None, axes)
    t = rstd * (g - h * mean(g * h, axes, keepdims=True))
    dx = t - mean(t, axes, keepdims=True) if centre else t
    rows = [i for i in range(x.ndim) if i not in axes]
    shape = [x.shape[i] for i in axes] if weight is None else np.shape(weight)
    return dx, sum(dy * h, rows).reshape(shape), sum(dy, rows).reshape(shape)


def layer_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    rstd: ArrayLike | None = None,
    axis: Ints = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)``. Statistics that are given are taken as they are."""
    return _norm_backward(_wide(dy), _wide(x), weight, mean, rstd, axis, eps, centre=True)


def rms_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    rstd: ArrayLike | None = None,
    axis: Ints = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)``. A given `rstd` is taken as it is."""
    return _norm_backward(_wide(dy), _wide(x), weight, None, rstd, axis, eps, centre=False)


@_quiet
def deep_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    gx: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    alpha: float,
    mean: ArrayLike | None = None,
    rstd: ArrayLike | None = None,
    axis: Ints = -1,
    eps: float = 1e-6,
) -> tuple[Array, Array, Array, Array]:
    """``(dx, dgx, dweight, dbias)``."""
    total = alpha * _wide(x) + _wide(gx)
    dgx, dweight, dbias = layer_norm_backward(dy, total, weight, mean=mean, rstd=rstd, axis=axis, eps=eps)
    return alpha * dgx, dgx, dweight, dbias


@_quiet
def _rounded_sum(x: ArrayLike, residual: ArrayLike) -> Array:
    """The sum as `x`'s type stores it, so that a fused norm equals the two steps taken apart."""
    total, dtype = _wide(x) + _wide(residual), np.asarray(x).dtype
    return total if dtype.kind in "biu" else _wide(total.astype(dtype))


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """``(layer_norm(total), total)``, where `total` is ``x + residual`` rounded to `x`'s type."""
    total = _rounded_sum(x, residual)
    return layer_norm(total, weight, bias, eps=eps), total


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """``(rms_norm(total), total)``, where `total` is ``x + residual`` rounded to `x`'s type."""
    total = _rounded_sum(x, residual)
    return rms_norm(total, weight, bias, eps=eps), total


@_quiet
def group_norm(
    x: ArrayLike, groups: int, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *, eps: float = 1e-5
) -> Array:
    """A layer norm over each group of channels of ``(N, C, ...)``, then a weight and a bias for each channel."""
    shape = np.shape(x)
    h = layer_norm(_wide(x).reshape(shape[0], groups, math.prod(shape[1:]) // groups), eps=eps)
    return _affine(h.reshape(shape), weight, bias, [1])


# Activations


def _sigmoid(z: Array) -> Array:
    e = np.exp(-np.abs(z))
    return np.asarray(np.where(z < 0, e, 1) / (1 + e))


def _gated(x: Array, gate: Array) -> Array:
    """``x * gate``, with its limit, zero, at -inf."""
    return np.where(gate == 0, -0.0, x * gate)


@_quiet
def gelu(x: ArrayLike, *, approximate: str = "none") -> Array:
    """`x` times the normal distribution function of `x`, or times its ``"tanh"`` approximation."""
    x = _wide(x)
    # The textbook forms, 1 + tanh and 1 + erf, cancel in the negative tail. These are equal to them and do not.
    if approximate == "tanh":
        return _gated(x, _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
    return _gated(x, np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)) / 2)


@_quiet
def silu(x: ArrayLike) -> Array:
    """``x * sigmoid(x)``."""
    return _gated(_wide(x), _sigmoid(_wide(x)))


@_quiet
def swiglu(gate: ArrayLike, up: ArrayLike) -> Array:
    """``silu(gate) * up``."""
    return silu(gate) * _wide(up)


@_quiet
def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """``exp(x) / sum(exp(x))``. A row that is all -inf gives zeros; one with NaN or +inf gives NaN."""
    top = _wide(x).max(axis, keepdims=True, initial=-np.inf)
    e = np.exp(_wide(x) - top)
    return np.where(top == -np.inf, 0.0, e / e.sum(axis, keepdims=True))


# Matrix products


def _transposed(a: Array, transpose: bool = True) -> Array:
    return a.swapaxes(-1, -2) if transpose and a.ndim > 1 else a


@_quiet
def matmul(a: ArrayLike, b: ArrayLike, /, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    """``a @ b``, after swapping the last two axes of the operands that ask for it."""
    return _transposed(_wide(a), transpose_a) @ _transposed(_wide(b), transpose_b)


@_quiet
def matmul_backward(
    dy: ArrayLike, a: ArrayLike, b: ArrayLike, *, transpose_a: bool = False, transpose_b: bool = False
) -> tuple[Array, Array]:
    """``(da, db)``, each summed over the axes along which its operand was broadcast."""
    dy, left, right = _wide(dy), _transposed(_wide(a), transpose_a), _transposed(_wide(b), transpose_b)
    if right.ndim == 1:
        right, dy = right[:, None], dy[..., None]
    if left.ndim == 1:
        left, dy = left[None], dy[..., None, :]
    da = _transposed(broadcast_to_backward(dy @ _transposed(right), left.shape), transpose_a)
    db = _transposed(broadcast_to_backward(_transposed(left) @ dy, right.shape), transpose_b)
    return da.reshape(np.shape(a)), db.reshape(np.shape(b))


@_quiet
def linear(
    x: ArrayLike,
    weight: ArrayLike | _Packed,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    residual: ArrayLike | None = None,
) -> Array:
    """``activation(x @ weight.T + bias) + residual``."""
    y = matmul(x, weight.unpack() if hasattr(weight, "unpack") else weight, transpose_b=True)
    y = _affine(y, None, bias, [y.ndim - 1])
    if activation == "relu":
        y = np.maximum(y, 0)
    elif activation == "silu":
        y = silu(y)
    elif activation is not None:
        y = gelu(y, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation])
    return y if residual is None else y + _wide(residual)


# Attention


@_quiet
def rope(x: ArrayLike, cos: ArrayLike, sin: ArrayLike, *, interleaved: bool = False) -> Array:
    """Rotate pairs of features: neighbours if `interleaved`, otherwise one from each half."""
    x, cos, sin = _wide(x), _wide(cos), _wide(sin)
    half = x.shape[-1] // 2
    first, second = (np.s_[..., 0::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])
    y = np.empty_like(x)
    y[first] = x[first] * cos - x[second] * sin
    y[second] = x[second] * cos + x[first] * sin
    return y


@_quiet
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """``softmax(scale * q @ k.T + mask) @ v``. A hidden key adds nothing, whatever its `k` and `v` hold."""
    q, k, v = _wide(q), _wide(k), _wide(v)
    if k.ndim > 2 and q.shape[-3] > k.shape[-3]:
        k, v = (np.repeat(t, q.shape[-3] // t.shape[-3], axis=-3) for t in (k, v))
    scores = q @ _transposed(k) * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)
    queries, keys = scores.shape[-2:]
    seen = np.tri(queries, keys, keys - queries if causal else keys, dtype=bool)
    if mask is not None:
        added = np.where(mask, 0.0, -np.inf) if np.asarray(mask).dtype == bool else _wide(mask)
        scores, seen = scores + added, seen & (added != -np.inf)
    weights = softmax(np.where(seen, scores, -np.inf))
    if np.isfinite(v).all():
        return weights @ v
    return sum(np.where(seen[..., None], weights[..., None] * v[..., None, :, :], 0), -2)


# Convolutions
#
# Along each axis, tap t of the kernel joins position i of a coarse volume to position
# i * stride + t * dilation - padding of a fine one. conv3d goes from fine to coarse and conv_transpose3d from coarse to
# fine. In both, the weight is (coarse channels, fine channels / groups, kD, kH, kW).


def _three(option: Ints) -> NDArray[np.int64]:
    return np.broadcast_to(option, 3)


class _Geometry:
    """The taps of one convolution, and the three sums over them that make all six passes."""

    def __init__(self, weight: ArrayLike, stride: Ints, padding: Padding, dilation: Ints, groups: int) -> None:
        self.weight, self.groups = _wide(weight), groups
        self.stride, self.dilation = _three(stride), _three(dilation)
        self.reach = self.dilation * (np.array(self.weight.shape[2:]) - 1)
        if isinstance(padding, str):
            total = {"same": self.reach, "valid": 0 * self.reach}[padding]
            self.before, self.after = total // 2, total - total // 2
        else:
            pairs = [padding] * 3 if np.ndim(padding) == 0 else np.array(padding, object)
            self.before, self.after = np.array([np.broadcast_to(pair, 2) for pair in pairs]).T

    def coarse_size(self, fine: Array) -> list[int]:
        return list((fine.shape[-3:] + self.before + self.after - self.reach - 1) // self.stride + 1)

    def fine_size(self, coarse: Array, output_padding: Ints) -> list[int]:
        span = (np.array(coarse.shape[-3:]) - 1) * self.stride + self.reach + 1
        return list(span - self.before - self.after + _three(output_padding))

    def taps(self, coarse: Sequence[int], fine: Sequence[int]) -> Iterator[tuple[Any, Any, Any]]:
        """Each tap's index into the weight, with the parts of the coarse and the fine volume that it joins."""
        for tap in np.ndindex(self.weight.shape[2:]):
            offset = self.dilation * tap - self.before
            start = np.maximum(-(offset // self.stride), 0)
            stop = np.minimum(-((offset - fine) // self.stride), coarse)
            if (start < stop).all():
                first, last = start * self.stride + offset, (stop - 1) * self.stride + offset
                yield (..., *tap), (..., *map(slice, start, stop)), (..., *map(slice, first, last + 1, self.stride))

    def matrices(self, volume: Array) -> Array:
        """``(..., C, D, H, W)`` as ``(..., groups, C / groups, D * H * W)``."""
        *batch, channels, depth, height, width = volume.shape
        return volume.reshape(*batch, self.groups, channels // self.groups, depth * height * width)

    def blocks(self, tap: Any) -> Array:
        """One tap of the weight as ``(groups, coarse channels / groups, fine channels / groups)``."""
        rows, columns = self.weight.shape[:2]
        return np.asarray(self.weight[tap].reshape(self.groups, rows // self.groups, columns).copy())

    def to_coarse(self, fine: Array, size: Sequence[int]) -> Array:
        coarse = np.zeros((*fine.shape[:-4], self.weight.shape[0], *size))
        for tap, c, f in self.taps(size, fine.shape[-3:]):
            coarse[c] += (self.blocks(tap) @ self.matrices(fine[f])).reshape(coarse[c].shape)
        return coarse

    def to_fine(self, coarse: Array, size: Sequence[int]) -> Array:
        fine = np.zeros((*coarse.shape[:-4], self.weight.shape[1] * self.groups, *size))
        for tap, c, f in self.taps(coarse.shape[-3:], size):
            fine[f] += (_transposed(self.blocks(tap)) @ self.matrices(coarse[c])).reshape(fine[f].shape)
        return fine

    def to_weight(self, coarse: Array, fine: Array) -> Array:
        dweight = np.zeros_like(self.weight)
        for tap, c, f in self.taps(coarse.shape[-3:], fine.shape[-3:]):
            products = self.matrices(coarse[c]) @ _transposed(self.matrices(fine[f]))
            dweight[tap] = sum(products, range(coarse.ndim - 4)).reshape(dweight.shape[:2])
        return dweight


def _channel_sums(dy: Array) -> Array:
    return sum(dy, [i for i in range(dy.ndim) if i != dy.ndim - 4])


@_quiet
def conv3d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlate ``(N, C, D, H, W)`` or ``(C, D, H, W)`` with a ``(C_out, C / groups, kD, kH, kW)`` weight."""
    x, geometry = _wide(x), _Geometry(weight, stride, padding, dilation, groups)
    return _affine(geometry.to_coarse(x, geometry.coarse_size(x)), None, bias, [x.ndim - 4])


@_quiet
def conv3d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)``."""
    dy, x, geometry = _wide(dy), _wide(x), _Geometry(weight, stride, padding, dilation, groups)
    return geometry.to_fine(dy, x.shape[-3:]), geometry.to_weight(dy, x), _channel_sums(dy)


@_quiet
def conv_transpose3d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Array:
    """The adjoint of `conv3d`, plus a bias. The weight is ``(C, C_out / groups, kD, kH, kW)``."""
    x, geometry = _wide(x), _Geometry(weight, stride, padding, dilation, groups)
    return _affine(geometry.to_fine(x, geometry.fine_size(x, output_padding)), None, bias, [x.ndim - 4])


@_quiet
def conv_transpose3d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)``. The shape of `dy` already tells `output_padding`."""
    dy, x, geometry = _wide(dy), _wide(x), _Geometry(weight, stride, padding, dilation, groups)
    return geometry.to_coarse(dy, x.shape[-3:]), geometry.to_weight(x, dy), _channel_sums(dy)


# Dropout


def pack_mask(keep: ArrayLike) -> NDArray[np.uint8]:
    """One bit for each element in C order, least significant first, zero-padded to a multiple of 16 bytes."""
    packed = np.packbits(np.ravel(keep), bitorder="little")
    return np.concatenate([packed, np.zeros(-packed.size % 16, np.uint8)])


def unpack_mask(mask: ArrayLike, shape: Ints) -> NDArray[np.bool_]:
    """The bool array of `shape` that `mask` holds."""
    bits = np.unpackbits(np.asarray(mask, np.uint8), bitorder="little")
    return bits[: int(np.prod(shape))].reshape(shape).astype(bool)


def _masked(x: Array, mask: ArrayLike) -> Array:
    return x * (np.asarray(mask) if np.asarray(mask).dtype == bool else unpack_mask(mask, x.shape))


@_quiet
def dropout(x: ArrayLike, p: float, mask: ArrayLike) -> Array:
    """The values that dropout gives when it has drawn `mask`, which is packed or bool."""
    return _masked(_wide(x), mask) * (1 / (1 - p) if p < 1 else 0)


@_quiet
def dropout_backward(dy: ArrayLike, mask: ArrayLike, scale: float) -> Array:
    """``dy * mask * scale``, except that a `scale` of 1 gives `dy`, and one of 0 or inf gives zeros."""
    dy = _wide(dy)
    if dy.ndim == 0 and np.size(mask) == 0:
        return np.zeros(np.shape(mask))
    if scale in (0, math.inf):
        return np.zeros_like(dy)
    return dy if scale == 1 else _masked(dy, mask) * scale
