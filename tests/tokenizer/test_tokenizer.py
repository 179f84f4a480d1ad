"""Token ids equal the `tokenizers` library's, however text is cut, and so does decoded text."""

import json
import random
from functools import partial

import pytest
from harness.programs import tool
from harness.tokenizer_kinds import (
    DIGIT_GROUPS,
    END,
    FAMILIES,
    LLAMA2_NORMALIZER,
    LLAMA3,
    byte_level,
    metaspace,
    random_text,
    real_text,
    save,
    split,
    train_bytes,
    train_characters,
    train_own,
)
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors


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


def check_decoding(folder, tokenizer):
    """Compares the prefix, and the text that short runs of ids have in the middle of a text."""
    library = Tokenizer.from_file(str(tokenizer))
    dice, text = random.Random(4), random_text(4, 5000)
    starts = [dice.randrange(len(text)) for _ in range(500)]
    runs = [library.encode(text[at : at + 30], add_special_tokens=at % 4 == 0).ids for at in starts]
    runs.append([1 << 30])
    (folder / "ids.txt").write_text("".join(" ".join(map(str, run)) + "\n" for run in runs))
    prefix, *lines = tool("print_decoded", tokenizer, folder / "ids.txt").stdout.splitlines()
    assert [int(word) for word in prefix.split()] == library.encode("").ids
    end = [library.token_to_id(END)]
    opening = library.decode(end, skip_special_tokens=False)
    for run, line in zip(runs, lines, strict=True):
        ours = bytes.fromhex(line).decode(errors="replace")
        assert opening + ours == library.decode(end + run, skip_special_tokens=False), run


def download(name):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(name, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"cannot get {name}: {error}")


