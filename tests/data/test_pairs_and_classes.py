"""What the command makes of rows for --objective dpo, reward and classify, and what it refuses."""

import csv
import re

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import programs, runs
from harness.chat_templates import assistant, make_tokenizer, user
from harness.examples import byte_model, write_rows
from harness.files import write_json

PAIR = {"prompt": "ab", "chosen": "c", "rejected": "de"}
TALK = {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    else:
        write_rows(path, rows)
    return path


def labelled(*labels):
    return [{"text": f"t{at}", "label": label} for at, label in enumerate(labels)]


def make_chat_model(folder):
    sizes = {"vocab_size": len(make_tokenizer(folder, "chatml")), "max_position_embeddings": 256}
    write_json(folder / "config.json", runs.NARROW_LLAMA | sizes)
    return folder


@pytest.fixture
def chat_model(shared):
    return {"model": shared(make_chat_model), "tokenizer": None}


@pytest.fixture
def show(tmp_path):
    def run(objective, rows, name="a.jsonl", **options):
        data = write(tmp_path / name, rows) if rows else None
        given = byte_model(tmp_path) | {"data": data, "show": 100} | options
        return programs.shardline("tokenize", objective=objective, **given)

    return run


def classifier(tmp_path, *classes):
    """It needs no weights, since tokenize reads none."""
    head = {
        "architectures": ["GPT2ForSequenceClassification"],
        "id2label": dict(enumerate(classes)),
    }
    (tmp_path / "classifier").mkdir()
    return write_json(tmp_path / "classifier/config.json", runs.CONFIG | head).parent


def classes_in(result):
    return [(int(at), name) for at, name in re.findall(r'class (\d+) "(.*)"', result.stdout)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_both_sides_are_shown_and_pairs_are_counted(show, name):
    result = show("dpo", [{"q": "ab", "chosen": "c", "rejected": "de"}], name, prompt_field="q")
    assert result.stdout.splitlines() == [
        "Row 1, chosen: 4 tokens, 2 trained",
        '  context "ab"',
        '  TRAINED "c<end>"',
        "Row 1, rejected: 5 tokens, 3 trained",
        '  context "ab"',
        '  TRAINED "de<end>"',
    ]
    assert "1 pair, 5 target tokens" in result.stderr


def test_a_reward_is_read_before_the_padding_token(show):
    assert show("reward", [PAIR]).stdout.splitlines()[:3] == [
        "Row 1, chosen: 3 tokens",
        '  context "ab"',
        '  SCORED  "c"',
    ]


def test_chats_in_a_table_are_those_in_json(show, chat_model):
    rows = [TALK | {"prompt": "q", "messages": TALK["chosen"], "prompt_id": "f00"}]
    shown = {show("dpo", rows, name, **chat_model).stdout for name in ("a.jsonl", "a.csv")}
    assert len(shown) == 1
    assert 'TRAINED "b<|im_end|>\\n"' in shown.pop()


@pytest.mark.parametrize(
    ("objective", "row", "problem"),
    [
        ("dpo", {"prompt": "a", "chosen": "b"}, '"rejected" is missing'),
        ("dpo", {"chosen": "b", "rejected": "c"}, '"prompt" is missing'),
        ("dpo", PAIR | {"chosen": None}, '"chosen" is null'),
        ("reward", PAIR | {"rejected": " \n"}, '"rejected" is empty'),
        ("reward", PAIR | {"prompt": None}, '"prompt" is null'),
        ("classify", {"text": "a"}, '"label" is missing'),
        ("classify", {"text": "", "label": 0}, '"text" is empty'),
        ("classify", {"text": "a", "label": None}, '"label" is null'),
        ("classify", {"text": "a", "label": " "}, '"label" is empty'),
        ("classify", {"text": "a", "label": -1}, '"label" is -1, but classes count from 0'),
        ("classify", {"text": "a", "label": 10_000}, "at most 10000"),
        ("classify", {"text": "a", "label": "x" * 124}, "at most 123 bytes"),
        ("classify", {"text": "a", "label": "x\ny"}, "is one line"),
    ],
)
def test_a_bad_row_is_refused_or_skipped(show, objective, row, problem):
    good = labelled(0, 1) if objective == "classify" else [PAIR, PAIR]
    refusal = show(objective, [*good, row], status=2).stderr
    assert "a.jsonl, line 3: " in refusal and problem in refusal
    skipped = show(objective, [*good, row, good[0]], bad_rows="skip").stderr
    assert "1 bad row skipped" in skipped and re.search(r"Data +3 (pairs|rows)", skipped)


def test_a_bad_pair_of_chats_is_skipped_whole(show, chat_model):
    faults = {
        '"rejected" is missing or null': {"rejected": None},
        '"chosen" is empty': {"chosen": []},
        '"rejected" ends with a message that is empty': {"rejected": [user("q"), assistant(" ")]},
        '"rejected" does not end with a reply': {"rejected": [*TALK["chosen"], user("r")]},
        "do not begin with the same prompt": {"rejected": [user("r"), assistant("b")]},
    }
    rows = [*(TALK | fault for fault in faults.values()), TALK, TALK | {"prompt": "other"}]
    result = show("dpo", rows, bad_rows="skip", **chat_model)
    for line, problem in enumerate(faults, 1):
        assert re.search(f"line {line}: .*{problem}", result.stderr)
    assert "6 bad rows skipped" in result.stderr and "1 pair," in result.stderr
    assert re.findall('TRAINED "(.)', result.stdout) == ["a", "b"]


def test_dpo_refuses_a_reply_that_is_marked_untrained(show, chat_model):
    rows = [TALK | {"chosen": [user("q"), assistant("a", weight=0)]}]
    refusal = show("dpo", rows, bad_rows="skip", status=2, **chat_model).stderr
    assert '"chosen[1]" is marked as untrained' in refusal


@pytest.mark.parametrize(
    ("objective", "rows", "options", "problem"),
    [
        ("reward", [PAIR | {"margin": 2}], {}, "give --ignore-fields margin"),
        ("dpo", [PAIR | {"system": "Be brief"}], {}, "give --chat-template on"),
        ("dpo", [{"question": "q", "chosen": "a", "rejected": "b"}], {}, "with --prompt-field"),
        ("dpo", [PAIR], {"prompt_field": "ask"}, 'needs "chosen" with "rejected", and "ask"'),
        ("dpo", [PAIR], {"prompt_field": "chosen"}, "names a side of the pair"),
        ("dpo", [{"input_ids": [1, 2]}], {}, "a pair needs"),
        ("dpo", labelled(0, 1), {}, "give --objective classify"),
        ("dpo", [PAIR | {"rejected": "c"}], {}, "two sides that differ"),
        ("dpo", [PAIR], {"out": "ids.jsonl"}, "--out does not apply to --objective dpo"),
        ("next-token", [PAIR], {}, "give --objective dpo"),
        ("next-token", [TALK | {"messages": TALK["chosen"]}], {}, "give --objective dpo"),
        ("next-token", [{"sentence": "a", "label": 0}], {}, "give --objective classify"),
        ("classify", [PAIR], {}, "give --objective dpo"),
        ("classify", labelled(0, 1), {"label_field": "text"}, "both text and label"),
        ("classify", labelled(0, 1, 0.5), {}, 'line 3: the field "label" is 0.5, but regression'),
        ("classify", labelled(0, 1, [0, 1]), {}, 'line 3: the field "label" is a list'),
        ("classify", labelled(0, 1, "[0, 1]"), {}, 'line 3: the field "label" is a list'),
        ("classify", labelled(0, 1, "a"), {}, 'line 3: the label "a" is a name'),
        ("classify", labelled(3, 3.0), {}, 'the class "3", and one class only'),
        (
            "classify",
            [*labelled("b", "b"), {"text": "long" * 9, "label": "a"}],
            {"overlong": "drop", "seq_len": 20},
            'the class "b", and one class only',
        ),
        (
            "classify",
            [{"premise": "a", "hypothesis": "b", "label": 0}],
            {"text_field": "premise"},
            "--ignore-fields hypothesis",
        ),
        ("classify", labelled("a", " a"), {}, 'the class "a", and one class only'),
        ("classify", labelled(*(f"c{at}" for at in range(10_001))), {}, "limit of 10000 classes"),
    ],
)
def test_skipping_rows_does_not_hide_a_mistake(show, objective, rows, options, problem):
    assert problem in show(objective, rows, bad_rows="skip", status=2, **options).stderr


@pytest.mark.parametrize("objective", ["dpo", "classify"])
@pytest.mark.parametrize("name", ["a.txt", "a.bin"])
def test_a_stream_is_refused(show, tmp_path, objective, name):
    (tmp_path / name).write_bytes(b"a\0" * 40 if name == "a.bin" else b"some text")
    refusal = show(objective, None, data=tmp_path / name, status=2).stderr
    assert f"{name} is a stream of text or tokens" in refusal


def test_a_margin_may_be_ignored_and_a_label_changes_no_text(show):
    assert "1 pair" in show("reward", [PAIR | {"margin": 2}], ignore_fields="margin").stderr
    assert "TRAINED" in show("next-token", labelled(0, 1)).stdout


def test_a_pair_of_equal_sides_is_left_out_and_counted(show):
    summary = show("dpo", [PAIR, PAIR | {"rejected": "c"}]).stderr
    assert "line 2: the two sides are equal" in summary
    assert "1 pair, " in summary and "1 pair left out" in summary


@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_seq_len_limits_each_side(show, objective):
    rows = [
        PAIR,  # its longer side just fits
        {"prompt": "ab", "chosen": "c", "rejected": "defg"},
        {"prompt": "abcde", "chosen": "f", "rejected": "g"},
        {"prompt": "ab", "chosen": "cdef", "rejected": "cdeg"},
    ]
    refusal = show(objective, rows, seq_len=4, status=2).stderr
    assert 'line 2: the field "rejected", with its prompt, takes 6 positions' in refusal
    assert "1 pair, " in (dropped := show(objective, rows, seq_len=4, overlong="drop").stderr)
    assert "0 cut, 3 dropped" in dropped
    cut = show(objective, rows, seq_len=4, overlong="truncate")
    assert "1 cut, 0 dropped" in cut.stderr and "2 pairs left out" in cut.stderr
    assert "line 4: the two sides are equal within --seq-len" in cut.stderr
    assert cut.stdout.endswith('TRAINED "def"\n' if objective == "dpo" else 'SCORED  "e"\n')


def test_a_text_to_classify_is_never_split(show):
    rows = [{"text": "abc", "label": 0}, {"text": "abcd", "label": 1}]
    assert "line 2: the example takes 4" in show("classify", rows, seq_len=3, status=2).stderr
    assert show("classify", rows, seq_len=3, overlong="truncate").stdout.count('SCORED  "c"') == 2
    rows.append({"text": "c", "label": 2})
    dropped = show("classify", rows, seq_len=3, overlong="drop").stderr
    assert "3 classes: 0 (1 row), 1 (0 rows), 2 (1 row)" in dropped


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ((10, 0, 2), [(10, "10"), (0, "0"), (2, "2")]),
        ((1.0, 0.0), [(1, "1"), (0, "0")]),
        ((True, False), [(1, "true"), (0, "false")]),
        (("spam", "éh", " ham", "spam"), [(1, "spam"), (2, "éh"), (0, "ham"), (1, "spam")]),
    ],
)
def test_every_format_gives_the_same_classes(show, name, labels, classes):
    assert classes_in(show("classify", labelled(*labels), name)) == classes


