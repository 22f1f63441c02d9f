"""Batches of 256 from a shard of 100,000 sequences, as the four masked-LM arrays.

The peers hold the shard's arrays in memory, as the legacy reader does.
"""

import functools

import h5py
import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxbatch as jb
from benchmarks.workloads.base import Variable, lognormal_lengths

NAMES = ("input_ids", "attention_mask", "token_type_ids", "labels")


def token_lengths(count: float) -> np.ndarray:
    return lognormal_lengths(count, 4.7, 0.6, 512)


class Tokens(Variable):
    name, batch, outputs = "tokens", 256, 4
    over_libraries, over_hand = 6, 1.3

    def __init__(self, folder, widths=None):
        super().__init__(folder, widths)
        with h5py.File(folder / "tokens.h5") as file:
            names = "sequences", "masked_lm_positions", "masked_lm_label_ids"
            self.ids, self.positions, self.labels = (self.held(file[name]) for name in names)
            self.firsts = file["segment_a_lengths"][()]
            spans = file["sequence_offsets"][()].astype(np.intp)
            targets = file["masked_lm_offsets"][()].astype(np.intp)
        self.index = np.column_stack([spans, targets, self.firsts]).tolist()
        self.set_lengths(spans[:, 1] - spans[:, 0])
        self.starts, self.counts = spans[:, 0], np.diff(targets)[:, 0]

    @staticmethod
    def held(dataset):
        return dataset[()].astype(np.intp if "positions" in dataset.name else dataset.dtype)

    @functools.cached_property
    def dense(self):
        """The expert lays the labels out beside the ids once, and can then copy whole windows."""
        dense = np.zeros((2, len(self.ids) + 512), np.uint16)
        dense[0, : len(self.ids)] = self.ids
        dense[1, self.starts.repeat(self.counts) + self.positions] = self.labels + 1
        return dense

    @functools.cached_property
    def windows(self):
        return {w: list(sliding_window_view(self.dense, w, axis=1)) for w in self.widths}

    @staticmethod
    def write(folder, scale):
        rng = np.random.default_rng(0)
        with jb.ShardWriter(folder / "tokens.h5") as writer:
            for length in token_lengths(100_000 * scale).tolist():
                ids = rng.integers(1000, 30_000, length)
                positions = np.flatnonzero(rng.random(length) < 0.15)
                labels, ids[positions] = ids[positions], 103
                targets = {"masked_lm_positions": positions, "masked_lm_label_ids": labels}
                writer.add(ids, segment_a_length=length // 3, **targets)

    @staticmethod
    def source(folder, **cache):
        return jb.TokenShards(folder / "tokens.h5", **cache)

    @staticmethod
    def transform(batch):
        inputs = jb.mlm_inputs(batch)
        return tuple(inputs[name] for name in NAMES)

    def __getitem__(self, row):
        start, stop, first, last, segment = self.index[row]
        return self.ids[start:stop], segment, self.positions[first:last], self.labels[first:last]

    def collate(self, records):
        lengths = np.array([len(record[0]) for record in records], np.int32)
        ids, targets = np.zeros((2, len(records), self.width(lengths.max())), np.uint16)
        for row, labelled, (tokens, _, positions, labels) in zip(
            ids, targets, records, strict=True
        ):
            row[: len(tokens)] = tokens
            labelled[positions] = labels + 1
        return lengths, np.array([record[1] for record in records], np.int32), ids, targets

    @staticmethod
    @jax.jit
    def finish(lengths, firsts, ids, targets):
        mask = jb.length_mask(lengths, ids.shape[1])
        types = mask & ~jb.length_mask(firsts, ids.shape[1])
        labels = jnp.where(mask & (targets > 0), targets.astype(jnp.int32) - 1, -100)
        return jnp.where(mask, ids.astype(jnp.int32), 0), mask, types.astype(jnp.int32), labels

    def gather(self, rows):
        lengths, starts = self.lengths[rows], self.starts[rows]
        ids, targets = self.windows[self.width(lengths.max())]
        return lengths, self.firsts[rows], ids[starts], targets[starts]

    def tf_data(self, tf):
        ids, targets = (tf.constant(values.astype(np.int32)) for values in self.dense)
        rows = tf.data.Dataset.from_tensor_slices(
            (self.lengths, self.firsts.astype(np.int32), self.starts.astype(np.int32))
        )
        return self.bucketed(rows.map(lambda n, a, s: (n, a, ids[s : s + n], targets[s : s + n])))

    @staticmethod
    def checksums(ids, mask, types, labels):
        cells = ids + 3 * mask + 7 * types + 11 * (labels.astype(np.int64) + 100)
        return cells @ np.arange(1, ids.shape[1] + 1)


class MappedTokens(Tokens):
    """Maps the shard's arrays, in place of holding them."""

    @staticmethod
    def held(dataset):
        place = dataset.id.get_offset(), dataset.shape
        return np.asarray(np.memmap(dataset.file.filename, dataset.dtype, "r", *place))
