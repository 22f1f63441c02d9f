"""Batches of 32 from 1,024 skeleton sequences, padded, with a mask. The peers map the files."""

import resource

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.workloads.base import Variable, aligned, lognormal_lengths

_mask = jax.jit(jb.length_mask, static_argnums=1)


def sequence_lengths(count: float) -> np.ndarray:
    return lognormal_lengths(count, 5.3, 0.7, 1500)


class Sequences(Variable):
    name, batch, outputs = "sequences", 32, 2
    over_libraries, over_hand = 2.5, 1.1

    def __init__(self, folder, widths=None):
        super().__init__(folder, widths)
        self.paths = sorted(map(str, folder.iterdir()))
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each map holds a descriptor
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * len(self.paths)), hard))
        self.maps = [np.asarray(np.load(path, mmap_mode="r")) for path in self.paths]
        self.set_lengths([array.shape[1] for array in self.maps])

    @staticmethod
    def write(folder, scale):
        rng = np.random.default_rng(0)
        for number, length in enumerate(sequence_lengths(1024 * scale)):
            np.save(folder / f"{number:06}.npy", rng.random((3, length, 25, 1), np.float32))

    @staticmethod
    def source(folder, **cache):
        return jb.NpyFolder(folder, axis=1, **cache)

    @staticmethod
    def transform(batch):
        return batch["features"], batch.mask

    def __getitem__(self, row):
        return self.maps[row]

    def collate(self, records, width=None):
        lengths = np.array([array.shape[1] for array in records], np.int32)
        batch = aligned((len(records), 3, width or self.width(lengths.max()), 25, 1), np.float32)
        batch[:, :, lengths.min() :] = 0
        for row, array in zip(batch, records, strict=True):
            row[:, : array.shape[1]] = array
        return lengths, batch

    @staticmethod
    def finish(lengths, features):
        """Keeps the features out of `jit`, which would copy them."""
        return jax.device_put(features), _mask(lengths, features.shape[2])

    def gather(self, rows):
        return self.collate([self.maps[row] for row in rows.tolist()])

    def load_and_pad(self, rng):
        """Yields an epoch the usual way. It runs no jitted code, which would compile each time."""
        order = rng.permutation(self.rows)
        for at in range(0, self.rows, self.batch):
            arrays = [np.load(self.paths[row]) for row in order[at : at + self.batch]]
            lengths, batch = self.collate(arrays, max(array.shape[1] for array in arrays))
            yield jax.device_put((batch, np.arange(batch.shape[2]) < lengths[:, None]))

    def tf_data(self, tf):
        shapes = tf.TensorSpec((), tf.int32), tf.TensorSpec((3, None, 25, 1), tf.float32)
        pairs = list(zip(self.lengths, self.maps, strict=True))
        return self.bucketed(tf.data.Dataset.from_generator(lambda: pairs, output_signature=shapes))

    @staticmethod
    def checksums(features, mask):
        bits = features.view(np.int32).sum(axis=(1, 3, 4), dtype=np.int64) + mask
        return bits @ np.arange(1, mask.shape[1] + 1)
