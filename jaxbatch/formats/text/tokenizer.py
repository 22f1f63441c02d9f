"""Loads a tokenizer, finds its special tokens, and keeps text from turning into them.

It works with the `tokenizers` package both before and after 1.0, which moved encoding to a compiled
object.
"""

import functools
import hashlib
import itertools
import json
import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.ragged import Packed
from jaxbatch.errors import DataError, extra
from jaxbatch.formats.tokens.prepared_folder import TokenizerHashes
from jaxbatch.storage.text import open_text, without_surrogates

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)(?<!\.txt)")
Spec = dict[str, Any]  # a parsed `tokenizer.json`
Roles = dict[str, int | None]
_SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
}
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


class Tokenizer:
    """Encodes texts whole, the same way each time, and never into `[CLS]`, `[SEP]` and the like.

    Attributes:
        packed: The compressed `tokenizer.json`, from which `unpack` builds it in another process.
        tokens: Each id's spelling.
        declared: The tokens that it marks as special.
        dtype: The narrowest of `uint16` and `uint32` that holds its ids.
        special: The ids of "pad", "cls", "sep", "mask" and "unk", or `None` for a missing one.
        leading_ids: What the tokenizer's template puts before a text.
        ordinary: The ids that may stand in for a masked token.
        revision: 2 if spelling alone would give other special ids, or if the model can make them
            from text. Shards of revision 1 are wrong for such a tokenizer.
    """

    def __init__(self, packed: bytes) -> None:
        self.packed = packed
        spec = self._spec()
        self._encode, ids = _build(spec)
        self.tokens = {number: token for token, number in ids.items()}
        self.vocab_size = max(self.tokens) + 1
        self.dtype = np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")
        self.leading_ids, self._trailing_ids = self._template()
        self.special = _find_roles(spec, ids, self.leading_ids, self._trailing_ids)
        self.declared = _declared_special(spec)
        special = {ids[token] for token in self.declared}
        special |= {number for number in self.special.values() if number is not None}
        self.ordinary = sorted(self.tokens.keys() - special)
        # A single character, such as the "!" that some models pad with, has no other spelling.
        names = [self.tokens[number] for number in special if len(self.tokens[number]) > 1]
        self._forbidden = {ids[name] for name in names} - {self.special["unk"]}
        probes = [form.format(name) for name in names for form in ("{}", " {}", "a{}a", "0{}0")]
        reachable = any(not self._forbidden.isdisjoint(self._probe(text)) for text in probes)
        if reachable:
            self._encode, _ = _build(_with_tokens_hidden(spec, names))
        self.revision = 2 if reachable or self.special != _roles_by_spelling(ids) else 1

    @functools.cached_property
    def hashes(self) -> TokenizerHashes:
        """What tells its ids from another tokenizer's."""
        forms = zlib.decompress(self.packed), json.dumps(sorted(self.tokens.items())).encode()
        return TokenizerHashes(*(hashlib.sha256(form).hexdigest() for form in forms))

    @functools.cached_property
    def stand_ins(self) -> dict[str, str]:
        """What spells each special token for `encode_marked`, and is found in no text."""
        return _stand_ins([token for token in self.declared if len(token) > 1])

    def required(self, role: str) -> int:
        """Returns the id of a special token such as `"cls"`, and raises if there is none."""
        if (number := self.special[role]) is None:
            spellings = " or ".join(_SPELLINGS[role])
            raise DataError(
                f"The tokenizer has no {spellings} token. Use one made for masked language "
                "models, such as google-bert/bert-base-uncased. For a causal model, pass "
                "flat=True, which is --flat in the command."
            )
        return number

    def end_of_text(self, token: str | None) -> int:
        """Returns the id of `token`, or else of the one that this tokenizer ends a text with."""
        ids = {token: number for number, token in self.tokens.items()}
        if token is None and len(self._trailing_ids) == 1:
            return self._trailing_ids[0]
        usual = [name for name in _ENDS_OF_TEXT if name in self.declared]
        chosen = usual[0] if token is None and usual else token
        if chosen not in ids:
            problem = "has no usual end-of-text token" if token is None else f"lacks {token!r}"
            raise ValueError(
                f"The tokenizer {problem}. Set eos to the token that should end a document, such "
                f"as one of its special ones: {arguments.listed(self.declared) or 'none'}."
            )
        return ids[chosen]

    def encode_pieces(self, texts: list[str], starts: list[bool]) -> list[list[int]]:
        """Encodes texts as written. `starts` is false for one that continues a document."""
        # Some tokenizers put a space before a text, so a later piece is encoded after a letter.
        pieces = [*map(without_surrogates, texts)]
        rows = self.encode_exactly(
            [t if s else "a" + t for t, s in zip(pieces, starts, strict=True)]
        )
        letter = self._probe("a")
        for at in (at for at, start in enumerate(starts) if not start):
            apart = rows[at][: len(letter)] == letter and pieces[at][:1].isspace()
            rows[at] = rows[at][len(letter) :] if apart else self.encode_exactly([pieces[at]])[0]
        return rows

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        """Encodes texts that will be joined into an instance, in Unicode's NFC form."""
        # The texts are joined after encoding, so each needs the space that byte-level
        # vocabularies fold into a word's first token.
        return self.encode_exactly([" " + (t if t.isascii() else _normalized(t)) for t in texts])

    def encode_exactly(self, texts: list[str]) -> list[list[int]]:
        """Encodes texts with nothing added or tidied."""
        rows = self.encode_unchecked(texts)
        for row in rows:
            if not self._forbidden.isdisjoint(row):
                raise self._spelled(min(self._forbidden.intersection(row)))
        return rows

    def encode_unchecked(self, texts: list[str]) -> list[list[int]]:
        """Calls the `tokenizers` package, without the check for special tokens."""
        try:
            return [encoding.ids for encoding in self._encode(texts, add_special_tokens=False)]
        except Exception as error:  # the package raises plain ones
            raise DataError(f"the tokenizer failed: {error}") from error

    def encode_arrays(self, texts: list[str]) -> Packed:
        """Like `encode_exactly`, but twice as fast."""
        rows = self._arrays(self._encode, texts)
        if (found := np.isin(rows.frames(), [*self._forbidden])).any():
            raise self._spelled(int(rows.frames()[found.argmax()]))
        return rows

    def count_within(self, ids: np.ndarray, start: np.ndarray, partly: bool = False) -> int:
        """Returns how many of a text's `ids` lie wholly, or `partly`, in its `start`.

        That was encoded alone. Not every release of `tokenizers` gives offsets, so it goes by the
        tokens' spellings.
        """
        count = shared_start(ids, start)
        left = sum(len(self.tokens[number]) for number in start[count:].tolist())
        while count < len(ids) and left > 0:
            left -= len(self.tokens[int(ids[count])])
            count += partly or left >= 0
        return count

    def encode_marked(self, texts: list[str]) -> Packed:
        """Encodes texts in which `stand_ins`, and nothing else, become special tokens."""
        return self._arrays(self._encode_marked, texts)

    @functools.cached_property
    def _encode_marked(self) -> Callable[..., Any]:
        return _build(_with_tokens_hidden(self._spec(), self.stand_ins), finds_special=True)[0]

    def _arrays(self, encode: Callable[..., Any], texts: list[str]) -> Packed:
        try:
            found = encode(texts, add_special_tokens=False)
        except Exception as error:
            if (mended := [*map(without_surrogates, texts)]) != texts:  # slow, so not tried first
                return self._arrays(encode, mended)
            raise DataError(f"the tokenizer failed: {error}") from error
        if found and hasattr(found[0], "ids_dlpack"):
            rows = [np.from_dlpack(own.ids_dlpack) for own in found]
            ids = np.concatenate(rows, dtype=self.dtype, casting="unsafe")
        else:
            ids = np.fromiter(itertools.chain.from_iterable(own.ids for own in found), self.dtype)
        return Packed.end_to_end(ids, np.fromiter(map(len, found), np.int64, len(found)))

    def _spelled(self, number: int) -> DataError:
        token = self.tokens[number]
        return DataError(f"the tokenizer turns its text into the special token {token!r}.")

    def _spec(self) -> Spec:
        return json.loads(zlib.decompress(self.packed))

    def _template(self) -> tuple[list[int], list[int]]:
        """Returns the ids that the tokenizer itself puts before and after a text."""
        bare, whole = self._probe("a"), self._probe("a", template=True)
        starts = (at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
        start = next(starts, 0) if bare else len(whole) // 2
        return whole[:start], whole[start + len(bare) :]

    def _probe(self, text: str, template: bool = False) -> list[int]:
        try:
            return self._encode([text], add_special_tokens=template)[0].ids
        except Exception:  # a vocabulary without an unknown token refuses what it lacks
            return []


def _build(spec: Spec, finds_special: bool = False) -> tuple[Callable[..., Any], dict[str, int]]:
    """Returns a function that encodes a list of texts, and each token's id."""
    spec = spec | {"padding": None, "truncation": None}
    if "dropout" in spec["model"]:
        spec["model"] = spec["model"] | {"dropout": None}
    core = _package().Tokenizer.from_str(json.dumps(spec))
    if hasattr(core, "compile"):
        core = core.compile()
        encode = functools.partial(core.encode_batch, encode_special_tokens=not finds_special)
        return encode, core.get_vocab()
    core.encode_special_tokens = not finds_special
    return core.encode_batch_fast, core.get_vocab()


@functools.lru_cache(maxsize=1)
def unpack(packed: bytes) -> Tokenizer:
    """Builds a tokenizer once in a process, however many tasks carry it."""
    return Tokenizer(packed)


def load_tokenizer(source: Any) -> Tokenizer:
    """Loads a `tokenizer.json` or its folder, a name on the Hub or a `tokenizers.Tokenizer`."""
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
    """Limits `tokenizers` to one thread, since other workers use the other cores."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if hasattr(_package(), "set_max_threads"):
        _package().set_max_threads(1)


def shared_start(one: Any, other: Any) -> int:
    """Returns the length of the start that two strings, or two arrays, have in common."""
    size = min(len(one), len(other))
    if isinstance(one, str):
        if one[:size] == other[:size]:
            return size
        one, other = (np.frombuffer(own[:size].encode("utf-32-le"), "<u4") for own in (one, other))
    differs = one[:size] != other[:size]
    return int(differs.argmax()) if differs.any() else size


def is_hub_name(source: Any) -> bool:
    """Whether this names a model on the Hugging Face Hub, and no file."""
    return (
        isinstance(source, str) and bool(_HUB_NAME.fullmatch(source)) and not os.path.exists(source)
    )


def package_version() -> str:
    """Returns the release of `tokenizers`, since another might give other ids."""
    return _package().__version__


def _read(source: str | os.PathLike[str]) -> str:
    if is_hub_name(source):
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


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", without_surrogates(text))


def _package() -> Any:
    with extra("tokenizers", "Tokenizing"):
        import tokenizers
    return tokenizers


def _roles_by_spelling(ids: Mapping[str, int]) -> Roles:
    """Gives each role the id of its first usual spelling among `ids`."""
    return {
        role: next((ids[token] for token in spellings if token in ids), None)
        for role, spellings in _SPELLINGS.items()
    }


def _declared_special(spec: Spec) -> list[str]:
    """Returns the tokens that the tokenizer itself marks as special."""
    return [token["content"] for token in spec.get("added_tokens", ()) if token["special"]]


def _find_roles(
    spec: Spec, ids: Mapping[str, int], before: Sequence[int], after: Sequence[int]
) -> Roles:
    """Finds each special token's id from what the tokenizer states, or else by its spelling.

    A vocabulary may hold both `[CLS]` and `<s>`, and use only one of them.

    Args:
        before, after: The ids that the tokenizer's template puts around a text.
    """
    special = {token: ids[token] for token in _declared_special(spec)}
    stated: Roles = {}
    if len(before) == len(after) == 1:
        stated |= {"cls": before[0], "sep": after[0]}
    stated["pad"] = special.get((spec.get("padding") or {}).get("pad_token", ""))
    stated["unk"] = spec["model"].get("unk_id", ids.get(spec["model"].get("unk_token", "")))
    # Of two spellings that are both marked, or both not, the one in the style of the first token.
    in_angles = any(ids.get(token) in before for token in ("<s>", "<cls>"))
    styled = {
        token: ids[token]
        for spellings in _SPELLINGS.values()
        for token in spellings
        if token in ids and token.startswith("<") == in_angles
    }
    roles = _roles_by_spelling(ids)
    for better in (
        _roles_by_spelling(styled),
        _roles_by_spelling(special),
        _roles_by_spelling({token: styled[token] for token in styled.keys() & special}),
        stated,
    ):
        roles |= {role: number for role, number in better.items() if number is not None}
    return roles


def _stand_ins(tokens: Collection[str]) -> dict[str, str]:
    # U+FFFF is reserved for a program's own use, so it is not found in text.
    return {token: f"\uffff{place}\uffff" for place, token in enumerate(sorted(tokens))}


def _with_tokens_hidden(spec: Spec, tokens: Collection[str]) -> Spec:
    """Returns a tokenizer with the same ids, in which no text spells any of `tokens`.

    Some models, such as XLM-R's, hold `<s>` as an ordinary piece too. The package's own switch
    for special tokens in text does not reach those.
    """
    names, model = _stand_ins(tokens), dict(spec["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(token, token): n for token, n in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        prefix = model.get("continuing_subword_prefix") or ""
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [
            [left, right]
            for left, right in pairs
            if names.keys().isdisjoint([left, right, left + right.removeprefix(prefix)])
        ]
    added = [
        token | {"content": names.get(token["content"], token["content"])}
        for token in spec.get("added_tokens", ())
    ]
    return spec | {"model": model, "added_tokens": added, "post_processor": None}
