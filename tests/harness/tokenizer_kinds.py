"""Small trained tokenizers with the parts of each published family's, and text to try them on."""

import json
import random
import sysconfig
import unicodedata
from functools import cache, partial
from pathlib import Path

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from harness.programs import ROOT

END = "<|endoftext|>"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN3_5 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
NEMO = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{CONTRACTION}"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DIGIT_GROUPS = r"\d{1,3}(?=(?:\d{3})*\b)"
LLAMA2_NORMALIZER = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
LLAMA2_DECODER = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
)
ADDED = [
    AddedToken("<a>", normalized=False),
    AddedToken("<a><b>", normalized=False),
    AddedToken("x<a", normalized=True),
    AddedToken("two words.", normalized=False),
    AddedToken("[left]", lstrip=True),
    AddedToken("right", rstrip=True),
    AddedToken("-alone", single_word=True),
    AddedToken("cafe\u0301;", normalized=True),
]
FRAGMENTS = [
    *[" ", " ", "  ", "\n", "\n\n", "\r\n", "\t", " \n ", "\x0b", "\x1c", "\x85", "\xa0"],
    *["\u180e", "\u2000", "\u2028", "\u3000", "\ufeff", "\u200d", ".", ",", "_", "。", "'", "-"],
    *["'s", "'S", "'ſ", "'ll", "'Re", "the", "The", " of", "x", "7", "2024", "٣", "½", "Ⅷ", "Ⓐ"],
    *["é", "e\u0301", "\u0323", "\u0307", "\u0958", "\u212a", "\u037e", "\u0338", "=", "漢字"],
    *["\u1100", "\u1161", "\u11a7", "\u11a8", "가", "🙂", END, "<|end", "<|im_end|>", "café"],
    *["▁", "/", "<s>", "<0x0A>", "><"],
    *[token.content for token in ADDED],
]


@cache
def random_text(seed, count):
    """Fragments that sit on the rules' edges, among characters from all over Unicode.

    Those are characters of Unicode 3.2, on which the libraries' differing tables agree.
    """
    dice = random.Random(seed)
    parts = ["start"]
    while len(parts) < count:
        character = chr(dice.randrange(1, dice.choice([0x80, 0x800, 0x3400, 0x30000])))
        if dice.random() < 0.7:
            parts.append(dice.choice(FRAGMENTS))
        elif unicodedata.ucd_3_2_0.category(character) not in ("Cn", "Cs"):
            parts.append(character)
    return "".join(parts)


@cache
def real_text(size):
    """This project's prose and C, then Python's standard library."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = [*ROOT.glob("docs/*.md"), *ROOT.glob("src/base/*"), *sorted(library.glob("*.py"))]
    return "".join(path.read_text(encoding="utf-8") for path in paths)[:size]


def byte_level(regex=True, prefix=False):
    return pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=regex)


def split(pattern, behavior="isolated", **keywords):
    return pre_tokenizers.Split(pattern, behavior, **keywords)


def metaspace(scheme, splits=False):
    return pre_tokenizers.Metaspace(prepend_scheme=scheme, split=splits)


def byte_tokenizer(*special_tokens):
    """Ids below 256 are bytes, in the order of their spellings. The special tokens follow."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = byte_level()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens))
    return tokenizer


def learn(tokenizer, text, size, **options):
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    tokenizer.train_from_iterator((text or random_text(0, 5000)).splitlines(keepends=True), trainer)


def template(tokenizer):
    return processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )


def train_bytes(
    folder, steps, *, text=None, size=700, nfc=False, all_bytes=True, bos=False, **model
):
    tokenizer = Tokenizer(models.BPE(**model))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if nfc:
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC()])
    learn(
        tokenizer,
        text,
        size,
        special_tokens=[END, "<unk>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if all_bytes else [],
        limit_alphabet=256 if all_bytes else 100,
    )
    tokenizer.add_tokens(ADDED)
    steps_after = [processors.ByteLevel(), *([template(tokenizer)] if bos else [])]
    tokenizer.post_processor = processors.Sequence(steps_after)
    tree = json.loads(tokenizer.to_str())
    if model.get("ignore_merges"):
        del tree["model"]["merges"][-300:]  # leaves vocabulary entries that no merge makes
    return save(folder, tree, {"eos_token": END})


def train_characters(
    folder,
    *,
    text=None,
    size=900,
    normalizer=None,
    pre_tokenizer=None,
    decoder=LLAMA2_DECODER,
    fallback=range(256),
    within_words=True,
    **model,
):
    """As SentencePiece does by default, this learns no merge across words if `within_words`."""
    model = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": bool(fallback)} | model
    learner = Tokenizer(models.BPE())
    learner.normalizer = LLAMA2_NORMALIZER
    if within_words:
        learner.pre_tokenizer = split(Regex("▁*[^▁\n]+|▁+"))
    learn(learner, text, size, limit_alphabet=150)
    learnt = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokens = ["<unk>", "<s>", END, *(f"<0x{byte:02X}>" for byte in fallback), *learnt["vocab"]]
    if fallback and not within_words:
        merges += [("<0xA0>", "▁"), ("x", "<0xE2>")]
        tokens += ["<0xA0>▁", "x<0xE2>"]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, **{k: v for k, v in model.items() if v}))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder, tokenizer.post_processor = decoder, template(tokenizer)
    tokenizer.add_special_tokens(["<unk>", "<s>", END])
    tokenizer.add_tokens(ADDED)
    return save(folder, json.loads(tokenizer.to_str()), {"eos_token": END})


