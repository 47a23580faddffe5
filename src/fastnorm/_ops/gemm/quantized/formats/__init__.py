"""One file for each format, named as users name it, which defines `FORMAT`."""

import importlib
import pkgutil

from fastnorm._ops.gemm.quantized.format import Format, RoundingFormat

FORMATS: dict[str, Format] = {
    file.name: importlib.import_module(f"{__name__}.{file.name}").FORMAT for file in pkgutil.iter_modules(__path__)
}
ROUNDING_FORMATS = {name: each for name, each in FORMATS.items() if isinstance(each, RoundingFormat)}
