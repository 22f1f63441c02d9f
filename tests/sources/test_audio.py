import io
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soxr

import jaxbatch as jb
from jaxbatch.errors import SourceError
from jaxbatch.formats.audio import recordings as audio
from tests.helpers import rows_of, write_files
from tests.sounds import decoded, encoded, sweep

CLIPS = {
    "no/a.wav": encoded(sweep(3000)),
    "no/b.FLAC": encoded(sweep(11_025, 2, 1), 44_100, "FLAC"),
    "yes/c.ogg": encoded(sweep(2500, 1, 2), 8000, "OGG"),
    "yes/d.wav": encoded(sweep(18_000, 6, 3), 48_000, "FLAC"),  # the wrong extension
}
LENGTHS = [3000, 4000, 5000, 6000]


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "clips", CLIPS | {"yes/LICENSE.txt": b"Free."})


@pytest.fixture
def decodes(monkeypatch):
    """The count of frames in each call of the decoder."""
    counts, decode = [], audio.decode

    def spy(name, content, header, start, stop):
        counts.append(stop - start)
        return decode(name, content, header, start, stop)

    monkeypatch.setattr(audio, "decode", spy)
    return counts


def assert_holds_clips(source):
    assert source.description.lengths["audio"].tolist() == LENGTHS
    rates = 16_000, 44_100, 8000, 48_000
    for found, data, rate in zip(
        source.read(range(4))["audio"], CLIPS.values(), rates, strict=True
    ):
        np.testing.assert_allclose(found, soxr.resample(decoded(data), rate, 16_000), atol=1e-5)


