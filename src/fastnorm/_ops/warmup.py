"""Compiling ahead of time, by the small examples that between them reach every kernel of an operation."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from fastnorm._ops.common.copy_plan import copy, zero
from fastnorm._ops.common.split_plan import SplitSum
from fastnorm._ops.families import all_examples
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._plan.operand import Operand
from fastnorm._plan.operation import operation
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import Input, Output
from fastnorm._runtime.jit import side_by_side
from fastnorm._runtime.threads import Team, on_team
from fastnorm._simd.element import FLOAT64, FLOATS

if TYPE_CHECKING:
    from fastnorm._ops.common.example import Example

_REHEARSAL = Team(2, is_rehearsal=True)  # some kernels serve teams alone
_SHAPE = 512, 32  # whose columns, rows, whole and first pairs each take another kernel to sum


def _plan_shared_launches(plan: Plan, source: Input, out: Output, *, with_sums: bool) -> Operand:
    """Any operation may copy between types for an odd layout, and most gradients end in a sum."""
    assert out is not None
    copy(plan, source, out)
    copy(plan, source.view(source.shape[::-1]).swap_last(), out)
    for axes in ([0], [1], [0, 1]) if with_sums else ():
        sum_into(plan, source, axes, out)
    if with_sums:
        sum_into(plan, source.view((_SHAPE[0], 2)), [1], out)
    if with_sums and source.element is source.element.wide:
        split = SplitSum(plan, 2, 2)
        zero(plan, split.partials(out, source.element))
        split.merge()
    return out


_shared_launches = operation(_plan_shared_launches)


def _float_type(name: Any) -> np.dtype:
    try:
        if (dtype := np.dtype(name)) in FLOATS:
            return dtype
    except TypeError:
        pass
    raise ValueError(f"dtypes holds {name!r}, expected float32, float64, float16 or bfloat16")


@runtime_checkable
class _Session(Protocol):
    def _warm_up(self) -> None: ...


def warmup(ops: str | Iterable[str] | _Session | None = None, dtypes: Any = ("float32",)) -> None:
    """Compile kernels, or load them from the disk cache, so that no later call of any shape or layout does.

    Parameters
    ----------
    ops : sequence of str, or fastnorm.onnx.InferenceSession, optional
        Names of functions; all by default. A session runs on inputs of many shapes, and prepares its own types.
    dtypes : sequence of str or numpy.dtype
        Each is prepared as the type of the data, with each as the type of the weights.

    Examples
    --------
    >>> fn.warmup(["silu"])
    """
    if isinstance(ops, _Session):
        ops._warm_up()
        return
    if not isinstance(ops, Iterable | None) or callable(ops):
        raise TypeError(f"ops is a {type(ops).__name__}, expected names or a session: see also fastnorm.torch.warmup")
    examples = all_examples()
    known = list(dict.fromkeys(example.op for example in examples))
    names = known if ops is None else [ops] if isinstance(ops, str) else list(ops)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"ops holds {unknown}, expected names among {sorted(known)}")
    types = [_float_type(name) for name in ([dtypes] if isinstance(dtypes, (str, type, np.dtype)) else dtypes)]
    rehearse([each for each in examples if each.op in names], types if names else [])


def rehearse(examples: Sequence["Example"], types: Sequence[np.dtype]) -> None:
    """Prepare the kernels of these examples, and those that all operations share."""
    calls = [call for each in examples if each.warms for call in each.warm_ups(types)]
    names = {each.op for each in examples}
    with_sums = any(name in ("sum", "mean", "matmul", "avg_pool") or name.endswith("_backward") for name in names)
    passing = {*types, *(FLOATS[dtype].wide.dtype for dtype in types), FLOAT64.dtype} if types else ()
    for source, out in itertools.product(passing, repeat=2):
        calls.append(functools.partial(_shared_launches, (with_sums,), np.ones(_SHAPE, source), np.empty(_SHAPE, out)))
    on_team(_REHEARSAL, side_by_side, calls)
