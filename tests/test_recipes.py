"""Runs each recipe for moving from another loader beside that loader, on the same files."""

import importlib.util
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT
from tests.pictures import encoded, photograph
from tests.texts import write_json_lines

PAGE = (ROOT / "docs" / "move_from_other_loaders.md").read_text(encoding="utf-8")
# The other library's snippets are marked `py`, which keeps them from `test_docs.py`.
THEIRS, OURS = "py", "python"

pytestmark = pytest.mark.usefixtures("sample_files")


def snippets(heading, mark):
    section = PAGE.split(f"\n## From {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"^```{mark}\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def run(*code):
    """Returns the names that the code defines, after the imports from earlier in the page."""
    exec("\n".join(["import jaxbatch as jb, numpy as np", *code]), names := {})
    return names


def run_apart(*code, python=sys.executable, **variables):
    """Returns the code's `result`, from a process that keeps its warnings and seeds to itself."""
    save = "import pathlib, pickle; pathlib.Path('result.pkl').write_bytes(pickle.dumps(result))"
    command = [python, "-c", "\n".join(map(textwrap.dedent, [*code, save]))]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | variables
    )
    assert done.returncode == 0, done.stderr
    return pickle.loads(Path("result.pkl").read_bytes())


def examples(batches, *fields):
    """Lists the fields' values for each row that is no filler."""
    found = []
    for batch in batches:
        valid = np.asarray(getattr(batch, "valid", np.ones(len(batch[fields[0]]), bool)))
        found += zip(*(np.asarray(batch[name])[valid].tolist() for name in fields), strict=True)
    return found


WRITE_PETS = """
    import pathlib

    import numpy as np
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    features = {"image": tfds.features.Image(), "id": np.int32}
    features["label"] = tfds.features.ClassLabel(names=["dog", "eel", "cat"])
    folder = "tensorflow_datasets/pets/1.0.0"
    identity = tfds.core.DatasetIdentity("pets", tfds.core.Version("1.0.0"), folder, "pets")
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    rows = [
        {"image": str(path), "id": int(path.stem), "label": int(path.stem) % 3}
        for path in sorted(pathlib.Path("pictures").iterdir())
    ]
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=16)
    writer.initialize_splits(["train", "test"])
    writer.add_examples({"train": rows[:32], "test": rows[32:]})
    writer.close_all()
"""


@pytest.mark.slow
@pytest.mark.long
def test_the_recipe_for_tfds_gives_the_examples_of_tf_data():
    python = os.environ.get("TENSORFLOW_PYTHON")  # of an environment with the extra `tensorflow`
    if not python and not importlib.util.find_spec("tensorflow_datasets"):
        pytest.importorskip("tensorflow_datasets", reason="TENSORFLOW_PYTHON is not set")
    shutil.rmtree("tensorflow_datasets")
    Path("tensorflow_datasets/pets/1.0.0").mkdir(parents=True)
    Path("pictures").mkdir()
    for id in range(40):  # smaller and larger than the result, and some grey
        picture = photograph(30 + 9 * id, 200 - 4 * id).convert("RGB" if id % 5 else "L")
        form = ["PNG", "JPEG"][id % 2]
        Path(f"pictures/{id:02}.{form.lower()}").write_bytes(encoded(picture, form))

    batches = run_apart(
        WRITE_PETS,
        *snippets("tf.data and TFDS", THEIRS),
        "result = list(dataset.as_numpy_iterator())",
        python=python or sys.executable,
    )
    loader = run(*snippets("tf.data and TFDS", OURS))["loader"]
    theirs, ours = (sorted(examples(each, "id", "label", "image")) for each in (batches, loader))
    assert [row[:2] for row in ours] == [row[:2] for row in theirs]
    assert len(ours) == 32
    assert [int(batch.valid.sum()) for batch in loader] == [len(batch["id"]) for batch in batches]
    errors = np.abs(np.subtract([row[2] for row in ours], [row[2] for row in theirs]))
    png, jpeg = (errors[first::2] * 0.25 * 255 for first in (0, 1))  # in levels of 255
    assert png.max() < 1.01  # Pillow rounds after each of its two passes
    assert jpeg.max() < 4.5  # by default, TensorFlow decodes with a faster and rougher transform
    assert jpeg.mean() < 1


def test_the_recipe_for_grain_gives_its_examples_and_resumes_as_it_does():
    parse, recipe = snippets("Grain", OURS)
    theirs, ours = run(parse, *snippets("Grain", THEIRS)), run(parse, recipe)
    expected = sorted(examples(theirs["dataset"], "x", "label"))
    assert 0 < len(expected) < len(theirs["parsed"])
    for names in theirs, ours:
        first = examples([names["first"]], "x", "label")
        rest = examples(names["resumed"], "x", "label")
        assert len(first) == 8
        assert sorted(first + rest) == expected
    assert ours["first"].index.tolist() != [*range(8)]
    ours["loader"].close()


TINY_MODEL = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1, n_positions=64))
"""
TRAINERS_BATCHES = """
    result = [{name: values.cpu().numpy() for name, values in batch.items()} for batch in dataset]
"""


def unpadded(batches):
    """Lists each text's ids without their padding, and all of its labels."""
    rows = examples(batches, "input_ids", "labels", "attention_mask")
    return sorted((ids[: sum(mask)], labels) for ids, labels, mask in rows if any(mask))


def targets(labels):
    return [(place, label) for place, label in enumerate(labels) if label != -100]


@pytest.mark.slow
@pytest.mark.long
def test_the_recipe_for_the_trainer_gives_its_tokens_and_its_labels_shifted(tmp_path):
    for library in "torch", "transformers", "accelerate":
        pytest.importorskip(library)
    stories = [*map(json.loads, Path("stories.jsonl").read_text().splitlines())]
    stories += [{"text": text} for text in ["!", "Hi! Hi!", " 猫 🐈\r\n\t"]]  # "!" has the id 0
    write_json_lines(Path("stories.jsonl"), stories)

    batches = run_apart(
        TINY_MODEL,
        *snippets("Hugging Face's Trainer", THEIRS),
        TRAINERS_BATCHES,
        HF_DATASETS_CACHE=str(tmp_path / "datasets"),
        HF_DATASETS_OFFLINE="1",  # or `load_dataset` reports its use
    )
    loader = run(*snippets("Hugging Face's Trainer", OURS))["loader"]
    theirs = [(ids, targets(labels[1:])) for ids, labels in unpadded(batches)]
    assert [(ids, targets(labels)) for ids, labels in unpadded(loader)] == theirs
    assert len(theirs) == len(stories)
    assert len(loader) == len(batches)
    assert 1 < sum(len(ids) == 64 for ids, _ in theirs) < 30  # some were cut, and some not


@pytest.mark.slow
def test_the_recipe_for_the_trainer_learns_the_end_token_only_without_its_option():
    write_json_lines(Path("stories.jsonl"), [{"text": "a <|endoftext|>"}])
    (recipe,), end = snippets("Hugging Face's Trainer", OURS), 50256
    [(ids, _)] = unpadded(run(recipe)["loader"])
    [(ended, labels)] = unpadded(run(recipe.replace(", eos=False", ""))["loader"])
    assert end not in ids
    assert ended == [*ids, end]
    assert targets(labels) == [*enumerate(ended[1:])]


def test_the_recipe_for_pytorch_gives_the_examples_of_its_loader():
    pytest.importorskip("torch")
    names = run(*snippets("PyTorch", OURS), *snippets("PyTorch", THEIRS))
    batches, loader = list(names["dataset"]), names["loader"]
    ours = examples(loader, "image", "label")
    assert sorted(ours) == sorted(examples(batches, 0, 1))
    assert ours != sorted(ours)
    assert [int(batch.valid.sum()) for batch in loader] == [len(labels) for _, labels in batches]
