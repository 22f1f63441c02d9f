"""Finds a model's chat template, and renders it as transformers does, in Jinja's sandbox."""

import datetime
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxbatch.errors import DataError, extra
from jaxbatch.formats.text.tokenizer import Tokenizer, is_hub_name
from jaxbatch.storage.text import open_text

OPENS, CLOSES = "\ufdd0", "\ufdd1"  # stand for `generation` tags. Unicode keeps them out of text.
_DATE = datetime.datetime(2024, 7, 26)  # Today's would give other tokens tomorrow.
_TEMPLATE, _CONFIGS = "chat_template.jinja", ("special_tokens_map.json", "tokenizer_config.json")


class ChatTemplate(NamedTuple):
    """A template's text, and the variables such as `eos_token` that it may use."""

    text: str
    variables: dict[str, str]

    def render(self, messages: list[Any], tools: Any, prompts: bool = False) -> str:
        """Returns a chat's text. With `prompts`, that ends in the header of a reply."""
        try:
            return _compiled(self.text).render(
                self.variables, messages=messages, tools=tools, add_generation_prompt=prompts
            )
        except Exception as error:
            raise DataError(f"the chat template refuses it ({error}).") from error


def load_chat_template(source: Any, tokenizer: Tokenizer, given: Any) -> ChatTemplate:
    """Returns the template that is `given`, or else that of the tokenizer loaded from `source`."""
    config = _config_of(source)
    text = config.get("chat_template") if given is None else _given(given)
    if isinstance(text, list):
        text = {own["name"]: own["template"] for own in text}
    if not (text := text.get("default") if isinstance(text, Mapping) else text):
        raise ValueError(
            "The tokenizer has no chat template. Name a chat model's tokenizer or its folder, or "
            "pass chat_template."
        )
    named = {n: v.get("content") if isinstance(v, Mapping) else v for n, v in config.items()}
    variables = {n: v for n, v in named.items() if n.endswith("_token") and isinstance(v, str)}
    if "eos_token" in text and "eos_token" not in variables:
        variables["eos_token"] = tokenizer.tokens[tokenizer.end_of_text(None)]
    if tokenizer.leading_ids:
        variables.setdefault("bos_token", tokenizer.tokens[tokenizer.leading_ids[0]])
    _compiled(text)
    return ChatTemplate(text, variables)


def _given(template: Any) -> str:
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return template
    if not isinstance(template, str | os.PathLike):
        raise TypeError(f"chat_template must be Jinja or a path, but it is {template!r:.80}.")
    with open_text(template) as file:
        return file.read()


def _config_of(source: Any) -> dict[str, Any]:
    """Returns what transformers keeps beside a `tokenizer.json`, or in its own object."""
    if not isinstance(source, str | os.PathLike):
        tokens = {n: str(v) for n, v in getattr(source, "special_tokens_map", {}).items()}
        return tokens | {"chat_template": getattr(source, "chat_template", None)}
    config: dict[str, Any] = {}
    for name in (*_CONFIGS, _TEMPLATE):
        if (path := _file_beside(source, name)) is not None:
            with open_text(path) as file:
                text = file.read()
            try:
                found = {"chat_template": text} if name == _TEMPLATE else dict(json.loads(text))
            except (ValueError, TypeError) as error:
                raise DataError(f"{str(path)!r} is damaged ({error}). Save it again.") from None
            config |= {key: value for key, value in found.items() if value is not None}
    return config


def _file_beside(source: Any, name: str) -> Path | None:
    if not is_hub_name(source):
        path = (Path(source) if os.path.isdir(source) else Path(source).parent) / name
        return path if path.is_file() else None
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(source, name))
    except huggingface_hub.errors.EntryNotFoundError:
        return None


@functools.lru_cache(maxsize=8)
def _compiled(text: str) -> Any:
    with extra("tokenizers", "A chat template"):
        from jinja2 import TemplateError, TemplateSyntaxError, ext, nodes, sandbox

    class Generation(ext.Extension):  # type: ignore[misc, unused-ignore]
        """The tags with which a template marks what the model is to learn."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return [nodes.Output([nodes.Const(OPENS)]), *body, nodes.Output([nodes.Const(CLOSES)])]

    def refuse(message: str) -> None:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": refuse, "strftime_now": _DATE.strftime}
    try:
        return environment.from_string(text)
    except TemplateSyntaxError as error:
        raise ValueError(
            f"Line {error.lineno} of the chat template is not Jinja: {error}"
        ) from None
