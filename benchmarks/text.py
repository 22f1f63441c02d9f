"""The text workload: from `.jsonl.zst` shards to the end of a first epoch of packed batches.

The text is real: the Python files and documents of the installed packages. Each trial is a new
process with an empty cache folder, and imports are left out.
"""

import importlib
import itertools
import json
import os
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa

import jaxbatch as jb
from benchmarks.processes import in_new_process, peak_own_bytes
from benchmarks.timing import Missing, Race, Result, Settings, Target, Timing
from tests.devices import sharding_for

BYTES, SHARDS, BATCH, LENGTH, END = 200 * 10**6, 8, 32, 1024, 50256
OURS, BARE = "jaxbatch", "A bare loop that only reads and tokenizes"
PEERS = ("map and grouping", "map and grouping, tuned", "streaming, tuned")
_MOST_ROUNDS, _LARGEST_FILE = 3, 2**18


def run(settings: Settings) -> Iterator[Result]:
    import tokenizers

    with tempfile.TemporaryDirectory() as root:
        tokenizer = str(Path(root, "tokenizer.json"))
        tokenizers.Tokenizer.from_pretrained("openai-community/gpt2").save(tokenizer)
        size = write(whole := Path(root, "whole"), BYTES * settings.scale)
        write(tenth := Path(root, "tenth"), size / 10)
        yield from _race(whole, size, tokenizer, settings)
        yield from _growth(whole, tenth, tokenizer, settings)


def write(folder: Path, size: float) -> int:
    """Returns the bytes of text. Files come in a shuffled order, and again if they run out."""
    root = Path(sysconfig.get_path("purelib"))
    paths = sorted(p for p in root.rglob("*") if p.suffix in (".py", ".md", ".rst", ".txt"))
    paths = [paths[at] for at in np.random.default_rng(0).permutation(len(paths))]
    texts = (p.read_text("utf-8", "replace") for p in itertools.cycle(paths) if p.is_file())
    # The peers would take the spelling of the end token for that token.
    texts = (t for t in texts if 0 < len(t) <= _LARGEST_FILE and "<|endoftext|>" not in t)
    folder.mkdir()
    total = 0
    for shard in range(SHARDS):
        with pa.CompressedOutputStream(str(folder / f"{shard}.jsonl.zst"), "zstd") as file:
            for number, text in enumerate(texts):
                line = json.dumps({"id": f"{shard}-{number}", "text": text}, ensure_ascii=False)
                file.write(line.encode() + b"\n")
                if (total := total + len(text.encode())) >= size * (shard + 1) / SHARDS:
                    break
    return total