def train_gemma(folder):
    """Runs of line breaks, of tabs and of marks are added tokens, as are many spare ones."""
    path = train_characters(
        folder,
        normalizer=normalizers.Replace(" ", "▁"),
        pre_tokenizer=split(" ", "merged_with_previous"),
        decoder=decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        ),
        size=700,
        within_words=False,
    )
    tokenizer = Tokenizer.from_file(str(path))
    runs = ["\n", "\n\n", "\n\n\n", "\t", "\t\t", "▁▁", "▁▁▁"]
    spares = [f"<unused{number}>" for number in range(120)]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in runs + spares])
    tokenizer.save(str(path))
    return path


def train_own(folder, steps, *, changes=(), decoder=None, post=None, alphabet=(), **model):
    """As the tokenizers library's guide has people do. `alphabet` is added to the text's own."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", **model))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.normalizer = normalizers.Sequence(list(changes)) if changes else None
    tokenizer.decoder, tokenizer.post_processor = decoder, post
    affixes = {name: text for name, text in model.items() if isinstance(text, str)}
    fallback = [f"<0x{byte:02X}>" for byte in range(256) if model.get("byte_fallback")]
    special = [END, "<unk>", "<s>", *fallback]
    options = {"initial_alphabet": list(alphabet), "limit_alphabet": len(alphabet) or 150}
    learn(tokenizer, None, 1200, special_tokens=special, **options, **affixes)
    tokenizer.add_tokens(ADDED)
    tree = json.loads(tokenizer.to_str())
    tree["added_tokens"] = [
        each for each in tree["added_tokens"] if each["content"] not in fallback
    ]
    if model.get("ignore_merges"):
        del tree["model"]["merges"][-300:]
    return save(folder, tree, {"eos_token": END})


def save(folder, tree, config=None):
    (folder / "tokenizer.json").write_text(json.dumps(tree))
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder / "tokenizer.json"


FAMILIES = {
    "gpt2": partial(train_bytes, steps=[byte_level()]),
    "smollm2": partial(
        train_bytes, steps=[pre_tokenizers.Digits(True), byte_level()], all_bytes=False
    ),
    "llama3": partial(
        train_bytes, steps=[split(Regex(LLAMA3)), byte_level(False)], bos=True, ignore_merges=True
    ),
    "qwen2": partial(
        train_bytes,
        steps=[split(Regex(QWEN2)), byte_level(False)],
        nfc=True,
        continuing_subword_prefix="",
        end_of_word_suffix="",
    ),
    "qwen3.5": partial(train_bytes, steps=[split(Regex(QWEN3_5)), byte_level(False)], nfc=True),
    "mistral-nemo": partial(
        train_bytes, steps=[split(Regex(NEMO)), byte_level(False)], bos=True, ignore_merges=True
    ),
    "llama2": partial(train_characters, normalizer=LLAMA2_NORMALIZER),
    "mistral": partial(train_characters, pre_tokenizer=metaspace("first")),
    "gemma": train_gemma,
    "neox": partial(train_bytes, steps=[byte_level()], nfc=True),
    "olmo2": partial(
        train_bytes, steps=[split(Regex(LLAMA3), "removed", invert=True), byte_level(False)]
    ),
    "phi4-mini": partial(
        train_bytes, steps=[split(Regex(O200K), "removed", invert=True), byte_level(False)]
    ),
    "command-r": partial(
        train_bytes, steps=[pre_tokenizers.Digits(True), byte_level()], nfc=True, bos=True
    ),
    "tiny-aya": partial(
        train_bytes,
        steps=[split(Regex(DIGIT_GROUPS)), split(Regex(O200K)), byte_level(False)],
        bos=True,
    ),
}
