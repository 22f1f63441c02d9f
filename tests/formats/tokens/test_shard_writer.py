import errno
import json
import os
import signal
import subprocess
import tracemalloc

import h5py
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import DATA, python_command, run_python
from tests.shards import datasets, instance, instances

# What tests/data/shard_v1.h5 holds.
VERSION_1 = [
    instance([101, 7, 103, 102, 9, 102], 4, [2, 4], [8, 70_000]),
    instance([101, 5, 102]),
    instance([101, 2**31 - 1, 103, 102], 0, [2], [6]),
]


def write(path, rows):
    with jb.ShardWriter(path) as writer:
        for row in rows:
            writer.add(**row)
    return path


@pytest.fixture
def old(tmp_path):
    """A finished shard, which must be unchanged after the test."""
    path = write(tmp_path / "a.h5", VERSION_1)
    before = path.read_bytes()
    yield path
    assert path.read_bytes() == before


def test_the_datasets_are_those_of_the_legacy_writer(tmp_path):
    rows = map(json.loads, (DATA / "instances.jsonl").read_text().splitlines())
    assert datasets(write(tmp_path / "a.h5", rows)) == datasets(DATA / "epoch_0.shard0.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        assert dict(file.attrs) == {"format_version": 1}
        assert all(item.chunks is None and item.id.get_offset() % 8 == 0 for item in file.values())


def test_version_1_is_still_what_is_written(tmp_path):
    assert instances(DATA / "shard_v1.h5") == VERSION_1
    assert datasets(write(tmp_path / "a.h5", VERSION_1)) == datasets(DATA / "shard_v1.h5")


@pytest.mark.parametrize("count", [1, 2, 7, 130, 2_000])
def test_random_instances_come_back(tmp_path, count):
    rng, rows = np.random.default_rng(count), []
    for length in rng.integers(1, 200, count).tolist():
        places = np.flatnonzero(rng.random(length) < 0.1).tolist()
        ids = rng.integers(2**16, size=length + len(places)).tolist()
        rows.append(instance(ids[:length], length // 2, places, ids[length:]))
    assert instances(write(tmp_path / "a.h5", rows)) == rows
    with h5py.File(tmp_path / "a.h5", "r+") as file:  # other programs can add to it
        file["more"] = np.arange(5_000)
    assert instances(tmp_path / "a.h5") == rows


def test_an_empty_shard_has_offsets_with_two_columns(tmp_path):
    found = datasets(write(tmp_path / "a.h5", []))
    assert found["sequence_offsets"] == found["masked_lm_offsets"] == ("uint64", (0, 2), [])
    assert found["sequences"] == ("uint16", (0,), [])


@pytest.mark.parametrize(
    ("late", "widened"),
    [
        (instance([65_535], 1, [0], [65_535]), set()),
        (instance([65_536]), {"sequences"}),
        (instance([1], 1, [0], [2**31 - 1]), {"masked_lm_label_ids"}),
        (instance([1] * 65_537, 0, [65_536], [1]), {"masked_lm_positions"}),
        (instance([1] * 65_536), {"segment_a_lengths"}),
    ],
)
def test_only_a_dataset_that_outgrows_uint16_widens(tmp_path, late, widened):
    usual = [instance(range(n, n + 500), 3, [n], [n + 1]) for n in range(150)]
    path = write(tmp_path / "a.h5", [*usual, late, *usual])
    assert instances(path) == [*usual, late, *usual]
    assert {name for name, (dtype, *_) in datasets(path).items() if dtype == "uint32"} == widened


def test_any_array_of_whole_numbers_is_copied(tmp_path):
    kinds = [np.array([3, 4], dtype) for dtype in ("i1", "u2", ">i4", "u8", "f4")]
    with jb.ShardWriter(tmp_path / "a.h5") as writer:
        for ids in [*kinds, jnp.array([3, 4]), range(3, 5), np.array([4, 0, 3])[::-2]]:
            writer.add(ids, segment_a_length=np.int64(2))
        kinds[1][:] = 0
    assert instances(tmp_path / "a.h5") == [instance([3, 4])] * 8


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"token_ids": [1, -1]}, ValueError, "token_ids holds -1"),
        ({"token_ids": np.array([1, -1], np.int16)}, ValueError, "token_ids holds -1"),
        ({"token_ids": [1, 2.5]}, ValueError, "token_ids holds 2.5"),
        ({"token_ids": [1, np.nan]}, ValueError, "token_ids holds nan"),
        ({"token_ids": [1, np.inf]}, ValueError, "token_ids holds inf"),
        ({"token_ids": [1, 2**31]}, ValueError, "token_ids holds 2,147,483,648"),
        ({"token_ids": np.array([1, 2**63], np.uint64)}, ValueError, "token_ids holds 9,223"),
        ({"token_ids": [1, 2**70]}, TypeError, "token_ids must hold integers"),
        ({"token_ids": ["a", "b"]}, TypeError, "token_ids must hold integers"),
        ({"token_ids": [True, False]}, TypeError, "token_ids must hold integers"),
        ({"token_ids": [[1, 2]]}, ValueError, "token_ids must be a flat list"),
        ({"token_ids": []}, ValueError, "token_ids is empty"),
        ({"segment_a_length": 3}, ValueError, "segment_a_length must be from 0 to 2"),
        ({"segment_a_length": 1.5}, TypeError, "segment_a_length must be an integer"),
        ({"masked_lm_positions": [2]}, ValueError, "masked_lm_positions holds 2, .* 0 to 1"),
        ({"masked_lm_positions": [-1]}, ValueError, "masked_lm_positions holds -1"),
        ({"masked_lm_label_ids": [-100]}, ValueError, "masked_lm_label_ids holds -100"),
        ({"masked_lm_label_ids": []}, ValueError, "masked_lm_positions has 1 .* has 0"),
    ],
)
def test_a_bad_instance_is_named_and_leaves_no_trace(tmp_path, change, error, message):
    good = instance([5, 6], 1, [1], [7])
    with jb.ShardWriter(tmp_path / "a.h5") as writer:
        writer.add(**good)
        with pytest.raises(error, match=f"Instance 1 for .*a.h5' was not stored: {message}"):
            writer.add(**instance([70_000, 1], 1, [0], [9]) | change)
        writer.add(**good)
    assert datasets(tmp_path / "a.h5") == datasets(write(tmp_path / "b.h5", [good, good]))


