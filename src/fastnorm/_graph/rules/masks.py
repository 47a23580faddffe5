"""What models spend on building a mask: conditions that always hold, and picking each element at its own position."""

from fastnorm._graph import moves
from fastnorm._graph.ir import BOOL, Node
from fastnorm._graph.rules.patterns import ANY, Rule, op, var
from fastnorm._graph.sizes import is_one


def _is_filled_with(node: Node, value: int) -> bool:
    node = node.inputs[0] if node.op == "expand" else node
    return bool(not node.is_float and node.constant and node.is_scalar and node.number == value)


def _counted_axis(index: Node) -> int | None:
    """From the end, if the index holds each element's position along one axis."""
    axes = [axis - index.ndim for axis, size in enumerate(index.shape) if not is_one(size)]
    return axes[0] if len(axes) == 1 and (index.inputs[0] if index.op == "reshape" else index).op == "iota" else None


def _in_order(y: Node) -> Node | None:
    x, *indices = y.inputs
    axes = [axis for axis in map(_counted_axis, indices) if axis is not None]
    if len(axes) < len(indices) or axes != sorted(set(axes)):
        return None
    for axis, index in enumerate(indices):
        if index.size > x.shape[axis]:
            return None
        x = moves.narrow(x, axis, 0, index.size)
    return moves.view_as(x, y.shape)


def _decided(y: Node) -> Node | None:
    condition = y.inputs[0].constant.array()
    return moves.expand(y.inputs[1 if condition.any() else 2], y.shape) if condition.all() == condition.any() else None


_true = ANY.where(lambda node: node.dtype == BOOL and _is_filled_with(node, 1))
_zero = ANY.where(lambda node: _is_filled_with(node, 0))
x = var("x")

MASKS = (
    Rule(
        "",
        op("le", _zero, op("iota") | op("reshape", op("iota"))).named("y"),
        lambda y: moves.full(y.graph, y.shape, 1, BOOL),
    ),
    Rule("", (op("and", _true, x) | op("or", _zero, x)).named("y"), lambda x, y: moves.expand(x, y.shape)),
    Rule("", op("where", ANY.where(lambda node: node.constant)).named("y"), _decided),
    Rule("", op("gather").named("y"), _in_order),
)
