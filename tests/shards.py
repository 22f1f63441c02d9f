"""Reads shards with plain h5py, as an old reader would."""

import h5py


def datasets(path):
    with h5py.File(path) as file:
        return {
            name: (str(item.dtype), item.shape, item[()].tolist()) for name, item in file.items()
        }


def instances(path):
    data = {name: values for name, (_, _, values) in datasets(path).items()}
    columns = data["sequence_offsets"], data["segment_a_lengths"], data["masked_lm_offsets"]
    return [
        {
            "token_ids": data["sequences"][slice(*tokens)],
            "segment_a_length": first,
            "masked_lm_positions": data["masked_lm_positions"][slice(*masks)],
            "masked_lm_label_ids": data["masked_lm_label_ids"][slice(*masks)],
        }
        for tokens, first, masks in zip(*columns, strict=True)
    ]


def instance(token_ids, segment_a_length=None, masked_lm_positions=(), masked_lm_label_ids=()):
    return {
        "token_ids": list(token_ids),
        "segment_a_length": len(token_ids) if segment_a_length is None else segment_a_length,
        "masked_lm_positions": list(masked_lm_positions),
        "masked_lm_label_ids": list(masked_lm_label_ids),
    }
