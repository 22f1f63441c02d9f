import io
import tarfile

import numpy as np
import pytest

from jaxbatch.formats.records.tar_headers import DamagedTar, entries

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
KINDS = {b"0": "file", b"1": "hard link", b"2": "symbolic link", b"5": "folder", b"6": "other"}


def archive(format):
    rng, buffer = np.random.default_rng(0), io.BytesIO()
    longest = 1 if format == tarfile.USTAR_FORMAT else 3
    with tarfile.open(None, "w", buffer, format=format, pax_headers={"comment": "x"}) as file:
        for number, flag in enumerate(list(KINDS) * 4):
            name = "\U0010ffff" * rng.integers(24 * longest) + "=\n"
            member = tarfile.TarInfo(f"{'é' * rng.integers(1, 70)}/{name}{number}")
            member.type, member.mtime = flag, 1.5
            member.linkname = name * (flag in b"12")
            member.size = int(rng.choice([0, 1, 512, 700])) * (flag == b"0")
            file.addfile(member, io.BytesIO(rng.bytes(member.size)))
    return buffer.getvalue()


@pytest.mark.parametrize("format", FORMATS)
def test_it_finds_what_tarfile_does(format):
    data = archive(format)
    with tarfile.open(fileobj=io.BytesIO(data)) as file:
        expected = [(KINDS[m.type], m.name, m.linkname, m.offset_data, m.size) for m in file]
    assert [e._replace(path=e.path.rstrip("/")) for e in entries(io.BytesIO(data))] == expected


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_member_of_over_8_gib(format, tmp_path):
    member = tarfile.TarInfo("big")
    member.size = 2**34 + 1
    with open(tmp_path / "sparse.tar", "w+b") as file:
        file.truncate(file.write(member.tobuf(format)) + 2**34 + 3 * 512)
        assert [entry.size for entry in entries(file)] == [member.size]


@pytest.mark.parametrize("format", FORMATS)
def test_damage_loses_no_member_silently(format):
    data, rng = archive(format), np.random.default_rng(1)
    places = [entry[3:] for entry in entries(io.BytesIO(data))]
    for at in rng.integers(places[-1][0], size=100).tolist():
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]):
            try:
                found = [entry[3:] for entry in entries(io.BytesIO(damaged))]
            except DamagedTar:
                continue
            assert found == places
