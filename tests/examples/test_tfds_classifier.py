import runpy

from tests.helpers import ROOT
from tests.tf_files import write_pets


def test_it_tells_red_pictures_from_blue_ones(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", str(write_pets(tmp_path)), "--steps", "20"])
    runpy.run_path(str(ROOT / "examples" / "tfds_classifier.py"), run_name="__main__")
    assert "Accuracy on the 8 pictures of 'test': 100.0%" in capsys.readouterr().out