@pytest.fixture(params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def published(request):
    return download(request.param)


def test_published_tokenizers_give_the_library_s_ids(tmp_path, published):
    long_words = " " + "a" * 70_001 + " " * 3000 + "\n" * 3000 + "ab" * 9000
    text = real_text(500_000) + random_text(1, 50_000) + long_words
    assert check_text(tmp_path, published, text) > 10_000
    check_decoding(tmp_path, published)


@pytest.mark.parametrize("name", ["EleutherAI/pythia-160m", "ibm-granite/granite-4.0-350m"])
def test_more_published_tokenizers_give_the_library_s_ids(tmp_path, name):
    library = Tokenizer.from_file(download(name))
    library.add_special_tokens([END])
    library.save(str(tokenizer := tmp_path / "tokenizer.json"))
    assert check_text(tmp_path, tokenizer, real_text(100_000) + random_text(1, 20_000)) > 10_000
    check_decoding(tmp_path, tokenizer)


prefixed = partial(train_characters, normalizer=LLAMA2_NORMALIZER)
lossy = partial(train_bytes, steps=[byte_level()], all_bytes=False, unk_token="<unk>")
VARIANTS = {
    "prefix space": partial(
        train_bytes, steps=[pre_tokenizers.Digits(False), byte_level(prefix=True)]
    ),
    "unknown bytes": lossy,
    "fused bytes": partial(lossy, fuse_unk=True),
    "merges across words": partial(prefixed, within_words=False),
    "some fallback bytes": partial(prefixed, fallback=range(0xE0)),
    "unknown characters": partial(prefixed, fallback=(), fuse_unk=False),
    "dropped characters": partial(prefixed, fallback=(), unk_token=None),
    "spaces kept": partial(train_characters, normalizer=normalizers.Prepend("▁")),
    "both kinds of mark": partial(prefixed, pre_tokenizer=metaspace("always", splits=True)),
    **{
        f"metaspace {scheme}": partial(
            train_characters,
            pre_tokenizer=metaspace(scheme, splits=scheme != "first"),
            decoder=decoders.Metaspace(prepend_scheme=scheme),
            within_words=False,
        )
        for scheme in ("always", "first", "never")
    },
}
INDIVISIBLE = {
    "no pattern": [byte_level(False)],
    "own pattern": [split(Regex(r"[\S]{3}|\s\S|\d$"), invert=True), byte_level(False)],
    "literal": [split("e ."), byte_level()],
}


@pytest.mark.parametrize("kind", FAMILIES | VARIANTS)
def test_each_kind_gives_the_library_s_ids_wherever_text_is_cut_and_its_text(tmp_path, kind):
    tokenizer = (FAMILIES | VARIANTS)[kind](tmp_path)
    assert check_text(tmp_path, tokenizer, random_text(2, 40_000) + real_text(30_000)) > 500
    check_decoding(tmp_path, tokenizer)


def own(*steps, **keywords):
    return partial(train_own, steps=list(steps), **keywords)


def own_bytes(*steps, **keywords):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return own(*steps, **{"decoder": decoders.ByteLevel(), "alphabet": alphabet} | keywords)


def own_marks(*steps, **keywords):
    return own(*steps, **{"decoder": decoders.Metaspace()} | keywords)


BEHAVIORS = ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]
WORDS, SPACED = pre_tokenizers.Whitespace(), pre_tokenizers.WhitespaceSplit()
NFKC, STRIP = normalizers.NFKC(), normalizers.Strip()
PLAIN_LETTERS = [normalizers.NFD(), normalizers.Lowercase(), normalizers.StripAccents()]
OWN_KINDS = {
    "whitespace": own(WORDS),
    "plain letters": own(WORDS, pre_tokenizers.Digits(True), changes=PLAIN_LETTERS),
    "whole words": own(SPACED, ignore_merges=True, changes=[normalizers.NFKD()]),
    "prepended words": own(SPACED, changes=[normalizers.Prepend("▁")]),
    "delimiter": own(pre_tokenizers.CharDelimiterSplit(" ")),
    "suffix": own(
        pre_tokenizers.BertPreTokenizer(), end_of_word_suffix="</w>", decoder=decoders.BPEDecoder()
    ),
    "prefix": own(WORDS, continuing_subword_prefix="##", decoder=decoders.WordPiece()),
    "NFKC bytes": own_bytes(
        byte_level(), changes=[NFKC], post=processors.RobertaProcessing((END, 0), ("<s>", 2))
    ),
    "stripped bytes": own_bytes(byte_level(prefix=True), changes=[NFKC, STRIP]),
    "bytes of words": own_bytes(WORDS, byte_level(False, prefix=True)),
    "bytes with fallback": own_bytes(byte_level(), byte_fallback=True),
    "few bytes with fallback": own_bytes(byte_level(), byte_fallback=True, alphabet=()),
    "bytes with affixes": own_bytes(
        byte_level(), continuing_subword_prefix="##", end_of_word_suffix="</w>", decoder=None
    ),
    "kept matches": own_bytes(split(Regex(LLAMA3), "removed", invert=True), byte_level(False)),
    "steps after bytes": own_bytes(
        pre_tokenizers.Punctuation("contiguous"), byte_level(), pre_tokenizers.Digits(False)
    ),
    "NFKC marks": own_marks(metaspace("always", splits=True), changes=[NFKC]),
    "stripped marks": own_marks(metaspace("first"), changes=[*PLAIN_LETTERS, STRIP]),
    "marks on words": own_marks(SPACED, metaspace("always", splits=True)),
    "marks on digits": own_marks(pre_tokenizers.Digits(True), metaspace("always")),
    "steps after marks": own_marks(metaspace("first", splits=True), pre_tokenizers.Punctuation()),
    "replaced spaces": own_marks(
        split(" ", "merged_with_previous"), changes=[normalizers.Replace(" ", "▁")]
    ),
    **{
        f"punctuation {behavior}": own_bytes(pre_tokenizers.Punctuation(behavior), byte_level())
        for behavior in BEHAVIORS
    },
    **{
        f"spaces {behavior}": own_bytes(split(Regex(r"\s"), behavior), byte_level(False))
        for behavior in BEHAVIORS
        if behavior != "merged_with_previous"
    },
}


@pytest.mark.parametrize("kind", OWN_KINDS)
def test_tokenizers_that_people_train_give_the_library_s_ids_wherever_text_is_cut(tmp_path, kind):
    tokenizer = OWN_KINDS[kind](tmp_path)
    text = " \u0301" + random_text(5, 15_000) + "İ ΟΔΟΣ ﷺ ﬁ \n" + real_text(8000) + " \n"
    assert check_text(tmp_path, tokenizer, text) > 300


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", BEHAVIORS)
def test_every_behavior_of_a_split_follows_the_library(tmp_path, behavior, invert):
    text = "a-b--c---, -the cat-sat -- on -"
    path = train_bytes(tmp_path, [byte_level(False)], text=text)  # so merges span the pieces
    tokenizer = Tokenizer.from_file(str(path))
    steps = [split("-", behavior, invert=invert), byte_level(False, prefix=True)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.save(str(path))
    check_text(tmp_path, path, text + END + text[1:-1])


def decoded(folder, tokenizer, runs):
    (folder / "ids.txt").write_text("".join(" ".join(map(str, run)) + "\n" for run in runs))
    lines = tool("print_decoded", tokenizer, folder / "ids.txt").stdout.splitlines()
    return [bytes.fromhex(line).decode() for line in lines[1:]]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("whitespace", " the of , x"),
        ("suffix", "the of , x "),
        ("prefix", " the of, x"),
        ("bytes of words", " the of , x"),
        ("bytes with fallback", "the of, x"),
        ("NFKC marks", " the of, x"),
    ],
)
def test_their_words_are_decoded_apart(tmp_path, kind, text):
    tokenizer = OWN_KINDS[kind](tmp_path)
    assert decoded(tmp_path, tokenizer, [library_ids(tokenizer, "the of, x")]) == [text]


