"""With --stream on, the text of each row is a document, exactly as a text file is."""

import json

import numpy as np
import pytest
from harness import programs, runs
from harness.corpora import documents, write_corpus, write_files
from harness.examples import END, byte_model, write_rows
from harness.files import write_json
from harness.hub import REPOSITORY, MockDataHub
from harness.tokenizer_kinds import END as END_TEXT
from harness.tokenizer_kinds import FAMILIES, real_text
from tokenizers import Tokenizer

FORMATS = ["jsonl", "jsonl.gz", "jsonl.zst", "json", "csv", "tsv", "parquet", "arrow"]
PROSE = "A field that is long enough to be taken for something to train on."


@pytest.fixture
def model(tmp_path):
    return byte_model(tmp_path)


@pytest.fixture
def tokens(model, tmp_path):
    def tokenize(data, **options):
        out = tmp_path / "out.npy"
        options = model | {"stream": True, "overwrite": True} | options
        programs.shardline("tokenize", data=data, out=out, **options)
        return np.load(out).tolist()

    return tokenize


@pytest.fixture
def refusal(model):
    return lambda data, **options: (
        programs.shardline(
            "tokenize", **model, data=data, stream=True, show=1, status=2, **options
        ).stderr
    )


def as_bytes(texts):
    return [token for text in texts for token in [*text.encode(), END]]


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_gives_the_texts_end_to_end(tokens, tmp_path, kind):
    texts = documents(300, 200)
    data = write_corpus(tmp_path / f"rows.{kind}", texts, "content")
    assert tokens(data, text_field="content") == as_bytes(texts)


@pytest.mark.parametrize("family", ["gpt2", "llama3", "llama2", "mistral"])
def test_ids_are_the_librarys_and_those_of_files(tokens, tmp_path, family):
    (tmp_path / "tokenizer").mkdir()
    path = FAMILIES[family](tmp_path / "tokenizer")
    config = write_json(tmp_path / "wide.json", runs.CONFIG | {"vocab_size": 4000})
    options = {"model": config, "tokenizer": path}
    library = Tokenizer.from_file(str(path))
    end = library.token_to_id(END_TEXT)

    texts = [*documents(20, 30), real_text(300_000), " \n", f"a{END_TEXT}b", "a\r\nb"]
    rows = write_corpus(tmp_path / "plain.jsonl", texts)
    for bos in ("auto", "off"):
        encoded = library.encode_batch(texts, add_special_tokens=bos == "auto")
        expected = [token for text in encoded for token in [*text.ids, end]]
        assert tokens(rows, bos=bos, **options) == expected

    texts += [f"ended{END_TEXT}\n", END_TEXT, "<s>begun", "\ufeffmarked"]
    rows, files = write_corpus(tmp_path / "odd.jsonl", texts), write_files(tmp_path / "odd", texts)
    assert tokens(rows, **options) == tokens(files, stream=False, **options)


@pytest.mark.parametrize("ranks", [1, 3])
def test_rows_train_to_the_weights_of_files(train, tmp_path, ranks):
    texts = documents(400, 200)
    job = runs.tiny_job(tmp_path) | {"ranks": ranks, "steps": 4, "eval_split": 0.001}
    expected = runs.outcome(train(**job | {"data": write_files(tmp_path / "files", texts)}).folder)
    for kind in ("jsonl.gz", "csv", "parquet"):
        data = write_corpus(tmp_path / f"rows.{kind}", texts)
        assert runs.outcome(train(**job | {"data": data}, stream=True).folder) == expected


def test_a_run_on_files_resumes_on_rows_and_stays_a_stream(train, tmp_path, out):
    texts = documents(20, 20)
    job = runs.tiny_job(tmp_path) | {"data": write_files(tmp_path / "files", texts)}
    rows = write_corpus(tmp_path / "rows.jsonl", texts)
    programs.shardline("train", **job, out=out, stop_after=2, status=None)
    programs.shardline(
        "train", data=rows, stream=True, out=out, resume="auto", stop_after=4, status=None
    )
    assert 2 < runs.saved_steps(out)[-1] < job["steps"]
    programs.shardline("train", out=out, resume="auto")
    assert runs.outcome(out)[0] == runs.outcome(train(**job).folder)[0]


def test_eval_and_eval_data_read_rows_as_a_stream(train, model, tmp_path):
    texts = documents(20, 20)
    rows, files = write_corpus(tmp_path / "rows.csv", texts), write_files(tmp_path / "files", texts)
    losses = [programs.evaluate(**model, data=data, stream=True)["loss"] for data in (rows, files)]
    assert losses[0] == losses[1]
    job = runs.tiny_job(tmp_path) | {"steps": 1, "stream": True}
    losses = [train(**job, eval_data=data).metrics[-1]["eval_loss"] for data in (rows, files)]
    assert losses[0] == losses[1]


