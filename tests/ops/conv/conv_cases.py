"""Random convolutions that use all the options together, and what PyTorch makes of them."""

import numpy as np
from support import cast, f64, integers

CONVOLUTIONS = "conv3d", "conv_transpose3d"


def operands(rng, name, batch, channels, volume, kernel, dtype, groups=1):
    """Small-integer `x`, `weight` and `bias`. `channels` is (in, out), and `batch` a shape."""
    c_in, c_out = channels
    rows, columns = (c_out, c_in) if name == "conv3d" else (c_in, c_out)
    shapes = (*batch, c_in, *volume), (rows, columns // groups, *kernel), c_out
    return [integers(rng, shape, dtype) for shape in shapes]


def random_axis(rng, name, symmetric):
    """Size, kernel, stride, dilation, padding and output padding of an axis that has an output."""
    while True:
        size, kernel, stride, dilation = rng.integers(1, [9, 5, 5, 4]).tolist()
        before, after, extra = rng.integers([5, 5, max(stride, dilation)]).tolist()
        after = before if symmetric else after
        reach = dilation * (kernel - 1)
        if name == "conv3d":
            room = size + before + after - reach
        else:
            room = (size - 1) * stride + reach + 1 + extra - before - after
        if room > 0:
            return size, kernel, stride, dilation, before if symmetric else (before, after), extra


def random_case(rng, name, dtype):
    """``(x, weight, bias), options``."""
    symmetric = rng.random() < 0.7
    axes = [random_axis(rng, name, symmetric) for _ in range(3)]
    volume, kernel, stride, dilation, padding, extra = zip(*axes, strict=True)
    groups = int(rng.choice([1, 1, 2, 3, 5]))
    channels = groups * rng.choice([1, 1, 2, 3, 7, 17] if groups < 3 else [1, 1, 2, 3], 2)
    batch = [(), (1,), (2,), (3,)][rng.integers(4)]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if name == "conv_transpose3d":
        options["output_padding"] = extra
    return operands(rng, name, batch, channels, volume, kernel, dtype, groups), options


def by_pytorch(torch, name, dy, arrays, options):
    """The result and the three gradients, in float64."""
    functional = torch.nn.functional

    def convolve(x, weight, bias):
        if np.ndim(options["padding"]) < 2:
            return getattr(functional, name)(x, weight, bias, **options)
        # PyTorch has no uneven padding, so pad the input or crop the output by hand.
        edges, rest = [n for pair in options["padding"][::-1] for n in pair], options | {"padding": 0}
        if name == "conv3d":
            return functional.conv3d(functional.pad(x, edges), weight, bias, **rest)
        return functional.pad(functional.conv_transpose3d(x, weight, bias, **rest), [-n for n in edges])

    y, pull = torch.func.vjp(convolve, *(torch.from_numpy(cast(a, f64)) for a in arrays))
    return [t.numpy() for t in (y, *pull(torch.from_numpy(cast(dy, f64))))]
