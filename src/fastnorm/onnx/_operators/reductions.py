"""Reductions, running results and softmax."""

import operator
from collections.abc import Callable, Sequence

from fastnorm._graph import composites, layers, moves
from fastnorm._graph.composites import widened
from fastnorm._graph.ir import Node
from fastnorm._graph.sizes import normal_axis
from fastnorm.onnx._operators.site import Site, Table

_OverAxes = Callable[[Node, Sequence[int]], Node]  # which it keeps


def _reduction(function: _OverAxes) -> Callable[..., Node]:
    def translate(at: Site, x: Node, axes: Node | None = None) -> Node:
        chosen = at.axes(axes) or (() if at.get("noop_with_empty_axes") else range(x.ndim))
        y = function(x, chosen).cast(x.dtype)
        return y if at["keepdims"] else moves.squeeze(y, chosen)

    return translate


def _plain(how: str) -> Callable[..., Node]:
    return _reduction(lambda x, axes: layers.reduce(x, how, axes))


def _squares(x: Node, axes: Sequence[int]) -> Node:
    return layers.reduce(widened(x) * widened(x), "add", axes)


def _arg(largest: bool) -> Callable[..., Node]:
    def translate(at: Site, x: Node) -> Node:
        y = layers.arg_extreme(x, at["axis"], largest, bool(at.get("select_last_index")))
        return y if at["keepdims"] else moves.squeeze(y, [at["axis"]])

    return translate


def _running(how: str, neutral: int) -> Callable[..., Node]:
    def translate(at: Site, x: Node, given_axis: Node) -> Node:
        axis = normal_axis(operator.index(at.number(given_axis)), x.ndim)
        x = moves.flip(x, axis) if at["reverse"] else x
        if at["exclusive"] and x.size:
            x = moves.pad(x, [(1, -1) if each == axis else (0, 0) for each in range(x.ndim)], neutral)
        y = layers.running(x, how, axis)
        return moves.flip(y, axis) if at["reverse"] else y

    return translate


def _line(function: _OverAxes) -> Callable[..., Node]:
    """Until opset 13, all the later axes took part."""
    return lambda at, x: function(x, [at["axis"]] if at.opset >= 13 else range(normal_axis(at["axis"], x.ndim), x.ndim))


def _lp_normalization(at: Site, x: Node) -> Node:
    axes = [at["axis"]]
    length = (
        _squares(x, axes).apply("sqrt")
        if at.choice("p", {1: False, 2: True})
        else layers.reduce(abs(widened(x)), "add", axes)
    )
    return composites.where(length.apply("eq", 0), 0, widened(x) / length).cast(x.dtype)


OPERATORS: Table = {
    "ReduceSum": _plain("add"),
    "ReduceMean": _plain("mean"),
    "ReduceProd": _plain("mul"),
    "ReduceMax": _plain("max"),
    "ReduceMin": _plain("min"),
    "ReduceL1": _reduction(lambda x, axes: layers.reduce(abs(x), "add", axes)),
    "ReduceL2": _reduction(lambda x, axes: _squares(x, axes).apply("sqrt")),
    "ReduceSumSquare": _reduction(_squares),
    "ReduceLogSum": _reduction(lambda x, axes: layers.reduce(widened(x), "add", axes).apply("log")),
    "ReduceLogSumExp": _reduction(composites.log_sum_exp),
    "ArgMax": _arg(largest=True),
    "ArgMin": _arg(largest=False),
    "CumSum": _running("add", 0),
    "CumProd": _running("mul", 1),
    "Softmax": _line(layers.softmax),
    "LogSoftmax": _line(composites.log_softmax),
    "LpNormalization": _lp_normalization,
    "GlobalAveragePool": lambda at, x: layers.reduce(x, "mean", range(2, x.ndim)),
    "GlobalMaxPool": lambda at, x: layers.reduce(x, "max", range(2, x.ndim)),
}
