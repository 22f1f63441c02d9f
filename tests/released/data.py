"""Writes the synthetic data that the recorded states were saved over. No value may change.

Values come from a hash, since NumPy's generators may change between releases. Some files take a few
megabytes, so that they have several of the blocks that `BlockShuffle` goes by.
"""

import hashlib
import io
import shutil
import struct
import tarfile
import wave
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxbatch as jb

# Fingerprints cover a file's size, which varies with the encoder's release, so these are stored.
MEDIA = Path(__file__).parent.parent / "data" / "released_media"

# Each list sorts differently as text, as numbers and without regard to case.
PARTS = {"s-1": slice(0, 7), "s-2": slice(7, 18), "s-10": slice(18, 30)}
CLASSES = ["2", "10", "B", "a"]
STEMS = ["s-2", "s-10", "S-3"]


def noise(seed, *shape, dtype=np.uint8):
    """Returns whole numbers below 256 that are the same everywhere."""
    data = hashlib.shake_128(str(seed).encode()).digest(int(np.prod(shape)))
    return np.frombuffer(data, np.uint8).reshape(shape).astype(dtype)


ROWS = 30
LENGTHS = [1 + 7 * row % 12 for row in range(ROWS)]
IDS = [noise(row, length, dtype=np.int32) for row, length in enumerate(LENGTHS)]
TEXT = [f"naïve {'z' * (row % 7)}!" for row in range(ROWS)]
SMALL = {"x": noise("x", ROWS, 3, 2, dtype=np.float32) / 4, "label": np.arange(ROWS) * 7 % 3}
DAYS = np.datetime64("2024-01-01") + np.arange(ROWS).astype("m8[D]")


def wide():
    return {"x": noise("wide", 210, 2**14) % 4, "label": np.arange(210) % 3}


def table():
    return pa.table(
        {
            "count": SMALL["label"] * 1000,
            "score": SMALL["x"][:, 0, 0].astype(np.float64),
            "flag": SMALL["label"] == 1,
            "point": pa.array(SMALL["x"][:, 0].tolist(), pa.list_(pa.float32(), 2)),
            "ids": [ids.tolist() for ids in IDS],
            "text": TEXT,
            "kind": [CLASSES[row * 3 % 4] for row in range(ROWS)],
            "grade": [[10, 2, 33][row % 3] for row in range(ROWS)],
            "meta": [{"page": row, "site": {"rank": row % 4}} for row in range(ROWS)],
            "day": DAYS,
        }
    )


def encoded_table(kind, column):
    """Returns pictures or sounds as Hugging Face stores them."""
    paths = sorted((MEDIA / kind).iterdir(), key=lambda path: path.name) * 3
    files = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    return pa.table({column: files, "kind": [CLASSES[row % 4] for row in range(len(files))]})


def write_all():
    """Fills the working folder."""
    for write in _arrays, _npy_folders, _files, _tokens, _shards, _tars, _tables, _series, _media:
        write()


