"""Small tokenizers and chat templates of the usual families, and synthetic text for them."""

import json
import string

import numpy as np

SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|open|>", "<|role|>", "<|shut|>", "<|call|>"]
WORDS = ["the", "then", "a", "an", "user", "assistant", "think", "so", "é", "yes.", "\n", "<b>"]
_MERGES = ["t h", "th e", "_ the", "_ a", "_a n", "s o", "_ so", "e r", "_ y", "u s", "_ th"]


def write_tokenizer(folder, family="bytes", **config):
    """Writes a byte-level one, as GPT-2's is, or one that marks spaces, as Llama 2's does."""
    space = "Ġ" if family == "bytes" else "▁"
    merges = [pair.replace("_", space).split() for pair in _MERGES]
    if family == "bytes":
        shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
        letters = [*map(chr, shown), *(chr(256 + n) for n in range(256 - len(shown)))]
        merges += [["Ċ", "Ċ"], [">", "Ċ"]]
        splitter = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
        splitter["trim_offsets"] = False
    else:
        letters = [*string.ascii_letters, *string.digits, *string.punctuation, "\n", "é", space]
        splitter = {"type": "Metaspace", "replacement": space, "prepend_scheme": "first"}
        splitter["split"] = False
    tokens = [*SPECIAL, *letters, *map("".join, merges)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    text = {"Sequence": {"id": "A", "type_id": 0}}
    leading = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    model = {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": token, "special": True, **flags} for n, token in enumerate(SPECIAL)
        ],
        "pre_tokenizer": splitter,
        "post_processor": None if family == "bytes" else leading,
        "model": model | ({} if family == "bytes" else {"unk_token": "<unk>"}),
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def reference_encoder(folder, **options):
    """Returns a function from a text to its ids, straight from the `tokenizers` package."""
    import tokenizers

    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core = core.compile() if hasattr(core, "compile") else core
    return lambda text: core.encode(text, **options).ids


def sentences(count, seed=0, longest=12):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, longest, count)
    return [" ".join(["so", *rng.choice(WORDS, size), "yes."]) for size in sizes]


def chats(count, seed=0):
    """Some have a system message, a last question with no reply, or replies that think first."""
    rng, texts, found = np.random.default_rng(seed), iter(sentences(20 * count, seed)), []
    for _ in range(count):
        roles = ["system"] * rng.integers(2) + ["user", "assistant"] * rng.integers(1, 4)
        found.append([])
        for role in roles + ["user"] * (rng.random() < 0.2):
            thinks = role == "assistant" and rng.random() < 0.5
            thought = f"<think>\n{next(texts)}\n</think>\n\n" * thinks
            found[-1].append({"role": role, "content": thought + next(texts)})
    return found


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


# Each has "«" and "»" around what is to be learned.
TEMPLATES = {
    "roles in a line": """
        {% for m in messages %}{{ '<|open|>' + m.role + '\\n' }}
        {% if m.role == 'assistant' %}«{{ m.content + '<|shut|>' }}»
        {% else %}{{ m.content + '<|shut|>' }}{% endif %}{{ '\\n' }}{% endfor %}
        {% if add_generation_prompt %}{{ '<|open|>assistant\\n' }}{% endif %}""",
    "headers and a date": """
        {{ bos_token + '<|open|>system<|role|>\\n\\n' + strftime_now('%Y')[:2] + '<|shut|>' }}
        {% for m in messages %}{{ '<|open|>' + m.role + '<|role|>\\n\\n' }}
        {% if m.role == 'assistant' %}«{{ m.content | trim + '<|shut|>' }}»
        {% else %}{{ m.content | trim + '<|shut|>' }}{% endif %}{% endfor %}
        {% if add_generation_prompt %}{{ '<|open|>assistant<|role|>\\n\\n' }}{% endif %}""",
    "the system message moves to the last question": """
        {% set asked = messages | selectattr('role', 'eq', 'user') | list %}{{ bos_token }}
        {% for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' }}
        {% if m is sameas asked[-1] and messages[0].role == 'system' %}
        {{ messages[0].content + '\\n\\n' }}{% endif %}{{ m.content + ' [/INST]' }}
        {% elif m.role == 'assistant' %}«{{ ' ' + m.content + ' ' + eos_token }}»
        {% endif %}{% endfor %}""",
    "only the last reply thinks": """
        {% for m in messages %}{{ '<|open|>' + m.role + '\\n' }}
        {% if m.role == 'assistant' %}«
        {% if loop.last and '</think>' not in m.content %}{{ '<think>\\n\\n</think>\\n\\n' }}
        {% endif %}{{ m.content if loop.last else m.content.split('</think>')[-1].lstrip() }}
        {{ '<|shut|>' }}»{% else %}{{ m.content + '<|shut|>' }}{% endif %}{{ '\\n' }}{% endfor %}
        {% if add_generation_prompt %}{{ '<|open|>assistant\\n' }}{% endif %}""",
    "the prompt opens a thought that no reply keeps": """
        {% for m in messages %}{% if m.role == 'assistant' %}{{ '<|role|>' }}
        «{{ m.content.split('</think>')[-1] + eos_token }}»
        {% else %}{{ '<|open|>' + m.content }}{% endif %}{% endfor %}
        {% if add_generation_prompt %}{{ '<|role|><think>\\n' }}{% endif %}""",
    "the chat has an end of its own": """
        {% for m in messages %}{{ '<|open|>' + m.role + ':\\n' }}
        {% if m.role == 'assistant' %}«{{ m.content + '<|shut|>' }}»
        {% else %}{{ m.content + '<|shut|>' }}{% endif %}{{ '\\n' }}{% endfor %}
        {{ '<|open|>assistant:\\n' if add_generation_prompt else eos_token }}""",
}


def template(name, tags=False):
    text = "".join(line.strip() for line in TEMPLATES[name].splitlines())
    return text.replace("«", "{% generation %}" * tags).replace("»", "{% endgeneration %}" * tags)
