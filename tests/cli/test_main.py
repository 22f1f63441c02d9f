import dataclasses
import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import jaxbatch as jb
from jaxbatch.cli import prepare
from jaxbatch.cli.main import main
from jaxbatch.corpus.recipe import Recipe
from tests.corpora import contents, random_tables, words, write_lines, write_tokenizer
from tests.helpers import python_command, run_python


@pytest.fixture
def command(tmp_path):
    """The arguments that prepare 40 tables and one bad line."""
    corpus = write_lines(tmp_path / "a.jsonl", ["{", *random_tables(40)])
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json")
    return ["prepare", str(corpus), str(tmp_path / "out"), "--tokenizer", str(tokenizer)]


def test_a_run_and_a_rerun_end_with_a_summary(command, capsys):
    for verb in ("Wrote", "Kept"):
        assert main(command) == 0
        out, err = capsys.readouterr()
        assert out.startswith(f"{verb} {command[2]}/train/epoch_0.shard0.h5: ")
        assert out.endswith("Records: 41, of which bad and skipped: 1\n")
        assert ("a.jsonl:1: bad record" in err) == (verb == "Wrote")


def test_the_flags_are_the_options_of_the_function_with_its_defaults(command, monkeypatch):
    passed = {}
    monkeypatch.setattr(prepare, "run", lambda **options: passed.update(options))
    main(command)
    parameters = inspect.signature(jb.prepare).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    defaults |= {field.name: field.default for field in dataclasses.fields(Recipe)}
    del defaults["executor"], passed["inputs"], passed["out"], passed["tokenizer"]
    assert passed == defaults | {"workers": 1}


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--max-bad-share", "0"], 1, "raise max_bad_share"),
        (["--tokenizer", "gone.json"], 1, "'gone.json' cannot be read"),
        (["--max-length", "3"], 2, "max_length must be at least 16"),
        (["--rank", "1"], 2, "rank must be from 0 to 0"),
    ],
)
def test_a_mistake_gives_a_message_and_a_status(command, capsys, flags, status, message):
    assert main(command + flags) == status
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("arguments", [[], ["other"], ["prepare", "a", "b"]])
def test_an_incomplete_command_shows_its_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: jaxbatch" in capsys.readouterr().err


def test_help_imports_nothing_slow_and_a_run_no_jax(command):
    code = f"""
        import contextlib, sys
        from jaxbatch.cli.main import main

        with contextlib.suppress(SystemExit):
            main(["prepare", "--help"])
        assert not {{"numpy", "h5py", "tokenizers", "tqdm"}} & sys.modules.keys()
        assert main({command!r}) == 0
        assert "jax" not in sys.modules
    """
    assert "--no-masks" in run_python(code)


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_kill_or_ctrl_c_leaves_the_old_files_and_no_workers(command, sent):
    assert main(command) == 0
    before = contents(Path(command[2]))
    # The report of the first line says that the work has begun. Those of the last lines fill the
    # pipe, which is not being read, so the run cannot end before the signal comes.
    write_lines(Path(command[1]), ["{", *[{"text": words(0, 50)}] * 6_000, *"{" * 5_000])
    with subprocess.Popen(
        [sys.executable, "-m", "jaxbatch", *command, "--workers", "2", "--max-bad-share", "1"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as child:
        assert "a.jsonl:1: bad record" in child.stderr.readline()
        (os.killpg if sent == signal.SIGINT else os.kill)(child.pid, sent)
        err = child.communicate(timeout=60)[1]  # which ends only once the workers have
    after = contents(Path(command[2]))
    if sent == signal.SIGINT:
        assert (child.returncode, "Traceback" in err, after) == (130, False, before)
    else:
        assert child.returncode == -sent
        assert {name: data for name, data in after.items() if "/." not in name} == before
        assert after != before
        write_lines(Path(command[1]), ["{", *random_tables(40)])
        assert main(command) == 0
        assert contents(Path(command[2])) == before


# Both samples meet the lower limit, the last to fail being dev's. Only a shard meets the higher.
@pytest.mark.slow
@pytest.mark.parametrize(("limit", "split"), [(100, "dev"), (9_000, "train")])
def test_a_full_disk_leaves_the_old_files(command, limit, split):
    assert main(command) == 0
    before = contents(Path(command[2]))
    code = f"""
        import resource, sys
        from jaxbatch.cli.main import main

        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
        sys.exit(main({[*command, "--seed", "1", "--dev-share", "0.05"]!r}))
    """
    done = subprocess.run(python_command(code), capture_output=True, text=True, timeout=120)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert f"File too large: '{command[2]}/{split}/epoch_0.shard0.h5'" in done.stderr
    assert contents(Path(command[2])) == before
