"""What jaxbatch adds to a user's `storage_options`, and which of them can choose an object."""

import hashlib
import urllib.request
from collections.abc import Mapping
from typing import Any

from jaxbatch.storage import web

_CONNECTIONS = 100  # as many as aiohttp allows, where botocore would allow 10
# These say how to reach an object or prove who asks, and never which object it is. A web server's
# headers, params and auth are not among them, since it may send each caller another file.
_NO_PART_OF_IDENTITY = {
    *("key", "secret", "token", "password", "profile", "session"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
    *("account_key", "sas_token", "credential", "client_id", "client_secret"),
    *("trust_env", "request_class"),
}


def with_defaults(scheme: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options for a store's client, in which the user's own settings win."""
    from fsspec import config, get_filesystem_class

    # fsspec also takes settings from under the scheme's name and from its configuration, and a
    # default that was passed beside those would replace them.
    options = dict(given)
    options = config.apply_config(get_filesystem_class(scheme), options.pop(scheme, {}) | options)

    def add(group: str, **defaults: Any) -> None:
        options[group] = defaults | dict(options.get(group) or {})

    # Only if there is a proxy, since aiohttp then also searches ~/.netrc for each request.
    has_proxy = bool({"http", "https"} & urllib.request.getproxies().keys())
    if scheme in ("http", "https") and "get_client" not in options:
        as_spelled = {"requote_redirect_url": False, "request_class": web.request}
        add("client_kwargs", trust_env=has_proxy, **as_spelled)
    elif scheme in ("s3", "s3a"):
        add("config_kwargs", max_pool_connections=_CONNECTIONS)
    elif scheme in ("gs", "gcs"):
        add("session_kwargs", trust_env=has_proxy)
        options.setdefault("version_aware", True)
    return options


def identity(options: Mapping[str, Any]) -> str:
    """Hashes the options that may choose between objects of one URL.

    >>> identity({"secret": "old"}) == identity({"secret": "new"})
    True
    >>> identity({"params": {"key": "a"}}) == identity({"params": {"key": "b"}})
    False
    """
    return hashlib.sha256(ascii(_telling(options)).encode()).hexdigest()


def _telling(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    kept = []
    for name in sorted(options.keys() - _NO_PART_OF_IDENTITY):
        value = options[name]
        if isinstance(value, Mapping):
            value = _telling(value) if name.endswith("_kwargs") else list(value.items())
        kept.append((name, value))
    return kept
