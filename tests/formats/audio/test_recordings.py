import io
import struct
import wave

import numpy as np
import pytest
import soundfile

import jaxbatch as jb
from jaxbatch.formats.audio import mp3
from jaxbatch.formats.audio.containers import is_audio
from jaxbatch.formats.audio.recordings import as_floats, decode, read_header
from tests.sounds import decoded, encoded, sweep

KINDS = [
    *(("WAV", s) for s in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")),
    *(("FLAC", s) for s in ("PCM_S8", "PCM_16", "PCM_24")),
    *((container, "PCM_16") for container in ("WAVEX", "RF64", "AIFF", "NIST")),
    *((container, "PCM_16") for container in ("AU", "CAF", "W64")),
    ("CAF", "ALAC_16"),
    ("WAV", "IMA_ADPCM"),
    ("OGG", "VORBIS"),
    ("OGG", "OPUS"),
    ("MP3", "MPEG_LAYER_III"),
]


def load(data):
    header = read_header("'x'", data)
    return as_floats([decode("'x'", data, header, 0, header.frames)])


def without_count(data):
    """An MP3 file as an encoder leaves it in a pipe."""
    assert b"Xing" in data[:40] or b"Info" in data[:40]
    return data[next(at for at in range(100, 2000) if data[at : at + 2] == data[:2]) :]


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_each_kind_gives_the_mean_of_its_channels(kind, channels):
    data = encoded(sweep(9000, channels), 16_000, *kind)
    header, whole = read_header("x", data), load(data)
    assert (header.rate, header.channels, header.frames) == (16_000, channels, len(whole))
    assert whole.dtype == np.float32
    np.testing.assert_allclose(whole, decoded(data), atol=1e-6)
    for start, stop in (0, 10), (4000, 8100), (8990, 9000):
        part = as_floats([decode("x", data, header, start, stop)])
        np.testing.assert_array_equal(part, whole[start:stop])


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_full_scale_of_a_file_by_pythons_own_writer(width):
    half, offset = 2 ** (8 * width - 1), 128 * (width == 1)
    values = [-half + offset, offset, half // 2 + offset]
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, width, 8000, 0, "NONE", ""))
        file.writeframes(b"".join(v.to_bytes(width, "little", signed=width > 1) for v in values))
    assert load(buffer.getvalue()).tolist() == [-1, 0, 0.5]


@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_a_cut_off_file_is_refused_from_its_header(kind):
    data = encoded(sweep(40_000), 16_000, *kind)
    for size in 0, 3, 20, 50, len(data) // 2, len(data) - 300, len(data) - 2:
        with pytest.raises(jb.DataError, match="'x' cannot be read as audio"):
            read_header("'x'", data[:size])


@pytest.mark.parametrize("format", ["SVX", "VOC", "AVR", "WVE", "IRCAM", "PAF", "PVF", "AU"])
def test_older_kinds_in_each_coding(format):
    for subtype in soundfile.available_subtypes(format):
        data = encoded(sweep(3000), 8000, format, subtype)
        assert is_audio(data[:64])
        np.testing.assert_allclose(whole := load(data), decoded(data), atol=1e-6)
        part = decode("x", data, read_header("x", data), 1234, 2000)
        np.testing.assert_array_equal(as_floats([part]), whole[1234:2000])
        if format not in ("IRCAM", "PAF", "PVF"):  # which do not state their size
            with pytest.raises(jb.DataError, match="cut off"):
                load(data[:-300])


@pytest.mark.parametrize("endian", ["BIG", "LITTLE"])
def test_au_from_a_pipe_has_no_size(endian):
    data = encoded(sweep(500), format="AU", endian=endian)
    np.testing.assert_array_equal(load(data[:8] + b"\xff" * 4 + data[12:]), load(data))


def with_last_position(data, position):
    """Changes where the last Ogg page says that it ends, and gives it the right checksum."""
    at, checksum = data.rindex(b"OggS"), 0
    page = data[at : at + 6] + struct.pack("<q", position) + data[at + 14 : at + 22]
    for byte in page + bytes(4) + data[at + 26 :]:
        checksum ^= byte << 24
        for _ in range(8):
            checksum = checksum << 1 ^ 0x104C11DB7 * (checksum >> 31)
    return data[:at] + page + struct.pack("<I", checksum) + data[at + 26 :]


