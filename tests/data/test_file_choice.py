"""Which files --data and --eval-data name, and what each is taken for."""

import gzip
import json
import random
import struct
from pathlib import Path

import numpy
import pyarrow
import pyarrow.parquet
import pytest
from harness.checkpoints import read_manifest, rewrite_manifest
from harness.chosen_files import lay_out, show, shown_names
from harness.examples import END, byte_model
from harness.programs import ROOT, shardline, tool
from harness.runs import checkpoint, outcome

ROWS = b'{"text": "one"}\n{"text": "two"}\n'
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 1234\n"
PAGE = b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>\n"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return byte_model(tmp_path)


def stream(*paths, status=0):
    result = tool("print_tokens", "bytes", "", 300, 1, "cache", *paths, status=status)
    return result.stderr if status else [int(word) for word in result.stdout.split()]


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def parquet():
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["one", "two"]}), sink)
    return sink.getvalue().to_pybytes()


def test_zstandard_frames_are_joined_and_skippable_ones_passed_over(model):
    text = bytes(random.Random(0).choices(b"abcdefgh \n", k=200_000))
    skippable = struct.pack("<II", 0x184D2A53, 5) + b"12345"
    # One raw block, in a frame that asks for a window of 2 GiB, as zstd --long=31 does of a pipe.
    long_window = b"\x28\xb5\x2f\xfd\x00\xa8" + (3 << 3 | 1).to_bytes(3, "little") + b"end"
    frames = [skippable, zstd(text[:70_000]), zstd(b""), zstd(text[70_000:]), skippable]
    Path("a.txt.zst").write_bytes(b"".join(frames) + long_window)
    assert numpy.array_equal(stream("a.txt.zst"), [*text, *b"end", END])
    # A file this small is given a shorter window than it asks for.
    Path("b.txt.zst").write_bytes(long_window + zstd(b"a" * 300_000) + long_window)
    assert numpy.array_equal(stream("b.txt.zst"), [*b"end", *b"a" * 300_000, *b"end", END])


@pytest.mark.parametrize("name", ["rows.jsonl.zst", "rows.JSONL.ZSTD"])
def test_examples_may_be_compressed_with_zstandard(model, name):
    Path(name).write_bytes(zstd(ROWS))
    Path("rows.jsonl").write_bytes(ROWS)
    assert show(model, name).stdout == show(model, "rows.jsonl").stdout


def test_a_cut_or_damaged_zstandard_file_is_refused(model):
    whole = zstd(b"some words " * 50)
    for size in (5, len(whole) - 1, len(whole) + 6):
        Path("a.zst").write_bytes((whole + whole)[:size])
        assert f"cut off at byte {size}, inside its Zstandard" in stream("a.zst", status=2)
    Path("a.zst").write_bytes(whole + b"trailing words")
    assert "damaged Zstandard data" in stream("a.zst", status=2)


LONG_ROW = json.dumps({"body": "x" * 200_000}).encode() + b"\n"
MISNAMED = {
    "rows.jsonl.1": (ROWS, "--data-format json"),
    "rows.txt": (b"\xef\xbb\xbf\r\n" + ROWS.replace(b"\n", b"\r\n"), "--data-format json"),
    "wide.txt": (ROWS.decode().encode("utf-16"), "--data-format json"),
    "rows": (b'{"body": "}"}\n{"body": NaN}', "--data-format json"),
    "one.jsonl.bak": (b'{"body": "one"}', "--data-format json"),
    "one": (b'{"messages": []}', "--data-format json"),
    "long.gz": (gzip.compress(LONG_ROW * 2), "--data-format json"),
    "array.dat": (b'[\n  {\n    "a": 1\n  },\n  {"a": 2}]', "--data-format json"),
    "wrapped.txt": (b'{"data": [{"text": "a"}]}', "--data-format json"),
    "rows.csv.1": (b"a,b\n1,2\n", "--data-format csv"),
    "rows.csv?download=true": (b"a,b\n1,2\n", "--data-format csv"),
    "rows.tsv~": (b"a\tb\n1\t2\n", "--data-format tsv"),
    "table.txt": (b',Prompt,"completion"\r\n0,"a,\nb",c\r\n', "--data-format csv"),
    "tabs.txt": (b"id\ttext\n1\thello\n", "--data-format tsv"),
    "rows.parquet.1": (parquet(), "--data-format parquet"),
    "parquet.jsonl": (parquet(), "--data-format parquet"),
    "rows.parquet.gz": (gzip.compress(parquet()), "unpack it first"),
    "file.ipc": (b"ARROW1\0\0" + bytes(20), "--data-format arrow"),
    "stream.ipc": (b"\xff\xff\xff\xff" + bytes(20), "--data-format arrow"),
    "paper": (b"%PDF-1.4\n1 0 obj\n", "PDF"),
    "gone.txt": (b"404: Not Found", "failed download"),
    **{f"lfs{end}": (POINTER, "git lfs pull") for end in ("", ".txt", ".jsonl", ".csv.gz")},
    **{f"lfs{end}": (POINTER, "git lfs pull") for end in (".parquet", ".npy", ".bin")},
    **{f"page{end}": (PAGE, "failed download") for end in (".txt", ".csv", ".parquet", ".bin")},
}


