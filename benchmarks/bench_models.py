"""asv: our time on whole models. One whose weights are not in the cache of Hugging Face is skipped."""

import os

from .harness import example_models, pytorch_models
from .harness.contest import OURS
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
