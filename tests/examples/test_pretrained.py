"""The manual's recipes give what pretrained models' own processors do."""

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

import jaxbatch as jb

pytestmark = pytest.mark.slow

RECIPES = {
    "microsoft/resnet-50": {"resize": 256, "filter": "bicubic"},
    "facebook/dinov2-small": {"resize": 256, "filter": "bicubic"},
    "google/vit-base-patch16-224": {"crop": "stretch", "filter": "bilinear"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Parts of two real photographs, in many shapes."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number, pixels in enumerate(load_sample_images().images * 8):
        top, left, height, width = rng.integers([0, 0, 150, 150], [100, 200, 427, 640])
        part = Image.fromarray(pixels[top : top + height, left : left + width])
        part.resize(np.multiply(part.size, 1 + number % 3).tolist()).save(folder / f"{number}.jpg")
    return folder


def inputs(folder, model, **options):
    """Returns the processor's values and ours, with the channels first."""
    processor = pytest.importorskip("transformers").AutoImageProcessor.from_pretrained(model)
    source = jb.Images(folder, 224, label=None, **options)
    pixels = jb.Loader(source, len(source), order="sequential")[0]["image"]
    ours = jb.normalize(pixels, processor.image_mean, processor.image_std, scale=255)
    images = [Image.open(folder / name) for name in source.names]
    return processor(images, return_tensors="np")["pixel_values"], np.array(
        ours.transpose(0, 3, 1, 2)
    )


@pytest.mark.parametrize("model", RECIPES)
def test_pixels_are_the_processors(folder, model):
    theirs, ours = inputs(folder, model, **RECIPES[model])
    np.testing.assert_allclose(ours, theirs, atol=1e-5)  # where a level is about 0.01


def test_predictions_are_the_processors(folder):
    torch, name = pytest.importorskip("torch"), "microsoft/resnet-50"
    model = pytest.importorskip("transformers").ResNetForImageClassification.from_pretrained(name)
    with torch.no_grad():
        theirs, ours, plain = (
            model(torch.from_numpy(values)).logits.softmax(1).numpy()
            for values in (*inputs(folder, name, **RECIPES[name]), inputs(folder, name)[1])
        )
    assert ours.argmax(1).tolist() == theirs.argmax(1).tolist()
    assert np.abs(ours - theirs).max() < 1e-4 < 0.1 < np.abs(plain - theirs).max()
