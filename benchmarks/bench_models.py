"""asv: our time on whole models. One whose weights are not in the cache of Hugging Face is skipped."""

import os
import pickle
import subprocess
import sys

from .harness import example_models, onnx_files, pytorch_models
from .harness.contest import OURS, optional
from .harness.timing import BatchTimed

os.environ["HF_HUB_OFFLINE"] = "1"  # asv downloads nothing


class FromNumPy(BatchTimed):
    """Some of the example models."""

    models = example_models.MODELS
    param_names = ("model",)
    params = (["minilm-1x13", "minilm-16x64-int8", "smollm-q8_0", "resnet-1", "unet3d"],)

    def setup(self, name: str) -> None:
        self.prepare(lambda: self.models[name].build(OURS).call)

    def time_model(self, name: str) -> None:
        self.run()


class InPyTorch(FromNumPy):
    """A model for each of `optimize` and `convert`."""

    models = pytorch_models.MODELS
    params = (["minilm-1x13", "encoder-training"],)


class FromOnnx(FromNumPy):
    """Published files in `InferenceSession`."""

    models = onnx_files.MODELS
    params = (["minilm-1x13", "minilm-16x64", "int8-1x13", "piper"],)


_OPEN_AND_RUN = """
import os, pickle, sys, time
import fastnorm.onnx

def resident():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

file, feed = pickle.load(sys.stdin.buffer)
before, start = resident(), time.perf_counter()
session = fastnorm.onnx.InferenceSession(file)
opened = time.perf_counter()
session.run(None, feed)
print(opened - start, time.perf_counter() - opened, resident() - before)
"""


class OpeningOnnx:
    """A file in a new process with a warm cache, beyond the imports."""

    param_names = ("file",)
    params = (list(onnx_files.PUBLISHED),)

    def setup(self, name: str) -> None:
        if sys.platform != "linux":
            raise NotImplementedError("it reads Linux's count of pages")
        file, feed = onnx_files.PUBLISHED[name]()
        optional("fastnorm.onnx").InferenceSession(file).run(None, feed)
        printed = subprocess.check_output([sys.executable, "-c", _OPEN_AND_RUN], input=pickle.dumps((file, feed)))
        self.opening, self.first_run, self.memory = map(float, printed.split())

    def track_opening(self, name: str) -> float:
        return self.opening

    def track_first_run(self, name: str) -> float:
        return self.first_run

    def track_memory(self, name: str) -> float:
        return self.memory

    track_opening.unit = track_first_run.unit = "seconds"
    track_memory.unit = "bytes"
