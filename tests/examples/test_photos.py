import re

import pytest

pytestmark = pytest.mark.slow


def percentages(output):
    return [float(number) for number in re.findall(r"([\d.]+)%", output)]


def test_it_learns(run):
    output = run("photos.py")
    assert "300 pictures in 3 classes" in output
    assert percentages(output)[0] > 70  # chance gives 33


def test_the_imagenet_recipe_learns(run):
    top_1, top_5 = percentages(run("imagenet.py"))
    assert 70 < top_1 <= top_5 == 100  # of 3 classes


def test_segmentation_learns(run):
    assert percentages(run("segmentation.py"))[0] > 45  # to call all of it ground gives 20
    with pytest.raises(SystemExit, match="holds the class 3"):
        run("segmentation.py", "--classes", 3)


def test_contrastive_views_are_matched_better_after_training(run):
    before, after = percentages(run("contrastive.py"))
    assert after > 1.5 * before
