"""Opening a model that the command line names."""

import argparse
from typing import Any


def open_model(parser: argparse.ArgumentParser, path: str, **options: Any) -> Any:
    """A session, or a usage error."""
    try:
        from fastnorm.onnx import InferenceSession

        return InferenceSession(path, **options)
    except ImportError as error:
        parser.error(f"{path} needs the extra 'onnx' of fastnorm-kernels: {error}")
    except (NotImplementedError, OSError, ValueError) as error:
        parser.error(str(error))
