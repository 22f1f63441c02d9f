"""Says which fields make up an example of text, and turns examples into token ids."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Integer

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.text.chat_template import ChatTemplate
from jaxbatch.formats.text.chats import Chat, ChatEncoder, Tokens, checked_messages
from jaxbatch.formats.text.tokenizer import Tokenizer, package_version, unpack
from jaxbatch.offsets import Numbers

PROMPT, TOOLS = "prompt", "tools"
_ANSWERS = ("completion", "chosen", "rejected")  # which follow a prompt, as TRL names them
_USUAL = ("text", "messages", "completion", ["chosen", "rejected"])
_REVISION = 1  # Raise it whenever the same input would give other tokens, since they are cached.


class Output(NamedTuple):
    """A field of ids, the field that it is made from, and whether the prompt comes before that."""

    name: str
    field: str
    has_prompt: bool

    @property
    def mask(self) -> str:
        """The name of its loss mask."""
        return "loss_mask" if self.name == "input_ids" else f"{self.name}_loss_mask"


class Encoded(NamedTuple):
    """The ids of some examples end to end, and which are to be learned if not all are."""

    ids: Integer[np.ndarray, " total"]
    lengths: Numbers
    mask: Bool[np.ndarray, " total"] | None = None


def outputs_for(field: Any, known: Sequence[str]) -> list[Output]:
    """Takes `tokenize`'s argument, and the names of the source's fields."""
    columns = dict.fromkeys(name.partition("/")[0] for name in known)
    if field is None:
        found = [own for own in _USUAL if columns.keys() >= {*np.atleast_1d(own)}]
        if len(found) != 1:
            raise ValueError(
                f"Say which field to tokenize, as in field={(found or [*columns])[0]!r}. The "
                f"source has {arguments.listed(columns, 30)}."
            )
        field = found[0]
    fields = [field] if isinstance(field, str) else arguments.distinct("field", field)
    prompts = PROMPT in columns and PROMPT not in fields
    return [
        Output("input_ids" if isinstance(field, str) else own, own, prompts and own in _ANSWERS)
        for own in fields
    ]


def values_of(field: str, columns: Mapping[str, Any]) -> list[Any]:
    """Returns each row's value. A table has a list of messages as a field for each member."""
    if field in columns:
        return list(columns[field])
    members = {n[len(field) + 1 :]: own for n, own in columns.items() if n.startswith(f"{field}/")}
    rows = zip(*members.values(), strict=True)
    return [_objects(dict(zip(members, row, strict=True))) for row in rows]


class ExampleEncoder:
    """Pickles without the built tokenizer.

    Args:
        ending: The ids after a plain text.
        template: Needed if any example is a chat.
    """

    def __init__(
        self, tokenizer: Tokenizer, ending: list[int], template: ChatTemplate | None
    ) -> None:
        self._packed, self.template, self._tokenizer = tokenizer.packed, template, tokenizer
        self._leading, self._ending = (
            np.array(ids, tokenizer.dtype) for ids in (tokenizer.leading_ids, ending)
        )
        self.key = [_REVISION, package_version(), tokenizer.hashes.saved, ending, template]

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: own for name, own in vars(self).items() if name not in ("_tokenizer", "_chats")
        }

    def encode(
        self, values: Sequence[Any], prompts: Sequence[Any] | None, tools: Sequence[Any] | None
    ) -> Encoded:
        """Encodes some examples. A `DataError` gives only the cause."""
        if self.template is not None:
            nothing = [None] * len(values)
            found = self._chats.encode([*map(_chat, values, prompts or nothing, tools or nothing)])
        elif prompts is not None:
            found = self._pairs(_texts(prompts), _texts(values))
        else:
            return self._plain(_texts(values))
        if not all(mask[1:].any() for _, mask in found):  # The first token is never a label.
            raise DataError("it has no token to learn.")
        ids, masks = zip(*found, strict=True)
        return Encoded(np.concatenate(ids), np.array([*map(len, ids)]), np.concatenate(masks))

    def _plain(self, texts: list[str]) -> Encoded:
        rows, added = self._tokenizer.encode_arrays(texts), np.append(self._leading, self._ending)
        stops = rows.lengths.cumsum()
        each = [stops - rows.lengths] * len(self._leading) + [stops] * len(self._ending)
        places = np.array(each, np.int64).T.reshape(-1)
        ids = np.insert(rows.frames(), places, np.tile(added, len(texts)))
        return Encoded(ids, rows.lengths + len(added))

    def _pairs(self, prompts: list[str], answers: list[str]) -> list[Tokens]:
        """Encodes each pair as one text. A token that has some of both is the answer's."""
        encode, results = self._tokenizer.encode_arrays, []
        whole = encode([*map(str.__add__, prompts, answers)])
        for both, prompt in zip(whole.arrays, encode(prompts).arrays, strict=True):
            ids = np.concatenate([self._leading, both, self._ending])
            given = len(self._leading) + self._tokenizer.count_within(both, prompt)
            results.append((ids, np.arange(len(ids)) >= given))
        return results

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return unpack(self._packed)

    @functools.cached_property
    def _chats(self) -> ChatEncoder:
        assert self.template is not None
        return ChatEncoder(self._tokenizer, self.template)


def _texts(values: Sequence[Any]) -> list[str]:
    for value in values:
        if not isinstance(value, str | bytes):
            raise DataError(f"it holds {value!r:.80}, which is not text.")
    try:
        return [value if isinstance(value, str) else value.decode("utf-8-sig") for value in values]
    except UnicodeError as error:
        raise DataError(f"its bytes are not UTF-8 ({error}).") from None


def _chat(value: Any, prompt: Any, tools: Any) -> Chat:
    """Text stands for one message. An answer that begins with its own prompt needs no other."""
    is_text = prompt is not None and isinstance(value, str)
    answer = [{"role": "assistant", "content": value}] if is_text else checked_messages(value)
    if prompt is None or (answer and answer[0]["role"] != "assistant"):
        given = []
    elif isinstance(prompt, str):
        given = [{"role": "user", "content": prompt}]
    else:
        given = checked_messages(prompt)
    if isinstance(tools, str):
        try:
            tools = json.loads(tools or "null")
        except ValueError as error:
            raise DataError(f"its {TOOLS!r} are not JSON ({error}).") from None
    return Chat([*given, *answer], len(given), tools if np.size(tools) else None)


def _objects(members: dict[str, Any]) -> list[dict[str, Any]]:
    """Takes a list for each member, by its path, and returns an object for each place in them."""
    lists = {
        path: own.tolist() if isinstance(own, np.ndarray) else own for path, own in members.items()
    }
    if not all(isinstance(own, list) for own in lists.values()):
        raise DataError(f"it holds an object with {arguments.listed(members)}, and no list.")
    count = max(map(len, lists.values()))
    return [_object({p: own[at] for p, own in lists.items() if own}) for at in range(count)]


def _object(members: dict[str, Any]) -> dict[str, Any]:
    """Leaves out nulls, which stand for keys that only other rows have."""
    found: dict[str, Any] = {}
    inner: dict[str, dict[str, Any]] = {}
    for path, value in members.items():
        name, is_nested, rest = path.partition("/")
        if value is not None and is_nested:
            found[name] = inner.setdefault(name, {})
            inner[name][rest] = value
        elif value is not None:
            found[name] = value
    for name, own in inner.items():
        found[name] = _objects(own) if name in ("tool_calls", "content") else _object(own)
    return found
