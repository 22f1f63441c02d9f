import re

import chex
import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import ROOT, plain, prefetch_threads
from tests.sounds import sweep

PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {str(path.relative_to(ROOT)): path for path in PATHS}
TEXT = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
GETTING_STARTED = "docs/getting_started.md"


def run_snippets(page):
    """Runs a page's snippets in order, and returns the names that they define."""
    namespace = {}
    for snippet in SNIPPET.finditer(TEXT[page]):
        lines_before = "\n" * TEXT[page].count("\n", 0, snippet.start(1))
        exec(compile(lines_before + snippet[1], PAGES[page], "exec"), namespace)
    return namespace


@pytest.mark.slow
@pytest.mark.usefixtures("sample_files")
@pytest.mark.parametrize(
    "page", [name for name in PAGES if SNIPPET.search(TEXT[name]) and name != GETTING_STARTED]
)
def test_a_pages_snippets_run_in_order(page):
    run_snippets(page).clear()  # or an unfinished loop would keep its thread until a collection
    assert not prefetch_threads()


@pytest.mark.usefixtures("sample_files")
@pytest.mark.slow
def test_getting_started_learns_and_resumes_to_the_same_weights(capsys):
    page = run_snippets(GETTING_STARTED)
    assert re.findall(r"epoch (\d+):", capsys.readouterr().out) == ["0", "1", "2", "3"]
    assert page["accuracy"] == 1
    unbroken = page["train"](4, "elsewhere")
    chex.assert_trees_all_equal(jax.tree.leaves(page["model"]), jax.tree.leaves(unbroken))


@pytest.mark.usefixtures("sample_files")
@pytest.mark.slow
def test_the_recipe_for_whisper_gives_its_own_features():
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor()
    recipe = run_snippets("docs/load_audio.md")["whisper_features"]
    clips = [sweep(30 * 16_000)[:, 0], sweep(23_456, seed=1)[:, 0] / 50]
    loader = jb.Loader(jb.Sequences({"audio": clips}), 2, order="sequential", buckets=1)
    expected = extractor(clips, sampling_rate=16_000, return_tensors="np")["input_features"]
    np.testing.assert_allclose(recipe(loader[0]), expected, atol=1e-3)


def test_the_example_of_a_new_source_reads_splits_and_resumes(web):
    make = run_snippets("docs/extend_jaxbatch.md")["Idx"]
    images = np.random.default_rng(0).integers(256, size=(50, 5, 4), dtype=np.uint8)
    arrays = {"image": images, "label": np.arange(50, dtype=np.uint8) % 10}
    for name, array in arrays.items():
        sizes = np.array(array.shape, ">u4").tobytes()
        (web.folder / name).write_bytes(bytes([0, 0, 8, array.ndim]) + sizes + array.tobytes())
    local, remote = ({name: f"{at}/{name}" for name in arrays} for at in (web.folder, web.url))

    def loader(source, **options):
        return jb.Loader(jb.split(source, 0.2, stratify="label")[0], 8, **options)

    expected, first = [*map(plain, loader(arrays).stream(0, 9))], loader(make(local))
    assert [*map(plain, first.stream(0, 3))] == expected[:3]
    with loader(make(remote, cache_bytes=0), processes=True, workers=1) as resumed:
        resumed.load_state_dict(first.state_dict())
        assert [*map(plain, resumed.stream(stop=9))] == expected[3:]
    source = make(local, cache_bytes=0)
    (web.folder / "label").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 1, 7]))
    with pytest.raises(jb.DataError, match="label' was changed"):
        source.read([0])
    with pytest.raises(jb.DataError, match="same number of rows"):
        make(local)


def test_the_readme_links_to_every_page():
    assert {name for name in PAGES if f"({name})" not in TEXT["README.md"]} == {"README.md"}


def test_links_lead_somewhere():
    for name, text in TEXT.items():
        for target, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", text):
            path = PAGES[name].parent / target if target else PAGES[name]
            assert path.exists(), f"{name} links to {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M) if anchor else ()
            anchors = {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
            assert not anchor or anchor in anchors, f"{name} links to {target}#{anchor}"


def test_the_reference_lists_exactly_the_public_names():
    table = TEXT["docs/reference.md"].split("## Public names")[1].split("\n#")[0]
    assert set(re.findall(r"`jb\.(\w+)`", table)) == set(jb.__all__) - {"mini_tf"}
