"""Races masks and the device's augmentations against torchvision, and times views and filters."""

import functools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
from PIL import Image, ImageFilter

import jaxbatch as jb
from benchmarks import augmentation_peers as peers
from benchmarks.photo_peers import Epochs
from benchmarks.photos import crops_of, epochs_in_turns, seconds_of
from benchmarks.timing import Missing, Race, Result, Settings, Target, compilations
from benchmarks.workloads import photos
from benchmarks.workloads.photos import BATCH, SIZE
from tests.devices import sharding_for

PAST, HELD, OURS = "jaxbatch, past the cache", "jaxbatch, from memory", "jaxbatch"
_ROUNDS, _IN_MEMORY = 5, 128


def run(settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "photos")
        photos.write(folder, settings.scale)
        yield from views_and_filters(folder, settings)
        try:
            yield from segmentation(folder, Path(temporary, "masks"), settings)
            yield from on_the_device(folder, settings)
        except ImportError as error:
            yield Missing("torchvision on augmentation", f'{error}. Try pip install ".[bench]".')


def views_and_filters(folder: Path, settings: Settings) -> Iterator[Result]:
    ways = {
        "one view": {"crop": "random"},
        "two views": {"crop": "random", "views": 2},
        "one view, bicubic": {"crop": "random", "filter": "bicubic"},
        "resize=256, bicubic": {"resize": 256, "filter": "bicubic"},
    }
    images = functools.partial(jb.Images, folder, SIZE, cache_bytes=_tenth(folder))
    loaders = {name: _loader(images(**own)) for name, own in ways.items()}
    race = _race("Views and filters, past the cache", loaders, (), settings)
    yield race
    yield Target("two views: time, against one", race.ratio("two views"), "x", most=1.3)


def segmentation(folder: Path, masks: Path, settings: Settings) -> Iterator[Result]:
    def source(**cache: int) -> jb.Images:
        return jb.Images(folder, SIZE, crop="random", masks={"mask": masks / "{stem}.png"}, **cache)

    names = jb.Files(folder).names
    pairs = [(str(folder / name), str((masks / name).with_suffix(".png"))) for name in names]
    data = peers.Segmented(pairs)
    for pair in pairs:
        _write_mask(*pair)
    _check(source(cache_bytes=0), data)
    ours = {PAST: source(cache_bytes=_tenth(folder) + _tenth(masks)), HELD: source()}
    loaders = {name: _loader(own) for name, own in ours.items()}
    race = _race("Photos with masks", loaders, peers.segmentation_ways(data), settings)
    yield race
    best = min(own.median for name, own in race.timings.items() if name not in ours)
    for name, least in {PAST: 1.3, HELD: 4}.items():
        title = f"segmentation: {name.removeprefix('jaxbatch, ')}, against the best peer"
        yield Target(title, best / race.timings[name].median, "x", least)


def on_the_device(folder: Path, settings: Settings) -> Iterator[Result]:
    def transform(batch: jb.Batch) -> jax.Array:
        images = jb.rand_augment(batch.rngs, jb.flip(batch.rngs, batch["image"]))
        return jb.normalize(images, peers.MEAN, peers.STD, scale=255)

    source = jb.Images(folder, SIZE, cache_bytes=0)
    pixels = source.read(np.linspace(0, len(source) - 1, _IN_MEMORY).astype(int))["image"]
    rows = {"image": pixels[np.arange(len(source)) % _IN_MEMORY]}
    with compilations() as seen:
        jax.block_until_ready((loader := _loader(rows, transform=transform))[0])
    ways = peers.augmentation_ways(pixels, len(source))
    race = _race("Flip, RandAugment and normalising", {OURS: loader}, ways, settings)
    yield race
    best = min(race.ratio(name) for name in race.timings if name != OURS)
    yield Target("flip, RandAugment and normalising: against the best peer", best, "x", least=1)
    yield Target("flip, RandAugment and normalising: compiling", seen["seconds"], " s", most=5)


def _loader(source: object, **options: object) -> jb.Loader:
    return jb.Loader(source, BATCH, sharding=sharding_for(1), **options)


def _race(
    title: str, ours: dict[str, jb.Loader], others: Iterable[tuple[str, Epochs]], settings: Settings
) -> Race:
    """Times later epochs. The first loader is the subject."""
    contenders = {name: functools.partial(iter, loader) for name, loader in ours.items()}
    contenders |= {name: lambda own=own: map(jax.device_put, own()) for name, own in others}
    for epochs in contenders.values():
        seconds_of(epochs())
    subject, loader = next(iter(ours.items()))
    timings = epochs_in_turns(contenders, len(loader), settings, _ROUNDS)
    return Race(f"{title}, batch {BATCH}", subject, timings)


def _tenth(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*/*")) // 10


def _write_mask(photo: str, path: str) -> None:
    """Saves a palette PNG of a few kB, as Pascal VOC has, with the photo's regions of colour."""
    with Image.open(photo) as image:
        small = image.reduce(8).filter(ImageFilter.GaussianBlur(3))
        regions = small.quantize(5, dither=Image.Dither.NONE)
        mask = small.resize(image.size).quantize(palette=regions, dither=Image.Dither.NONE)
    mask.putpalette(bytes(range(256)) * 3)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    mask.save(path)


def _check(source: jb.Images, data: peers.Segmented) -> None:
    """Has torchvision cut the boxes that `source.read` uses."""
    from torchvision.transforms.v2.functional import resized_crop

    for row, (left, top, right, bottom) in enumerate(crops_of(source).boxes[:16].tolist()):
        box, ours = (top, left, bottom - top, right - left), source[row]
        image, mask = (resized_crop(own, *box, [SIZE] * 2).numpy() for own in data.decoded(row))
        off = np.abs(image.transpose(1, 2, 0).astype(int) - ours["image"]).mean()
        if off > 2 or np.mean(mask[0] != ours["mask"]) > 0.03:
            raise RuntimeError("segmentation: torchvision and jaxbatch give different results.")
