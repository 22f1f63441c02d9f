import re

import pytest

from tests.helpers import run_example, write_files

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_file_types_beats_the_baseline_on_pythons_own_files():
    done = run_example("file_types", "--steps", "200")
    assert done.returncode == 0, done.stderr
    accuracy = float(re.search(r"Accuracy on held-out files: +([\d.]+)%", done.stdout)[1])
    baseline = float(re.search(r"Majority-class baseline: +([\d.]+)%", done.stdout)[1])
    assert accuracy > baseline + 20
    assert "200/200" in done.stderr


def test_file_types_explains_a_folder_that_will_not_do(tmp_path):
    done = run_example("file_types", write_files(tmp_path, {f"{i}.txt": b"x" for i in range(9)}))
    assert done.returncode == 1
    assert "needs 2 extensions" in done.stderr
    assert "Traceback" not in done.stderr
