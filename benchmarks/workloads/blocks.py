"""Shuffled batches of 256 blocks from 512 files, as `8bits_11` in float32, with labels."""

import bisect

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.workloads.base import Fixed


class Bytes(Fixed):
    name, batch = "bytes", 256
    over_libraries, over_hand = 6, 1.3

    def __init__(self, folder):
        super().__init__(folder)
        blocks, labels = [], []
        for path in folder.iterdir():
            content = path.read_bytes()
            blocks.append(np.frombuffer(content + bytes(-len(content) % 512), np.uint8))
            labels += [int(path.suffix[-1])] * (len(blocks[-1]) // 512)
        self.x, self.labels = np.concatenate(blocks).reshape(-1, 512), np.int32(labels)
        self.rows = len(labels)

    @staticmethod
    def write(folder, scale):
        rng = np.random.default_rng(0)
        for number in range(max(round(512 * scale), 8)):
            content = rng.bytes(rng.integers(20_000, 500_000))
            (folder / f"{number}.class{number % 8}").write_bytes(content)

    source = staticmethod(jb.FileBlocks)

    @staticmethod
    def transform(batch):
        return Bytes.finish(batch["block"], batch["label"])

    @staticmethod
    @jax.jit
    def finish(blocks, labels):
        return jb.encode(blocks, "8bits_11"), labels

    @staticmethod
    def checksums(x, labels):
        weights = np.random.default_rng(0).integers(4096, size=512 * 8).astype(np.float32)
        return np.einsum("ij,j->i", x.reshape(len(x), -1), weights).astype(np.int64) * 8 + labels


class MappedBytes(Bytes):
    """Maps the files, in place of holding them."""

    def __init__(self, folder):
        Fixed.__init__(self, folder)
        paths = sorted(folder.iterdir())
        self.maps = [
            (np.asarray(np.memmap(p, np.uint8, "r")), np.int32(p.suffix[-1])) for p in paths
        ]
        counts = [-(-len(data) // 512) for data, _ in self.maps]
        *self.firsts, self.rows = np.cumsum([0, *counts]).tolist()

    def __getitem__(self, row):
        file = bisect.bisect(self.firsts, row) - 1
        (data, label), start = self.maps[file], (row - self.firsts[file]) * 512
        block = data[start : start + 512]
        return block if len(block) == 512 else np.pad(block, (0, 512 - len(block))), label
