"""`warmup`."""

import copy
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastnorm._graph.warmup import rungs, warm_up_model
from fastnorm.torch._capture.weights import view_of

_NEW_TOKENS = 4  # the steps whose cache is new, is moved and has room


def _mapped(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _mapped(function, each) for key, each in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_mapped(function, each) for each in tree)
    return function(tree) if isinstance(tree, Tensor) else copy.deepcopy(tree)  # a cache would grow


def _resized(x: Tensor, like: Tensor, sizes: Mapping[int, int]) -> Tensor:
    """Cut or repeated along the axes on which it is as long as `like`."""
    for axis, size in sizes.items():
        if axis < x.ndim and x.shape[axis] == like.shape[axis] not in (0, size):
            x = x.index_select(axis, torch.arange(size) % x.shape[axis])
    return x


def _length_axes(x: Tensor) -> list[list[int]]:
    """Guesses: tokens, positions before or after the features, and the axes of a picture."""
    if not x.is_floating_point():
        return [[1] if x.ndim > 1 else []]
    return [[1], [2]] if x.ndim == 3 else [list(range(2, x.ndim))]


def _by_name(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Only its name shows a mask, and `generate` takes it by name. A hook may expect the first input by position."""
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except ValueError:  # TorchScript's has none
        return inputs, keywords
    names = [each.name for each in itertools.takewhile(lambda own: own.kind is own.POSITIONAL_OR_KEYWORD, parameters)]
    kept = len(inputs) if len(inputs) > len(names) else int(names[:1] != ["input_ids"])
    return inputs[:kept], dict(zip(names[kept:], inputs[kept:], strict=False)) | keywords


def _padded(tree: Any, side: str | None, name: str = "") -> Any:
    """With masks that hide half of the first sequence, or without a side nothing."""
    if isinstance(tree, Mapping):
        own = dict(tree)
        if isinstance(ids := own.get("input_ids"), Tensor) and own.get("attention_mask") is None:
            own["attention_mask"] = torch.ones_like(ids)
        return {key: _padded(each, side, str(key)) for key, each in own.items()}
    if type(tree) is tuple:
        return tuple(_padded(each, side) for each in tree)
    if "mask" not in name or not isinstance(tree, Tensor) or tree.ndim != 2:
        return tree
    hidden = torch.zeros(tree.shape, dtype=torch.bool)
    hidden[:1, (tree.shape[1] + 1) // 2 :] = side is not None
    hidden = hidden.flip(1) if side == "left" else hidden
    if "padding_mask" not in name:
        return (~hidden).to(tree.dtype)
    return torch.zeros_like(tree).masked_fill(hidden, -math.inf if tree.is_floating_point() else 1)  # as in `torch.nn`


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(found.append, tree)
    return found


def _calls(model: Any, inputs: Any, keywords: Any, first: Tensor) -> Iterator[Callable[[], object]]:
    generates = callable(getattr(model, "can_generate", None)) and model.can_generate()
    options = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "max_length": None, "pad_token_id": 0}
    for axes in _length_axes(first):
        for batch, length in rungs(0, len(axes)):  # 0 keeps the given length
            sizes = {0: batch} | dict.fromkeys(axes if length else (), length)
            given = _mapped(functools.partial(_resized, like=first, sizes=sizes), _by_name(model, inputs, keywords))
            padded = [_padded(given, side) for side in (None, "right", "left")]
            has_masks = [*map(id, _tensors(padded[0]))] != [*map(id, _tensors(given))]
            for args, kwargs in [given, *padded] if has_masks else [given]:
                yield functools.partial(model, *args, **kwargs)
                if generates:
                    yield functools.partial(model.generate, *args, **options | kwargs)


def warmup(model: nn.Module, /, *inputs: Any, **keywords: Any) -> None:
    """Compile a model's kernels, or load them from the disk cache, so that no later call of any shape does.

    It runs the model on these arguments, and on others cut or repeated from them: other batches and lengths, with and
    without padding, and a few steps of ``generate`` if the model has that. The model and the random state stay as
    they are.

    Parameters
    ----------
    model : torch.nn.Module
        From `optimize`, `convert` or `load_gguf`. One in training mode also prepares its gradients.
    *inputs, **keywords
        The arguments of one usual call. The first tensor's first axis is taken for the batch, and a 2-D argument
        with "mask" in its name for the padding.

    Examples
    --------
    >>> import torch
    >>> import fastnorm.torch
    >>> model = fastnorm.torch.optimize(torch.nn.LayerNorm(4))
    >>> fastnorm.torch.warmup(model, torch.ones(3, 4))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    tensors = _tensors((inputs, keywords))
    if trains := any(each.training for each in model.modules()):
        model = copy.deepcopy(model)  # whose statistics the calls would move
    floats = {each.dtype for each in (*model.parameters(), *tensors) if each.is_floating_point() and each.itemsize > 1}
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(trains):
        args, kwargs = _mapped(lambda x: x, (inputs, keywords))
        (usual := functools.partial(model, *args, **kwargs))()  # whose error is the caller's
        first = next((each for each in tensors if each.ndim), None)
        calls = [usual] if first is None else _calls(model, inputs, keywords, first)
        warm_up_model(calls, [view_of(torch.empty(1, dtype=each)).dtype for each in floats], trains)
