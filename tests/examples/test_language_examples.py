import re
import signal

import numpy as np
import pytest

import jaxbatch as jb
from tests import texts
from tests.hosts import cluster

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_a_killed_gpt_resumes_bit_for_bit(tmp_path, run):
    options, saving = ["--layers", 1, "--save-every", 7], ["--checkpoint", tmp_path / "saved"]
    with cluster.started("examples/gpt.py", *options, *saving, "--steps", 10**6) as (process,):
        next(line for line in process.stdout if line.startswith("Step 28"))
        process.send_signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    step = jb.load_pickle(tmp_path / "saved")["loader"]["step"]

    resumed = run("gpt.py", *options, *saving, "--steps", step + 50)
    unbroken = run("gpt.py", *options, "--steps", step + 50)
    assert step >= 28
    assert "Parameters" in unbroken.splitlines()[-1]
    assert unbroken.endswith(resumed.split(f"Resumed at step {step}\n")[1])
    # A guess gives log(64), or 4.2. Only a model that saw its labels could get below log(2).
    assert 0.69 < float(re.search(r"Held-out loss: (\S+)", unbroken)[1]) < 1.5


def test_killed_pretraining_goes_on_with_other_weights(tmp_path, run):
    corpora = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    for seed, path in enumerate(corpora):
        texts.write_json_lines(path, [{"text": text} for text in texts.sentences(300, seed, 60)])
    options = [*corpora, "--tokenizer", texts.write_tokenizer(tmp_path / "model"), "--layers", 1]
    options += ["--shortest", 50, "--save-every", 7, "--checkpoint", tmp_path / "saved"]
    first = [*options, "--weights", 3, 1, "--steps", 10**6]
    with cluster.started("examples/pretrain.py", *first) as (process,):
        next(line for line in process.stdout if line.startswith("Step 28"))
        process.send_signal(signal.SIGKILL)
    step = jb.load_pickle(tmp_path / "saved")["loader"]["step"]

    output = run("pretrain.py", *options, "--weights", 1, 3, "--steps", step + 50)
    kept = sum(len(text) >= 50 for text in texts.sentences(300, 0, 60))
    assert f"a.jsonl: {kept} of 300 documents" in output
    assert f"Resumed at step {step}," in output
    before, *_, after = np.array(re.findall(r"drawn \[(\d+), (\d+)\]", output), int)
    assert before[0] / before[1] == pytest.approx(3, 0.2)
    assert (after - before)[1] / (after - before)[0] == pytest.approx(3, 0.2)
    assert float(re.findall(r"loss ([\d.]+)", output)[-1]) < 2  # A guess gives 5.6.


def test_accumulated_gradients_train_on_chats_as_whole_batches_do(tmp_path, run):
    path = texts.write_json_lines(tmp_path / "a.jsonl", [{"messages": c} for c in texts.chats(60)])
    model = texts.write_tokenizer(tmp_path / "m", chat_template=texts.template("roles in a line"))
    options = [path, "--tokenizer", model, "--layers", 1, "--length", 96, "--steps", 30]
    outputs = (run("chat.py", *options, "--microbatches", count) for count in (1, 4))
    whole, parts = (np.array(re.findall(r"loss (\S+)", output), float) for output in outputs)
    assert parts == pytest.approx(whole, 0.01)
    assert parts[-1] < parts[0] - 1


def test_translation_learns_within_its_budget(run):
    output = run("translation.py", "--buckets", 2, "--steps", 200)
    shapes = [map(int, found) for found in re.findall(r"(\d+) pairs of (\d+) \+ (\d+)", output)]
    assert [768 < rows * (source + target) <= 1024 for rows, source, target in shapes] == [True] * 2
    assert float(re.search(r"200 held-out pairs: (\S+)%", output)[1]) > 80
