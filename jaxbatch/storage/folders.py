"""Looks at the folders inside and beside a folder, local or remote, without listing their files."""

import os
import re

from jaxbatch.errors import DataError
from jaxbatch.storage.listing import is_hidden, portable_name
from jaxbatch.storage.remote import Outage, StorageOptions
from jaxbatch.storage.remote_listing import remote_subfolders
from jaxbatch.storage.urls import is_url


def split_pattern(path: str) -> tuple[str, str]:
    """Returns the folder before a path's first wildcard, and the rest.

    >>> split_pattern("s3://bucket/train/*/*.jpg")
    ('s3://bucket/train', '*/*.jpg')
    """
    if not is_url(path) and os.path.exists(path):
        return os.path.abspath(path), ""
    parts = path.replace(os.sep, "/").rstrip("/").split("/")
    first = 3 if is_url(path) else 0  # a host's address may have brackets
    wild = (at for at in range(first, len(parts)) if re.search(r"[*?\[{]", parts[at]))
    count = next(wild, len(parts))
    folder, rest = "/".join(parts[:count]), "/".join(parts[count:])
    if is_url(path):
        return folder, rest
    # Without its slash, the top of a disk ("" or "D:") would mean the working folder.
    return os.path.abspath(f"{folder}/" if count else os.curdir), rest


def subfolders(folder: str, options: StorageOptions) -> dict[str, str]:
    """Returns the path of each folder directly in `folder` by name, or none if it won't be listed.

    The path of a remote one keeps the secrets of `folder`.
    """
    try:
        if is_url(folder):
            names = remote_subfolders(folder, options)
        else:
            names = [entry.name for entry in list(os.scandir(folder)) if entry.is_dir()]
    except Outage:
        raise
    except (OSError, DataError):
        return {}
    return {portable_name(name): f"{folder}/{name}" for name in names if not is_hidden(name)}
