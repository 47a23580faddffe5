"""The families of operations, and the way to their examples."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastnorm._ops.common.example import Example

# Each folder with its title, in the order of the demo and of the API reference.
FAMILIES = {
    "norm": "Norms",
    "gemm": "Matrix products",
    "conv": "Convolutions",
    "pool": "Pooling",
    "dropout": "Dropout and masks",
    "reduce": "Reductions",
    "softmax": "Probabilities",
    "loss": "Losses",
    "elementwise": "Elementwise operations",
    "attention": "Attention and positions",
}


def examples_of(family: str) -> list["Example"]:
    """Imported on first use, so that ``import fastnorm`` does not pay for them."""
    return list(importlib.import_module(f"fastnorm._ops.{family}.examples").EXAMPLES)


def all_examples() -> list["Example"]:
    return [example for family in FAMILIES for example in examples_of(family)]
