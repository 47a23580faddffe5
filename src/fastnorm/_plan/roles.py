"""How each array of a planner is converted, and whether it is written. The parameter's annotation says which."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from fastnorm._plan import arguments
from fastnorm._plan.operand import Operand, Shape


class Role(NamedTuple):
    convert: Callable[[str, Any], Any]  # given the parameter's name, and what the caller passed
    is_optional: bool = False
    is_written: bool = False


def _as_floats_only(name: str, thing: Any) -> np.ndarray:
    return arguments.as_floats(name, thing, widen=False)


def _as_mask(name: str, thing: Any) -> np.ndarray:
    return arguments.as_mask(thing)


def _as_shape(name: str, thing: Any) -> Shape:
    return arguments.shape_of(arguments.integers(name, thing))


def _as_output(name: str, thing: Any) -> np.ndarray:
    return arguments.as_output("out", thing)


Input: TypeAlias = Annotated[Operand, Role(arguments.as_floats)]  # integers and bools become float64
OptionalInput: TypeAlias = Annotated[Operand | None, Role(arguments.as_floats, is_optional=True)]
FloatsOnly: TypeAlias = Annotated[Operand, Role(_as_floats_only)]  # other types raise `UnsupportedTypeError`
Mask: TypeAlias = Annotated[Operand, Role(_as_mask)]  # keeps its type, which the planner checks
OptionalMask: TypeAlias = Annotated[Operand | None, Role(_as_mask, is_optional=True)]
Indices: TypeAlias = Annotated[Operand, Role(arguments.as_indices)]  # any integers, as contiguous int64
Sizes: TypeAlias = Annotated[Shape, Role(_as_shape)]  # no array, but a shape that may change from call to call
Words: TypeAlias = Annotated[Operand, Role(arguments.as_array)]  # made by the operation itself
OptionalWords: TypeAlias = Annotated[Operand | None, Role(arguments.as_array, is_optional=True)]
Output: TypeAlias = Annotated[Operand | None, Role(_as_output, is_optional=True, is_written=True)]


def role_of(parameter: inspect.Parameter) -> Role:
    for note in getattr(parameter.annotation, "__metadata__", ()):
        if isinstance(note, Role):
            return note
    raise TypeError(f"{parameter.name} is annotated as {parameter.annotation}, expected a role such as Input or Output")
