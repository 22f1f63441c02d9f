"""Finds a tokenizer's special tokens, and keeps text from turning into them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

Spec = dict[str, Any]  # a parsed `tokenizer.json`
Roles = dict[str, int | None]

SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
}
ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


def by_spelling(ids: Mapping[str, int]) -> Roles:
    """Gives each role the id of its first usual spelling among `ids`."""
    return {
        role: next((ids[token] for token in spellings if token in ids), None)
        for role, spellings in SPELLINGS.items()
    }


def declared(spec: Spec) -> list[str]:
    """Returns the tokens that the tokenizer itself marks as special."""
    return [token["content"] for token in spec.get("added_tokens", ()) if token["special"]]


def find_roles(
    spec: Spec, ids: Mapping[str, int], before: Sequence[int], after: Sequence[int]
) -> Roles:
    """Goes by what the tokenizer says, and by spelling only where it says nothing.

    A vocabulary may hold both `[CLS]` and `<s>`, and use only one of them.

    Args:
        before, after: The ids that the tokenizer's template puts around a text.
    """
    special = {token: ids[token] for token in declared(spec)}
    stated: Roles = {}
    if len(before) == len(after) == 1:
        stated |= {"cls": before[0], "sep": after[0]}
    stated["pad"] = special.get((spec.get("padding") or {}).get("pad_token", ""))
    stated["unk"] = spec["model"].get("unk_id", ids.get(spec["model"].get("unk_token", "")))
    # Of two spellings that are both marked, or both not, the one in the style of the first token.
    in_angles = any(ids.get(token) in before for token in ("<s>", "<cls>"))
    styled = {
        token: ids[token]
        for spellings in SPELLINGS.values()
        for token in spellings
        if token in ids and token.startswith("<") == in_angles
    }
    roles = by_spelling(ids)
    for better in (
        by_spelling(styled),
        by_spelling(special),
        by_spelling({token: styled[token] for token in styled.keys() & special}),
        stated,
    ):
        roles |= {role: number for role, number in better.items() if number is not None}
    return roles


def out_of_reach(spec: Spec, tokens: Collection[str]) -> Spec:
    """Returns a tokenizer with the same ids, in which no text spells any of `tokens`.

    Some models, such as XLM-R's, hold `<s>` as an ordinary piece too. The package's own switch
    for special tokens in text does not reach those.
    """
    # U+FFFF is reserved for a program's own use, so it is not found in text.
    names = {token: f"\uffff{place}\uffff" for place, token in enumerate(sorted(tokens))}
    model = dict(spec["model"])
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