@pytest.mark.parametrize("name", MISNAMED)
def test_a_file_that_is_not_what_its_name_says_is_refused(model, name):
    data, remedy = MISNAMED[name]
    Path(name).write_bytes(data)
    message = stream(name, status=2)
    assert name in message and remedy in message


@pytest.mark.parametrize("ending", [".txt", ".jsonl", ".bin"])
def test_a_pointer_is_found_among_good_files(model, ending):
    Path("a" + ending).write_bytes({".jsonl": ROWS, ".txt": b"prose", ".bin": b"a\0b\0"}[ending])
    Path("b" + ending).write_bytes(POINTER)
    assert f"b{ending} is a Git LFS pointer" in stream("a" + ending, "b" + ending, status=2)


def test_prose_and_source_code_are_text(model):
    texts = {
        "post.md": b'{"title": "Front matter", "text": "x"}\n\nThe post.\n',
        ".babelrc": b'{"presets": ["env"], "env": {"test": {"output": 1}}}\n',
        "a.ipynb": b'{"cells": [{"outputs": [{"text": ["1"]}]}], "nbformat": 4}\n',
        "index.html": PAGE,
        "biology.txt": b"PAR1 is a receptor.\n",
        "list.txt": b"Text, images, sound\nAll, in, one\n",
        "swap.py": b"text,output = output,text\nx,y = y,x\n",
        "y.tab.c": b"int a, b;\nint c, d;\n",
        "parse.csv.js": b"let a, b;\nlet c, d;\n",
        "block.c": b'{ "not a key"; }\n{ }\n',
        "notes.txt": b"[1] A reference.\n[2] Another.\n",
        "lfs.txt": b"A pointer reads:\n" + POINTER,
    }
    for name, text in texts.items():
        Path(name).write_bytes(text)
    assert stream(*texts) == [token for text in texts.values() for token in (*text, END)]
    assert stream(ROOT / "src/base", ROOT / "CONTRIBUTING.md")


def test_data_format_settles_a_refusal_and_leaves_no_trace(model):
    Path("rows.jsonl").write_bytes(ROWS)
    Path("rows.1").write_bytes(ROWS)
    Path("table.jsonl").write_bytes(b"text\none\ntwo\n")
    expected = show(model, "rows.jsonl").stdout
    assert show(model, "rows.1", data_format="json").stdout == expected
    assert show(model, "table.jsonl", data_format="csv").stdout == expected
    numpy.save("ids.npy", [7, 8])
    shardline("tokenize", **model, data=["rows.1", "ids.npy"], data_format="text", out="all.npy")
    assert numpy.load("all.npy").tolist() == [*ROWS, END, 7, 8]
    assert "rows of JSON" in show(model, ["rows.1", "ids.npy"], status=2).stderr


def planned(model, **options):
    """The rows of --data, and what was said about them."""
    result = shardline("plan", **model, batch_size=1, json=True, **options)
    return json.loads(result.stdout)["options"]["steps"], result.stderr


@pytest.mark.parametrize("data", ["data", "data/", "data/*", "link"])
def test_folders_and_globs_leave_out_eval_files_and_side_files(model, tmp_path, data):
    side = ["README.md", "LICENSE", "dataset_info.json", "SHA256SUMS", "train.jsonl.md5"]
    lay_out(tmp_path / "data", "train.jsonl", "validation.jsonl", *side)
    Path("link").symlink_to("data")
    rows, said = planned(model, data=data, eval_data="./data/validation.jsonl")
    assert rows == 1
    assert said.count("validation.jsonl (in --eval-data)") == said.count("2 more (not data)") == 1


@pytest.mark.parametrize("ending", [".jsonl", "/a.jsonl"])
def test_a_glob_that_the_shell_expanded_leaves_out_eval_files_too(model, tmp_path, ending):
    lay_out(tmp_path / "data", *(name + ending for name in ("one", "two", "validation")))
    names = sorted(Path("data").iterdir())
    rows, said = planned(model, data=names, eval_data=names[-1])
    assert rows == 2 and f"leaving out data/validation{ending} (in --eval-data)" in said
    assert planned(model, data=names, eval_data=names)[0] == 3


