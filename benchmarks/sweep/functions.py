"""A case for each device function. It and its peer are transforms of the same loader.

An epoch has 6 batches, so that the large input gives the function batches 100 times as large.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks.sweep.sources import Case, Mapped, torch_loop
from jaxbatch.ops.spectrograms import _bands

STEPS, SMALL_BATCH, WIDTH, CLASSES = 6, 3, 320, 17
MEAN, STD = np.float32([0.5, 0.4, 0.3]), np.float32([0.2, 0.25, 0.3])
KERNEL = np.linspace(-1, 1, 256 * 24, dtype=np.float32).reshape(256, 24)

# Each field's type, its row's shape, and the bound of its values.
FIELDS = {
    "image": (np.uint8, (72, 88, 3), 256),
    "floats": (np.float32, (72, 88, 3), 1),
    "label": (np.int32, (), CLASSES),
    "audio": (np.float32, (14_000,), 1),
    "frames": (np.float32, (WIDTH, 48), 1),
    "length": (np.int32, (), WIDTH),
    "input_ids": (np.int32, (WIDTH,), 60),
    "mlm_targets": (np.int32, (WIDTH,), 3),
    "segment_a_length": (np.int32, (), WIDTH),
    "bytes": (np.uint8, (700,), 256),
    "bits": (np.float32, (700, 8), 1),
}


def _make(names, folder, count, rng):
    fields = {name: FIELDS[name] for name in names.split()}
    return {
        name: (rng.random((count, *shape), np.float32) * bound).astype(dtype)
        for name, (dtype, shape, bound) in fields.items()
    }


def _transformed(transform, data):
    def numbered(batch):
        return dict(enumerate(jax.tree.leaves(transform(batch))))

    batch = len(next(iter(data.values()))) // STEPS
    with jb.Loader(data, batch, transform=numbered) as loader:
        while True:
            yield loader


def case(fields, ours, theirs, peer="jnp", tolerance=1e-4) -> Case:
    ours, theirs = (functools.partial(_transformed, own) for own in (ours, theirs))
    make = functools.partial(_make, fields)
    return Case(make, STEPS * SMALL_BATCH, ours, peer, theirs, tolerance)


def random_case(fields, ours, theirs, peer="jnp") -> Case:
    return case(fields, ours, theirs, peer, tolerance=None)


def _real(b):
    return jnp.arange(WIDTH) < b["length"][:, None]


def _segments(b):
    """Id 0 ends a sequence."""
    ends = b["input_ids"] == 0
    return 1 + jnp.cumsum(ends, 1) - ends


def _moments(b):
    found = jb.moments(b["floats"])
    return found.mean, found.std()


def _mixed_labels(b, weight, other):
    labels = jax.nn.one_hot(b["label"], CLASSES)
    return weight[:, None] * labels + (1 - weight[:, None]) * labels[other]


def mixup(b):
    x, keys = b["floats"], jax.random.split(b.rngs[0])
    weight = jax.random.beta(keys[0], 0.2, 0.2, (len(x),))
    other, own = jax.random.permutation(keys[1], len(x)), weight[:, None, None, None]
    return own * x + (1 - own) * x[other], _mixed_labels(b, weight, other)


def cutmix(b):
    x, keys = b["image"], jax.random.split(b.rngs[0], 3)
    half = jnp.sqrt(jax.random.beta(keys[0], 1, 1, (len(x), 1))) / 2
    centres = jax.random.uniform(keys[1], (2, len(x), 1))
    rows, columns = (abs(jnp.linspace(0, 1, x.shape[1 + at]) - centres[at]) < half for at in (0, 1))
    other, box = jax.random.permutation(keys[2], len(x)), rows[:, :, None] & columns[:, None]
    weight = 1 - rows.mean(1) * columns.mean(1)
    return jnp.where(box[..., None], x[other], x), _mixed_labels(b, weight, other)


def flip(b):
    import dm_pix

    return jax.vmap(dm_pix.random_flip_left_right)(b.rngs, b["image"])


def pad_crop(b):
    import dm_pix

    padded = jnp.pad(b["image"], [(0, 0), (6, 6), (6, 6), (0, 0)])
    return jax.vmap(lambda key, x: dm_pix.random_crop(key, x, (72, 88, 3)))(b.rngs, padded)


def color_jitter(b):
    import dm_pix

    def jitter(key, x):
        keys = jax.random.split(key, 4)
        x = dm_pix.random_contrast(keys[0], dm_pix.random_brightness(keys[1], x, 0.4), 0.6, 1.4)
        x = dm_pix.random_saturation(keys[2], x.clip(0, 1), 0.6, 1.4)
        return dm_pix.random_hue(keys[3], x, 0.1).clip(0, 1)

    return jax.vmap(jitter)(b.rngs, b["floats"])


def rand_augment(data):
    """JAX's libraries have none, so the peer works on the host."""
    from PIL import Image
    from torchvision.transforms import v2

    augment = v2.RandAugment()
    rows = Mapped(data["image"], lambda x: {0: np.array(augment(Image.fromarray(x)))})
    return (map(jax.device_put, epoch) for epoch in torch_loop(rows, len(rows) // STEPS))


def spec_augment(b):
    def hidden(key, size, most):
        width, start = jax.random.uniform(key, (2, 2, 1))
        at = jnp.arange(size) - start * (size - width * most)
        return ((at >= 0) & (at < width * most)).any(0)

    def augment(key, x):
        keys = jax.random.split(key)
        return jnp.where(hidden(keys[0], WIDTH, 64)[:, None] | hidden(keys[1], 48, 27), x.mean(), x)

    return jax.vmap(augment)(b.rngs, b["frames"])


def log_mel(b):
    """It borrows the matrix of bands, which a user would take from librosa."""
    spectrum = jax.scipy.signal.stft(b["audio"], nperseg=400, noverlap=240, padded=False)[2] * 200
    power = jnp.einsum("bft,fm->btm", abs(spectrum) ** 2, _bands(16_000, 400, 80, 0.0, 8000.0))
    return jnp.log(jnp.maximum(power, 1e-10))


def lm_inputs(b):
    ids, at = b["input_ids"], jnp.arange(WIDTH)
    starts = jax.lax.cummax(jnp.where(jnp.roll(ids, 1, 1) == 0, at, 0), 1)
    labels = jnp.where((ids == 0) | (at == WIDTH - 1), -100, jnp.roll(ids, -1, 1))
    numbers = {"segment_ids": _segments(b), "position_ids": at - starts, "labels": labels}
    return {"input_ids": ids, "attention_mask": jnp.ones_like(ids, bool), **numbers}


def mlm_inputs(b):
    ids, targets = b["input_ids"], b["mlm_targets"]
    types = (jnp.arange(WIDTH) >= b["segment_a_length"][:, None]).astype(jnp.int32)
    numbers = {"token_type_ids": types, "labels": jnp.where(targets > 0, targets - 1, -100)}
    return {"input_ids": ids, "attention_mask": jnp.ones_like(ids, bool), **numbers}


def same_segment(b):
    ids = _segments(b)
    return (ids[:, :, None] == ids[:, None]) & (ids[:, None] > 0)


def mask_tokens(b):
    def mask(key, ids):
        keys = jax.random.split(key)
        chance, kind = jax.random.uniform(keys[0], (2, WIDTH))
        other = jnp.where(kind < 0.8, 60, jax.random.randint(keys[1], (WIDTH,), 0, 61))
        chosen = (chance < 0.15) & (ids > 0)
        return jnp.where(chosen & (kind < 0.9), other, ids), jnp.where(chosen, ids, -100)

    return jax.vmap(mask)(b.rngs, b["input_ids"])


def pad_ragged(b):
    at = (jnp.cumsum(b["length"]) - b["length"])[:, None] + jnp.arange(WIDTH)
    return jnp.where(_real(b)[..., None], b["frames"].reshape(-1, 48)[at], 0)


# fmt: off
CASES = {
    "masked_mean": case(
        "frames length", lambda b: jb.masked_mean(b["frames"], _real(b), axis=1),
        lambda b: (b["frames"] * _real(b)[..., None]).sum(1) / _real(b).sum(1)[:, None].clip(1)),
    "normalize": case(
        "image", lambda b: jb.normalize(b["image"], MEAN, STD, scale=255),
        lambda b: (b["image"] / 255 - MEAN) / STD),
    "unnormalize": case(
        "floats", lambda b: jb.unnormalize(b["floats"], MEAN, STD, scale=255, dtype=jnp.uint8),
        lambda b: ((b["floats"] * STD + MEAN) * 255).round().clip(0, 255).astype(jnp.uint8)),
    "moments": case(
        "floats", _moments, lambda b: (b["floats"].mean((0, 1, 2)), b["floats"].std((0, 1, 2)))),
    "mixup": random_case(
        "floats label",
        lambda b: jb.mixup(b.rngs, b["floats"], b["label"], b.valid, classes=CLASSES), mixup),
    "cutmix": random_case(
        "image label",
        lambda b: jb.cutmix(b.rngs, b["image"], b["label"], b.valid, classes=CLASSES), cutmix),
    "flip": random_case("image", lambda b: jb.flip(b.rngs, b["image"]), flip, "dm_pix"),
    "pad_crop": random_case(
        "image", lambda b: jb.pad_crop(b.rngs, b["image"], 6), pad_crop, "dm_pix"),
    "color_jitter": random_case(
        "floats", lambda b: jb.color_jitter(b.rngs, b["floats"]), color_jitter, "dm_pix"),
    "rand_augment": random_case(
        "image", lambda b: jb.rand_augment(b.rngs, b["image"]), None, "torchvision",
    )._replace(theirs=rand_augment),
    "spec_augment": random_case(
        "frames", lambda b: jb.spec_augment(b.rngs, b["frames"]), spec_augment),
    "log_mel": case(
        "audio", lambda b: jb.log_mel(b["audio"], rate=16_000)[0], log_mel, "jax.scipy"),
    "lm_inputs": case("input_ids", lambda b: jb.lm_inputs(b, eos_id=0), lm_inputs),
    "mlm_inputs": case("input_ids mlm_targets segment_a_length", jb.mlm_inputs, mlm_inputs),
    "attention_mask": case(
        "input_ids", lambda b: jb.attention_mask(_segments(b), causal=True),
        lambda b: (same_segment(b) & jnp.tri(WIDTH, dtype=bool))[:, None]),
    "segment_mask": case("input_ids", lambda b: jb.segment_mask(_segments(b)), same_segment),
    "mask_tokens": random_case(
        "input_ids",
        lambda b: jb.mask_tokens(
            b.rngs, b["input_ids"], b["input_ids"] > 0, mask_id=60, vocab_size=61),
        mask_tokens),
    "length_mask": case("length", lambda b: jb.length_mask(b["length"], WIDTH), _real),
    "pad_ragged": case(
        "frames length",
        lambda b: jb.pad_ragged(b["frames"].reshape(-1, 48), b["length"], WIDTH), pad_ragged),
    "encode": case(
        "bytes", lambda b: jb.encode(b["bytes"], "8bits01"),
        lambda b: jnp.unpackbits(b["bytes"][..., None], axis=-1).astype(jnp.float32)),
    "decode": case(
        "bits", lambda b: jb.decode(b["bits"], "8bits01"),
        lambda b: jnp.packbits(b["bits"] > 0.5, axis=-1)[..., 0]),
    "embed": case(
        "bytes", lambda b: jb.embed(b["bytes"], "one_hot", KERNEL),
        lambda b: jnp.asarray(KERNEL)[b["bytes"]]),
}
# fmt: on
