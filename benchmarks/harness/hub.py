"""The files of published models. What cannot be had raises `NotImplementedError`, which asv takes for a skip."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from .contest import optional


def download(repository: str, file: str) -> str:
    """Return the file's path in the cache of Hugging Face."""
    try:
        return optional("huggingface_hub").hf_hub_download(repository, file)
    except OSError as error:
        raise NotImplementedError(f"cannot get {file} of {repository}: {error}") from error


def folder(repository: str) -> Path:
    """Return a folder from which `transformers` can load the model."""
    download(repository, "config.json")
    return Path(download(repository, "model.safetensors")).parent


def config(repository: str) -> dict[str, Any]:
    """Return the model's sizes."""
    return json.loads(Path(download(repository, "config.json")).read_bytes())


def weights(repository: str) -> dict[str, np.ndarray]:
    """Return the weights under their published names."""
    return optional("safetensors.numpy").load_file(download(repository, "model.safetensors"))


def tokenizer(repository: str) -> Any:
    """Return a tokenizer that neither pads nor cuts."""
    result = optional("tokenizers").Tokenizer.from_file(download(repository, "tokenizer.json"))
    result.no_padding()
    result.no_truncation()
    return result
