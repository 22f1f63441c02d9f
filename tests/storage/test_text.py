"""How text files are decoded, seen through a CSV file of one column."""

import gzip

import pytest

import jaxbatch as jb


def read(path, encoding=None):
    ((heading, cells),) = jb.Table(path, encoding=encoding).read([0]).items()
    return [heading, *cells]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_every_form_gives_the_same_lines(tmp_path, encoding, end, pack):
    (tmp_path / "a.csv").write_bytes(pack(f'café{end}"green{end}tea"'.encode(encoding)))
    assert read(tmp_path / "a.csv") == ["café", "green\ntea"]


@pytest.mark.parametrize(
    "content", [gzip.compress(b"abc" * 99, mtime=0)[:-9], "ab".encode("utf-16")[:-1]]
)
def test_a_file_that_was_cut_short_is_named(tmp_path, content):
    (tmp_path / "cut.csv").write_bytes(content)
    with pytest.raises(jb.DataError, match=r"cut\.csv' cannot be read"):
        read(tmp_path / "cut.csv")


def test_another_encoding_must_be_named_and_yields_to_a_byte_order_mark(tmp_path):
    (tmp_path / "a.csv").write_bytes("шаги\nдни".encode("cp1251"))
    with pytest.raises(jb.DataError, match=r"a\.csv' cannot be read as utf-8.*encoding="):
        read(tmp_path / "a.csv")
    for saved in ("cp1251", "utf-8-sig", "utf-16"):
        (tmp_path / "a.csv").write_bytes("шаги\nдни".encode(saved))
        assert read(tmp_path / "a.csv", "cp1251") == ["шаги", "дни"]