def test_the_same_argument_in_both_options_is_trained_and_evaluated(model, tmp_path):
    lay_out(tmp_path, "data/a.jsonl", "data/b.jsonl", "one/a.jsonl")
    assert planned(model, data="data/a.jsonl", eval_data="data/a.jsonl")[0] == 1
    assert planned(model, data="data", eval_data="./data/")[0] == 2
    refusal = shardline("plan", **model, data="one", eval_data="one/a.jsonl", status=2)
    assert "none is left to train on" in refusal.stderr


def test_a_readme_is_prose_among_prose_and_no_data_among_tokens(model, tmp_path):
    lay_out(tmp_path, "prose/README.md", "prose/a.txt", "ids/README.md", "ids/part.csv.gz")
    assert shown_names(show(model, "prose").stdout) == ["prose/README.md", "prose/a.txt"]
    numpy.save("ids/part.npy", [5, 6, 7])
    assert stream("ids") == [5, 6, 7]


@pytest.mark.parametrize(
    ("train", "other", "glob"),
    [
        (["train.jsonl"], "test.jsonl", "d/train.jsonl"),
        (["wiki.train.txt"], "wiki.valid.txt", "d/wiki.train.txt"),
        (
            ["x/train-00000-of-00002.jsonl", "x/train-00001-of-00002.jsonl"],
            "x/dev-00000-of-00001.jsonl",
            "d/x/train-*.jsonl",
        ),
        (["train/1/a.jsonl", "train/b.jsonl"], "val/a.jsonl", "d/train/**/*.jsonl"),
    ],
)
def test_a_folder_of_splits_is_refused_with_globs_that_work(model, tmp_path, train, other, glob):
    lay_out(tmp_path / "d", *train, other)
    message = show(model, "d/", status=2).stderr
    assert f"d/{other} would be trained on; name '{glob}' for" in message and "'d/*'" in message
    assert shown_names(show(model, glob).stdout) == train
    assert shown_names(show(model, "d/*").stdout) == sorted([*train, other])
    refusal = shardline("plan", **model, data=glob, eval_data="d", status=2)
    assert "would be evaluated on" in refusal.stderr


def test_a_folder_whose_names_only_recall_splits_is_read_whole(model, tmp_path):
    code, rows = ["test.py", "train.py"], ["contest.jsonl", "train.jsonl"]
    lay_out(tmp_path / "code", *code)
    lay_out(tmp_path / "rows", *rows)
    assert shown_names(show(model, "code").stdout) == code
    assert shown_names(show(model, "rows").stdout) == rows


def test_two_stars_match_at_any_depth(model, tmp_path):
    names = ["d/a.jsonl", "d/x/b.jsonl", "d/x/y/c.jsonl"]
    lay_out(tmp_path, *names, "d/x/other.txt", "d/.hidden/e.jsonl")
    for glob in ("d/**/*.jsonl", "**/*.jsonl", "[d]/**.jsonl"):
        assert shown_names(show(model, glob).stdout) == names


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"_data_files": [{"filename": "../a.arrow"}]}, "must name files of that folder"),
        ({"_data_files": [{"filename": "gone.arrow"}]}, "cannot open d/gone.arrow"),
        ({"_data_files": [], "_indices_data_files": [{"filename": "i"}]}, "flatten_indices"),
    ],
)
def test_a_saved_data_set_that_cannot_be_followed_is_refused(model, tmp_path, state, cause):
    lay_out(tmp_path / "d", "dataset_info.json")
    Path("d/state.json").write_text(json.dumps(state))
    assert cause in stream("d", status=2)


def test_a_saved_data_set_without_a_train_split_names_its_subfolders(model):
    Path("d").mkdir()
    Path("d/dataset_dict.json").write_text('{"splits": ["train_sft", "train_gen"]}')
    assert "'d/train_sft', 'd/train_gen'" in stream("d", status=2)


def test_a_run_of_the_first_release_resumes_on_the_files_that_it_began_with(model, tmp_path):
    """Its checkpoint is made here by naming each file, and then given that release's record."""
    lay_out(tmp_path / "d", "README.md", "rows.txt", "train.txt", "valid.txt")
    Path("d/rows.txt").write_bytes(ROWS)
    files = sorted(map(str, Path("d").iterdir()))
    job = model | {"seq_len": 8, "batch_size": 2, "steps": 4, "threads": 1}
    first = job | {"data": files, "data_format": "text"}
    shardline("train", **first, out="whole")
    shardline("train", **first, out="run", stop_after=2, status=None)
    record = read_manifest(checkpoint("run", 2))["run"]
    del record["data"]["rules"], record["options"]["data_format"]
    rewrite_manifest(checkpoint("run", 2), run=record)
    shardline("train", **job, data="d", eval_data="d/valid.txt", out="run", resume="auto")
    assert outcome("run") == outcome("whole")
