"""Where the windows of a convolution or a pooling node lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Axis(NamedTuple):
    """One spatial axis of a node."""

    size: int
    reach: int  # from the kernel's first tap to just past its last
    stride: int
    dilation: int
    padding: tuple[int, int]
    output_padding: int


def spatial_axes(sizes: Sequence[int], kernel: Sequence[int], attributes: dict[str, Any]) -> list[Axis]:
    """Return the axes with the padding that the node spells out."""
    rank, auto_pad = len(sizes), attributes.get("auto_pad", "NOTSET")
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad is {auto_pad!r}, expected NOTSET, VALID, SAME_UPPER or SAME_LOWER")

    def listed(name: str, default: int, count: int = rank) -> list[int]:
        values = list(attributes.get(name) or [default] * count)
        if len(values) != count:
            raise ValueError(f"{name} is {values}, expected {count} integers")
        return values

    pads = listed("pads", 0, 2 * rank) if auto_pad == "NOTSET" else [0] * (2 * rank)
    dilations = listed("dilations", 1)
    reaches = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
    pairs = zip(pads[:rank], pads[rank:], strict=True)
    return list(map(Axis, sizes, reaches, listed("strides", 1), dilations, pairs, listed("output_padding", 0)))


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Split padding between the two ends. Only SAME_UPPER puts the larger half last."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def auto_padded(axis: Axis, auto_pad: str) -> Axis:
    """Pad the axis so that it gives ``ceil(size / stride)`` positions, if `auto_pad` asks for that."""
    if not auto_pad.startswith("SAME"):
        return axis
    last_start = (axis.size - 1) // axis.stride * axis.stride
    return axis._replace(padding=_halves(max(last_start + axis.reach - axis.size, 0), auto_pad))


def padded_to(axis: Axis, size: int, auto_pad: str) -> Axis:
    """Pad a ConvTranspose's axis so that it gives `size` positions. Negative padding adds some."""
    total = (axis.size - 1) * axis.stride + axis.reach + axis.output_padding - size
    is_added_last = total < 0 and not auto_pad.startswith("SAME")  # as in ONNX's evaluator and ONNX Runtime
    return axis._replace(padding=(0, total) if is_added_last else _halves(total, auto_pad))
