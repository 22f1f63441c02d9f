"""Writes examples with `protobuf`, and files of them, with no TensorFlow."""

import functools
import gzip
import io
import json
import struct

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

KINDS = ("bytes_list", "float_list", "int64_list")


@functools.cache
def example_type(packed=True):
    """Returns the class of `tf.train.Example`, as TensorFlow's `example.proto` defines it."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    field = descriptor_pb2.FieldDescriptorProto

    def add(message, name, number, kind, repeated=False, **more):
        kind = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
        label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
        message.field.add(name=name, number=number, label=label, **kind, **more)

    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    types = field.TYPE_BYTES, field.TYPE_FLOAT, field.TYPE_INT64
    for number, (name, kind) in enumerate(zip(KINDS, types, strict=True), 1):
        options = {"packed": packed} if number > 1 else {}
        add(file.message_type.add(name=name.title()), "value", 1, kind, True, options=options)
        add(feature, name, number, f".{name.title()}", oneof_index=0)
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    add(entry, "key", 1, field.TYPE_STRING)
    add(entry, "value", 2, ".Feature")
    add(features, "feature", 1, ".Features.FeatureEntry", True)
    add(file.message_type.add(name="Example"), "features", 1, ".Features")
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def serialized(row, packed=True):
    """Takes a list of bytes, floats or integers for each feature. An empty one has integers."""
    example = example_type(packed)()
    for name, values in row.items():
        values = values.tolist() if isinstance(values, np.ndarray) else values
        kind = KINDS[[bytes, float, int].index(type(values[0]) if values else int)]
        own = getattr(example.features.feature[name], kind)
        own.SetInParent()
        own.value.extend(values)
    return example.SerializeToString(deterministic=True)


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(record):
    length = struct.pack("<Q", len(record))
    return length + checksum(length) + record + checksum(record)


def write_tfrecord(path, records):
    data = b"".join(map(framed, records))
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


def write_array_record(path, records, group=1):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), f"group_size:{group}")
    for record in records:
        writer.write(record)
    writer.close()
    return path


def write_tfds(folder, splits, classes, form="tfrecord"):
    """Lays out pictures and labels as TFDS does. A split is a list of shards of `(file, label)`."""
    folder.mkdir(parents=True, exist_ok=True)
    write = write_tfrecord if form == "tfrecord" else write_array_record
    for split, shards in splits.items():
        for number, shard in enumerate(shards):
            rows = (serialized({"image": [data], "label": [label]}) for data, label in shard)
            write(folder / f"pets-{split}.{form}-{number:05}-of-{len(shards):05}", rows)
    lengths = [{"name": n, "shardLengths": [str(len(s)) for s in own]} for n, own in splits.items()]
    info = {"name": "pets", "fileFormat": form, "splits": lengths}
    features = {"image": {"image": {}}, "label": {"classLabel": {"numClasses": str(len(classes))}}}
    described = {"pythonClassName": "FeaturesDict", "featuresDict": {"features": features}}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_text(json.dumps(described))
    (folder / "label.labels.txt").write_text("\n".join(classes) + "\n")
    return folder


def write_pets(folder, form="tfrecord"):
    """Writes a TFDS folder of 40 synthetic pictures: cats are red, and dogs are blue."""
    from PIL import Image

    rng, rows = np.random.default_rng(0), []
    for label in [0, 1] * 20:
        pixels = rng.integers([[256, 128, 128], [128, 128, 256]][label], size=(24, 32, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
        rows.append((file.getvalue(), label))
    splits = {"train": [rows[:16], rows[16:32]], "test": [rows[32:]]}
    return write_tfds(folder, splits, ["cat", "dog"], form)
