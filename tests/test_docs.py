import re

import pytest

import jaxbatch as jb
from tests.helpers import ROOT

PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {str(path.relative_to(ROOT)): path for path in PATHS}
TEXT = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.usefixtures("sample_files")
@pytest.mark.parametrize("page", [name for name in PAGES if SNIPPET.search(TEXT[name])])
def test_a_pages_snippets_run_in_order(page):
    namespace = {}
    for snippet in SNIPPET.finditer(TEXT[page]):
        lines_before = "\n" * TEXT[page].count("\n", 0, snippet.start(1))
        exec(compile(lines_before + snippet[1], PAGES[page], "exec"), namespace)


def test_links_lead_somewhere():
    for name, text in TEXT.items():
        for target in re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", text):
            assert (PAGES[name].parent / target).exists(), f"{name} links to {target}"


def test_every_public_name_is_in_the_manual():
    manual = "".join(TEXT.values())
    assert [name for name in jb.__all__ if f"jb.{name}" not in manual] == []
