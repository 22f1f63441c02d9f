from tests.tf_files import write_pets


def test_it_tells_red_pictures_from_blue_ones(tmp_path, run):
    output = run("tfds_classifier.py", write_pets(tmp_path), "--steps", 20)
    assert "Accuracy on the 8 pictures of 'test': 100.0%" in output
