import numpy as np
import pytest
import soundfile

import jaxbatch as jb
from jaxbatch.formats.audio import recordings
from tests.helpers import read_all
from tests.sounds import decoded, encoded, sweep

RATE, SECONDS = 16_000, 20
TIMES = np.array([[0, 0.5], [0.01, 0.3], [7.123, 8.4], [19.2, 19.9], [19.5, 20]])


def segments(path, rate=RATE, times=TIMES, **options):
    rows = jb.Table({"id": [path.name] * len(times), "start": times[:, 0], "end": times[:, 1]})
    return jb.Audio(rows, rate, path=path.parent / "{id}", start="start", end="end", **options)


def write(path, format="WAV", subtype=None, rate=RATE):
    path.write_bytes(encoded(sweep(SECONDS * rate), rate, format, subtype))
    return path


@pytest.mark.parametrize(
    ("format", "subtype", "rate"),
    [
        ("WAV", "PCM_16", RATE),
        ("FLAC", None, RATE),
        ("OGG", "VORBIS", RATE),
        ("OGG", "OPUS", RATE),
        ("MP3", None, RATE),
        ("MP3", None, 44_100),
        ("WAV", "IMA_ADPCM", RATE),
        ("WAV", "GSM610", 8000),
    ],
)
def test_a_segment_is_that_part_of_the_recording(tmp_path, capfd, format, subtype, rate):
    path = write(tmp_path / "talk", format, subtype, rate)
    whole, source = decoded(path.read_bytes()), segments(path, rate, cache_bytes=0)
    found = read_all(source)
    assert set(found) == {"audio", "id"}
    for clip, (first, last) in zip(found["audio"], np.round(TIMES * rate).astype(int), strict=True):
        np.testing.assert_allclose(clip, whole[first:last], atol=1e-5)
    assert source.header(2).seconds >= SECONDS
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("rate", "channels", "options"),
    [
        (24_000, 2, {"bitrate_mode": "CONSTANT", "compression_level": 0.99}),  # 8 kbit/s
        (48_000, 2, {"bitrate_mode": "CONSTANT", "compression_level": 0.99}),
        (16_000, 1, {}),
    ],
)
def test_an_mp3s_frames_get_the_bits_that_they_borrow(tmp_path, capfd, rate, channels, options):
    sound = sweep(10 * rate, channels) * (np.sin(np.arange(10 * rate) / 3000) > 0)[:, None]
    (path := tmp_path / "talk").write_bytes(encoded(sound, rate, "MP3", **options))
    whole, starts = jb.Audio(path, rate, label=None)[0]["audio"], np.arange(38) / 4
    found = read_all(segments(path, rate, np.column_stack([starts, starts + 0.25])))["audio"]
    np.testing.assert_allclose(np.concatenate(list(found)), whole[: 38 * rate // 4], atol=1e-5)
    assert capfd.readouterr().err == ""


def test_times_that_change_between_epochs_are_refused():
    rows = jb.Records([{"x": encoded(sweep(RATE))}] * 4)
    drawn = jb.map_rows(rows, lambda row, rng: row | {"at": rng.random() / 2, "half": 0.5})
    assert jb.Loader(jb.Audio(drawn, RATE, start="half"), 4)[5]["length"].tolist() == [8000] * 4
    with pytest.raises(jb.DataError, match="another start or end"):
        jb.Loader(jb.Audio(drawn, RATE, start="at"), 4, on_error="mask")[5]


def test_an_mp3_need_not_count_its_frames(tmp_path):
    data = encoded(sweep(SECONDS * RATE), RATE, "MP3")
    (path := tmp_path / "talk").write_bytes(data[data.index(data[:2], data.index(b"LAME")) :])
    whole = jb.Audio(path, RATE, label=None)[0]["audio"]
    np.testing.assert_allclose(segments(path)[2]["audio"], whole[113_968:134_400], atol=1e-5)


@pytest.mark.parametrize(("format", "subtype"), [("FLAC", None), ("OGG", "OPUS"), ("MP3", None)])
def test_little_more_than_a_segment_is_decoded(tmp_path, monkeypatch, format, subtype):
    path, counts, headers = write(tmp_path / "talk", format, subtype), [], []
    read, read_header = soundfile.SoundFile.read, recordings.read_header
    monkeypatch.setattr(recordings, "read_header", lambda *a: headers.append(a) or read_header(*a))
    source = segments(path, times=np.tile([[15.0, 16.0]], (300, 1)))
    assert len(headers) == 1
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda *a: counts.append(a[1]) or read(*a))
    assert len(source[7]["audio"]) == RATE
    assert RATE <= sum(counts) < 2.3 * RATE


@pytest.mark.parametrize(("format", "subtype"), [("FLAC", None), ("OGG", "OPUS")])
def test_a_crop_of_a_resampled_segment_has_the_segments_values(tmp_path, format, subtype):
    path, times = write(tmp_path / "talk", format, subtype), np.array([[3.0, 11.0]])
    cut = encoded(decoded(path.read_bytes())[3 * RATE : 11 * RATE], RATE, "WAV", "FLOAT")
    whole = segments(path, 22_050, times)[0]["audio"]
    expected = jb.Audio(jb.Records([{"x": cut}]), 22_050)[0]["audio"]
    # After a seek, Opus takes seconds to settle on a steady tone. One sample's shift gives 0.1.
    np.testing.assert_allclose(whole, expected, atol=0.01 if subtype else 1e-5)
    source = segments(path, 22_050, times, cache_bytes=0)
    for batch in jb.Loader(source, 1, max_width=1000, too_long="crop").stream(0, 4):
        np.testing.assert_array_equal(batch["audio"][0], whole[batch["start"][0] :][:1000])


def test_either_end_may_be_left_out_and_samples_may_be_decoded():
    rows = jb.Table({"array": [np.arange(100.0)], "sampling_rate": [100], "at": [0.25]})
    assert jb.Audio(rows, 100, start="at")[0]["audio"].tolist() == list(range(25, 100))
    assert jb.Audio(rows, 100, end="at")[0]["audio"].tolist() == list(range(25))
    with pytest.raises(ValueError, match="Unknown column for end 'stop'"):
        jb.Audio(rows, 100, end="stop")


def test_times_outside_the_recording_are_bad_rows(tmp_path):
    times = np.array([[19, 20.3], [19, 21], [3, 2], [-1, 2], [20.1, 20.2], [1, np.nan]])
    source = segments(path := write(tmp_path / "talk"), times=times)
    assert (source.lengths.tolist(), list(source.faults)) == ([RATE] + [0] * 5, [1, 2, 3, 4, 5])
    assert "Row 1 runs from 19 to 21 seconds, which is no part of the 20 of" in source.faults[1]
    assert "Row 5 has 'nan' in 'end', which is not a number of seconds" in source.faults[5]
    path.write_bytes(b"")
    assert all("it is empty" in fault for fault in segments(path).faults.values())
