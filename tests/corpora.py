"""A tiny vocabulary, and synthetic tables in its words."""

import hashlib
import json
import random

from tests.shards import instances

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [f"w{number}" for number in range(300)]
VOCABULARY = [*SPECIAL, "|", "text", "real", ".", "true", "café", "1", "50", "7", *WORDS]


def write_tokenizer(path, vocabulary=VOCABULARY, **changes):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    ids = {token: number for number, token in enumerate(vocabulary)}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True, **flags}
            for token in SPECIAL
            if token in ids
        ],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }
    path.write_text(json.dumps(spec | changes))
    return path


def words(start, stop):
    return " ".join(WORDS[start:stop])


def heading(name, kind="text", sample=None):
    return {"name": name, "type": kind, "sample_value": {"value": sample}}


def web_table(names, rows, before=(), after=()):
    table = {"header": [n if isinstance(n, dict) else heading(n) for n in names], "data": rows}
    return {"uuid": "web-1", "table": table, "context_before": before, "context_after": after}


def wiki_table(names, rows, paragraphs=(), caption=None):
    data = [[["th", name] for name in names], *([["td", cell] for cell in row] for row in rows)]
    entry = {"uuid": "wiki-1", "header": [heading(name) for name in names], "data": data}
    return entry | {"context_before": paragraphs, "caption": caption}


def random_tables(count, seed=0):
    rng = random.Random(seed)

    def phrase(most):
        return " ".join(rng.choices(WORDS, k=1 + int(rng.random() * most)))

    for number in range(count):
        names = [phrase(3) for _ in range(1 + number % 12)]
        rows = [[phrase(7) for _ in names] for _ in range(3)]
        before, after = ([phrase(20) for _ in range(number % n)] for n in (5, 3))
        if number % 2:
            yield web_table(names, rows, before, after)
        else:
            yield wiki_table(names, rows, [before, after], phrase(4))


def write_lines(path, entries):
    lines = (entry if isinstance(entry, str) else json.dumps(entry) for entry in entries)
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def goes_to_dev(text, share=0.1, seed=0):
    """The rule for a record's side, as the manual gives it."""
    return int(hashlib.sha256(f"{seed}\n{text}".encode()).hexdigest()[:16], 16) < share * 2**64


def unmasked(row):
    """An instance's tokens as text, with its labels put back."""
    ids = list(row["token_ids"])
    for place, label in zip(row["masked_lm_positions"], row["masked_lm_label_ids"], strict=True):
        ids[place] = label
    return [VOCABULARY[number] for number in ids]


def texts(path):
    return [" ".join(unmasked(row)) for row in instances(path)]


def contents(folder):
    """The bytes of every file below a folder, hidden ones included."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
