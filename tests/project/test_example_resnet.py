"""The ResNet example: its network on tiny seeded weights, and its reading of image files."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastnorm import reference

DEPTHS, WIDTHS, STEM, CLASSES = (2, 1, 2), (20, 36, 72), 8, 11


@pytest.fixture
def resnet(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return importlib.import_module("examples.resnet")


@pytest.fixture
def weights(rng):
    filters, inputs = {"resnet.embedder.embedder": (STEM, 3, 7, 7)}, STEM
    for stage, (depth, width) in enumerate(zip(DEPTHS, WIDTHS, strict=True)):
        name, inner = f"resnet.encoder.stages.{stage}.layers", width // 4
        filters[f"{name}.0.shortcut"] = width, inputs, 1, 1
        for index in range(depth):
            shapes = (inner, inputs, 1, 1), (inner, inner, 3, 3), (width, inner, 1, 1)
            filters |= {f"{name}.{index}.layer.{i}": shape for i, shape in enumerate(shapes)}
            inputs = width
    drawn = {"classifier.1.weight": rng.normal(0, 0.1, (CLASSES, inputs)), "classifier.1.bias": rng.random(CLASSES)}
    for name, shape in filters.items():
        drawn[f"{name}.convolution.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        for part, least in {"weight": 0.5, "bias": -0.5, "running_mean": -0.5, "running_var": 0.5}.items():
            drawn[f"{name}.normalization.{part}"] = least + rng.random(shape[0])
    return {name: array.astype(np.float32) for name, array in drawn.items()}


def plain_resnet(weights, images):
    """In float64, with nothing folded or fused."""

    def layer(x, name, stride=1):
        weight = weights[f"{name}.convolution.weight"]
        gain, shift, mean, variance = (
            weights[f"{name}.normalization.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        pad = weight.shape[-1] // 2
        y = reference.conv3d(x[:, :, None], weight[:, :, None], stride=stride, padding=(0, pad, pad))[:, :, 0]
        return (y - mean) / np.sqrt(variance + 1e-5) * gain + shift

    x = reference.max_pool(layer(images.transpose(0, 3, 1, 2), "resnet.embedder.embedder", 2).clip(0), 3, 2, 1)
    for stage, depth in enumerate(DEPTHS):
        for index in range(depth):
            name, stride = f"resnet.encoder.stages.{stage}.layers.{index}", 2 if stage > 0 and index == 0 else 1
            y = layer(layer(x, f"{name}.layer.0").clip(0), f"{name}.layer.1", stride).clip(0)
            x = (layer(y, f"{name}.layer.2") + (x if index else layer(x, f"{name}.shortcut", stride))).clip(0)
    return x.mean((2, 3)) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]


@pytest.mark.parametrize("shape", [(1, 64, 64, 3), (3, 37, 50, 3)])
def test_the_network_agrees_with_a_plain_one(resnet, weights, rng, shape):
    images = rng.standard_normal(shape, np.float32)
    assert_allclose(resnet.ResNet(weights, DEPTHS)(images), plain_resnet(weights, images), rtol=0, atol=1e-4)


@pytest.fixture
def pillow():
    return pytest.importorskip("PIL.Image")


@pytest.fixture
def levels(resnet, tmp_path):
    """Save an image, and return what the example reads, back on the scale of 0 to 255."""

    def read(image, name="image.png", **options):
        image.save(tmp_path / name, **options)
        return (resnet.read_image(tmp_path / name) * resnet.DEVIATION + resnet.MEAN) * 255

    return read


def test_an_image_is_resized_and_cropped(pillow, levels, rng):
    image = pillow.fromarray(rng.integers(0, 256, (300, 451, 3), np.uint8))
    expected = np.asarray(image.resize((384, 256), pillow.Resampling.BICUBIC))[16:240, 80:304]
    assert_allclose(levels(image), expected, atol=1.01)


def test_an_image_is_turned_upright(pillow, levels, rng):
    image, exif = pillow.fromarray(rng.integers(0, 256, (40, 60, 3), np.uint8)), pillow.Exif()
    exif[0x0112] = 6  # the orientation: to be turned clockwise
    assert_allclose(levels(image.transpose(pillow.Transpose.ROTATE_90), exif=exif), levels(image))


@pytest.mark.parametrize(
    ("mode", "colour", "grey"),
    [
        ("1", 1, 255),
        ("L", 90, 90),
        ("LA", (0, 51), 204),
        ("P", (90, 90, 90), 90),
        ("RGBA", (9, 99, 199, 0), 255),
        ("CMYK", (0, 0, 0, 165), 90),
        ("I;16", 90 * 257, 90),
        ("F", 0.5, 255),
    ],
)
def test_every_mode_becomes_rgb(pillow, levels, mode, colour, grey):
    assert_allclose(levels(pillow.new(mode, (1, 5000), colour), "image.tiff"), np.full((224, 224, 3), grey), atol=0.01)
