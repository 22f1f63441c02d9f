"""Adds what the release gives for the cases beside it to tests/data/released.json.

Entries that are there already are kept. From the repository's root:

    mkdir ../release && git archive 0743120 jaxbatch | tar -xC ../release
    PYTHONPATH=../release:. python -P -m tests.released.record
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path

import jaxbatch as jb
from tests.released import data
from tests.released.cases import BATCHES, CASES, RECORD, describe, loader_of, observe


def run_of(source, name):
    with contextlib.closing(loader_of(source, name)) as loader:
        steps = len(loader)
        loader.step = max(steps - BATCHES // 2, 1)
        state = loader.state_dict()
        hashes, values = observe(loader)
    return {"state": state, "steps": steps, "hashes": hashes, "values": values}


def main():
    if Path(jb.__file__).resolve().parents[1] == Path(__file__).resolve().parents[2]:
        raise SystemExit("This is the present tree's jaxbatch. Put the release first on the path.")
    path = RECORD.resolve()
    record = json.loads(path.read_text()) if path.exists() else {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["JAXBATCH_CACHE_DIR"] = os.path.join(folder, "cache")
        data.write_all()
        for name, case in CASES.items():
            source = case.make()
            record.setdefault(name, describe(source))
            for loader in case.loaders:
                record.setdefault(f"{name}: {loader}", run_of(source, loader))
    lines = [f'"{key}":{json.dumps(item, separators=(",", ":"))}' for key, item in record.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