def test_rows_text_and_tokens_mix_in_their_order(tokens, model, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    np.save(tmp_path / "b.npy", np.array([1, 2, 3]))
    data = [write_corpus(tmp_path / "c.jsonl", ["one", "two"]), tmp_path / "b.npy"]
    data += [tmp_path / "a.txt", write_corpus(tmp_path / "d.csv", ["last"])]
    assert tokens(data) == [*as_bytes(["one", "two"]), 1, 2, 3, *as_bytes(["text", "last"])]
    mixed = programs.shardline("tokenize", **model, data=data, show=1, status=2)
    assert "--stream on" in mixed.stderr


def test_rows_come_from_the_hub(tokens, tmp_path, monkeypatch):
    rows = write_corpus(tmp_path / "rows.jsonl.gz", ["one", "two"])
    with MockDataHub({"data/train.jsonl.gz": rows.read_bytes()}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        assert tokens(f"hf://datasets/{REPOSITORY}") == as_bytes(["one", "two"])


@pytest.mark.parametrize(
    "others",
    [
        {"timestamp": "2019-04-25T12:57:54Z", "url": "https://example.com/a"},
        {"id": "<urn:uuid:1>", "dump": "CC-MAIN", "language_score": 0.9, "token_count": 7},
        {"meta": {"pile_set_name": "Pile-CC", "abstract": PROSE}},
        {"headline": PROSE, "summary": PROSE, "prompt": PROSE, "completion": PROSE},
    ],
)
def test_other_fields_describe_the_document(tokens, tmp_path, others):
    chat = json.dumps([{"role": "user", "content": "a file of JSON"}])
    data = write_rows(tmp_path / "rows.jsonl", [others | {"text": text} for text in (chat, "b")])
    assert tokens(data) == tokens(data, text_field="text") == as_bytes([chat, "b"])


def test_a_rows_weight_is_not_ignored_unasked(tokens, refusal, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "one", "weight": 2}])
    assert "--ignore-fields weight" in refusal(data)
    assert tokens(data, ignore_fields="weight") == as_bytes(["one"])
    assert "--ignore-fields weight" in refusal(data)


CHAT = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ({"prompt": "a", "completion": "b"}, {}, '"prompt", "completion", but --stream on needs'),
        ({"input_ids": [1, 2]}, {}, 'line 1: the row has "input_ids", but --stream on needs'),
        (CHAT, {}, 'has "messages", but --stream on needs "text"'),
        (CHAT, {"bad_rows": "skip"}, "every row of a file is bad"),
        (CHAT, {"text_field": "messages"}, "holds a chat or another list, but --stream on"),
        ({"text": ""}, {}, "rows.jsonl has only empty texts"),
        ({"text": "a"}, {"prompt_field": "text"}, "--prompt-field is for examples"),
        ({"text": "a"}, {"completion_field": "text"}, "--completion-field is for examples"),
        ({"text": "a"}, {"overlong": "drop"}, "--overlong is for examples"),
        ({"text": "a"}, {"chat_template": "on"}, "--chat-template on is for examples"),
    ],
)
def test_what_is_no_stream_is_refused(refusal, tmp_path, row, options, words):
    assert words in refusal(write_rows(tmp_path / "rows.jsonl", [row] * 2), **options)


@pytest.mark.parametrize(
    ("name", "text"), [("b.jsonl", ""), ("b.json", "[]"), ("b.csv", "text\n"), ("b.jsonl", "{}\n")]
)
def test_a_file_without_documents_is_refused_by_its_path(refusal, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    data = [write_corpus(tmp_path / "a.jsonl", ["good"]), tmp_path / name]
    assert str(tmp_path / name) in refusal(data, bad_rows="skip").splitlines()[-1]


def test_bad_rows_are_skipped_and_counted(tokens, refusal, model, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text('{"text": "a"}\n{"text": []}\n{"text": 1}\n{"text": "cut\n{"text": "b"}\n')
    assert "line 2" in refusal(data)
    assert tokens(data, bad_rows="skip") == as_bytes("ab")
    again = programs.shardline("tokenize", **model, data=data, stream=True, bad_rows="skip", show=1)
    assert "reusing" in again.stderr
    assert "--data: 3 bad rows skipped" in again.stderr
    assert 'TRAINED "<end>b<end>"' in again.stdout
    assert "--bad-rows skip" in refusal(data)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_an_empty_text_is_no_document(tokens, tmp_path, name):
    texts = ["", "a", *[""] * 100_000, "b", ""]
    assert tokens(write_corpus(tmp_path / name, texts)) == as_bytes("ab")


def test_a_row_has_a_limit_of_16_mib(tokens, refusal, tmp_path):
    data = write_corpus(tmp_path / "rows.jsonl", ["a", "word " * 3_400_000, "b"])
    assert "line 2: the row is larger than the limit of 16" in refusal(data)
    assert tokens(data, bad_rows="skip") == as_bytes("ab")


def test_memory_does_not_grow_with_the_corpus(model, tmp_path):
    def peak(megabytes):
        data = write_corpus(tmp_path / f"{megabytes}.jsonl", ["word " * 200] * 1000 * megabytes)
        words = programs.flags(model | {"data": data, "stream": True, "show": 0})
        command = [programs.SHARDLINE, "tokenize", *words]
        return programs.peak_bytes(command, env={"OMP_NUM_THREADS": 1})

    assert peak(48) < peak(8) + (4 << 20)


def test_a_corpus_taken_for_examples_gets_a_note(model, tmp_path):
    def has_note(data, **options):
        done = programs.shardline("plan", **model, data=data, **options)
        return (done.stdout + done.stderr).count("give --stream on")

    text = "word " * 2000
    corpus = write_corpus(tmp_path / "corpus.jsonl", [text] * 1100)
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "a", "completion": text}] * 1100)
    assert has_note(corpus) == 1
    assert not has_note(corpus, stream=True)
    assert not has_note(pairs, overlong="truncate")
    assert not has_note(write_corpus(tmp_path / "small.jsonl", [text]))
