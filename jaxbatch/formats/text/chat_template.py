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
_CONFIG = "tokenizer_config.json"
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


class ChatTemplate(NamedTuple):
    """A template's text, that for chats with tools, and the variables such as `eos_token`."""

    text: str
    for_tools: str
    variables: dict[str, str]

    def render(self, messages: list[Any], tools: Any, prompts: bool = False) -> str:
        """Returns a chat's text. With `prompts`, that ends in the header of a reply."""
        try:
            return _compiled(self.text if tools is None else self.for_tools).render(
                self.variables, messages=messages, tools=tools, add_generation_prompt=prompts
            )
        except Exception as error:
            raise DataError(f"the chat template refuses it ({error}).") from error


def load_chat_template(source: Any, tokenizer: Tokenizer, given: Any) -> ChatTemplate:
    """Returns the template that is `given`, or else that of the tokenizer loaded from `source`."""
    texts = _templates_of(source) if given is None else {"default": _given(given)}
    if not (text := texts.get("default")):
        raise ValueError(
            "The tokenizer has no chat template. Name a chat model's tokenizer or its folder, or "
            "pass chat_template."
        )
    for_tools, variables = texts.get("tool_use", text), named_tokens(source)
    if "eos_token" in text + for_tools and "eos_token" not in variables:
        variables["eos_token"] = tokenizer.tokens[tokenizer.end_of_text(None)]
    if tokenizer.leading_ids:
        variables.setdefault("bos_token", tokenizer.tokens[tokenizer.leading_ids[0]])
    _compiled(text)
    return ChatTemplate(text, for_tools, variables)


def named_tokens(source: Any) -> dict[str, str]:
    """Returns the tokens that transformers has a name for, such as `eos_token`."""
    config = _config_of(source)
    named = {n: v.get("content") if isinstance(v, Mapping) else v for n, v in config.items()}
    return {n: v for n, v in named.items() if n.endswith("_token") and isinstance(v, str)}


def _templates_of(source: Any) -> Mapping[str, Any]:
    """Returns a tokenizer's templates by name. Files go before its config."""
    if isinstance(source, str | os.PathLike):
        paths = {name: _file_beside(source, file) for name, file in _TEMPLATES.items()}
        if found := {name: _given(path) for name, path in paths.items() if path}:
            return found
    texts = _config_of(source).get("chat_template")
    if isinstance(texts, list):
        return {own["name"]: own["template"] for own in texts}
    return texts if isinstance(texts, Mapping) else {"default": texts}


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
    for name in ("special_tokens_map.json", _CONFIG):
        if (path := _file_beside(source, name)) is not None:
            with open_text(path) as file:
                text = file.read()
            try:
                found = dict(json.loads(text))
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
    except huggingface_hub.errors.EntryNotFoundError as error:
        is_offline = isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError)
        # Without its config a tokenizer has another end token, so an outage must not pass for none.
        if (
            is_offline
            and name == _CONFIG
            and not huggingface_hub.try_to_load_from_cache(source, name)
        ):
            raise DataError(
                f"The Hugging Face Hub cannot be reached for the {name} of {source!r}. Try again, "
                "or pass the tokenizer's folder."
            ) from error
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
