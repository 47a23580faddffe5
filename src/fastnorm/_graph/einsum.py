"""Einstein's sums, as products of matrices."""

import math
from collections.abc import Sequence

from fastnorm._graph import layers, moves
from fastnorm._graph.ir import Node, require
from fastnorm._graph.sizes import broadcast

_Term = tuple[Node, str]  # with a letter for each axis
_FOR_ELLIPSIS = "0123456789"


def _spelled(letters: str, ndim: int) -> str:
    spare = ndim - len(letters.replace("...", ""))
    if spare < 0 or (spare and "..." not in letters):
        raise ValueError(f"the term {letters!r} does not fit {ndim} axes")
    require(spare <= len(_FOR_ELLIPSIS), "its ellipsis has too many axes")
    return letters.replace("...", _FOR_ELLIPSIS[len(_FOR_ELLIPSIS) - spare :])


def _summed(term: _Term, kept: str) -> _Term:
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in kept]
    return layers.reduce(x, "add", axes, keepdims=False), "".join(each for each in letters if each in kept)


def _ordered(term: _Term, letters: str) -> Node:
    return moves.transpose(term[0], [term[1].index(each) for each in letters])


def _product(left: _Term, right: _Term, kept: str) -> _Term:
    left, right = _summed(left, kept + right[1]), _summed(right, kept + left[1])
    batch, inner = ("".join(e for e in left[1] if e in right[1] and (e in kept) == stays) for stays in (True, False))
    rows, columns = ("".join(each for each in own if each not in batch + inner) for own in (left[1], right[1]))
    a, b = _ordered(left, batch + rows + inner), _ordered(right, batch + columns + inner)
    lead, row_sizes, column_sizes = len(batch), *(x.shape[len(batch) : x.ndim - len(inner)] for x in (a, b))
    depth = broadcast(a.shape[a.ndim - len(inner) :], b.shape[b.ndim - len(inner) :])
    a, b = (
        moves.view_as(moves.expand(x, depth), (*x.shape[:lead], math.prod(sizes), math.prod(depth)))
        for x, sizes in ((a, row_sizes), (b, column_sizes))
    )
    y = layers.matmul(a, moves.swap_last(b)) if inner else a * moves.swap_last(b)
    return moves.view_as(y, (*y.shape[:lead], *row_sizes, *column_sizes)), batch + rows + columns


def einsum(equation: str, operands: Sequence[Node]) -> Node:
    given, arrow, result = equation.replace(" ", "").partition("->")
    if given.count(",") + 1 != len(operands):
        raise ValueError(f"the equation {equation!r} does not fit {len(operands)} operands")
    terms = [(x, _spelled(letters, x.ndim)) for x, letters in zip(operands, given.split(","), strict=True)]
    require(all(len(set(letters)) == len(letters) for _, letters in terms), "it takes a diagonal")
    every = "".join(letters for _, letters in terms)
    ellipsis = "".join(each for each in _FOR_ELLIPSIS if each in every)
    once = "".join(sorted(each for each in every if every.count(each) == 1 and each not in ellipsis))
    result = result.replace("...", ellipsis) if arrow else ellipsis + once
    if not set(result) <= set(every):
        raise ValueError(f"the result of {equation!r} has an axis that no operand has")
    total, *others = terms
    for done, term in enumerate(others, 1):
        total = _product(total, term, result + "".join(letters for _, letters in others[done:]))
    return _ordered(_summed(total, result), result)
