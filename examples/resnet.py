"""Classify images with ResNet-50, and print the likeliest ImageNet classes of each.

    python examples/resnet.py IMAGE [IMAGE ...]

Needs the `examples` extra. The first run downloads the model (100 MB).
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fastnorm

MODEL = "microsoft/resnet-50"
DEPTHS = (3, 4, 6, 3)
EPS = 1e-5
RESIZED, CROPPED = 256, 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SHOWN = 5

Weights = dict[str, np.ndarray]


class Layer(NamedTuple):
    """A convolution with its batch norm folded in."""

    weight: Any  # plain or packed
    bias: np.ndarray
    stride: int
    padding: int

    def packed(self) -> "Layer":
        """Return the layer with its filter packed, which is done once."""
        return self._replace(weight=fastnorm.pack_filter(self.weight))


def folded(weights: Weights, name: str, stride: int = 1) -> Layer:
    """With fixed statistics, a batch norm only scales and shifts each channel, which the convolution can do itself."""
    gain, shift, mean, variance = (
        weights[f"{name}.normalization.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
    )
    weight, scale = weights[f"{name}.convolution.weight"], gain / np.sqrt(variance + EPS)
    return Layer(weight * scale[:, None, None, None], shift - mean * scale, stride, weight.shape[-1] // 2)


def layers(weights: Weights, depths: tuple[int, ...] = DEPTHS) -> tuple[Layer, list[list[Layer]], list[np.ndarray]]:
    """Return the stem, the blocks and the classifier. A block has three layers, and a fourth if its shortcut does."""
    blocks = []
    for stage, depth in enumerate(depths):
        for index in range(depth):
            name, stride = f"resnet.encoder.stages.{stage}.layers.{index}", 2 if stage and not index else 1
            block = [folded(weights, f"{name}.layer.{i}", stride if i == 1 else 1) for i in range(3)]
            blocks.append(block if index else [*block, folded(weights, f"{name}.shortcut", stride)])
    classifier = [weights[f"classifier.1.{part}"] for part in ("weight", "bias")]
    return folded(weights, "resnet.embedder.embedder", 2), blocks, classifier


class ResNet:
    """The network, from weights under their published names."""

    def __init__(self, weights: Weights, depths: tuple[int, ...] = DEPTHS) -> None:
        stem, blocks, (weight, bias) = layers(weights, depths)
        self.stem = stem.packed()
        self.blocks = [[layer.packed() for layer in block] for block in blocks]
        self.classifier = fastnorm.pack_weight(weight), bias

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Map (batch, height, width, 3) pixels to (batch, classes) logits."""
        # This view is channels-last, and order="K" keeps every result so.
        x = fastnorm.conv2d(images.transpose(0, 3, 1, 2), *self.stem, activation="relu", order="K")
        x = fastnorm.max_pool(x, 3, stride=2, padding=1, order="K")
        for narrow, spatial, widen, *shortcut in self.blocks:
            y = fastnorm.conv2d(x, *narrow, activation="relu", order="K")
            y = fastnorm.conv2d(y, *spatial, activation="relu", order="K")
            if shortcut:
                x = fastnorm.conv2d(x, *shortcut[0], order="K")
            x = fastnorm.conv2d(y, *widen, activation="relu", residual=x, order="K")
        return fastnorm.linear(fastnorm.avg_pool(x, x.shape[2:])[:, :, 0, 0], *self.classifier)


def read_image(path: str | Path) -> np.ndarray:
    """Return the (224, 224, 3) input for an image file: upright, on white, resized, cropped and normalised."""
    from PIL import Image, ImageOps

    with Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):  # deep grey, which Pillow would clip to 8 bits
        grey = np.nan_to_num(np.asarray(image, np.float64), posinf=0).clip(0)
        white = 65535 if image.mode.startswith("I;16") else grey.max() or 1
        image = Image.fromarray((grey * (255 / white)).round().astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")

    # Only the crop is resized, since the whole of a thin image could be enormous.
    sides = np.array(image.size)
    resized = sides * RESIZED // sides.min()
    corner = (resized - CROPPED) // 2
    box = np.concatenate([corner, corner + CROPPED]) * np.tile(sides / resized, 2)
    pixels = np.asarray(image.resize((CROPPED, CROPPED), Image.Resampling.BICUBIC, tuple(box)), np.float32)
    return (pixels / 255 - MEAN) / DEVIATION


def main() -> None:
    """Print each image's likeliest classes."""
    from huggingface_hub import hf_hub_download
    from PIL.Image import DecompressionBombError
    from safetensors.numpy import load_file

    parser = argparse.ArgumentParser(description="Classify images with ResNet-50.")
    parser.add_argument("paths", nargs="+", metavar="IMAGE", help="a file in any format that Pillow reads")
    paths, images = parser.parse_args().paths, []
    for path in paths:
        try:
            images.append(read_image(path))
        except (OSError, ValueError, DecompressionBombError) as error:
            parser.error(f"cannot read {path}: {error}")

    labels = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())["id2label"]
    model = ResNet(load_file(hf_hub_download(MODEL, "model.safetensors")))
    for path, probabilities in zip(paths, fastnorm.softmax(model(np.stack(images))), strict=True):
        print(path)
        for index in np.argsort(-probabilities)[:SHOWN]:
            print(f"{probabilities[index]:8.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
