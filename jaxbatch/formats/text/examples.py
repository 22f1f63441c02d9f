"""Says which fields make up an example of text, and turns examples into token ids."""

import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Integer

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.text.chat_template import ChatTemplate
from jaxbatch.formats.text.chats import Chat, ChatEncoder, Tokens, checked_messages
from jaxbatch.formats.text.tokenizer import Tokenizer, package_version, unpack
from jaxbatch.offsets import Numbers

MESSAGES, PROMPT, SYSTEM, TOOLS = "messages", "prompt", "system", "tools"
CHATS = (MESSAGES, "conversations")
MOST_TEXT = 2**24  # characters or bytes. A tokenizer may take over 100 bytes of memory for each
RIVALS = {"chosen": "rejected", "rejected": "chosen"}
_ANSWERS = ("completion", *RIVALS)  # which follow a prompt, as TRL names them
_USUAL = ("text", *CHATS, "completion", [*RIVALS])
_REVISION = 3  # Raise it whenever the same input would give other tokens, since they are cached.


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


def usual_fields(known: Iterable[str]) -> list[Any]:
    """Returns each value of `tokenize`'s `field` that the names of a source's fields suggest."""
    columns = {name.partition("/")[0] for name in known}
    return [own for own in _USUAL if columns >= {*np.atleast_1d(own)}]


def outputs_for(field: Any, known: Sequence[str]) -> list[Output]:
    """Takes `tokenize`'s argument, and the names of the source's fields."""
    columns = dict.fromkeys(name.partition("/")[0] for name in known)
    if field is None:
        others = [name for name in columns if name != "label"]
        others = ["data"] if others == ["data", "name"] else others  # as `Files` has them
        if len(found := usual_fields(known) or others * (len(others) == 1)) != 1:
            raise ValueError(
                f"Say which field to tokenize, as in field={repr(found[0]) if found else 'NAME'}. "
                f"The source has {arguments.listed(columns, 30)}."
            )
        field = found[0]
    fields = [field] if isinstance(field, str) else arguments.distinct("field", field)
    prompts = PROMPT in columns and PROMPT not in fields
    return [
        Output("input_ids" if isinstance(field, str) else own, own, prompts and own in _ANSWERS)
        for own in fields
    ]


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
        self,
        values: Sequence[Any],
        prompts: Sequence[Any] | None,
        tools: Sequence[Any] | None,
        rivals: Sequence[Any] | None,
    ) -> Encoded:
        """Encodes some examples. A `DataError` gives only the cause."""
        if self.template is not None:
            others = (own or [None] * len(values) for own in (prompts, tools, rivals))
            found = self._chats.encode([*map(_chat, values, *others)])
        elif prompts is not None:
            found = self._pairs(texts_of(prompts), texts_of(values))
        else:
            return self._plain(texts_of(values))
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


def texts_of(values: Sequence[Any]) -> list[str]:
    """Decodes any bytes. A `DataError` gives only the cause."""
    for value in values:
        if not isinstance(value, str | bytes):
            raise DataError(f"it holds {value!r:.80}, which is not text.")
        if len(value) > MOST_TEXT:
            raise DataError(
                f"its length is {len(value):,}, and one text may have {MOST_TEXT:,}. Cut it up, or "
                "use jaxbatch prepare --flat."
            )
    try:
        return [value if isinstance(value, str) else value.decode("utf-8-sig") for value in values]
    except UnicodeError as error:
        raise DataError(f"its bytes are not UTF-8 ({error}).") from None


def _chat(value: Any, prompt: Any, tools: Any, rival: Any) -> Chat:
    """Puts an answer after its prompt. The messages that it shares with its `rival` are given."""
    messages, given = _joined(prompt, value)
    if rival is not None:
        pairs = zip(messages, _joined(prompt, rival)[0], strict=False)
        shared = [*itertools.takewhile(lambda pair: _is_same(*pair), pairs)]
        replies = [at for at, own in enumerate(messages) if own["role"] == "assistant"]
        given = max(given, min(len(shared), max(replies, default=0)))
    return Chat(messages, given, _tools(tools))


def _tools(value: Any) -> list[Any] | None:
    """Takes a list of objects. It, or each of them, may be JSON text."""
    value = _parsed(value or "null", TOOLS) if isinstance(value, str) else value
    if isinstance(value, list | tuple | np.ndarray):
        tools = [_parsed(own, TOOLS) if isinstance(own, str) else own for own in value]
        if all(isinstance(own, Mapping) for own in tools):
            return tools or None
    if value is not None:
        raise DataError(f"its {TOOLS} are {value!r:.80}, and not a list of objects.")
    return None


def _joined(prompt: Any, answer: Any) -> tuple[list[Any], int]:
    """Returns a chat's messages, and how many are its prompt. Text stands for one message."""
    if isinstance(answer, str):
        reply = [{"role": "assistant", "content": answer}]
        answer = _parsed(answer, MESSAGES) if prompt is None else reply
    answer = checked_messages(answer)
    is_whole = bool(answer) and answer[0]["role"] not in ("assistant", "tool")
    if prompt is None or (is_whole and isinstance(prompt, str)):
        return answer, 0
    is_text = isinstance(prompt, str)
    given = [{"role": "user", "content": prompt}] if is_text else checked_messages(prompt)
    # The answer may have its prompt already, perhaps after a system message.
    for start in {0, int(answer[0]["role"] == "system")} if is_whole else ():
        if start + len(given) <= len(answer) and all(map(_is_same, given, answer[start:])):
            return answer, start + len(given)
    return [*given, *answer], len(given)


def _is_same(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Compares two messages, in which a null stands for a key that only others have."""
    plain = functools.partial(json.dumps, sort_keys=True, default=repr)
    return all(plain(one.get(key)) == plain(other.get(key)) for key in one.keys() | other.keys())


def _parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise DataError(f"its {what} are text, but not JSON ({error}).") from None
