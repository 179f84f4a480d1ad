"""Whichever allocation fails as rows become a stream, the tokens are right or memory is blamed."""

import numpy as np
from harness import faults, programs
from harness.corpora import write_corpus
from harness.examples import byte_model


def test_a_failed_allocation_gives_the_tokens_or_an_error_and_no_leak(tmp_path):
    data = [
        write_corpus(tmp_path / "a.jsonl", ["one", "", "word " * 20_000]),
        write_corpus(tmp_path / "b.csv", ["two, three", "four"]),
    ]
    options = byte_model(tmp_path) | {"data": data, "stream": True, "bad_rows": "skip"}

    def tokenize(name, **settings):
        out = tmp_path / f"{name}.npy"
        return faults.shardline(
            ["tokenize", *programs.flags(options), "--out", out], **settings
        ), out

    whole, expected = tokenize("whole")
    assert (whole.status, whole.log[-1]) == (0, "leaked 0"), whole.stderr

    def check(at):
        outcome, out = tokenize(at, at=at)
        assert outcome.log == ["fault allocate", "leaked 0"], outcome.log
        if outcome.status == 0:
            assert np.array_equal(np.load(out), np.load(expected))
        else:
            assert outcome.status in (1, 2) and not out.exists()
            assert "memory" in outcome.stderr.splitlines()[-1], outcome.stderr

    sites = whole.log[:-1]
    faults.check_each(check, sorted({sites.index(site) + 1 for site in sites}))