@pytest.mark.parametrize("kind", KINDS[-3:], ids="-".join)
def test_an_absurd_length_is_refused_from_the_header(kind):
    data = encoded(sweep(90_000), 16_000, *kind)
    if kind[0] == "OGG":
        data = with_last_position(data, 2**31 - 1)
    else:
        at = max(data.find(b"Xing"), data.find(b"Info")) + 8
        data = data[:at] + struct.pack(">I", 3_000_000) + data[at + 4 :]
    with pytest.raises(jb.DataError, match=r"'x' cannot .* only 9\d,\d+ of its [\d,]{11,} samples"):
        read_header("'x'", data)


def test_silence_may_pack_many_samples_into_few_bytes():
    data = encoded(np.zeros(800_000), 48_000, "OGG", "VORBIS")
    assert read_header("x", data).frames == 800_000 > 100 * len(data)


def test_ogg_cut_between_two_pages_or_joined():
    data = encoded(sweep(90_000), 16_000, "OGG")
    with pytest.raises(jb.DataError, match="cut off"):
        load(data[: data.rindex(b"OggS")])
    with pytest.raises(jb.DataError, match="2 Ogg streams"):
        load(data + data)


@pytest.mark.parametrize("format", ["FLAC", "OGG"])
def test_damage_that_a_checksum_shows_is_never_passed_on(format):
    data, rng = encoded(sweep(90_000), 16_000, format), np.random.default_rng(0)
    for at in rng.integers(len(data) // 8, len(data), 25):
        with pytest.raises(jb.DataError):
            load(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000])
def test_wav_from_a_pipe_has_no_size(size):
    data, unknown = encoded(sweep(500)), struct.pack("<I", size)
    piped = data[:4] + unknown + data[8:40] + unknown + data[44:]
    np.testing.assert_array_equal(load(piped), load(data))


def test_flac_from_a_pipe_has_no_length():
    data = encoded(sweep(9000), format="FLAC")
    np.testing.assert_array_equal(load(piped := data[:22] + bytes(4) + data[26:]), load(data))
    with pytest.raises(jb.DataError):
        load(piped[:-500])


@pytest.mark.parametrize("format", ["FLAC", "MP3"])
def test_tags_change_nothing(format):
    data = encoded(sweep(9000), format=format)
    tagged = b"ID3\x04\0\0\0\0\x02\x00" + b"\xff\xfb" * 128 + data + b"TAG".ljust(128)
    np.testing.assert_array_equal(load(tagged), load(data))


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22_050, 2), (44_100, 1), (48_000, 2)])
@pytest.mark.parametrize("quiet_first", [False, True])
def test_mp3_without_a_count_has_its_true_length(rate, channels, quiet_first, capfd):
    samples = sweep(40_000, channels)
    samples[slice(20_000) if quiet_first else slice(3000, None)] = 0  # so that the bit rate varies
    data = encoded(samples, rate, "MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    bare, expected = without_count(data), load(data)
    # Only the count's frame told of the encoder's delay of 576 samples, and of its padding.
    found = load(bare)
    assert 576 <= len(found) - len(expected) < 3 * 1152
    np.testing.assert_allclose(found[576 : 576 + len(expected)], expected, atol=1e-5)
    with pytest.raises(jb.DataError, match="cut off"):
        load(bare[:-5])
    assert not capfd.readouterr().err


def test_mp3_files_that_were_joined_or_have_a_hole():
    data = encoded(sweep(20_000), format="MP3")
    assert 40_000 <= len(load(data + data)) < 45_000
    assert len(load(data + b"APETAGEX" + bytes(500))) == 20_000
    bare = without_count(data)
    with pytest.raises(ValueError, match="damaged at byte"):
        mp3.counted(bare[:1000] + bytes(1500) + bare[2500:])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\0\0\0 ftypM4A and more", "not WAV, FLAC.*ftypM4A.*convert it"),
        (encoded(np.array([0, np.nan]), subtype="FLOAT"), "NaN"),
        (encoded(np.zeros(0)), "0 samples"),
        (encoded(np.zeros(9), rate=1), "rate is 1 Hz"),
    ],
    ids=["m4a", "nan", "empty", "rate"],
)
def test_the_cause_is_named(data, cause):
    with pytest.raises(jb.DataError, match=cause):
        load(data)
