"""Names the extra to install when an optional package is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def extra(name: str, user: str) -> Iterator[None]:
    """Wraps the imports of an extra's packages. `user` says what needs them."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{user} needs the extra {name!r} ({error}). Install it with "
            f'pip install ".[{name}]" in a clone of jaxbatch.'
        ) from error
