"""Turns chats into token ids, and marks the tokens of the assistant's replies.

A reply is found in the text of the whole chat, since a template may write an earlier turn otherwise
than it would as the last. Its header is no part of it, and its end token is.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.formats.text.chat_template import CLOSES, OPENS, ChatTemplate
from jaxbatch.formats.text.tokenizer import Tokenizer, shared_start

# Unicode keeps these out of text. The first goes into each special token that a message spells, so
# that only the template's own are left whole. The second stands for a reply.
_BREAK, _REPLY = "\ufffe", "\ufdd2"
_RESERVED = re.compile(f"[{OPENS}{CLOSES}{_BREAK}{_REPLY}\uffff\ud800-\udfff]")
_TAGS = re.compile(f"[{OPENS}{CLOSES}]")
_NEVER = "(?!)"
_THOUGHT = re.compile("(</?think>)")  # Templates look for these in a reply.
_LINE = re.compile(r"\s*.*\S")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SHAREGPT_ROLES |= {role: role for role in ("user", "assistant", "system")}

Tokens = tuple[np.ndarray, np.ndarray]  # ids, and whether each is to be learned


class Chat(NamedTuple):
    """Messages, of which the first `given` are a prompt and are not learned."""

    messages: list[Any]
    given: int = 0
    tools: Any = None


class ChatEncoder:
    """Gives the ids that transformers would, but that a message's own text stays text."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        longest_first = sorted(tokenizer.stand_ins, key=len, reverse=True)
        special = "|".join(map(re.escape, longest_first)) or _NEVER
        self._special, self._ending = re.compile(special), re.compile(rf"\s*(?:{special})")
        self._longest = max(map(len, longest_first), default=0)
        self._spelled = re.compile(f"(?={special})(?s:.)")
        self._header_parts = re.compile(rf"{special}|\n")
        ids = {token: number for number, token in tokenizer.tokens.items()}
        self._ids = {token: ids[token] for token in tokenizer.stand_ins}

    def encode(self, chats: Sequence[Chat]) -> list[Tokens]:
        """Raises `DataError`, with only the cause, for a chat that cannot be used."""
        found = []
        for chat in chats:
            found.append(self._text_and_edges(chat))
            if not found[-1][1]:
                raise DataError("it has no token to learn: no reply with the role 'assistant'.")
        rows = self._tokenizer.encode_marked([self._marked(text) for text, _ in found])
        # No token spans a special one, so only the text since the last of those is encoded again.
        leads = [[*self._leads(text, edges)] for text, edges in found]
        tails = [text for own in leads for *_, text in own]
        encoded = iter(self._tokenizer.encode_marked(tails).arrays)
        results = []
        for ids, own in zip(rows.arrays, leads, strict=True):
            cuts = []
            for at, (token, count, _) in enumerate(own):
                start = np.flatnonzero(ids == self._ids[token])[count - 1] if count else 0
                # A token that has some of a reply, at either end, is the reply's.
                within = self._tokenizer.count_within(ids[start:], next(encoded), at % 2 == 1)
                cuts.append(start + within)
            mask = np.zeros(len(ids), bool)
            for start, stop in zip(cuts[::2], cuts[1::2], strict=True):
                mask[start:stop] = True
            results.append((ids, mask))
        return results

    def _text_and_edges(self, chat: Chat) -> tuple[str, list[int]]:
        """Returns a chat's text, and where each reply to learn begins and ends in it."""
        messages, tools = [*map(self._message, chat.messages)], self._escaped(chat.tools)
        text = self._template.render(messages, tools)
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if tags := [tag.start() for tag in _TAGS.finditer(text)]:
            given = self._template.render(messages[: chat.given], tools) if chat.given else ""
            edges = [at - count for count, at in enumerate(tags)][len(_TAGS.findall(given)) :]
            return _TAGS.sub("", text), edges[: len(edges) // 2 * 2]
        edges = [0]
        for at in (at for at in replies if at >= chat.given):
            edges += self._reply(text, messages, tools, at, edges[-1])
        return text, edges[1:]

    def _reply(self, text: str, messages: list[Any], tools: Any, at: int, least: int) -> list[int]:
        """Returns where message `at` begins and ends in `text`, which is not before `least`."""
        # What changes when the reply does is its body.
        contents = (
            own.get("content") for own in (messages[at], *messages) if own["role"] != "tool"
        )
        in_parts = isinstance(next(filter(None, contents), ""), list)
        body = [{"type": "text", "text": _REPLY}] if in_parts else _REPLY
        blank = {"role": "assistant", "content": body}
        other = self._template.render([*messages[:at], blank, *messages[at + 1 :]], tools)
        if other == text:  # The template leaves this turn out.
            return []
        if _REPLY not in other:
            raise DataError(f"reply {at} cannot be found. Give the template `generation` tags.")
        before, _, after = other.partition(_REPLY)
        start = shared_start(text, before)
        stop = len(text) - shared_start(text[start:][::-1], after[::-1])
        tokens = self._special.finditer(text, start, stop + self._longest)
        if inside := [token.end() for token in tokens if token.start() < stop < token.end()]:
            stop = inside[0]  # A call of a tool may have an end token of its own.
        elif ending := self._ending.match(text, stop):
            stop = ending.end()
        else:
            stop += self._closing([*messages[:at], blank], tools, text[stop:])
        return [self._header_end(text, messages[:at], tools, least, start), stop]

    def _closing(self, messages: list[Any], tools: Any, rest: str) -> int:
        """Returns how much of the `rest` after a body would also close it as the last message.

        That ends with its first special token, or else with its first line.
        """
        last = self._template.render(messages, tools).partition(_REPLY)[2]
        shared = rest[: shared_start(rest, last)]
        found = self._special.search(shared) or _LINE.match(shared)
        return found.end() if found else 0

    def _header_end(self, text: str, earlier: list[Any], tools: Any, least: int, body: int) -> int:
        """Returns where a model that was given the `earlier` messages would begin to write."""
        try:
            prompt = self._template.render(earlier, tools, prompts=True)
            if text.startswith(prompt) and not text[len(prompt) : body].strip():
                return len(prompt)
            plain = self._template.render(earlier, tools)
        except DataError:  # as many do for no messages
            return body
        # The prompt may differ further back, or go on past the header, as with "<think>".
        header = prompt[shared_start(prompt, plain) :]
        ends = {len(header), *(part.end() for part in self._header_parts.finditer(header))}
        for end in sorted(filter(None, ends), reverse=True):
            if header[:end].strip() and (found := text.rfind(header[:end], least, body)) >= 0:
                return found + end
        # There is no header. Of the spaces before the body, the prompt has those that it ends in.
        return min(len(text[:body].rstrip()) + len(prompt) - len(prompt.rstrip()), body)

    def _leads(self, text: str, edges: list[int]) -> Iterator[tuple[str, int, str]]:
        """Yields each edge's last special token, that token's count, and the text from it on."""
        counts, token, start = dict[str, int](), "", 0
        tokens = [*self._special.finditer(text)][::-1]
        for edge in edges:
            while tokens and tokens[-1].end() <= edge:
                token, start = tokens[-1].group(), tokens.pop().start()
                counts[token] = counts.get(token, 0) + 1
            yield token, counts.get(token, 0), self._marked(text[start:edge])

    def _marked(self, text: str) -> str:
        stand_ins = self._tokenizer.stand_ins
        return self._special.sub(lambda found: stand_ins[found[0]], text).replace(_BREAK, "")

    def _message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Escapes a message, but for the marks around the assistant's thought."""
        escaped, content = self._escaped(message), message.get("content")
        if message["role"] == "assistant" and isinstance(content, str) and "think>" in content:
            parts = enumerate(_THOUGHT.split(content))
            escaped["content"] = "".join(own if at % 2 else self._escaped(own) for at, own in parts)
        return escaped

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            text = value if value.isascii() else _RESERVED.sub("\ufffd", value)
            return (
                self._spelled.sub(rf"\g<0>{_BREAK}", text) if self._special.search(text) else text
            )
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(own) for key, own in value.items()}
        return (
            [*map(self._escaped, value)] if isinstance(value, list | tuple | np.ndarray) else value
        )


def checked_messages(value: Any) -> list[Any]:
    """Returns a list of messages, or raises `DataError` with only the cause."""
    if not isinstance(value, list | tuple | np.ndarray):
        raise DataError(f"it holds {value!r:.80}, which is neither text nor a list of messages.")
    messages = [*map(_with_role, value)]
    for at, message in enumerate(messages):
        has_body = isinstance(message, Mapping) and (
            message.get("content") is not None or message.get("tool_calls")
        )
        if not (has_body and isinstance(message.get("role"), str)):
            raise DataError(
                f"message {at} is {message!r:.80}, but each needs a 'role' and a 'content'. If "
                "they have other names, rename them with jb.map_rows."
            )
        if message.get("weight") == 0 and message["role"] == "assistant":
            raise DataError(
                f"message {at} has the weight 0, but every reply is learned. Make it part of a "
                "prompt, or drop its weight with jb.map_rows."
            )
    return messages


def _with_role(message: Any) -> Any:
    """Renames the `from` and `value` of a message in ShareGPT's form."""
    if not isinstance(message, Mapping) or message.get("role") is not None:
        return message
    role = _SHAREGPT_ROLES.get(str(message.get("from")))
    return message if role is None else {**message, "role": role, "content": message.get("value")}
