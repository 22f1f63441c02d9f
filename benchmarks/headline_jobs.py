"""Each workload of the headline benchmark, for jaxbatch and for its fastest peers.

A peer's way is a generator. It does its imports and yields once, the clock starts, and it then
opens the files and yields one epoch after another.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxbatch as jb
from benchmarks import flat, photo_peers, records, table, table_peers, weather
from benchmarks.processes import forking_with
from benchmarks.workloads import photos, speech
from benchmarks.workloads.base import Variable, Workload
from benchmarks.workloads.blocks import MappedBytes
from benchmarks.workloads.sequences import Sequences
from benchmarks.workloads.tokens import MappedTokens
from tests.devices import sharding_for

Way = Callable[["Job", Path, Path], Iterator[Iterable | None]]  # also takes an empty folder
_EXAMPLES_IMPORTS = ("jaxbatch.sources.tf_examples", "jaxbatch.formats.records.examples.opening")


class Job(NamedTuple):
    """A workload.

    Attributes:
        source: Takes the folder, a tenth of its bytes, and an empty folder.
        transform: Gives the arrays that the peers give.
        checksums: Turns those into a number for each row.
        least: How many times as fast as the best peer jaxbatch should be, first and later.
        imports: The libraries that jaxbatch would import on first use.
    """

    write: Callable[[Path, float], None]
    source: Callable[[Path, int, Path], jb.Source]
    batch: int | jb.Budget
    transform: Callable[[jb.Batch], tuple]
    checksums: Callable[..., np.ndarray]
    peers: Mapping[str, Way]
    least: tuple[float | None, float | None]
    imports: tuple[str, ...] = ()
    options: Mapping[str, Any] = {}


def ours(job: Job, folder: Path, scratch: Path) -> Iterator[Iterable | None]:
    """jaxbatch's own way."""
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    for module in job.imports:
        __import__(module)
    yield None
    source = job.source(folder, size // 10, scratch)

    def transform(batch: jb.Batch) -> tuple:
        return *job.transform(batch), batch.valid

    options = {"transform": transform, "sharding": sharding_for(1), **job.options}
    with jb.Loader(source, job.batch, **options) as loader:
        batches = loader.stream(0)
        while True:
            yield (next(batches) for _ in range(len(loader)))


def _fields(*names: str) -> Callable[[jb.Batch], tuple]:
    return lambda batch: tuple(batch[name] for name in names)


def _cut(batches: Iterable, count: int) -> Iterator[Iterable]:
    """Cuts an endless stream into epochs."""
    batches = iter(batches)
    while True:
        yield itertools.islice(batches, count)


def _pytorch(way: Callable[..., Iterator], workers: Iterable[int]) -> dict[str, Way]:
    return {f"PyTorch: {count} workers": functools.partial(way, count) for count in workers}


def _data_loader(workers: int, module: str) -> Callable[..., Iterable]:
    """Returns `DataLoader`, with workers that have imported what they need."""
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    context = forking_with("torch", module) if workers else None
    return functools.partial(DataLoader, num_workers=workers, multiprocessing_context=context)


def _over_maps(kind: type[Workload], workers: int, job: Job, folder: Path, _: Path) -> Iterator:
    """Fetches row by row. It is handed jaxbatch's widths, and batches rows of one width."""
    loader = _data_loader(workers, kind.__module__)
    widths = [kind.widths_in(folder)] if issubclass(kind, Variable) else []
    yield None
    data, rng = kind(folder, *widths), np.random.default_rng(0)
    sampler = (rows.tolist() for _ in itertools.count() for rows in data.batches(rng))
    batches = loader(data, batch_sampler=sampler, collate_fn=data.collate)
    yield from _cut(itertools.starmap(data.finish, batches), -(-len(data) // data.batch))


def _mapped_job(kind: type[Workload], least: float) -> Job:
    def source(folder: Path, size: int, scratch: Path) -> jb.Source:
        return kind.source(folder, cache_bytes=size, cache_dir=scratch)

    peers = _pytorch(functools.partial(_over_maps, kind), (0, 1, 2))
    return Job(kind.write, source, kind.batch, kind.transform, kind.checksums, peers, (None, least))


def _torchvision(workers: int, job: Job, folder: Path, _: Path) -> Iterator:
    photo_peers.import_torchvision()
    count = sum(1 for _ in folder.glob("*/*")) // photos.BATCH
    yield None
    batches = photo_peers.torchvision_batches(folder, workers)
    yield from _cut((jax.device_put(batch[:2]) for batch in batches), count)


def _photos_job(keeps: bool, least: tuple[float | None, float]) -> Job:
    """Crops are random, so a picture counts by its label and size. `photos.py` checks pixels."""

    def source(folder: Path, size: int, scratch: Path) -> jb.Source:
        kept = {"cache_dir": scratch} if keeps else {}
        return jb.Images(folder, photos.SIZE, crop="random", cache_bytes=size, **kept)

    return Job(
        photos.write,
        source,
        photos.BATCH,
        _fields("image", "label"),
        lambda pixels, labels: (labels + 1) * pixels[0].size,
        _pytorch(_torchvision, photo_peers.WORKERS),
        least,
        ("cv2", "simplejpeg", "PIL.Image", "jaxbatch.sources.images"),
    )


def _soundfile(workers: int, job: Job, folder: Path, scratch: Path) -> Iterator:
    """Is handed the very batches that jaxbatch plans, but reads the headers that they need."""
    loader = _data_loader(workers, speech.__name__)
    ours = jb.Loader(job.source(folder, 0, scratch), job.batch)
    plan = [(batch.index.tolist(), batch["audio"].shape[1]) for batch in ours]
    yield None
    clips = speech.PaddedClips(list(speech.index(folder)))
    batches = loader(clips, None, sampler=itertools.cycle(plan))
    arrays = ([tensor.numpy() for tensor in batch] for batch in batches)
    yield from _cut((jax.device_put([*own, own[1] > 0]) for own in arrays), len(plan))


def _hugging_face(workers: int, job: Job, folder: Path, scratch: Path) -> Iterator:
    import datasets  # noqa: F401

    loader = _data_loader(workers, table_peers.__name__)
    yield None
    data, rng = table_peers.converted(folder / "0.parquet", scratch), np.random.default_rng(0)
    if not workers:
        for seed in itertools.count():
            epoch = data.shuffle(seed, keep_in_memory=True).with_format("arrow")
            yield map(jax.device_put, map(table_peers.pad_arrow, epoch.iter(job.batch)))
    cuts = range(job.batch, len(data), job.batch)
    parts = (np.split(rng.permutation(len(data)), cuts) for _ in itertools.count())
    sampler = (rows.tolist() for epoch in parts for rows in epoch)
    batches = loader(table_peers.ArrowBatches(data), None, sampler=sampler, collate_fn=tuple)
    yield from _cut(map(jax.device_put, batches), len(cuts) + 1)


def _tf_data(readers: int, job: Job, folder: Path, _: Path) -> Iterator:
    import tensorflow  # noqa: F401

    yield None
    data = records.tf_data(folder, readers)
    while True:
        yield map(jax.device_put, data.as_numpy_iterator())


def _grain(parser: str, processes: int, job: Job, folder: Path, _: Path) -> Iterator:
    import grain  # noqa: F401

    __import__(parser)
    yield None
    batches, count = records.grain_batches(folder, parser, processes)
    yield from _cut(map(jax.device_put, batches), count)


def _records_job(form: str, peers: Mapping[str, Way], least: tuple[float | None, float]) -> Job:
    return Job(
        functools.partial(records.write_table, form),
        lambda folder, size, scratch: jb.TFExamples(folder, cache_bytes=size, cache_dir=scratch),
        table.BATCH,
        _fields("input_ids", "length", "label"),
        _weighted,
        peers,
        least,
        (*_EXAMPLES_IMPORTS, "array_record.python.array_record_module"),
        {"buckets": [table.WIDTH]},
    )


def _tfds_photos_job() -> Job:
    """The same photos lie in the folder twice, so a twentieth of it is a tenth of them."""
    plain = _photos_job(keeps=False, least=(0.9, 0.9))

    def source(folder: Path, size: int, scratch: Path) -> jb.Source:
        examples = jb.TFExamples(folder / "tfds", cache_bytes=0, cache_dir=scratch)
        return jb.Images(examples, photos.SIZE, crop="random", cache_bytes=size // 2)

    def from_files(job: Job, folder: Path, scratch: Path) -> Iterator:
        return ours(plain, folder / "files", scratch)

    peers, imports = {"jaxbatch on a folder": from_files}, plain.imports + _EXAMPLES_IMPORTS
    return plain._replace(write=records.write_photos, source=source, peers=peers, imports=imports)


def _memory_map(job: Job, folder: Path, _: Path) -> Iterator:
    yield None
    tokens, rng = np.memmap(folder / "train.bin", np.uint16, "r"), np.random.default_rng(0)
    tokens, rows = np.asarray(tokens), len(tokens) // flat.LENGTH
    while True:
        starts = np.split(rng.permutation(rows) * flat.LENGTH, range(job.batch, rows, job.batch))
        yield (flat.from_map(tokens, own.tolist()) for own in starts)


def _weighted(*arrays: np.ndarray) -> np.ndarray:
    """Returns a number for each row, which zeros after its values do not change."""
    rows = [array.reshape(len(array), -1).astype(np.int64) for array in arrays]
    return sum((at + 1) * (own @ np.arange(1, own.shape[1] + 1)) for at, own in enumerate(rows))


JOBS = {
    "photos": _photos_job(keeps=False, least=(1.2, 1.3)),
    "kept photos": _photos_job(keeps=True, least=(None, 2.5)),
    "speech": Job(
        speech.write,
        lambda folder, size, _: jb.Audio(folder, speech.RATE, cache_bytes=size),
        jb.Budget(speech.BUDGET, multiple_of=1),
        _fields("audio", "length", "label"),
        lambda audio, *others: _weighted(audio * 2**15, *others),
        _pytorch(_soundfile, photo_peers.WORKERS),
        (None, None),
        ("soundfile", "soxr", "miniaudio", "jaxbatch.sources.audio"),
    ),
    "table": Job(
        lambda folder, scale: table.write_table(folder / "0.parquet", table.ROWS * scale),
        lambda folder, size, scratch: jb.Table(folder, cache_bytes=size, cache_dir=scratch),
        table.BATCH,
        _fields("input_ids", "length", "label"),
        _weighted,
        {
            f"Hugging Face: Arrow, {count} workers": functools.partial(_hugging_face, count)
            for count in (0, 2)
        },
        (None, 2),
        ("pyarrow.compute", "pyarrow.parquet", "jaxbatch.sources.table"),
        {"buckets": [table.WIDTH]},
    ),
    "tfrecord": _records_job(
        "tfrecord",
        {f"tf.data: {n} readers": functools.partial(_tf_data, n) for n in (1, 2, records.SHARDS)},
        (0.7, 1.5),
    ),
    "arrayrecord": _records_job(
        "array_record",
        {
            f"Grain: {parser}, {count} processes": functools.partial(_grain, parser, count)
            for parser in ("google.protobuf", "tensorflow")
            for count in (0, 2)
        },
        (5, 5),
    ),
    "TFDS photos": _tfds_photos_job(),
    "weather": Job(
        weather.write,
        weather.source,
        weather.BATCH,
        weather.transform,
        weather.checksums,
        {f"xarray in {n}": way for n, way in _pytorch(weather.xarray_epochs, (0, 1, 2)).items()},
        (2, 2),
        ("xarray", "zarr", "jaxbatch.sources.windows", "jaxbatch.formats.arrays.zarr_store"),
    ),
    "flat": Job(
        lambda folder, scale: flat.write(folder / "train.bin", scale),
        lambda folder, size, _: jb.TokenFile(folder, flat.LENGTH, dtype="uint16", cache_bytes=size),
        flat.BATCH,
        flat.inputs_and_labels,
        _weighted,
        {"NumPy: a memory map, opened once": _memory_map},
        (None, 2.5),
    ),
    "tokens": _mapped_job(MappedTokens, 2),
    "sequences": _mapped_job(Sequences, 1),
    "bytes": _mapped_job(MappedBytes, 2),
}
