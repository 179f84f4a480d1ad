"""Ranks divide the tokenising of a stream, and nothing but the time shows it."""

import re
import shutil

import numpy as np
import pytest
from harness import faults, programs, runs
from harness.corpora import documents, write_corpus, write_files
from harness.files import contents, write_json
from harness.hosts import ADDRESSES
from harness.jobs import MPIEXEC_ALLOWANCES
from harness.tokenizer_kinds import END, byte_tokenizer

TEXTS = documents(1500, 300)  # about a megabyte
EFFECTS = ("fail", "kill")


@pytest.fixture
def job(tmp_path):
    return runs.tiny_job(tmp_path) | {"steps": 1, "stream": True, "overwrite": True}


@pytest.fixture
def fill(job, tmp_path, out):
    """fill(ranks, threads, **options): trains on an empty cache; gives that and the output."""

    def run(ranks, threads=1, status=0, **options):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        env = {"OMP_NUM_THREADS": threads}
        done = programs.shardline(
            "train", **job | options, out=out, ranks=ranks, env=env, status=status
        )
        return contents(tmp_path / "cache"), done.stdout + done.stderr

    return run


def one_text(folder):
    (folder / "one.txt").write_text("\n".join(TEXTS))
    return folder / "one.txt"


def mixture(folder):
    return [
        runs.save_tokens(folder / "first.npy", 0),
        write_corpus(folder / "a.csv", TEXTS[:700]),
        runs.save_tokens(folder / "middle.npy", 1),
        write_files(folder / "texts", TEXTS[700:900]),
        write_corpus(folder / "b.json", TEXTS[900:]),
    ]


CORPORA = {
    "one text": one_text,
    "mixture": mixture,
    "gzip": lambda folder: write_corpus(folder / "a.jsonl.gz", TEXTS),
    "parquet": lambda folder: write_corpus(folder / "a.parquet", TEXTS * 3),
    "long rows": lambda folder: write_corpus(folder / "a.jsonl", ["".join(TEXTS[:500])] * 2),
    "fewer bytes than ranks": lambda folder: write_files(folder / "texts", ["ab"]),
}


@pytest.mark.parametrize("corpus", CORPORA)
def test_the_cache_is_the_same_on_any_ranks_and_threads(fill, tmp_path, corpus):
    data = CORPORA[corpus](tmp_path)
    expected, _ = fill(1, data=data)
    assert len(expected) == 2
    assert fill(3, 2, data=data)[0] == expected


def test_a_text_that_ends_itself_before_a_border_gets_no_second_end(fill, tmp_path):
    tokenizer = byte_tokenizer(END)
    tokenizer.pre_tokenizer.use_regex = False
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text("a " * 30_000 + END + "\n" * 300_000)
    options = {"data": tmp_path / "a.txt", "tokenizer": tmp_path / "tokenizer.json"}
    assert fill(3, end_token=END, **options)[0] == fill(1, end_token=END, **options)[0]


def said(output, start):
    return [line for line in output.splitlines() if re.match(start, line)]


def test_bad_rows_are_reported_alike(fill, tmp_path):
    bad = (600, 700, 1100, 1200, 1300, 1400, 1499)
    texts = [None if number in bad else text for number, text in enumerate(TEXTS)]
    data = write_corpus(tmp_path / "rows.jsonl", texts)
    one, three = (fill(ranks, ranks, data=data, status=2) for ranks in (1, 3))
    assert said(three[1], "shardline:") == said(one[1], "shardline:")
    assert "rows.jsonl, line 601: " in three[1]
    assert not three[0]

    one, three = (fill(ranks, data=data, bad_rows="skip") for ranks in (1, 3))
    assert three[0] == one[0]
    assert said(three[1], "Skipping|--data") == said(one[1], "Skipping|--data")
    assert len(said(three[1], "Skipping")) == 5
    assert "7 bad rows skipped" in three[1]


def test_a_token_that_the_model_lacks_comes_before_a_later_fault(fill, tmp_path):
    config = write_json(tmp_path / "ascii.json", runs.CONFIG | {"vocab_size": 128})
    data = tmp_path / "a.txt"
    data.write_bytes(b"word " * 100_000 + "é".encode() + b" word" * 40_000 + b"\xff" * 300_000)
    for ranks, threads in [(1, 4), (3, 1)]:
        _, output = fill(ranks, threads, model=config, data=data, status=2)
        assert "a.txt: the token at offset 500000 is 195" in output


def with_faults(job, cache, rank, **settings):
    """Trains on three ranks, and gives the result and what one rank did in the cache."""
    log = cache.with_suffix(".log")
    settings |= {"folder": cache, "rank": rank, "log": log}
    env = {f"FAULT_{name.upper()}": value for name, value in settings.items()}
    env |= {"XDG_CACHE_HOME": cache, "LD_PRELOAD": faults.LIBRARY, "OMP_NUM_THREADS": 1}
    out = cache.with_suffix(".run")
    done = programs.shardline("train", **job, ranks=3, out=out, env=env, status=None)
    return done, log.read_text().splitlines()


