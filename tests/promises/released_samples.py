"""What ``released/`` holds, and the script that wrote it from commit 2fb17ed, which is release 0.1.0.

Never write those files again: a later version would only agree with itself.
"""

import contextlib
import inspect
import io
import json
import math
import pickle
import pkgutil
import re
from pathlib import Path

import ml_dtypes
import numpy as np

import fastnorm
from fastnorm.__main__ import main

RELEASED = Path(__file__).with_name("released")
DTYPES = [np.dtype(t) for t in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)]

# Dropout's seed, p and number of elements.
DRAWS = {
    "one_byte": (0, 0.5, 5),
    "tails": (1, 0.25, 469),
    "long_seed": (2**63 + 11, 0.9, 1024),
    "many_blocks": (2023, 0.1, 20011),
}
KEEP = np.arange(3 * 47).reshape(3, 47) ** 2 % 7 < 2

# The constructor's arguments and keywords, and the shapes of the inputs.
MODULES = {
    "LayerNorm": ([(3, 5)], {"eps": 0.01}, [(2, 3, 5)]),
    "RMSNorm": ([19], {"eps": 0.01}, [(3, 19)]),
    "DeepNorm": ([19], {"alpha": 1.5, "eps": 0.01}, [(3, 19), (3, 19)]),
    "ConvTranspose3d": ([4, 2, 3], {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}, [(1, 4, 2, 2, 3)]),
}


def values(shape, dtype=np.float32, start=0):
    """Numbers that fill the type's mantissa, and that depend on no random generator and no maths library."""
    return (((np.arange(math.prod(shape)) + start) ** 2 % 211 - 105) / 53).astype(dtype).reshape(shape)


def weight(dtype):
    return values((37, 5), dtype)


def draw_mask(name):
    seed, p, count = DRAWS[name]
    return fastnorm.dropout(values([count]), p, rng=seed)[1]


def make_module(name):
    import torch

    arguments, keywords, _ = MODULES[name]
    module = pkgutil.resolve_name(f"fastnorm.torch.{name}")(*arguments, **keywords)
    state = module.state_dict().items()
    module.load_state_dict({key: torch.from_numpy(values(old.shape, start=len(key))) for key, old in state})
    return module


def run_module(name, module):
    import torch

    return module(*(torch.from_numpy(values(shape, start=index)) for index, shape in enumerate(MODULES[name][2])))


def help_text(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def flags(*command):
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", help_text(*command))))


def _bare_signature(name):
    signature = inspect.signature(pkgutil.resolve_name(name))
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(parameters))


def _interface():
    from fastnorm._demo import CASES

    import fastnorm.onnx
    import fastnorm.torch
    from fastnorm._ops.warmup import _CALLS

    twins = [name for name in fastnorm.__all__ if hasattr(fastnorm.reference, name)]
    callables = [
        *(f"fastnorm.{name}" for name in [*fastnorm.__all__, "PackedWeight.unpack"]),
        *(f"fastnorm.reference.{name}" for name in twins),
        *(f"fastnorm.torch.{name}" for name in fastnorm.torch.__all__),
        *(f"fastnorm.torch.{name}.forward" for name in MODULES),
    ]
    return {
        "signatures": {name: _bare_signature(name) for name in callables},
        "exports": {module.__name__: module.__all__ for module in (fastnorm, fastnorm.torch, fastnorm.onnx)},
        "PackedWeight members": [name for name in dir(fastnorm.PackedWeight) if not name.startswith("_")],
        "ONNX operators": [operator.__name__ for operator in fastnorm.onnx.OPERATORS],
        "command": {"operations": list(CASES), "flags": flags()},
        "warmup command": {"operations": list(_CALLS), "flags": flags("warmup")},
    }


def _write():
    import torch

    RELEASED.mkdir()
    (RELEASED / "interface.json").write_text(json.dumps(_interface(), indent=2) + "\n")
    for dtype in DTYPES:
        (RELEASED / f"weight_{dtype}.pickle").write_bytes(pickle.dumps(fastnorm.pack_weight(weight(dtype))))
    np.savez(RELEASED / "masks.npz", packed=fastnorm.pack_mask(KEEP), **{name: draw_mask(name) for name in DRAWS})
    for name in MODULES:
        torch.save(make_module(name), RELEASED / f"{name}.pt")
    outputs = {name: run_module(name, make_module(name)).detach().numpy() for name in MODULES}
    np.savez(RELEASED / "module_outputs.npz", **outputs)


if __name__ == "__main__":
    _write()