@pytest.mark.parametrize("saved", [False, True])
def test_a_class_label_gives_its_names_in_its_own_order(show, tmp_path, saved):
    rows = datasets.Dataset.from_list(labelled(1, 0)).rename_column("label", "mood")
    rows = rows.cast_column("mood", datasets.ClassLabel(names=["sad", "glad"]))
    data = tmp_path / ("saved" if saved else "a.parquet")
    (rows.save_to_disk if saved else rows.to_parquet)(data)
    options = {"data": data, "label_field": "mood"}
    assert classes_in(show("classify", None, **options)) == [(1, "glad"), (0, "sad")]
    other = show("classify", None, **options, model=classifier(tmp_path, "glad", "sad"))
    assert classes_in(other) == [(0, "glad"), (1, "sad")]


@pytest.mark.parametrize(
    ("classes", "known", "unknown"),
    [
        (("pos", "neg"), {"neg": 1, "POS": 0, 1: 1}, "meh"),
        (("LABEL_0", "LABEL_1"), {1: 1}, 2),
        (("1", "2", "3"), {3: 2, 1: 0}, 0),
    ],
)
def test_labels_go_through_the_models_classes(show, tmp_path, classes, known, unknown):
    model = classifier(tmp_path, *classes)
    found = classes_in(show("classify", labelled(*known), model=model))
    assert found == [(at, classes[at]) for at in known.values()]
    refusal = show("classify", labelled(*known, unknown), model=model, status=2).stderr
    assert f'line {len(known) + 1}: the label "{unknown}" is none of the model' in refusal


