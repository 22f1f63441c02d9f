"""Installs jaxbatch outside the checkout, and runs `use.py` and `use_extras.py` there.

`wheel` installs a built wheel, `git` the last commit by its URL, and `lowest` the wheel with the
oldest releases that pyproject.toml allows. This needs only the standard library.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
WAYS = ("wheel", "git", "lowest")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FOR_DEVELOPERS = ("bench", "examples", "lint", "peers", "tensorflow", "test")
EXTRAS = [name for name in PROJECT["optional-dependencies"] if name not in FOR_DEVELOPERS]


class Environment:
    """A new virtual environment in `folder`, which gets jaxbatch in one of the ways."""

    def __init__(self, way, folder):
        self.way, self.folder = way, folder
        venv.create(folder / "env", with_pip=True)
        if way == "git":
            # Beside an extra's name, older releases of pip want a host in the URL.
            self.url = "git+" + ROOT.as_uri().replace("file://", "file://localhost", 1)
        else:
            self.python("-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ROOT)
            self.url = next(folder.glob("*.whl")).as_uri()

    def python(self, *args, **options):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        env["JAXBATCH_CACHE_DIR"] = str(self.folder / "cache")
        command, empty = [self.folder / "env/bin/python", *args], tempfile.mkdtemp(dir=self.folder)
        return subprocess.run(command, cwd=empty, env=env, check=True, **options).stdout

    def install(self, extra=None):
        wanted = [f"jaxbatch[{extra}] @ {self.url}" if extra else self.url]
        if self.way == "lowest":
            bounds = PROJECT["dependencies"] + PROJECT["optional-dependencies"].get(extra, [])
            wanted += [bound.replace(">=", "==") for bound in bounds if ">=" in bound]
        self.python("-m", "pip", "install", "--quiet", "--no-compile", *wanted)

    def packages(self):
        lines = self.python("-m", "pip", "list", "--format=freeze", stdout=subprocess.PIPE)
        return {line.partition("==")[0] for line in lines.decode().split()}


def check(environment, extras):
    """Returns the extras that fail. Each is removed before the next, so that it stands alone."""
    environment.install()
    environment.python(HERE / "use.py")
    environment.python(HERE / "use_extras.py", "none")
    print(f"Installed and used: {environment.way}", flush=True)
    required, failed = environment.packages(), []
    for extra in extras:
        try:
            environment.install(extra)
            environment.python(HERE / "use_extras.py", extra)
            print(f"Installed and used: {environment.way} [{extra}]", flush=True)
        except subprocess.CalledProcessError:
            failed.append(f"{environment.way} [{extra}]")
        if added := environment.packages() - required:
            environment.python("-m", "pip", "uninstall", "--quiet", "--yes", *added)
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", nargs="?", choices=WAYS, help="default: each in turn")
    parser.add_argument("--extras", nargs="*", choices=EXTRAS, help="also these, by default all")
    chosen, failed = parser.parse_args(), []
    for way in [chosen.way] if chosen.way else WAYS:
        with tempfile.TemporaryDirectory() as folder:
            extras = [] if chosen.extras is None else chosen.extras or EXTRAS
            failed += check(Environment(way, Path(folder)), extras)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
