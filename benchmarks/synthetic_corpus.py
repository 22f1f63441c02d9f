"""Synthetic tables and text, and a WordPiece tokenizer for them that is built as BERT's is."""

import functools
import itertools
import json
import random
from pathlib import Path

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_SYLLABLES = [consonant + vowel for consonant in "bdfghklmnprstvwz" for vowel in "aeiou"]


@functools.cache
def _words() -> tuple[list[str], list[float]]:
    """100,000 words, short ones first, and their cumulative weights under Zipf's law."""
    spellings = (itertools.product(_SYLLABLES, repeat=size) for size in (1, 2, 3))
    words = list(itertools.islice(map("".join, itertools.chain(*spellings)), 100_000))
    return words, list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))


def write_tokenizer(path: Path) -> None:
    """The 30,000 commonest words are whole tokens, and the others split."""
    pieces = ["|", ".", "text", "real", *("##" + s for s in _SYLLABLES), *_words()[0][:30_000]]
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model["max_input_chars_per_word"] = 100
    model["vocab"] = {token: number for number, token in enumerate(_SPECIAL + pieces)}
    normalizer = dict.fromkeys(["clean_text", "handle_chinese_chars", "lowercase"], True)
    spec = {"version": "1.0", "added_tokens": [], "model": model}
    spec["normalizer"] = {"type": "BertNormalizer", "strip_accents": None, **normalizer}
    spec["pre_tokenizer"] = {"type": "BertPreTokenizer"}
    path.write_text(json.dumps(spec))


def write_corpus(path: Path, form: str, count: int) -> None:
    """A table has 6 columns, 12 rows and 6 sentences a side. A line of text has 10 sentences."""
    rng, (words, weights) = random.Random(0), _words()

    def phrases(count: int, most: int, end: str = "") -> list[str]:
        sizes = (rng.randint(1, most) for _ in range(count))
        return [" ".join(rng.choices(words, cum_weights=weights, k=size)) + end for size in sizes]

    def table() -> str:
        header = [{"name": name, "type": "text"} for name in phrases(6, 3)]
        body = {"header": header, "data": [phrases(6, 4) for _ in range(12)]}
        sides = {side: phrases(6, 40, ".") for side in ("context_before", "context_after")}
        return json.dumps({"uuid": "synthetic", "table": body, **sides})

    with open(path, "w") as file:
        for _ in range(count):
            print(table() if form == "tables" else " ".join(phrases(10, 40, ".")), file=file)
