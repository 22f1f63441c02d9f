"""Reads what a folder that TensorFlow Datasets prepared says of its splits and features."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.ragged import Shape
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.records.examples.features import Feature
from jaxbatch.formats.records.examples.naming import TFDS_INFO
from jaxbatch.formats.records.examples.parsing import Kind
from jaxbatch.formats.records.examples.record_files import ArrayRecordFile, RecordFile, TFRecordFile
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile

_FORMATS = {"tfrecord": TFRecordFile, "array_record": ArrayRecordFile}
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_OBJECT = np.dtype(object)
_AS_PLAIN = "To read its records as they are stored, name the shards by a pattern."


class Described(NamedTuple):
    """A feature, or why it cannot be read.

    Attributes:
        classes: For a class label, the file that may have its names, and how many it has.
        rate: For sound that is stored as samples, those of a second.
        is_optional: Whether it has numbers of a fixed size that TFDS lets a record lack.
    """

    feature: Feature | str
    classes: tuple[str, int] | None = None
    rate: int = 0
    is_optional: bool = False


class TfdsFolder:
    """One version of one data set.

    Args:
        files: All the files at a path, of which one is a `dataset_info.json`.

    Attributes:
        splits: The records in each shard of each split.
        features: By name, in which the names of nested ones are joined with `/`.
    """

    def __init__(self, files: Sequence[StoredFile]) -> None:
        self._files = {file.path.replace("\\", "/"): file for file in files}
        folders = [
            posixpath.dirname(path) for path in self._files if path.endswith(f"/{TFDS_INFO}")
        ]
        if len(folders) > 1:
            raise DataError(f"There are several data sets: {arguments.listed(folders)}. Name one.")
        self.path = folders[0]
        if f"{self.path}/features.json" not in self._files:
            raise DataError(
                f"{self.path!r} has no features.json, as a folder of TFDS has. For Hugging Face's, "
                f"use jb.Table. {_AS_PLAIN}"
            )
        try:
            self._info, features = (
                json.loads(self._file(n).read()) for n in (TFDS_INFO, "features.json")
            )
            self._splits = {split["name"]: split for split in self._info["splits"]}
            self.splits = {
                name: [arguments.integer("A length", int(n), 0, MAX_SIZE) for n in lengths]
                for name, split in self._splits.items()
                if (lengths := split.get("shardLengths"))
            }
            if "pythonClassName" not in features:
                raise ValueError("features.json is from before TFDS 4.5")
            self.features = dict(sorted(_leaves(features, "", "", ()), key=lambda pair: pair[0]))
        except SourceError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DataError(
                f"The JSON files in {self.path!r} cannot be read ({error!r}). {_AS_PLAIN}"
            ) from error

    def shards(self, split: str, cache: Cache) -> list[RecordFile]:
        """Returns the files of a split."""
        form, count = self._info.get("fileFormat") or "tfrecord", len(self.splits[split])
        if form not in _FORMATS:
            raise DataError(
                f"{self.path!r} is stored as {form!r}. Only {arguments.listed(_FORMATS)} can be "
                "read: convert it with `tfds convert_format`."
            )
        template, digits = self._splits[split].get("filepathTemplate"), max(len(str(count)), 5)

        def name_of(number: int) -> str:
            index, total = f"{number:0{digits}}", f"{count:0{digits}}"
            parts = {"DATASET": self._info.get("name"), "SPLIT": split, "FILEFORMAT": form}
            parts |= {"SHARD_INDEX": index, "NUM_SHARDS": total}
            parts["SHARD_X_OF_Y"] = f"{index}-of-{total}"
            return re.sub(r"\{(\w+)\}", lambda m: parts.get(m[1]) or m[0], template or _TEMPLATE)

        return [_FORMATS[form](self._file(name_of(number)), cache) for number in range(count)]

    def class_names(self, feature: str) -> tuple[str, ...] | None:
        """Returns the names of a class label, which are its numbers if it was given none."""
        if (classes := self.features[feature].classes) is None:
            return None
        name, count = classes
        if not self.has_names(feature):
            return tuple(map(str, range(count))) or None
        lines = self._file(name).read().decode("utf-8-sig", "replace").split("\n")
        names = tuple(filter(None, map(str.strip, lines)))
        if len(names) != count:
            raise DataError(
                f"{self._file(name).path!r} has {len(names):,} names, but features.json gives "
                f"{feature!r} {count:,} classes. Copy the data set again."
            )
        return names

    def has_names(self, feature: str) -> bool:
        """Whether a class label was given names."""
        classes = self.features[feature].classes
        return classes is not None and f"{self.path}/{classes[0]}" in self._files

    def _file(self, name: str) -> StoredFile:
        if (file := self._files.get(f"{self.path}/{name}")) is None:
            raise DataError(f"{self.path!r} lacks {name!r}. Copy the data set again. {_AS_PLAIN}")
        return file


def _leaves(
    node: Mapping[str, Any], name: str, stem: str, outer: Shape
) -> Iterator[tuple[str, Described]]:
    """Yields the features inside one. `stem` names its files, and `outer` has its sequences."""
    if "featuresDict" in node:
        for key, inner in node["featuresDict"].get("features", {}).items():
            own_stem = f"{stem}-" * bool(stem) + key.replace("/", ".")
            yield from _leaves(inner, f"{name}/" * bool(name) + key, own_stem, outer)
    elif "sequence" in node:
        length = int(node["sequence"].get("length", 0))
        shape = (*outer, length if length > 0 else None)
        yield from _leaves(node["sequence"]["feature"], name, stem, shape)
    elif "translation" in node:
        is_list = bool(node["translation"].get("variableLanguagesPerExample"))
        for key in ("language", "translation") if is_list else node["translation"]["languages"]:
            inner = f"{name}/" * bool(name) + key
            yield from _leaves({"text": {}}, inner, stem, (*outer, *[None] * is_list))
    else:
        count = int(node["classLabel"].get("numClasses", 0)) if "classLabel" in node else None
        classes = None if count is None else (f"{stem}.labels.txt", count)
        audio, is_optional = node.get("audio", {}), bool(node.get("tensor", {}).get("optional"))
        rate = 0 if audio.get("lazyDecode") else int(audio.get("sampleRate", 0))
        feature = _feature(node, name, outer)
        if isinstance(feature, str) or feature.is_optional:
            is_optional = False
        yield name, Described(feature, classes, rate, is_optional)


def _feature(node: Mapping[str, Any], name: str, outer: Shape) -> Feature | str:
    tensor = node.get("tensor") or node.get("audio") or node.get("boundingBox") or {}
    shape = tuple(
        None if int(n) < 0 else int(n) for n in tensor.get("shape", {}).get("dimensions", ())
    )
    encoding = str(tensor.get("encoding") or "none").lower()
    if node.get("image", {}).get("dtype", "uint8") not in ("uint8", "uint16"):
        return f"is a picture of {node['image']['dtype']}"  # whose bytes TFDS disguises as RGBA
    if "image" in node or tensor.get("lazyDecode"):
        feature = Feature(name, Kind.BYTES, _OBJECT, outer)
    elif "video" in node:
        feature = Feature(name, Kind.BYTES, _OBJECT, (*outer, None))
    elif "text" in node or tensor.get("dtype") in ("string", "str", "object"):
        feature = Feature(name, Kind.BYTES, _OBJECT, outer + shape, "text" * ("text" in node))
    elif "classLabel" in node:
        feature = Feature(name, Kind.INTEGERS, np.dtype(np.int32), outer)
    elif not tensor or encoding not in ("none", "bytes", "zlib"):
        return f"is a {node['pythonClassName'].rpartition('.')[2]}"
    elif encoding != "none":
        feature = Feature(name, Kind.BYTES, np.dtype(tensor["dtype"]), outer + shape, encoding)
    elif (dtype := np.dtype(tensor["dtype"])).kind in "biu":
        feature = Feature(name, Kind.INTEGERS, dtype, outer + shape)
    else:  # An example has no wider floats.
        dtype = np.dtype(np.float32) if dtype.itemsize > 4 else dtype
        feature = Feature(name, Kind.FLOATS, dtype, outer + shape)
    if len(outer) > 1:
        return "is a sequence of sequences"
    if None in feature.shape[1:] or (feature.dtype.hasobject and len(feature.shape) > 1):
        return f"has the shape {feature.shape}"
    # These have an empty value of their own, and the folder does not say which text is optional.
    return feature._replace(is_optional=feature.dtype.hasobject or None in feature.shape)
