"""The fused operators that ONNX Runtime's optimisers and quantisers write."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnorm._graph import composites, layers, moves
from fastnorm._graph.constant import derived
from fastnorm._graph.ir import FLOAT32, FLOAT64, INT32, Node, require
from fastnorm.onnx._operators.layers import trailing_norm
from fastnorm.onnx._operators.quantized import OPERATORS as QUANTIZED
from fastnorm.onnx._operators.quantized import integer_product
from fastnorm.onnx._operators.requantized import as_floats
from fastnorm.onnx._operators.site import Site, Table

_Optional = Node | None


def _biased(x: Node, bias: _Optional) -> Node:
    return x + bias if bias else x


def _norm(at: Site, x: Node, weight: Node, bias: _Optional, centred: bool = True) -> Node:
    return composites.affine(layers.norm(x, [-1], at.get("epsilon", 1e-12), centred), weight, bias)


def _skip_norm(centred: bool) -> Callable[..., tuple[_Optional, ...]]:
    def translate(at: Site, x: Node, skip: Node, weight: Node, *rest: _Optional) -> tuple[_Optional, ...]:
        shift, bias = (*([] if centred else [None]), *rest, None, None)[:2]
        require(not at.wants(1) and not at.wants(2), "it returns its statistics")
        total = _biased(x, bias) + skip
        return _norm(at, total, weight, shift, centred), None, None, total

    return translate


def _embed_norm(
    at: Site,
    ids: Node,
    segments: _Optional,
    words: Node,
    places: Node,
    kinds: _Optional,
    weight: Node,
    bias: Node,
    mask: _Optional = None,
    positions: _Optional = None,
    floats: Callable[[int, Node], Node] = lambda index, x: x,
) -> tuple[Node, ...]:
    """`floats` is given each of the five parameters with its index, and of a table only the rows that are read."""
    reads = (words, ids), (places, positions or moves.positions(ids, 1)), (kinds, segments)
    first, *others = (
        floats(index, moves.take(table, rows, 0, wraps=False))
        for index, (table, rows) in enumerate(reads)
        if table and rows
    )
    total, seen = sum(others, first), mask.apply("eq", 1) if mask else moves.full(at.graph, ids.shape, 0, INT32)
    return (
        _norm(at, total, floats(3, weight), floats(4, bias)),
        layers.reduce(seen.cast(INT32), "add", [1], False),
        total,
    )


def _q_embed_norm(at: Site, *given: Any) -> tuple[Node, ...]:
    """After the mask come five scales, and five zero points."""
    return _embed_norm(at, *given[:8], floats=lambda index, x: as_floats(x, given[8 + index], given[13 + index]))  # type: ignore[misc]


def _heads(x: Node, count: int) -> Node:
    return x if x.ndim == 4 else moves.move_axis(moves.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 1, 2)


def _visible(mask: Node, keys: Node) -> Node:
    """Of the shape (batch, 1, queries or 1, keys)."""
    batch, places = keys.shape[0], moves.iota(keys.graph, keys.shape[2]).cast(mask.dtype)
    if mask.ndim in (2, 3):
        return moves.unsqueeze(mask > 0, *range(1, 5 - mask.ndim))
    require(mask.ndim == 1 and mask.size in (batch, 2 * batch), "its mask has an unusual form")
    seen = places < moves.along(moves.narrow(mask, 0, 0, batch), 0, 4)
    return seen if mask.size == batch else seen & (places >= moves.along(moves.narrow(mask, 0, batch, batch), 0, 4))


def _attend(at: Site, parts: list[Node], mask: _Optional, bias: _Optional, past: list[Node]) -> tuple[Node, Node, Node]:
    require(not at.get("do_rotary") and not at.get("past_present_share_buffer"), "it rotates, or shares its cache")
    q, k, v = (_heads(each, at["num_heads"]) for each in parts)
    if past:
        k, v = (moves.concat([old, new], 2) for old, new in zip(past, (k, v), strict=True))
    if mask:
        hidden = at.graph.scalar(at.get("mask_filter_value", -10000.0), q.dtype)
        bias = _biased(composites.where(_visible(mask, k), 0, hidden), bias)
    if at.get("unidirectional"):
        is_earlier = moves.iota(at.graph, k.shape[2]) <= moves.positions(q, 2) + (k.shape[2] - q.shape[2])
        bias = composites.where(is_earlier, bias or at.graph.scalar(0, q.dtype), -math.inf)
    y = moves.move_axis(layers.attention(q, k, v, bias, at.get("scale") or int(q.shape[-1]) ** -0.5, math.nan), 1, 2)
    return moves.view_as(y, (*y.shape[:2], y.shape[2] * y.shape[3])), k, v


def _attend_packed(
    at: Site, packed: Node, mask: _Optional, past: _Optional, bias: _Optional = None
) -> tuple[Node, Node]:
    parts = moves.split(packed, -1, at.get("qkv_hidden_sizes") or [packed.shape[-1] // 3] * 3)
    y, k, v = _attend(at, parts, mask, bias, [moves.select(past, 0, index) for index in (0, 1)] if past else [])
    return y, moves.stack([k, v], 0) if at.wants(1) else y


def _attention(
    at: Site,
    x: Node,
    weight: Node,
    shift: _Optional = None,
    mask: _Optional = None,
    past: _Optional = None,
    bias: _Optional = None,
    *_: _Optional,
) -> tuple[Node, Node]:
    return _attend_packed(at, _biased(layers.matmul(x, weight), shift), mask, past, bias)


def _q_attention(
    at: Site, x: Node, weight: Node, shift: Node, x_scale: Node, scale: Node, *rest: _Optional
) -> tuple[Node, Node]:
    mask, x_zero, zero, past = (*rest, None, None, None, None)[:4]
    return _attend_packed(at, _to_float(at, x, weight, x_scale, scale, x_zero, zero, shift), mask, past)


def _multi_head_attention(at: Site, q: Node, *rest: _Optional) -> tuple[Node, Node, Node]:
    k, v, shift, mask, bias, *past = (*rest, *[None] * 7)[:7]
    require(k and v and k.ndim <= 4 and not any(rest[7:]), "its inputs are packed, or it shares its cache")
    assert k and v
    parts = [q, k, v]
    if shift:
        widths = q.shape[-1], q.shape[-1], shift.size - 2 * q.shape[-1]
        parts = [x + own if x.ndim == 3 else x for x, own in zip(parts, moves.split(shift, 0, widths), strict=True)]
    return _attend(at, parts, mask, bias, [each for each in past if each])


def _to_float(
    at: Site,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: _Optional = None,
    b_zero: _Optional = None,
    bias: _Optional = None,
) -> Node:
    y = integer_product(at, a, b, a_zero, b_zero).cast(FLOAT32) * (a_scale.cast(FLOAT32) * b_scale.cast(FLOAT32))
    return _biased(y.cast(a_scale.dtype), bias)


def _dynamic_matmul(at: Site, a: Node, b: Node, scale: Node, zero: _Optional = None, bias: _Optional = None) -> Node:
    codes, a_scale, a_zero = layers.as_bytes(a)
    return _to_float(at, codes, b, a_scale, scale, a_zero, zero, bias)


def _fused_matmul(at: Site, a: Node, b: Node) -> Node:
    require(not at.get("transBatchA") and not at.get("transBatchB"), "it transposes a batch")
    a, b = (moves.swap_last(x) if at.get(name) and x.ndim > 1 else x for x, name in ((a, "transA"), (b, "transB")))
    return layers.matmul(a, b) * at.get("alpha", 1.0)


def _unpacked(codes: Node, bits: int) -> Node:
    """Each byte of a row as several, its low bits first."""
    shifts, mask = np.arange(0, 8, bits, dtype=np.uint8), (1 << bits) - 1
    shape = codes.shape[0], codes.shape[1] * len(shifts)
    if not codes.constant:
        return moves.view_as(
            moves.unsqueeze(codes, -1).apply("shift_right", codes.graph.constant(shifts)) & mask, shape
        )
    fields = derived(
        "bits", [codes.constant], lambda a: (a[..., None] >> shifts & mask).reshape(shape), shape, codes.dtype
    )
    return codes.graph.constant(fields)


def _matmul_n_bits(
    at: Site,
    x: Node,
    codes: Node,
    scales: Node,
    zeros: _Optional = None,
    groups: _Optional = None,
    bias: _Optional = None,
) -> Node:
    depth, features, bits, block = at["K"], at["N"], at.get("bits", 4), at["block_size"]
    require(bits in (2, 4, 8) and groups is None, "it has unusual bits, or reorders its groups")
    count = -(-depth // block)
    codes, scales = (
        moves.reshape(codes, (features, count * block * bits // 8)),
        moves.reshape(scales, (features, count)),
    )
    if zeros is None:
        zeros = moves.spread(at.graph.scalar(1 << bits - 1, np.dtype(np.uint8)), (features, count))
    elif not zeros.is_float:
        zeros = moves.narrow(_unpacked(moves.reshape(zeros, (features, -1)), bits), 1, 0, count)
    is_fixed = codes.constant and scales.constant and zeros.constant
    if is_fixed and not zeros.is_float and block >= 16 and block.bit_count() == 1 and x.dtype != FLOAT64:
        blocks = layers.Blocks(bits, block, depth, at.get("accuracy_level") == 4)
        y = layers.block_linear(x.cast(FLOAT32), codes, scales.cast(FLOAT32), zeros, blocks)
        return _biased(y.cast(x.dtype), bias)
    integers = moves.reshape(_unpacked(codes, bits), (features, count, block))
    centred = integers.cast(x.dtype) - moves.reshape(zeros, (features, count, 1)).cast(x.dtype)
    weight = moves.reshape(centred * moves.unsqueeze(scales, -1), (features, -1))
    return layers.linear(x, moves.narrow(weight, 1, 0, depth), bias)


_FUSED: Table = {
    "Gelu": lambda at, x: x.apply("gelu"),
    "BiasGelu": lambda at, x, bias: (x + bias).apply("gelu"),
    "FastGelu": lambda at, x, bias=None: _biased(x, bias).apply("gelu_tanh"),
    "QuickGelu": lambda at, x: x * (x * at.get("alpha", 1.702)).apply("sigmoid"),
    "SkipLayerNormalization": _skip_norm(centred=True),
    "SkipSimplifiedLayerNormalization": _skip_norm(centred=False),
    "EmbedLayerNormalization": _embed_norm,
    "QEmbedLayerNormalization": _q_embed_norm,
    "Attention": _attention,
    "QAttention": _q_attention,
    "MultiHeadAttention": _multi_head_attention,
    "FusedMatMul": _fused_matmul,
    "MatMulIntegerToFloat": _to_float,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulNBits": _matmul_n_bits,
    **{name: QUANTIZED[name] for name in ("QuantizeLinear", "DequantizeLinear")},
}
OPERATORS: Table = {f"com.microsoft.{name}": translate for name, translate in _FUSED.items()} | {
    "SimplifiedLayerNormalization": trailing_norm(centred=False),  # which it writes into the standard's domain
}
