"""Tells URLs from paths, and spells them without their secrets."""

import itertools
import re

from jaxbatch.errors import DataError

_SCHEME = re.compile(r"(?:[a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# A login ends before the first "/", since hf:// names a revision as "name@revision". But a password
# may have been left unescaped, so what follows a ":" is taken for one unless it is a port.
_LOGIN = re.compile(r"(?<=://)(?:[^/?#]*@|[^/:@\[]*:(?!\d+(?:[/?#]|$))[^@]*@)")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MOST_NAMES = 10**6


def is_url(path: object) -> bool:
    """Says whether `path` begins with a scheme such as `s3://`."""
    return isinstance(path, str) and _SCHEME.match(path) is not None


def is_http(url: str) -> bool:
    """Says whether `url` names a file on a web server."""
    return url.lower().startswith(("http://", "https://"))


def shown(path: str) -> str:
    """Returns `path` without the login and the query that a URL may have.

    >>> shown("https://me:password@example.org/a.tar?signature=123")
    'https://example.org/a.tar'
    """
    if not is_url(path):
        return path
    links = re.split(r"::(?=[a-z][a-z0-9+.-]*(?:://|::))", path)  # fsspec chains URLs with "::"
    return "::".join(_without_secrets(link) for link in links)


def _without_secrets(url: str) -> str:
    url = _LOGIN.sub("", url, count=1)
    # Elsewhere "?" is a wildcard, unless it is followed by a setting.
    return re.sub(r"[?#].*" if is_http(url) else r"\?[^/]*=.*", "", url)


def expand_ranges(pattern: str) -> list[str]:
    """Spells out each `{first..last}`, which is how WebDataset names its shards.

    >>> expand_ranges("a-{08..10}.tar")
    ['a-08.tar', 'a-09.tar', 'a-10.tar']
    """
    start, *rest = _RANGE.split(pattern)
    choices, count = [[start]], 1
    for first, last, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        numbers = range(int(first), int(last) + 1)
        count *= numbers.stop - numbers.start
        if not 0 < count <= _MOST_NAMES:
            raise DataError(
                f"{shown(pattern)!r} must name from 1 to {_MOST_NAMES:,} files. "
                "Write each range as {first..last}."
            )
        choices.append([f"{number:0{len(first)}}{text}" for number in numbers])
    return ["".join(pieces) for pieces in itertools.product(*choices)]