def trial(way: str, folder: Path, tokenizer: str, scratch: str) -> tuple[float, float, int, int]:
    """Returns the seconds to the first and last batch, the sum of the ids, and the peak memory."""
    jax.block_until_ready(jb.Loader({"x": [1]}, 1, sharding=sharding_for(1))[0])
    # Hugging Face's libraries must not call home, or write to the home folder.
    os.environ.update(HF_HOME=scratch, HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    ours = ["jaxbatch.sources.tokenized", "jaxbatch.sources.tables.labels", "backports.zstd"]
    for module in "tokenizers", "pandas", *(ours if way in (OURS, BARE) else ["datasets"]):
        importlib.import_module(module)
    began, first, total = time.perf_counter(), 0.0, 0
    epoch = {OURS: _ours, BARE: _bare}.get(way, _hugging_face)
    for ids in epoch(way, sorted(map(str, folder.iterdir())), tokenizer, scratch):
        total += int(np.asarray(ids).sum(dtype=np.int64))
        first = first or time.perf_counter() - began
    return first, time.perf_counter() - began, total, peak_own_bytes()


def _ours(way: str, files: list[str], tokenizer: str, scratch: str) -> Iterator:
    source = jb.tokenize(jb.Table(files, fields=["text"], cache_dir=scratch), tokenizer)
    options = {"pack": LENGTH, "too_long": "split", "sharding": sharding_for(1)}
    with jb.Loader(source, BATCH, transform=lambda batch: batch["input_ids"], **options) as loader:
        yield from loader


class Encoder:
    """Gives each text's ids as an array, by the quickest way that the release has."""

    def __init__(self, path: str) -> None:
        import tokenizers

        core = tokenizers.Tokenizer.from_file(path)
        self._is_compiled = hasattr(core, "compile")
        self._core = core.compile() if self._is_compiled else core

    def lists(self, texts: list[str]) -> list[list[int]]:
        encode = self._core.encode_batch if self._is_compiled else self._core.encode_batch_fast
        return [own.ids for own in encode(texts)]

    def __call__(self, texts: list[str]) -> list[np.ndarray]:
        if self._is_compiled:
            return [np.from_dlpack(own.ids_dlpack) for own in self._core.encode_batch(texts)]
        return [*map(np.array, self.lists(texts))]


def _bare(way: str, files: list[str], tokenizer: str, scratch: str) -> Iterator:
    encode = Encoder(tokenizer)
    for path in files:
        with pa.input_stream(path) as file:
            texts = [json.loads(line)["text"] for line in file.read().splitlines()]
        for start in range(0, len(texts), 256):
            yield np.concatenate([*(rows := encode(texts[start : start + 256])), [END] * len(rows)])


def _hugging_face(way: str, files: list[str], tokenizer: str, scratch: str) -> Iterator:
    """The usual way has one `map` to lists of ids, and another that groups them.

    The tuned way does both in one `map`, on arrays of `uint16`. Each pads its groups' tails.
    """
    import datasets

    datasets.disable_progress_bars()
    encode, streams = Encoder(tokenizer), "streaming" in way
    rows = datasets.load_dataset(
        "json", data_files=files, split="train", streaming=streams, cache_dir=scratch
    )

    def listed(texts: list[str]) -> dict[str, list]:
        return {"input_ids": [[*ids, END] for ids in encode.lists(texts)]}

    def grouped(lists: list[list[int]]) -> dict[str, list]:
        ids = list(itertools.chain.from_iterable(lists))
        ids += [0] * (-len(ids) % LENGTH)
        return {"input_ids": [ids[at : at + LENGTH] for at in range(0, len(ids), LENGTH)]}

    def tuned(texts: list[str]) -> dict[str, np.ndarray]:
        ids = np.concatenate([part for row in encode(texts) for part in (row, [END])])
        ids = np.pad(ids.astype(np.uint16), (0, -len(ids) % LENGTH))
        return {"input_ids": ids.reshape(-1, LENGTH)}

    options = {"input_columns": "text", "batched": True, "remove_columns": ["id", "text"]}
    if "tuned" in way:
        kind = datasets.List(datasets.Value("uint16"), LENGTH)
        rows = rows.map(tuned, features=datasets.Features(input_ids=kind), **options)
    else:
        rows = rows.map(listed, **options).map(grouped, input_columns="input_ids", batched=True)
    for table in rows.with_format("arrow").shuffle(seed=0).iter(BATCH):
        ids = table["input_ids"].combine_chunks().flatten().to_numpy().reshape(-1, LENGTH)
        yield jax.device_put(ids)


def _timed(way: str, folder: Path, tokenizer: str) -> tuple[float, float, int, int]:
    with tempfile.TemporaryDirectory() as scratch:
        return in_new_process(trial, way, folder, tokenizer, scratch)


def _race(folder: Path, size: int, tokenizer: str, settings: Settings) -> Iterator[Result]:
    timings, totals = {}, set()

    def time_once(way: str) -> None:
        _, seconds, total, _ = _timed(way, folder, tokenizer)
        timings.setdefault(way, Timing(0, [])).seconds.append(seconds)
        totals.add(total)
        if len(totals) > 1:
            raise RuntimeError(f"text: {way!r} and jaxbatch give different tokens.")

    try:
        for way in OURS, BARE, *PEERS:
            time_once(way)
    except ImportError as error:
        yield Missing("Hugging Face on text", f'{error}. Try pip install ".[bench]".')
        return
    for way in [OURS, BARE, *PEERS[:2]] * (min(settings.rounds, _MOST_ROUNDS) - 1):
        time_once(way)
    yield (race := Race(f"{size / 1e6:.0f} MB of text, to the end of a first epoch", OURS, timings))
    for way in PEERS[:2]:
        yield Target(f"text: against Hugging Face's {way}", race.ratio(way), "x", 2)


def _growth(whole: Path, tenth: Path, tokenizer: str, settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        large, again = (in_new_process(trial, OURS, whole, tokenizer, scratch) for _ in range(2))
    small = _timed(OURS, tenth, tokenizer)
    yield Target("text: a second run's first batch", again[0], " s", most=1)
    yield Target("text: the time for ten times as much", large[1] / small[1], "x", most=10)
    yield Target("text: peak memory for a tenth", small[3] / 1e6, " MB")
    yield Target("text: peak memory for all", large[3] / 1e6, " MB")