def test_a_folder(folder):
    source = jb.Audio(folder, 16_000)
    assert_holds_clips(source)
    assert (source.classes, list(source.skipped)) == (("no", "yes"), [f"{folder}/yes/LICENSE.txt"])
    assert set(source[1]) == {"audio", "label", "name"}
    assert (*source.header(1)[:2], source.header(1).seconds) == (44_100, 2, 0.25)
    batch = jb.Loader(source, 4, order="sequential")[0]
    assert (batch["length"].tolist(), batch["label"].tolist()) == (LENGTHS, [0, 0, 1, 1])
    np.testing.assert_array_equal(batch["audio"][1, :4000], source[1]["audio"])
    assert_holds_clips(pickle.loads(pickle.dumps(source)))
    assert jb.Audio(folder, 8000, classes=["yes", "no"])[0]["label"] == 1


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [(44_100, 16_000), (8000, 22_050), (48_000, 44_100), (16_001, 16_000), (96_000, 8000)],
)
def test_blocks_leave_no_seam(stored, wanted):
    data = encoded(sweep(frames := 70_001 * stored // wanted), stored, subtype="FLOAT")
    found = jb.Audio(jb.Records([{"data": data}]), wanted)[0]["audio"]
    expected = soxr.resample(decoded(data), stored, wanted)
    assert len(found) == np.ceil(frames * wanted / stored)
    np.testing.assert_allclose(found[: len(expected)], expected, atol=1e-5)


@pytest.mark.parametrize("stored", [16_000, 22_050])
@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3"])
def test_a_crop_is_exactly_that_slice_of_the_whole(tmp_path, format, stored):
    write_files(tmp_path, {"a/x.wav": encoded(sweep(5 * stored, 2), stored, format)})
    whole = jb.Audio(tmp_path, 16_000)[0]["audio"]
    for cache_bytes in 0, 150_000, 2**20:
        clips = jb.Audio(tmp_path, 16_000, cache_bytes=cache_bytes).read([0])["audio"]
        for start, count in (79_000, 1000), (32_700, 900), (0, 1), (100, 70_000):
            np.testing.assert_array_equal(
                clips.arrays[0][start : start + count], whole[start:][:count]
            )


def test_the_loader_decodes_only_its_crops(tmp_path, decodes):
    write_files(tmp_path, {"a/x.flac": encoded(sweep(400_000), 22_050, "FLAC")})
    whole = jb.Audio(tmp_path, 16_000)[0]["audio"]
    source = jb.Audio(tmp_path, 16_000, cache_bytes=0)
    loader = jb.Loader(source, 1, max_width=1024, too_long="crop")
    decodes.clear()
    batches = [loader[step] for step in range(4)]
    assert len({int(batch["start"][0]) for batch in batches}) == 4
    for batch in batches:
        np.testing.assert_array_equal(batch["audio"][0], whole[int(batch["start"][0]) :][:1024])
    assert 0 < max(decodes) < 100_000


def test_each_clip_is_decoded_once(folder, decodes):
    source = jb.Audio(folder, 16_000)
    assert_holds_clips(source)
    assert_holds_clips(source)
    assert len(decodes) == 4


def test_writing_to_a_row_leaves_the_cache_alone(folder):
    source = jb.Audio(folder, 16_000)
    source[0]["audio"][:] = 0
    assert_holds_clips(source)


def test_bad_files_fail_early_or_are_masked(folder):
    long = bytearray(encoded(sweep(30_000), format="FLAC"))
    long[20_000] ^= 1
    bad = {
        "z/cut.wav": CLIPS["no/a.wav"][:-100],
        "z/hurt.flac": long,
        "z/phone.m4a": b"\0\0\0 ftyp",
    }
    source = jb.Audio(write_files(folder, bad), 16_000)
    assert sorted(source.faults) == [4, 6]
    with pytest.raises(jb.DataError, match=r"cut\.wav' cannot be read as audio: it is cut off"):
        jb.Loader(source, 2)[0]
    with pytest.warns(UserWarning, match=r"cut\.wav|hurt\.flac|phone\.m4a"):
        assert sorted(rows_of(jb.Loader(source, 2, on_error="mask"))) == [0, 1, 2, 3]


def test_a_changed_file_is_never_masked(folder):
    source = jb.Audio(folder, 16_000)
    paths = jb.Audio(jb.Records([{"file": str(folder / "no/a.wav")}]), 16_000, field="file")
    (folder / "no/a.wav").write_bytes(encoded(sweep(2000)))
    for changed in source, paths:
        with pytest.raises(SourceError, match=r"a\.wav"):
            changed[0]


def test_the_fingerprint_covers_the_rate_and_not_the_place(folder, tmp_path):
    copy = write_files(tmp_path / "other" / "copy", CLIPS)
    prints = [jb.Audio(*a).fingerprint() for a in ((folder, 8000), (copy, 8000), (copy, 8001))]
    assert prints[0] == prints[1] != prints[2]


def test_parts_of_files(folder):
    train, validation = jb.split(jb.Files(folder, pattern=["a*", "b*", "c*", "d*"]), 0.5)
    lengths = [*jb.Audio(train, 16_000).lengths, *jb.Audio(validation, 16_000).lengths]
    assert sorted(lengths) == LENGTHS
    with pytest.raises(ValueError, match="label is for a folder"):
        jb.Audio(train, 16_000, label=None)


def test_a_tar_of_several_formats(tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        for name, data in CLIPS.items():
            for member, content in (name.lower(), data), (name[: name.index(".")] + ".json", b"{}"):
                info = tarfile.TarInfo(member)
                info.size = len(content)
                shard.addfile(info, io.BytesIO(content))
    source = jb.Audio(jb.Tars(tmp_path / "shard.tar"), 16_000)
    assert_holds_clips(source)
    assert set(source[0]) == {"audio", "json", "name"}


def test_a_hugging_face_column_beside_a_transcript(folder, tmp_path):
    cells = [{"bytes": data, "path": name} for name, data in CLIPS.items()]
    cells[2] = {"bytes": None, "path": str(folder / "yes/c.ogg")}
    ids = [[1], [2, 3, 4], [5, 6], [7]]
    pq.write_table(pa.table({"audio": cells, "ids": ids}), tmp_path / "a.parquet", row_group_size=2)
    for field in None, "audio":
        source = jb.Audio(jb.Table(tmp_path / "a.parquet"), 16_000, field=field)
        assert_holds_clips(source)
    batch = jb.Loader(source, 4, order="sequential", buckets=1)[0]
    assert batch.mask_of("audio").sum(axis=1).tolist() == LENGTHS
    assert batch["ids"][batch.mask_of("ids")].tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_a_transcript_that_is_tokenised_as_it_is_read():
    rows = jb.Records([{"wav": data, "text": name} for name, data in CLIPS.items()])
    mapped = jb.map_rows(rows, lambda row, rng: row | {"ids": [*row["text"].encode()]}, width=12)
    batch = jb.Loader(jb.Audio(mapped, 16_000), 4, order="sequential")[0]
    assert batch.mask_of("audio").sum(axis=1).tolist() == LENGTHS
    assert batch.mask_of("ids").sum(axis=1).tolist() == list(map(len, CLIPS))


def test_two_recordings_in_a_row_need_a_choice():
    pairs = jb.Records([{"clean": data, "noisy": data} for data in CLIPS.values()])
    with pytest.raises(ValueError, match=r"any of 'clean', 'noisy'.*field="):
        jb.Audio(pairs, 16_000)
    assert_holds_clips(jb.Audio(pairs, 16_000, field="noisy"))


def test_a_path_in_a_row_must_be_a_local_file(folder, web):
    write_files(web.folder, CLIPS)
    paths = [str(folder / "no/a.wav"), f"{web.url}/no/a.wav", "gone.wav", None]
    source = jb.Audio(jb.Records([{"file": path} for path in paths]), 16_000, field="file")
    assert source.lengths.tolist() == [3000, 0, 0, 0]
    assert "not a local file" in source.faults[1]
    assert not web.requests


def test_remote_files_are_fetched_once(web):
    write_files(web.folder, CLIPS)
    source = jb.Audio([f"{web.url}/{name}" for name in CLIPS], 16_000, label=None)
    sent = web.sent
    assert_holds_clips(source)
    assert web.sent == sent


def test_a_long_remote_file_is_read_in_parts(web, monkeypatch):
    monkeypatch.setattr("jaxbatch.sources.media.audio_index._FETCHED_WHOLE", 0)
    write_files(web.folder, {"x.wav": (data := encoded(sweep(2_000_000)))})
    clips = jb.Audio(f"{web.url}/x.wav", 16_000, label=None).read([0])["audio"]
    sent = web.sent
    np.testing.assert_array_equal(clips.arrays[0][10**6 : 10**6 + 50], decoded(data)[10**6 :][:50])
    assert web.sent - sent < len(data) / 3
    (web.folder / "x.wav").unlink()
    with pytest.raises(SourceError):
        clips.arrays[0][:50]


def test_a_folder_may_hold_whatever_libsndfile_reads(tmp_path):
    kinds = {"a.au": "AU", "a.caf": "CAF", "a.w64": "W64", "a.voc": "VOC", "a.sf": "IRCAM"}
    files = {name: encoded(sweep(500), 8000, kind, "PCM_16") for name, kind in kinds.items()}
    data = {"words.voc": b"one\ntwo\n", "a.mat": encoded(sweep(500), 8000, "MAT5")}
    source = jb.Audio(write_files(tmp_path, files | data | {"z.ape": b"MAC "}), 8000, label=None)
    assert (source.names, list(source.faults)) == ((*sorted(files), "z.ape"), [5])
    for row, name in enumerate(sorted(files)):
        np.testing.assert_allclose(source[row]["audio"], decoded(files[name]), atol=1e-6)
