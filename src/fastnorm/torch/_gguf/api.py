"""The entry point, which imports the extra only when it is called."""

import importlib.util
import os
from pathlib import Path
from typing import Any


def load_gguf(path: str | os.PathLike[str]) -> Any:
    """Open a GGUF file as an optimised `transformers` model, which runs on the file's own blocks.

    It needs the extra ``gguf``. No weight is rounded again, and the activations are float32. A type of tensor that has
    no kernel is held as floats, and `report` says so.

    Parameters
    ----------
    path : str or path-like
        A Llama, Mistral, Mixtral, Qwen2, Qwen3, Gemma or Phi-3 model. Of a split file, the first part.

    Returns
    -------
    transformers.PreTrainedModel
        A causal language model, ready for ``generate`` and ``pipeline``.

    Raises
    ------
    ValueError
        If the file is damaged, or has another architecture.
    """
    for name in "gguf", "transformers":
        if not importlib.util.find_spec(name):
            raise ImportError(f"load_gguf needs {name}: pip install 'fastnorm-kernels[gguf]'", name=name)
    from fastnorm.torch._gguf.file import GgufFile
    from fastnorm.torch._gguf.model import model_of

    try:
        return model_of(GgufFile(Path(path)))
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
