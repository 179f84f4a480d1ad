"""Token ids equal those of the `tokenizers` library, however the text is cut into chunks."""

import json
import random
import sysconfig
import unicodedata
from pathlib import Path

import pytest
from harness.programs import ROOT, tool
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)

END = "<|endoftext|>"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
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
    *[token.content for token in ADDED],
]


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


def real_text(size):
    """This project's prose and C, then Python's standard library."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = [*ROOT.glob("docs/*.md"), *ROOT.glob("src/base/*"), *sorted(library.glob("*.py"))]
    return "".join(path.read_text(encoding="utf-8") for path in paths)[:size]


def byte_level(regex=True, prefix=False):
    return pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=regex)


def split(pattern, behavior="isolated", **keywords):
    return pre_tokenizers.Split(pattern, behavior, **keywords)


def train_tokenizer(folder, steps, nfc=False, all_bytes=True, **model):
    tokenizer = Tokenizer(models.BPE(**model))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if nfc:
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC()])
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=[END, "<unk>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if all_bytes else [],
        limit_alphabet=256 if all_bytes else 100,
        show_progress=False,
    )
    tokenizer.train_from_iterator(random_text(0, 5000).splitlines(keepends=True), trainer)
    tokenizer.add_tokens(ADDED)
    tree = json.loads(tokenizer.to_str())
    if model.get("ignore_merges"):
        del tree["model"]["merges"][-300:]  # leaves words that only the vocabulary knows
    return save(folder, tree, {"eos_token": END})


def save(folder, tree, config=None):
    (folder / "tokenizer.json").write_text(json.dumps(tree))
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder / "tokenizer.json"


def library_ids(tokenizer, text):
    return Tokenizer.from_file(str(tokenizer)).encode(text, add_special_tokens=False).ids


def print_tokens(folder, tokenizer, text, end="", status=0):
    (folder / "text.txt").write_bytes(text.encode())
    arguments = [tokenizer, end, 1 << 20, 3, folder / "cache", folder / "text.txt"]
    return tool("print_tokens", *arguments, status=status)


def our_ids(*arguments, **keywords):
    return [int(word) for word in print_tokens(*arguments, **keywords).stdout.split()]


def assert_same(ours, theirs):
    """Shows the first difference only: pytest would take minutes to explain two long lists."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((i for i, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    assert ours[at : at + 8] == theirs[at : at + 8], f"from token {at}"


def check_text(folder, tokenizer, text):
    """Compares the file's ids, and those got by cutting wherever allowed. Counts the pieces."""
    expected = library_ids(tokenizer, text)
    assert_same(our_ids(folder, tokenizer, text, END)[:-1], expected)
    pieces = tool("print_cuts", tokenizer, folder / "text.txt").stdout
    assert_same([int(word) for word in pieces.split()], expected)
    return pieces.count("\n")