def test_the_cache_tells_objectives_and_fields_apart(show, tmp_path):
    data = write(tmp_path / "a.jsonl", [row | {"b": 1 - row["label"]} for row in labelled(0, 1)])
    assert "TRAINED" in show("next-token", None, data=data).stdout
    assert classes_in(show("classify", None, data=data))[0] == (0, "0")
    assert classes_in(show("classify", None, data=data, label_field="b"))[0] == (1, "1")
    data = write(tmp_path / "b.jsonl", [PAIR])
    assert "TRAINED" in show("dpo", None, data=data).stdout
    assert "TRAINED" not in show("reward", None, data=data).stdout


def plan(tmp_path, **options):
    return programs.shardline("plan", objective="classify", **byte_model(tmp_path), **options)


@pytest.mark.parametrize("seq_len", [None, 8])
def test_the_classes_are_those_of_all_sources(tmp_path, seq_len):
    first = write(tmp_path / "a.jsonl", labelled("c", "c"))
    second = write(tmp_path / "b.csv", labelled("b", "a", "a"))
    summary = plan(tmp_path, data=[first, second], data_weights=[1, 1], seq_len=seq_len).stderr
    assert "3 classes: a (0 rows), b (0 rows), c (2 rows)" in summary
    assert "3 classes: a (2 rows), b (1 row), c (0 rows)" in summary


