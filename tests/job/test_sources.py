"""--data-weights mixes sources, and each source has figures of its own."""

import random

import pytest
from harness import programs
from harness.examples import write_rows
from harness.files import contents
from harness.runs import outcome, save_tokens, tiny_job

ROW = 8


def mixed_job(folder):
    """Streams of 5, 23 and 187 whole rows, of which the first two run out."""
    job = tiny_job(folder)
    short = folder / "short.txt"
    short.write_text("".join(random.Random(1).choices("xyz", k=5 * ROW)))
    data = [short, job["data"], save_tokens(folder / "tokens.npy", 0)]
    return job | {"data": data, "data_weights": [0.25, 0.6, 0.15], "steps": 14, "batch_size": 5}


@pytest.fixture
def job(shared):
    return shared(mixed_job)


@pytest.fixture
def unbroken(shared, job):
    return shared(programs.train, **job)


def test_the_metrics_show_rows_in_the_weights_proportions(job, unbroken):
    for line in unbroken.metrics:
        sources = line["sources"]
        assert list(sources) == [str(path) for path in job["data"]]
        assert sum(use["tokens"] for use in sources.values()) == line["step"] * 5 * ROW
        for use, weight in zip(sources.values(), job["data_weights"], strict=True):
            assert abs(use["tokens"] / ROW - weight * 5 * line["step"]) < 1
    for use, targets in zip(sources.values(), (5 * ROW, 23 * ROW, 1499), strict=True):
        assert use["epochs"] == use["tokens"] / targets
    assert "short.txt" in (unbroken.folder / "report.html").read_text()


def test_a_mixed_run_resumes_to_the_bit(job, unbroken, out):
    for step in (1, 4, 9):
        programs.train(out, **job, resume="auto", stop_after=step)
    programs.train(out, resume="auto")
    assert outcome(out) == outcome(unbroken.folder)
    assert programs.Run(out).column("sources") == unbroken.column("sources")


def test_three_ranks_take_the_same_rows(job, unbroken, train):
    run = train(**job, ranks=3)
    assert run.column("sources") == unbroken.column("sources")
    # Another row would move a step's loss by about 1e-2.
    assert run.column("loss") == pytest.approx(unbroken.column("loss"), abs=1e-5)


def test_a_source_of_weight_0_is_not_read(job, train):
    job |= {"steps": 4}
    alone = train(**job | {"data": job["data"][1], "data_weights": None})
    assert train(**job | {"data_weights": [0, 2, 0]}).column("loss") == alone.column("loss")


def test_examples_mix_with_a_stream(job, tmp_path, train):
    pairs = tmp_path / "pairs.jsonl"
    write_rows(pairs, [{"prompt": "q", "completion": "ab"}] * 3)
    job |= {"data": [job["data"][1], pairs], "data_weights": [1, 1], "batch_size": 4, "steps": 3}
    run = train(**job)
    assert [use["tokens"] for use in run.metrics[-1]["sources"].values()] == [6 * ROW, 6 * 3]
    apart = train(**job, packing="off", ranks=2)
    assert run.column("loss") == pytest.approx(apart.column("loss"), abs=1e-5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_eval_path_has_the_loss_that_it_has_alone(job, tmp_path, train, ranks):
    pairs = tmp_path / "pairs.jsonl"
    write_rows(pairs, [{"prompt": "q", "completion": "ab"}] * 3)
    paths = [*job["data"][:2], pairs]
    run = train(**job, eval_data=paths, ranks=ranks)
    alone = {
        str(path): programs.evaluate(model=run.model, data=path, seq_len=ROW) for path in paths
    }
    last = run.metrics[-1]
    assert last["eval_losses"] == pytest.approx({p: e["loss"] for p, e in alone.items()}, rel=1e-6)
    total = sum(each["loss"] * each["tokens"] for each in alone.values())
    tokens = sum(each["tokens"] for each in alone.values())
    assert last["eval_loss"] == pytest.approx(total / tokens, rel=1e-6)
    assert list(run.metrics[0]["initial_eval_losses"]) == list(alone)


def test_eval_rows_are_divided_among_the_paths(job, train):
    paths = job["data"][::-1]
    run = train(**job, eval_data=paths, eval_rows=21)
    for path, rows in zip(paths, (8, 8, 5), strict=True):
        alone = programs.evaluate(model=run.model, data=path, seq_len=ROW, eval_rows=rows)
        assert run.metrics[-1]["eval_losses"][str(path)] == pytest.approx(alone["loss"], rel=1e-6)
    few = train(**job, eval_data=paths, eval_rows=2).metrics[-1]["eval_losses"]
    assert list(few.values()).count(None) == 1


def test_eval_split_holds_out_rows_of_each_source(job, train):
    run = train(**job, eval_split=0.2)
    assert list(run.metrics[-1]["eval_losses"]) == [str(path) for path in job["data"]]
    first = run.metrics[-1]["sources"][str(job["data"][0])]
    assert first["epochs"] == first["tokens"] / (4 * ROW)


@pytest.mark.parametrize(
    ("weights", "complaint"),
    [
        ([1, 2], "--data-weights has 2 numbers, but --data has 3 paths"),
        ([1, 2, 3, 4], "--data-weights has 4 numbers"),
        ([0, 0, 0], "--data-weights are all 0"),
        (["1,2,3"], "with spaces between"),
        ([1, -1, 1], "not '-1'"),
        ([1, "nan", 1], "not 'nan'"),
    ],
)
def test_weights_that_do_not_match_are_refused(job, out, weights, complaint):
    job |= {"data_weights": weights, "out": out}
    assert complaint in programs.shardline("train", **job, status=2).stderr
    assert not out.exists()


@pytest.mark.parametrize("name", ["empty.txt", "empty.jsonl", "folder", "missing", "random"])
def test_a_source_without_rows_is_refused_by_name(job, tmp_path, out, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for file in ("empty.txt", "empty.jsonl"):
        (tmp_path / file).touch()
    (tmp_path / "folder").mkdir()
    programs.train(out, **job, stop_after=1)
    before = contents(out)
    job |= {"data": [*job["data"][:2], name], "out": out, "overwrite": True}
    assert name in programs.shardline("train", **job, status=2).stderr
    assert contents(out) == before


def test_a_path_that_is_named_twice_is_refused(job, out):
    job |= {"data": [job["data"][0]] * 3, "out": out}
    assert "twice" in programs.shardline("train", **job, status=2).stderr


@pytest.mark.parametrize(("sources", "files"), [(256, 1), (4, 300)])
def test_many_sources_and_files_fit_the_usual_limit_on_open_files(tmp_path, out, sources, files):
    folders = [tmp_path / str(number) for number in range(sources)]
    for folder in folders:
        folder.mkdir()
        for number in range(files):
            save_tokens(folder / f"{number}.npy", number)
    job = tiny_job(tmp_path) | {"data": folders, "data_weights": [1] * sources, "steps": 1}
    job |= {"eval_split": 0.01, "eval_rows": sources, "out": out}
    command = [programs.SHARDLINE, "train", *programs.flags(job)]
    programs.run(["sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh", *command])
    assert len(programs.Run(out).metrics[0]["eval_losses"]) == sources
