"""Inputs that most models take, for a report, a warm-up or a benchmark that was given none."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastnorm._graph.warmup import rungs
from fastnorm.onnx._interface import Port

Feed = dict[str, Any]
_USUAL_LENGTHS = 32, 224, 16_000, 1  # a text, a picture, a second of sound


def _is_past(port: Port) -> bool:
    return port.name.startswith("past")


def _is_mask(port: Port) -> bool:
    return "mask" in port.name and len(port.sizes or ()) == 2


def sample(
    ports: Sequence[Port], batch: int, length: int, past: int = 0, shapes: Mapping[str, Sequence[int]] | None = None
) -> Feed:
    """Ones, which are a valid index, length and mask. An open axis follows its namesake in `shapes`, if it has one."""
    shapes, feed = shapes or {}, {}
    pairs = (pair for port in ports for pair in zip(port.sizes or (), shapes.get(port.name, ()), strict=False))
    named = {name: size for name, size in pairs if type(name) is str}
    for port in ports:
        rest = past if _is_past(port) else length + past * _is_mask(port)
        sizes = enumerate(port.sizes or ())
        own = [size if type(size) is int else named.get(size or "", rest if axis else batch) for axis, size in sizes]
        feed[port.name] = np.ones(shapes.get(port.name, own), port.dtype)
        if "cache" in port.name and port.dtype == bool:  # the switch of a merged decoder
            feed[port.name].fill(past > 0)
    return feed


def usual_feeds(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]] | None = None) -> Iterator[Feed]:
    """Guesses, of which the first that the model takes will do."""
    first = next(iter((shapes or {}).values()), ())
    for length in *first[1:2], *_USUAL_LENGTHS:
        if length ** _open_axes(ports) <= 1 << 24:
            yield sample(ports, first[0] if first else 1, length, 0, shapes)


def _open_axes(ports: Sequence[Port]) -> int:
    """The most that an input has, after its first."""
    return max((sum(type(size) is not int for size in (port.sizes or ())[1:]) for port in ports), default=0)


def varied_feeds(ports: Sequence[Port], usual: Feed) -> Iterator[Feed]:
    """A feed for each kind of shape, with and without padding and a past. The model is known to take `usual`."""
    axes = (pair for port in ports for pair in zip((port.sizes or ())[1:], usual[port.name].shape[1:], strict=True))
    length = max((size for declared, size in axes if type(declared) is not int), default=1)
    seen, pasts = set(), (0, 1, 5) if any(map(_is_past, ports)) else (0,)
    for (batch, own), past in itertools.product(rungs(length, _open_axes(ports)), pasts):
        feed = sample(ports, batch, own, past)
        if (shapes := tuple(each.shape for each in feed.values())) not in seen:
            seen.add(shapes)
            yield feed
            if masks := {port.name: feed[port.name].copy() for port in ports if _is_mask(port)}:
                for mask in masks.values():
                    mask[0, (mask.shape[1] + 1) // 2 :] = 0
                yield feed | masks
