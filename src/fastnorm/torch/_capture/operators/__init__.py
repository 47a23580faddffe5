"""The table from PyTorch's built-in functions and methods to the IR, by name.

An entry takes a `Call` and the function's own arguments, with nodes for tensors. The recorder casts its result to the
real one's type, steps into functions that are written in Python, and handles the forms in place. Of several
results, one that is None has no native form, and must not be read.
"""

import functools

from fastnorm.torch._capture.operators import (
    creation,
    elementwise,
    indexing,
    layers,
    losses,
    recurrent,
    reductions,
    sampling,
    shapes,
    windows,
)
from fastnorm.torch._capture.operators.call import Table

OPERATORS: Table = {
    name: translate
    for family in (creation, elementwise, indexing, layers, losses, recurrent, reductions, sampling, shapes, windows)
    for names, translate in family.OPERATORS.items()
    for name in names.split()
}
VIEWS = {"getitem", *" ".join(shapes.VIEWS).split()}
COPIES_OR_VIEWS = {"to", *" ".join(shapes.COPIES_OR_VIEWS).split()}  # which, depends on the strides
# Whether a call has an effect besides its result, and so must not even be run.
EFFECTS: Table = {
    **dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout"), lambda x, p, train: train and p),
    **dict.fromkeys(recurrent.STACKS, lambda *given: given[-4] and given[-3]),  # dropout, in training
    "batch_norm": lambda x, weight, bias, mean, var, training, *_: training and mean is not None,
    "instance_norm": lambda x, weight, bias, mean, var, own, *_: own and mean is not None,
    "scaled_dot_product_attention": lambda *given, dropout_p=0, **_: given[4] if len(given) > 4 else dropout_p,
}
_AUGMENTED = {"add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "matmul"}


@functools.cache
def canonical(own: str) -> tuple[str, bool, bool]:
    """The name in the table; whether the function writes to its first operand; whether it takes two in reverse."""
    name = own.strip("_")
    if own.startswith("__") and name[1:] in _AUGMENTED and name[0] in "ir":
        return name[1:], name[0] == "i", name[0] == "r"
    return name, name == "setitem" or (own.endswith("_") and not own.endswith("__")), False