@pytest.mark.parametrize("rank", [0, 2])
def test_a_failure_or_a_kill_of_any_rank_leaves_nothing_half_written(job, tmp_path, rank):
    job["data"] = write_corpus(tmp_path / "rows.jsonl", TEXTS[:400])
    done, events = with_faults(job, tmp_path / "whole", rank)
    assert done.returncode == 0, done.stderr
    expected = contents(tmp_path / "whole")
    writes = [at for at, event in enumerate(events, 1) if event.startswith("write")]
    assert writes, "this rank tokenised nothing"

    def check(case):
        cache = tmp_path / f"{case[0]}-{case[1]}"
        done, log = with_faults(job, cache, rank, at=case[0], effect=case[1])
        assert len(log) == 1, "the operation never came"
        assert done.returncode in (0, 1, 2) if case[1] == "fail" else done.returncode != 0
        assert contents(cache).items() <= expected.items()
        if done.returncode == 0:
            assert runs.outcome(cache.with_suffix(".run")) == runs.outcome(tmp_path / "whole.run")
        else:
            out, env = cache.with_suffix(".again"), {"XDG_CACHE_HOME": cache}
            programs.shardline("train", **job, out=out, env=env)
            assert contents(cache) == expected

    faults.check_each(check, [(at, how) for at in writes[:: len(writes) - 1] for how in EFFECTS])


def test_two_jobs_fill_one_cache_at_once(fill, job, tmp_path):
    job["data"] = write_corpus(tmp_path / "rows.jsonl", TEXTS * 8)
    expected, _ = fill(1)
    shutil.rmtree(tmp_path / "cache")
    with (
        runs.training(**job, ranks=2, out=tmp_path / "first") as first,
        runs.training(**job, ranks=3, out=tmp_path / "second") as second,
    ):
        assert [runs.finish(process)[0] for process in (first, second)] == [0, 0]
    assert contents(tmp_path / "cache") == expected


@pytest.fixture
def on_two_hosts(hosts, job, tmp_path, out):
    """on_two_hosts(caches, data): trains with one of each for a host, on one rank and two."""
    shell = tmp_path / "remote-shell"
    enter = " ".join(hosts[1].enter)
    shell.write_text(
        f'#!/bin/sh\nwhile [ "${{1#-}}" != "$1" ]; do shift; done\nshift\nexec {enter} sh -c "$*"\n'
    )
    shell.chmod(0o755)
    env = MPIEXEC_ALLOWANCES | {"TMPDIR": tmp_path, "OMPI_MCA_pml": "ob1"}
    env |= {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_plm_rsh_agent": shell}
    env |= {"PRTE_MCA_plm_ssh_agent": shell}

    def run(caches, data, status=0):
        command = [*hosts[0].enter, "mpiexec", "--bind-to", "none"]
        for ranks, address, cache, path in zip((1, 2), ADDRESSES, caches, data, strict=True):
            command += ["-n", ranks, "--host", f"{address}:{ranks}", "env"]
            command += [f"XDG_CACHE_HOME={tmp_path / cache}", programs.SHARDLINE, "train"]
            command += [*programs.flags(job | {"data": path, "out": out}), ":"]
        return programs.run(command[:-1], env=env, status=status)

    return run


def cached_tokens(cache):
    (path,) = cache.rglob("*.npy")
    return np.load(path).tolist()


def test_hosts_need_not_share_the_cache_or_the_files(on_two_hosts, fill, tmp_path):
    data = write_corpus(tmp_path / "rows.jsonl", TEXTS)
    copy = shutil.copy(data, tmp_path / "copy.jsonl")
    expected, _ = fill(1, data=data)
    on_two_hosts(["shared", "shared"], [data, data])
    on_two_hosts(["cache", "new"], [data, data])
    on_two_hosts(["first", "second"], [data, copy])
    for cache in ("shared", "cache", "new", "first"):
        assert contents(tmp_path / cache) == expected
    assert cached_tokens(tmp_path / "second") == cached_tokens(tmp_path / "first")


def test_a_host_with_other_bytes_keeps_its_own_tokens(on_two_hosts, tmp_path):
    data = write_corpus(tmp_path / "rows.jsonl", TEXTS)
    other = write_corpus(tmp_path / "else.jsonl", ["X" + TEXTS[0][1:], *TEXTS[1:]])
    done = on_two_hosts(["first", "second"], [data, other], status=2)
    assert "different tokens in --data" in done.stderr
    first, second = (cached_tokens(tmp_path / cache) for cache in ("first", "second"))
    assert (first[0], second[0], first[1:]) == (ord("0"), ord("X"), second[1:])
