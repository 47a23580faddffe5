"""Products and norms."""

from collections.abc import Callable

from fastnorm._graph import composites, layers, moves
from fastnorm._graph.composites import widened
from fastnorm._graph.einsum import einsum
from fastnorm._graph.ir import FLOAT32, Node, require
from fastnorm._graph.sizes import broadcast, normal_axis
from fastnorm.onnx._operators.site import Site, Table


def _gemm(at: Site, a: Node, b: Node, c: Node | None = None) -> Node:
    if b.ndim != 2:
        raise ValueError(f"B has shape {b.shape}, expected two axes")
    require(a.is_float or at["alpha"] == at["beta"] == 1, "it scales integers")
    dtype = a.dtype
    if at["alpha"] != 1:  # in 16 bits, the product could overflow before it is scaled
        a, b = widened(a), widened(b)
    a, b = (moves.swap_last(x) if at[name] and x.ndim > 1 else x for x, name in ((a, "transA"), (b, "transB")))
    y = layers.matmul(a, b) * at["alpha"]
    if c and broadcast(y.shape, c.shape) != y.shape:
        raise ValueError(f"C has shape {c.shape}, expected one that broadcasts to {y.shape}")
    return (y + c.cast(y.dtype) * at["beta"] if c and at["beta"] else y).cast(dtype)


def trailing_norm(centred: bool) -> Callable[..., tuple[Node, ...]]:
    def translate(at: Site, x: Node, scale: Node, bias: Node | None = None) -> tuple[Node, ...]:
        axes, eps = range(normal_axis(at.get("axis", -1), x.ndim), x.ndim), at.get("epsilon", 1e-5)
        y = composites.affine(layers.norm(x, axes, eps, centred).cast(scale.dtype), scale, bias)
        if not at.wants(1) and not at.wants(2):
            return (y,)
        require(at.get("stash_type", 1) == 1, "its statistics are not float32")
        mean = layers.reduce(widened(x), "mean", axes)
        deviation = widened(x) - mean if centred else widened(x)
        rstd = 1 / (layers.reduce(deviation * deviation, "mean", axes) + eps).apply("sqrt")
        return (y, mean.cast(FLOAT32), rstd.cast(FLOAT32)) if centred else (y, rstd.cast(FLOAT32))

    return translate


def _batch_norm(at: Site, x: Node, *parameters: Node) -> Node:
    require(not at.get("training_mode") and at.get("spatial", 1), "it is in training mode, or not spatial")
    y = composites.batch_norm(x if x.ndim > 1 else moves.unsqueeze(x, 1), *parameters, at["epsilon"])  # type: ignore[call-arg, arg-type]
    return moves.view_as(y, x.shape)


def _group_norm(at: Site, x: Node, scale: Node, bias: Node) -> Node:
    groups = at["num_groups"]
    if at.opset < 21:  # the scale and the bias had one value for each group
        shape = groups, x.shape[1] // groups
        scale, bias = (moves.reshape(moves.spread(moves.unsqueeze(each, 1), shape), [-1]) for each in (scale, bias))
    return composites.group_norm(x, groups, scale, bias, at["epsilon"])


OPERATORS: Table = {
    "MatMul": lambda at, a, b: layers.matmul(a, b),
    "Gemm": _gemm,
    "Einsum": lambda at, *operands: einsum(at["equation"], operands),
    "LayerNormalization": trailing_norm(centred=True),
    "RMSNormalization": trailing_norm(centred=False),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda at, x, scale, bias: composites.group_norm(
        x, x.shape[1], scale, bias, at["epsilon"]
    ),
    "GroupNormalization": _group_norm,
}
