"""The order of the rules. Each pass counts the readers of every node anew."""

import collections
from collections.abc import Sequence

from fastnorm._graph.ir import Node
from fastnorm._graph.rules.attention import ATTENTION
from fastnorm._graph.rules.epilogues import EPILOGUES
from fastnorm._graph.rules.folds import FOLDS
from fastnorm._graph.rules.idioms import IDIOMS
from fastnorm._graph.rules.light_convolutions import LIGHT_CONVOLUTIONS
from fastnorm._graph.rules.masks import MASKS
from fastnorm._graph.rules.merging import merge_products
from fastnorm._graph.rules.narrowing import narrow_rows
from fastnorm._graph.rules.patterns import Rules

_PASSES = (
    Rules(*MASKS),
    IDIOMS,
    Rules(*ATTENTION),
    Rules(*FOLDS),
    merge_products,
    EPILOGUES,
    LIGHT_CONVOLUTIONS,
    narrow_rows,
)


def optimise(outputs: Sequence[Node]) -> tuple[list[Node], collections.Counter[str]]:
    """With how often each rule fired."""
    fired: collections.Counter[str] = collections.Counter()
    for rewrite in _PASSES:
        outputs = rewrite(outputs, fired)
    del fired[""]
    return list(outputs), fired