def test_a_writer_works_only_inside_its_block(tmp_path):
    writer = jb.ShardWriter(tmp_path / "a.h5")
    with pytest.raises(ValueError, match="is not open"):
        writer.add([1])
    with writer:
        pass
    with pytest.raises(ValueError, match="is closed"):
        writer.add([1])
    with pytest.raises(ValueError, match="has been used"), writer:
        pass
    with pytest.raises(FileNotFoundError, match=r"missing/a\.h5"):
        jb.ShardWriter(tmp_path / "missing" / "a.h5").__enter__()


def test_memory_does_not_grow_with_the_shard(tmp_path):
    row = {"token_ids": np.arange(10_000)}
    tracemalloc.start()
    try:
        path = write(tmp_path / "a.h5", [row] * 1_000)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["adding", "finishing"])
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_kill_or_ctrl_c_leaves_the_old_shard_and_no_other(old, sent, moment):
    code = f"""
        import os, jaxbatch as jb
        from jaxbatch.formats.tokens.spool import Spool

        pieces = Spool.pieces

        def stop_midway(spool):
            yield from pieces(spool)
            os.kill(os.getpid(), {int(sent)})

        Spool.pieces = stop_midway
        with jb.ShardWriter({str(old)!r}) as writer:
            for _ in range(100):
                writer.add(range(1_000))
            if {moment == "adding"}:
                os.kill(os.getpid(), {int(sent)})
    """
    assert subprocess.run(python_command(code), capture_output=True).returncode == -sent
    left = [path for path in old.parent.iterdir() if path != old]
    assert len(left) == (sent == signal.SIGKILL)
    assert all(path.name.startswith(".") and not h5py.is_hdf5(path) for path in left)


def test_a_full_disk_leaves_the_old_shard_and_nothing_else(old):
    # The tokens take 200,000 bytes, so the last two limits are met only in the finished file.
    code = f"""
        import resource, jaxbatch as jb

        for limit in (0, 5_000, 100_000, 200_000, 204_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            try:
                with jb.ShardWriter({str(old)!r}) as writer:
                    for _ in range(100):
                        writer.add(range(1_000))
            except OSError as error:
                print(error.errno, error.filename)
    """
    assert run_python(code) == f"{errno.EFBIG} {old}\n" * 5
    assert os.listdir(old.parent) == [old.name]


def test_a_failed_write_that_is_caught_still_spoils_the_shard(old):
    code = f"""
        import contextlib, resource, jaxbatch as jb

        try:
            with jb.ShardWriter({str(old)!r}) as writer:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1_000, resource.RLIM_INFINITY))
                with contextlib.suppress(OSError):
                    writer.add(range(100_000))
                resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        except OSError as error:
            print(error)
    """
    assert "failed in an earlier write" in run_python(code)


def test_attributes_are_stored_beside_the_version(tmp_path):
    with jb.ShardWriter(tmp_path / "a.h5") as writer:
        writer.add([1, 2])
        writer.attrs.update(note="é" * 50_000, count=3)
    with h5py.File(tmp_path / "a.h5") as file:
        assert dict(file.attrs) == {"format_version": 1, "note": "é" * 50_000, "count": 3}
    assert instances(tmp_path / "a.h5") == [instance([1, 2])]


@pytest.mark.parametrize("value", [None, {"a": 1}, np.arange(20_000)])
def test_a_bad_attribute_is_refused_at_once_and_costs_no_instance(tmp_path, value):
    with jb.ShardWriter(tmp_path / "a.h5") as writer:
        writer.add([1, 2])
        with pytest.raises(ValueError, match="attribute 'note'"):
            writer.attrs["note"] = value
    assert instances(tmp_path / "a.h5") == [instance([1, 2])]


def test_attributes_may_outgrow_hdf5s_cache(tmp_path):
    notes = {f"note{number}": str(number) * 300_000 for number in range(20)}
    with jb.ShardWriter(tmp_path / "a.h5") as writer:
        writer.add([1, 2])
        writer.attrs.update(notes)
    with h5py.File(tmp_path / "a.h5") as file:
        assert dict(file.attrs) == {"format_version": 1, **notes}
    assert instances(tmp_path / "a.h5") == [instance([1, 2])]
