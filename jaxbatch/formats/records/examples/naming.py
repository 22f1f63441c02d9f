"""Tells files of records by their names. It needs no extra, so that `inspect` can ask."""

import re

_RECORDS = re.compile(
    r"[.-](tfrec|tfrecords?|array_?record)\b[^/\\]*$|\.records?(-\d+-of-\d+)?(\.gz)?$"
    r"|-\d+-of-\d+(\.gz)?$"
)
SIDE_FILES = (".idx", ".index", ".json", ".txt", ".md5", ".sha256", ".crc", ".dvc")


def is_record_file(path: str) -> bool:
    """Whether a file is named as TFRecord or ArrayRecord files are.

    >>> is_record_file("mnist-test.tfrecord-00000-of-00001"), is_record_file("a.tfrecord.idx")
    (True, False)
    """
    name = path.lower()
    return _RECORDS.search(name) is not None and not name.endswith(SIDE_FILES)
