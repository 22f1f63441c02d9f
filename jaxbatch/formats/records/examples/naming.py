"""Tells files of records by their names and first bytes. It needs no extra."""

import re

TFDS_INFO = "dataset_info.json"
RIEGELI, GZIP = bytes.fromhex("83af70d10d884a3f"), b"\x1f\x8b\x08"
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


def may_hold_records(start: bytes) -> bool:
    """Whether a file's first 8 bytes are ArrayRecord's, gzip's, or a length below 4 GiB."""
    return start.startswith((RIEGELI, GZIP)) or start[4:8] == bytes(4)
