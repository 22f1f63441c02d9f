"""Installs jaxbatch without extras, outside the checkout, and runs `use.py` there.

`wheel` installs a built wheel, `git` the last commit by its URL, and `lowest` the wheel with the
oldest releases that pyproject.toml allows. This needs only the standard library.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WAYS = ("wheel", "git", "lowest")


def check(way, folder):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def python(*args):
        subprocess.run([folder / "env/bin/python", *args], cwd=folder, env=env, check=True)

    venv.create(folder / "env", with_pip=True)
    if way == "git":
        wanted = [f"git+{ROOT.as_uri()}"]
    else:
        python("-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
        wanted = list(folder.glob("*.whl"))
    if way == "lowest":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        wanted += [bound.replace(">=", "==") for bound in project["dependencies"]]
    python("-m", "pip", "install", "--quiet", "--no-compile", *wanted)
    python(shutil.copy(Path(__file__).with_name("use.py"), folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", nargs="?", choices=WAYS, help="default: each in turn")
    chosen = parser.parse_args().way
    for way in [chosen] if chosen else WAYS:
        with tempfile.TemporaryDirectory() as folder:
            check(way, Path(folder))
        print(f"Installed and used: {way}")