@pytest.fixture(params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def published(request):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(request.param, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"cannot get {request.param}: {error}")


def test_published_tokenizers_give_the_library_s_ids(tmp_path, published):
    long_words = " " + "a" * 70_001 + " " * 3000 + "\n" * 3000 + "ab" * 9000
    text = real_text(500_000) + random_text(1, 50_000) + long_words
    assert check_text(tmp_path, published, text) > 10_000


DIVISIBLE = {
    "gpt2": ([byte_level()], {}),
    "prefix space": ([pre_tokenizers.Digits(False), byte_level(prefix=True)], {}),
    "smollm2": ([pre_tokenizers.Digits(True), byte_level()], {"all_bytes": False}),
    "llama3": ([split(Regex(LLAMA3)), byte_level(False)], {"ignore_merges": True}),
    "qwen2": ([split(Regex(QWEN2)), byte_level(False)], {"nfc": True}),
    "unknown": ([byte_level()], {"all_bytes": False, "unk_token": "<unk>"}),
    "fused": ([byte_level()], {"all_bytes": False, "unk_token": "<unk>", "fuse_unk": True}),
}
INDIVISIBLE = {
    "no pattern": [byte_level(False)],
    "own pattern": [split(Regex(r"[\S]{3}|\s\S|\d$"), invert=True), byte_level(False)],
    "literal": [split("e ."), byte_level()],
}


@pytest.mark.parametrize("family", DIVISIBLE)
def test_each_component_gives_the_library_s_ids_wherever_text_is_cut(tmp_path, family):
    steps, options = DIVISIBLE[family]
    tokenizer = train_tokenizer(tmp_path, steps, **options)
    assert check_text(tmp_path, tokenizer, random_text(2, 40_000)) > 500


@pytest.mark.parametrize("family", INDIVISIBLE)
def test_text_stays_whole_when_no_cut_is_known_to_be_safe(tmp_path, family):
    tokenizer = train_tokenizer(tmp_path, INDIVISIBLE[family])
    assert check_text(tmp_path, tokenizer, random_text(3, 30_000)) == 1


def tiny(**changes):
    model = {"vocab": {"a": 0, "b": 1, "ab": 2, "Ċ": 3, "</s>": 4}, "merges": ["a b"]}
    tree = {
        "added_tokens": [{"id": 5, "content": END, "special": True}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    }
    return tree | changes | {"model": model | changes.get("model", {})}


def split_step(pattern, behavior="Isolated"):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [step, {"type": "ByteLevel"}]}}


@pytest.mark.parametrize(
    ("config", "option", "expected"),
    [
        ({"eos_token": END}, "", 5),
        ({"eos_token": {"content": "</s>"}, "model_max_length": 10**30}, "", 4),
        ({"eos_token": END}, "</s>", 4),
        (None, "\n", 3),
    ],
)
def test_the_end_token_comes_from_the_option_or_the_config(tmp_path, config, option, expected):
    save(tmp_path, tiny(), config)
    assert our_ids(tmp_path, tmp_path, "abb", option) == [2, 1, expected]


@pytest.mark.parametrize(
    ("changes", "end", "words"),
    [
        ({}, "", "give its text with --end-token"),
        ({}, "ba", 'the end token "ba" is not one token'),
        ({"model": {"type": "Unigram"}}, END, "Unigram"),
        ({"model": {"byte_fallback": True}}, END, "byte_fallback"),
        ({"model": {"dropout": 0.1}}, END, "dropout"),
        ({"model": {"end_of_word_suffix": "</w>"}}, END, "end_of_word_suffix"),
        ({"model": {"continuing_subword_prefix": "##"}}, END, "continuing_subword_prefix"),
        ({"model": {"unk_token": "?"}}, END, "unk_token"),
        ({"model": {"merges": ["a b", ["b", "a"]]}}, END, "merge 2 is not"),
        ({"model": {"merges": None}}, END, "name a tokenizer.json"),
        ({"model": {"vocab": {"a": -1}}}, END, 'the id of the token "a"'),
        ({"added_tokens": [{"content": "x"}]}, END, '"added_tokens.id" is absent'),
        ({"normalizer": {"type": "NFKC"}}, END, "NFKC"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, END, "Metaspace"),
        ({"pre_tokenizer": None}, END, "no ByteLevel pre-tokenizer"),
        (split_step(" ", "Removed"), END, "Removed"),
        (split_step(r"\p{N}{1,3}+"), END, 'from "}+"'),
        (split_step(r"a|\w+"), END, r'from "\w+"'),
        (split_step("a*"), END, "can match empty text"),
        (split_step("(a"), END, "missing closing parenthesis"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, changes, end, words):
    tokenizer = save(tmp_path, tiny(**changes))
    assert words in print_tokens(tmp_path, tokenizer, "ab", end, status=2).stderr


def test_a_word_beyond_the_limit_is_refused_with_its_line(tmp_path):
    text = "a b\n" * 10 + "a" * (17 << 20)
    message = print_tokens(tmp_path, save(tmp_path, tiny()), text, END, status=2).stderr
    assert "text.txt, from line 11: more than 16.0 MiB of text without a word break" in message