def _new(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def _hdf5(path, arrays, chunk_rows=None, **options):
    with h5py.File(_new(path), "w") as file:
        for name, array in arrays.items():
            chunks = chunk_rows and (min(chunk_rows, len(array)), *array.shape[1:])
            file.create_dataset(name, data=array, **{"chunks": chunks} | options)


def _tar(path, members, mode="w"):
    with tarfile.open(_new(path), mode) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


def _npy_bytes(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def _arrays():
    large = wide()
    np.save(_new("arrays/x.npy"), large["x"])
    np.save("arrays/fortran.npy", np.asfortranarray(noise("fortran", 1700, 2**11)))
    np.save("arrays/big_endian.npy", SMALL["x"].astype(">f4"))
    records = np.zeros(ROWS, [("x", "f4", (3, 2)), ("label", "i2")])
    records["x"], records["label"] = SMALL["x"], SMALL["label"]
    np.save("arrays/structured.npy", records)
    np.savez("arrays/plain.npz", **large)
    np.savez_compressed("arrays/compressed.npz", **large)
    np.savez("arrays/text.npz", **SMALL, text=TEXT, day=DAYS)
    _hdf5("arrays/contiguous.h5", large)
    _hdf5("arrays/chunked.h5", large, 9)
    _hdf5("arrays/gzip.h5", large, 9, compression="gzip", compression_opts=1, shuffle=True)
    _hdf5("arrays/lzf.h5", large, 3, compression="lzf")
    _hdf5("arrays/tiled.h5", {"x": large["x"]}, chunks=(11, 5000))
    _hdf5("arrays/groups.h5", {"inner/x": SMALL["x"], "compound": records})
    with h5py.File("arrays/ragged.h5", "w") as file:
        file["ids"] = np.array(IDS, h5py.vlen_dtype(np.int32))
        file["text"] = np.array(TEXT, h5py.string_dtype())
    for stem, rows in PARTS.items():
        for name, array in SMALL.items():
            np.save(_new(f"arrays/npy/{name}_{stem[2:]}.npy"), array[rows])
        np.savez_compressed(_new(f"arrays/npz/{stem}.npz"), **{n: SMALL[n][rows] for n in SMALL})
        part = {name: array[rows] for name, array in large.items()}
        _hdf5(f"arrays/h5/{stem}.h5", part, 5, compression=None if stem == "s-2" else "gzip")


def _npy_folders():
    names = [f"{kind}/{stem}" for kind in CLASSES for stem in STEMS]
    for name, length in zip(names, LENGTHS, strict=False):
        np.save(_new(f"clips/{name}.npy"), noise(name, length, 3, dtype=np.float32))
        np.save(_new(f"numbered_clips/{length % 3 * 5}/{length}.npy"), noise(name, length))
    for row, length in enumerate(LENGTHS[:14]):
        np.save(_new(f"frames/s-{row}.npy"), noise(row, 3, 2 * length, dtype=np.float32))
        lines = [["rest\n", "walk\n", "wave\n"][n % 3] for n in noise(row, 2 * length + row % 2)]
        _new(f"truth/s-{row}.txt").write_bytes("".join(lines).encode())
    Path("mapping.txt").write_bytes(b"0 walk\n1 rest\n2 wave\n")


def _files():
    for at, (kind, stem) in enumerate((kind, stem) for kind in CLASSES for stem in STEMS):
        suffix = ["bin", "TXT", "7z", "10", "2"][at % 5]
        _new(f"files/{kind}/{stem}.{suffix}").write_bytes(noise(at, 9 + 5 * at).tobytes())
        _new(f"numbered_files/{at % 3 * 5}/{at}.bin").write_bytes(noise(at, 9 + at).tobytes())
    for name in "a/deep/er.bin", "a/deep-er.bin", "a/é.bin", "a/.hidden.bin":
        _new(f"files/{name}").write_bytes(noise(name, 20).tobytes())
    Path("files/B/empty.bin").touch()
    for stem, size in zip(STEMS, [500_001, 300_000, 270_000], strict=True):
        _new(f"large_files/{stem}.bin").write_bytes(noise(stem, size).tobytes())


def _tokens():
    ids = noise("tokens", 300, dtype="<u2") * 199
    ids.tofile(_new("tokens/one.bin"))
    np.save("tokens/one.npy", ids.astype(np.uint32) * 2)
    header = struct.pack("<iiI", 20240520, 1, len(ids)).ljust(1024, b"\0")
    Path("tokens/llmc.bin").write_bytes(header + ids.tobytes())
    ids.tofile("tokens/megatron.bin")
    index = struct.pack("<9sQBQQ2i2q3q", b"MMIDIDX", 1, 8, 2, 3, 100, 200, 0, 200, 0, 1, 2)
    Path("tokens/megatron.idx").write_bytes(index)
    for stem, rows in PARTS.items():
        ids[10 * rows.start : 10 * rows.stop].tofile(_new(f"tokens/parts/{stem}.bin"))
        large = noise(stem, 120_001 * (rows.stop - rows.start), dtype=np.uint16)
        np.save(_new(f"tokens/large/{stem}.npy"), large)


def _shards():
    for stem, rows in PARTS.items():
        with jb.ShardWriter(_new(f"shards/{stem}.h5")) as writer:
            for ids in IDS[rows]:
                positions = np.arange(1, len(ids), 3)
                writer.add(
                    ids,
                    segment_a_length=(len(ids) + 1) // 2,
                    masked_lm_positions=positions,
                    masked_lm_label_ids=ids[positions] + 1,
                )
    edges = np.cumsum([0, *LENGTHS * 600], dtype=np.uint64)
    each = np.arange(len(edges), dtype=np.uint64)
    legacy = {
        "sequences": noise("legacy", int(edges[-1]), dtype=np.uint16),
        "sequence_offsets": np.stack([edges[:-1], edges[1:]], 1),
        "segment_a_lengths": np.ones(len(edges) - 1, np.uint16),
        "masked_lm_positions": np.zeros(len(edges) - 1, np.uint16),
        "masked_lm_label_ids": noise("targets", len(edges) - 1, dtype=np.uint16),
        "masked_lm_offsets": np.stack([each[:-1], each[1:]], 1),
    }
    _hdf5("legacy_shard.h5", legacy, 5000, compression="gzip", compression_opts=1)


def _tars():
    for stem, rows in PARTS.items():
        members, large = {}, {}
        for row in reversed(range(ROWS)[rows]):  # the stored order is not that of the names
            members[f"in/{row}.cls"] = str(row % 3 * 5).encode()
            members[f"in/{row}.npy"] = _npy_bytes(IDS[row])
            members[f"in/{row}.txt"] = TEXT[row].encode()
            members[f"in/{row}.extra.bin"] = noise(row, 5).tobytes()
            large[f"{row}.npy"] = _npy_bytes(SMALL["x"][row])
            large[f"{row}.bin"] = noise(row, 500).tobytes() * 1000
        _tar(f"tars/{stem}.tar", members)
        _tar(f"gzipped_tars/{stem}.tar.gz", members, "w:gz")
        _tar(f"large_tars/{stem}.tar", large)


def _tables():
    whole = table()
    pq.write_table(whole, _new("tables/one.parquet"), row_group_size=7)
    pq.write_table(whole, "tables/plain.parquet", compression="none", use_dictionary=False)
    for name, new, compression in [
        ("file", pa.ipc.new_file, None),
        ("zstd", pa.ipc.new_file, "zstd"),
        ("stream", pa.ipc.new_stream, None),
    ]:
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with new(f"tables/{name}.arrow", whole.schema, options=options) as writer:
            writer.write_table(whole, max_chunksize=8)
    spans = [[{"start": n, "end": n + 2} for n in ids.tolist()] for ids in IDS]
    gaps = [None if row % 5 == 0 else row for row in range(ROWS)]
    nested = pa.table({"spans": spans, "gaps": gaps, "words": [text.split() for text in TEXT]})
    pq.write_table(nested, "tables/nested.parquet", row_group_size=7)
    lines = [f"{r},{r / 4},{CLASSES[r * 3 % 4]}x,{TEXT[r]},{DAYS[r]}\n" for r in range(ROWS)]
    header = "count,score,kind,text,day\n"
    text = header + "".join(lines)
    Path("tables/one.csv").write_bytes(text.encode())
    Path("tables/one.tsv").write_bytes(text.replace(",", "\t").encode())
    Path("tables/commas.csv").write_bytes(text.replace(",", ";").replace(".", ",").encode())
    for stem, rows in PARTS.items():
        pq.write_table(whole[rows], _new(f"tables/parts/{stem}.parquet"), row_group_size=5)
        pq.write_table(whole[rows], _new(f"tables/hive/year={stem[2:]}/part-0.parquet"))
        _new(f"tables/csv/{stem}.csv").write_bytes((header + "".join(lines[rows])).encode())


def _series():
    lines = [f"{day},{row * row % 17}\n" for row, day in enumerate(DAYS)]
    _new("series/newest_first.csv").write_bytes(("day,sales\n" + "".join(lines[::-1])).encode())
    shops = {"shop": ["10", "2", "B"] * 10, "day": DAYS[::-1], "sales": np.arange(ROWS)}
    pq.write_table(pa.table(shops), "series/shops.parquet", row_group_size=7)
    for stem, rows in PARTS.items():
        np.save(_new(f"series/npy/{stem}.npy"), SMALL["x"][rows])


def _media():
    for kind, column in ("pictures", "image"), ("sounds", "audio"):
        paths, members = sorted((MEDIA / kind).iterdir(), key=lambda path: path.name), {}
        for at in range(12):
            path = paths[at % len(paths)]
            shutil.copy(path, _new(f"{kind}/{CLASSES[at % 4]}/{STEMS[at % 3]}{path.suffix}"))
            members[f"{at}{paths[0].suffix}"] = path.read_bytes()  # decoders go by the content
            members[f"{at}.cls"] = str(at % 3).encode()
        _tar(f"{kind}.tar", members)
        pq.write_table(encoded_table(kind, column), f"{kind}.parquet", row_group_size=4)
    for at in range(12):
        with wave.open(str(_new(f"waves/{CLASSES[at % 4]}/{STEMS[at % 3]}.wav")), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(noise(at, 2 * LENGTHS[at]).tobytes())
