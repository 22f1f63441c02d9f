"""Refuses the folders of Delta Lake, Iceberg and Hudi, whose files also hold outdated rows."""

import os
import re
from collections.abc import Sequence

from jaxbatch.errors import DataError
from jaxbatch.storage.stored_file import StoredFile

_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
# A store is not asked for more than its listing, which leaves out dot folders such as Hudi's.
_NAMES = {
    r"[/\\]_delta_log[/\\]": "Delta Lake",
    r"\.metadata\.json$": "Iceberg",
    r"_\d+-\d+-\d+_\d{14,17}\.parquet$": "Hudi",
}


def check_not_versioned(path: str, files: Sequence[StoredFile]) -> None:
    """Raises if the files that a folder or pattern names belong to such a table."""
    kinds = [kind for mark, kind in _NAMES.items() if any(re.search(mark, f.path) for f in files)]
    folders = {os.path.dirname(file.path) for file in files if file.path.endswith(".parquet")}
    while folders and not files[0].is_remote:
        logs = ((os.path.join(one, log), kind) for one in folders for log, kind in _LOGS.items())
        kinds += [kind for log, kind in logs if os.path.isdir(log)]
        folders = {os.path.dirname(folder) for folder in folders} - folders
    if kinds:
        raise DataError(
            f"{path!r} names files of a {kinds[0]} table, whose folder also holds deleted rows and "
            "old versions of rows. Load it with its own library, and pass the Arrow table, or a "
            "list of the files that are current."
        )