def test_a_roberta_processor_puts_its_start_token_first(tmp_path):
    (tmp_path / "ids.txt").touch()
    tokenizer = OWN_KINDS["NFKC bytes"](tmp_path)
    assert tool("print_decoded", tokenizer, tmp_path / "ids.txt").stdout.split() == ["2"]


PAIRS = [
    *[("The:", " of"), ("The:\n", "the"), ("The: ", "of"), ("The: ", " of"), ("th", "e")],
    *[("", "the"), ("the", ""), ("the", "7"), ("the ", "\n"), ("x\n", "\nx"), ("the", END + "of")],
    *[("the" + END, "of"), ("the<a>", " of"), ("the x<a", "of"), ("the right", "  of")],
    ("the", " of<a>the <a> x"),
]
ALL_KINDS = FAMILIES | VARIANTS | OWN_KINDS


def encode_pairs(tokenizer):
    lines = tool("print_pairs", tokenizer, *(text for pair in PAIRS for text in pair)).stdout
    runs = [[int(word) for word in line.split()] for line in lines.splitlines()]
    return zip(PAIRS, runs[::2], runs[1::2], strict=True)


@pytest.mark.parametrize(
    "kind",
    [
        *["gpt2", "llama2", "mistral", "prefix space", "merges across words", "both kinds of mark"],
        *["metaspace always", "metaspace first", "metaspace never", "stripped bytes"],
        *["stripped marks", "marks on words", "marks on digits", "bytes of words"],
    ],
)
def test_a_completion_has_the_spaces_that_it_has_in_the_joined_text(tmp_path, kind):
    tokenizer = ALL_KINDS[kind](tmp_path)
    library = Tokenizer.from_file(str(tokenizer))
    for (prompt, completion), prompt_ids, completion_ids in encode_pairs(tokenizer):
        assert prompt_ids == library.encode(prompt, add_special_tokens=False).ids
        joined = library.encode(prompt + completion, add_special_tokens=False).ids
        ours, theirs = (
            "".join(map(library.id_to_token, ids)) for ids in (prompt_ids + completion_ids, joined)
        )
        assert ours == theirs, (prompt, completion)


def test_without_such_spaces_the_two_are_encoded_separately(tmp_path, published):
    library = Tokenizer.from_file(published)
    for pair, *ids in encode_pairs(
        save(tmp_path, json.loads(library.to_str()), {"eos_token": END})
    ):
        assert ids == [library.encode(text).ids for text in pair]


@pytest.mark.parametrize("start", [" a", "▁a", END + "a", "x<a a", "  [left]a"])
@pytest.mark.parametrize("family", ["llama2", "mistral"])
def test_the_first_mark_follows_the_library(tmp_path, family, start):
    check_text(tmp_path, FAMILIES[family](tmp_path), start + " the end")


def test_text_in_an_unknown_script_without_spaces_can_be_cut(tmp_path):
    assert check_text(tmp_path, FAMILIES["llama2"](tmp_path, text="a b\n"), "ሰላም" * 20_000) > 500


@pytest.mark.parametrize("family", INDIVISIBLE)
def test_text_stays_whole_when_no_cut_is_known_to_be_safe(tmp_path, family):
    tokenizer = train_bytes(tmp_path, INDIVISIBLE[family])
    assert check_text(tmp_path, tokenizer, random_text(3, 30_000)) == 1


@pytest.mark.parametrize(
    "pattern", [r"\p{Han}+", r"[\p{Hira}\p{Kana}]+", r"\P{Han}+", r"\p{^Hani}+"]
)
def test_a_script_class_leaves_out_the_punctuation_that_scripts_share(tmp_path, pattern):
    text = "漢字。漢字、かなー「カナ」・字〆\n" * 20
    unsplit = train_bytes(tmp_path, [byte_level(False)], text=text)  # so merges span the classes
    tokenizer = Tokenizer.from_file(str(unsplit))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split(Regex(pattern)), byte_level(False)])
    tokenizer.save(str(unsplit))
    check_text(tmp_path, unsplit, text)


def test_a_contraction_stays_with_its_word_where_the_pattern_joins_them(tmp_path):
    text = "it's we'll, I'M: don't" * 20
    assert check_text(tmp_path, FAMILIES["phi4-mini"](tmp_path, text=text), text) > 20


