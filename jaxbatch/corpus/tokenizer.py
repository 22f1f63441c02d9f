"""One face for the `tokenizers` package, whose release 1.0 moved encoding to a compiled object."""

import functools
import json
import os
import re
import unicodedata
import zlib
from collections.abc import Iterable
from typing import Any

from jaxbatch.errors import DataError
from jaxbatch.storage.text import open_text

_SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)(?<!\.txt)")
_SURROGATE = re.compile("[\ud800-\udfff]")  # which JSON can spell, but no tokenizer takes


class Tokenizer:
    """Encodes texts whole, the same way each time, and never into `[CLS]`, `[SEP]` and the like.

    Attributes:
        packed: The compressed `tokenizer.json`, from which `unpack` builds it in another process.
        tokens: Each id's spelling.
        special: The ids of "pad", "cls", "sep", "mask" and "unk", or `None` for a missing one.
        ordinary: The ids that may stand in for a masked token.
    """

    def __init__(self, packed: bytes) -> None:
        self.packed = packed
        spec = json.loads(zlib.decompress(packed)) | {"padding": None, "truncation": None}
        if "dropout" in spec["model"]:
            spec["model"]["dropout"] = None
        core = _package().Tokenizer.from_str(json.dumps(spec))
        if hasattr(core, "compile"):
            core = core.compile()
            self._encode = functools.partial(core.encode_batch, encode_special_tokens=True)
        else:
            core.encode_special_tokens = True
            self._encode = core.encode_batch_fast
        ids: dict[str, int] = core.get_vocab()
        self.tokens = {number: token for token, number in ids.items()}
        self.vocab_size = max(self.tokens) + 1
        self.special = {
            role: next((ids[token] for token in spellings if token in ids), None)
            for role, spellings in _SPELLINGS.items()
        }
        self._structural = {number for role, number in self.special.items() if role != "unk"}
        added = {
            ids[token["content"]] for token in spec.get("added_tokens", ()) if token["special"]
        }
        self.ordinary = sorted(self.tokens.keys() - added - set(self.special.values()))

    def required(self, role: str) -> int:
        if (number := self.special[role]) is None:
            raise DataError(
                f"The tokenizer has no {' or '.join(_SPELLINGS[role])} token. Use one made for "
                "masked language models, such as google-bert/bert-base-uncased."
            )
        return number

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        # The texts are joined after encoding, so each needs the space that byte-level
        # vocabularies fold into a word's first token.
        rows = self.encode_exactly([" " + (t if t.isascii() else _tidy(t)) for t in texts])
        barred = self._structural
        return [r if barred.isdisjoint(r) else [n for n in r if n not in barred] for r in rows]

    def encode_exactly(self, texts: list[str]) -> list[list[int]]:
        """All the time that is spent inside the package."""
        try:
            return [encoding.ids for encoding in self._encode(texts, add_special_tokens=False)]
        except Exception as error:  # the package raises plain ones
            raise DataError(f"the tokenizer failed: {error}") from error


@functools.lru_cache(maxsize=1)
def unpack(packed: bytes) -> Tokenizer:
    """Builds a tokenizer once in a process, however many tasks carry it."""
    return Tokenizer(packed)


def load_tokenizer(source: Any) -> Tokenizer:
    """Takes a `tokenizer.json` or its folder, a name on the Hub or a `tokenizers.Tokenizer`."""
    _package()
    source = getattr(source, "backend_tokenizer", source)  # where transformers keeps it
    if hasattr(source, "to_str"):
        name, text = "The tokenizer", source.to_str()
    elif isinstance(source, str | os.PathLike):
        name, text = repr(os.fspath(source)), _read(source)
    else:
        raise TypeError(f"tokenizer must be a name, a path or a Tokenizer, but it is {source!r}.")
    try:
        return unpack(zlib.compress(text.encode(), 1))
    except Exception as error:
        raise DataError(
            f"{name} is not a tokenizer.json that tokenizers {_package().__version__} can use "
            f"({type(error).__name__}: {error}). Pass one, or a model's name on the Hub."
        ) from error


def use_one_thread() -> None:
    """For a worker process, whose siblings use the other cores."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if hasattr(_package(), "set_max_threads"):
        _package().set_max_threads(1)


def _read(source: str | os.PathLike[str]) -> str:
    if isinstance(source, str) and _HUB_NAME.fullmatch(source) and not os.path.exists(source):
        try:
            return _package().Tokenizer.from_pretrained(source).to_str()
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise DataError(
                f"The tokenizer {source!r} is not a file, and could not be fetched from the "
                f"Hugging Face Hub ({cause}). Check the name, or pass a tokenizer.json."
            ) from error
    path = os.path.join(source, "tokenizer.json") if os.path.isdir(source) else source
    with open_text(path) as file:
        return file.read()


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", text))


def _package() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise ImportError(
            'Preparing a corpus needs tokenizers. In the clone, run pip install ".[tokenizers]".'
        ) from error
    return tokenizers
