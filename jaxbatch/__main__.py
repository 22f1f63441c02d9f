"""Lets `python -m jaxbatch` stand for the `jaxbatch` command."""

import sys

from jaxbatch.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