def test_digits_are_grouped_from_where_the_library_ends_a_word(tmp_path):
    after = "_‿a\u0301²¼①Ⅷ\u200dⒶ©.- \n"
    text = "".join(f"{'1234567'[:count]}{end}x " for count in (4, 5, 7) for end in after)
    tokenizer = train_bytes(tmp_path, [byte_level(False)], text=text)  # so merges span the groups
    library = Tokenizer.from_file(str(tokenizer))
    library.pre_tokenizer = pre_tokenizers.Sequence([split(Regex(DIGIT_GROUPS)), byte_level()])
    library.save(str(tokenizer))
    assert check_text(tmp_path, tokenizer, text + "1234567" * 1500) > 40


def tiny(**changes):
    model = {"vocab": {"a": 0, "b": 1, "ab": 2, "Ċ": 3, "</s>": 4}, "merges": ["a b"]}
    tree = {
        "added_tokens": [{"id": 5, "content": END, "special": True}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    }
    return tree | changes | {"model": model | changes.get("model", {})}


def without_bytes(**changes):
    return changes | {"pre_tokenizer": None}


def normalizing(*steps):
    return {"normalizer": {"type": "Sequence", "normalizers": steps}}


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
        ({"model": {"byte_fallback": True, "end_of_word_suffix": "</w>"}}, END, "byte_fallback"),
        ({"model": {"dropout": 0.1}}, END, "dropout"),
        ({"model": {"continuing_subword_prefix": "##"}}, END, "merge 1 is not"),
        ({"model": {"unk_token": "?"}}, END, "unk_token"),
        ({"model": {"merges": ["a b", ["b", "a"]]}}, END, "merge 2 is not"),
        ({"model": {"merges": None}}, END, "name a tokenizer.json"),
        ({"model": {"vocab": {"a": -1}}}, END, 'the id of the token "a"'),
        ({"added_tokens": [{"content": "x"}]}, END, '"added_tokens.id" is absent'),
        ({"normalizer": {"type": "Precompiled"}}, END, "Precompiled"),
        (normalizing({"type": "Prepend", "prepend": "▁"}, {"type": "NFC"}), END, "before Prepend"),
        (without_bytes(normalizer={"type": "Prepend", "prepend": "ab"}), END, "one visible"),
        (without_bytes(normalizer={"type": "Replace", "pattern": {"Regex": " "}}), END, "Replace"),
        (without_bytes(model={"unk_token": "?"}), END, "unk_token"),
        ({"model": {"vocab": {"a": 0, "b": 0, "ab": 1}}}, END, "have one id"),
        ({"pre_tokenizer": {"type": "UnicodeScripts"}}, END, "UnicodeScripts"),
        ({"pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "last"}}, END, "last"),
        ({"post_processor": {"type": "BertProcessing"}}, END, "post_processor.cls"),
        (
            {
                "post_processor": {
                    "type": "TemplateProcessing",
                    "single": [{"SpecialToken": {"id": "?"}}],
                }
            },
            END,
            "special_tokens",
        ),
        ({"decoder": {"type": "CTC"}}, END, "CTC"),
        ({"decoder": {"type": "Strip", "content": " ", "start": 1}}, END, "only after Fuse"),
        (split_step(" ", "Dropped"), END, "Dropped"),
        (split_step(r"\p{N}{1,3}+"), END, 'from "}+"'),
        (split_step(r"a|\w+"), END, r'from "\w+"'),
        (split_step(r"\pL"), END, r'from "\pL"'),
        (split_step(r"\xc3\xa9"), END, r'from "\xc3'),
        (split_step("a{2}?b"), END, 'from "{2}?b"'),
        (split_step("a(?i)b|c"), END, 'from "(?i)b|c"'),
        (split_step("a*"), END, "can match empty text"),
        (split_step("(a"), END, "missing closing parenthesis"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, changes, end, words):
    tokenizer = save(tmp_path, tiny(**changes))
    assert words in print_tokens(tmp_path, tokenizer, "ab", end, status=2).stderr


@pytest.mark.parametrize("name", ["tokenizer.model", "tekken.json", "vocab.json"])
def test_an_older_format_gets_the_way_to_convert_it(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for path in (tmp_path, tmp_path / name):
        message = print_tokens(tmp_path, path, "ab", END, status=2).stderr
        assert f"{name} cannot be read" in message
        assert "save_pretrained" in message


def test_an_end_token_is_found_though_normalising_changes_it(tmp_path):
    tokenizer = FAMILIES["llama2"](tmp_path)
    expected = Tokenizer.from_file(str(tokenizer)).token_to_id("[left]")
    assert our_ids(tmp_path, tokenizer, "ab", "[left]")[-1] == expected


def test_a_word_beyond_the_limit_is_refused_with_its_line(tmp_path):
    text = "a b\n" * 10 + "a" * (17 << 20)
    message = print_tokens(tmp_path, save(tmp_path, tiny()), text, END, status=2).stderr
    assert "text.txt, from line 11: more than 16.0 MiB of text without a word break" in message
