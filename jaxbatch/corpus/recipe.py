"""The settings that decide what an instance looks like. The command's help imports only this."""

import dataclasses

from jaxbatch import arguments

CONTEXTS = ("nearest", "windows")
FORMATS = ("auto", "jsonl", "lines", "paragraphs", "documents", "parquet")
MAX_BAD_SHARE = 0.05
DEV_SHARE = 0.1

_TABLE_ROOM = 8  # [CLS], [SEP] and one short cell


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How records become instances.

    Attributes:
        context: `"nearest"` gives a table one instance, with the tokens nearest it on one side.
            `"windows"` gives it one for each window of sentences.
        max_length: The most tokens in an instance.
        max_context: The most tokens in a table's context, by default half of `max_length`.
        max_cell: The most tokens in a cell's value.
        masks: Whether to mask. Without masks, one epoch serves a run that masks on the device.
        mask_rate: The share of the context or text that is masked.
        column_mask_rate: The share of the columns whose name and type are masked.
        max_predictions: The most masked tokens in an instance.
    """

    context: str = "nearest"
    max_length: int = 512
    max_context: int | None = None
    max_cell: int = 5
    masks: bool = True
    mask_rate: float = 0.15
    column_mask_rate: float = 0.2
    max_predictions: int = 100

    def __post_init__(self) -> None:
        if not isinstance(self.masks, bool):
            raise TypeError(f"masks must be True or False, but it is {self.masks!r}.")
        length = arguments.integer("max_length", self.max_length, 2 * _TABLE_ROOM)
        context = length // 2 if self.max_context is None else self.max_context
        plain = {  # so that equal settings are stored alike, whatever their types were
            "context": arguments.choice("context", self.context, CONTEXTS),
            "max_length": length,
            "max_context": arguments.integer("max_context", context, 1, length - _TABLE_ROOM),
            "max_cell": arguments.integer("max_cell", self.max_cell, 0),
            "mask_rate": arguments.number("mask_rate", self.mask_rate, 0, 1),
            "column_mask_rate": arguments.number("column_mask_rate", self.column_mask_rate, 0, 1),
            "max_predictions": arguments.integer("max_predictions", self.max_predictions, 1),
        }
        vars(self).update(plain)