def test_a_class_that_is_held_out_stays_a_class(tmp_path):
    data = write(tmp_path / "a.jsonl", labelled("a", "b", "c", "d"))
    summary = plan(tmp_path, data=data, eval_split=0.5).stderr
    assert "4 classes" in summary
    assert summary.count("(1 row)") == summary.count("(0 rows)") == 2


def test_eval_data_brings_no_class_of_its_own(tmp_path):
    data = write(tmp_path / "a.jsonl", labelled("a", "b"))
    plan(tmp_path, data=data, eval_data=write(tmp_path / "b.jsonl", labelled("b")))
    other = write(tmp_path / "c.jsonl", labelled("b", "c"))
    refusal = plan(tmp_path, data=data, eval_data=other, status=2).stderr
    assert 'c.jsonl, line 2: the label "c" is none of' in refusal


def test_a_run_notices_that_its_labels_changed(tmp_path, out):
    data = write(tmp_path / "a.jsonl", labelled("a", "b", "a"))
    job = byte_model(tmp_path) | {"objective": "classify", "data": data, "steps": 2, "out": out}
    programs.shardline("train", **job, stop_after=1, ranks=2)
    for labels in ("aba", "bab", "abb"):
        write(data, labelled(*labels))
        result = programs.shardline("train", **job, resume="auto", stop_after=1, status=None)
        assert (result.returncode == 0) == (labels == "aba"), result.stderr
        assert labels == "aba" or "--data" in result.stderr
