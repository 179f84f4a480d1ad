"""Whichever file operation fails, or is a process's last, the same command then mends the run.

Every operation of a fresh run on one rank is tried. Elsewhere, of several writes in a row to one
file, the first and last are. SHARDLINE_EVERY_FAULT=1 tries them all, and a disk that stays broken.
"""

import re
import shutil

import pytest
from harness import faults, programs
from harness.files import contents

EFFECTS = ["fail", "kill", "later"] if faults.EVERY else ["fail", "kill"]


@pytest.fixture
def job(shared):
    return shared(faults.write_job) | {"steps": 2, "save_every": 1, "keep": 1, "resume": "auto"}


@pytest.fixture
def finished(shared, job):
    """A finished run that has kept both of its checkpoints."""
    return shared(faults.train_unharmed, **job | {"keep": 2})


def train(job, out, **changes):
    return ["train", *programs.flags(job | changes | {"out": out})]


def numbered(events, every=faults.EVERY):
    around = zip(["", *events], events, [*events[1:], ""], strict=False)
    return [(at, three[1]) for at, three in enumerate(around, 1) if every or len(set(three)) > 1]


def litter(out):
    """Temporary files and folders, which would fill the disk of a job that is often killed."""
    hidden = [*out.glob(".shardline-*"), *out.glob("checkpoints/.*"), *out.glob("tensorboard/.*")]
    return [path for path in hidden if path.suffix != ".json"]


def plot_notes(events):
    """{number: the note that must follow if that operation fails}, for those on plots."""
    notes = {}
    for at, event in enumerate(events, 1):
        if re.match(r"(create|write|sync|rename|open|mkdir) /tensorboard", event):
            notes[at] = faults.NO_EVENTS
        elif event == "open /report.html":
            notes[at] = faults.NO_REPORT + "cannot open"
        elif event == "rename /report.html":
            # From creating the temporary file to syncing the folder.
            first = max(i for i in range(1, at) if events[i - 1].startswith("create"))
            notes |= dict.fromkeys(range(first, at + 3), faults.NO_REPORT)
    return notes


def assert_resumes(arguments, out, expected):
    again = faults.shardline(arguments, folder=out)
    assert again.status == 0, again.stderr
    assert "damaged" not in again.stdout + again.stderr, again.stdout
    assert faults.result_of(out) == expected, "the result differs"
    assert not litter(out), litter(out)


def check_fresh_run(job, tmp_path, effect, choose, **settings):
    events = faults.operations(train(job, tmp_path / "whole"), tmp_path / "whole", **settings)
    expected = faults.result_of(tmp_path / "whole")
    plots = faults.plots_of(tmp_path / "whole")
    notes = plot_notes(events)

    def check(case):
        at, event = case
        out = tmp_path / str(at)
        outcome = faults.strike(train(job, out), out, at, effect, **settings)
        if effect == "fail" and at in notes:
            assert outcome.status == 0, f"a plot ended the run: {outcome.stderr}"
            assert outcome.stdout.count(notes[at]) == 1, f"it was not noted: {outcome.stdout}"
            assert faults.result_of(out) == expected, "a plot changed the result"
        elif at not in notes and event.startswith(("write", "sync", "rename")):
            assert outcome.status != 0 or "not removed" in outcome.stdout, "it went unnoticed"
        if outcome.status == 0:
            faults.assert_plots_are_whole_or_noted(out, outcome, plots)
        if "sync /checkpoints" in events[: at - 1]:
            assert any(out.glob("checkpoints/step-*")), "no checkpoint is left"
        assert_resumes(train(job, out), out, expected)
        if effect == "kill":
            assert faults.plots_of(out) == plots, "the plots were not mended"
        shutil.rmtree(out)

    faults.check_each(check, choose(events))


@pytest.mark.parametrize("effect", EFFECTS)
def test_saves_and_the_export_of_a_fresh_run(job, tmp_path, effect):
    check_fresh_run(job, tmp_path, effect, lambda events: numbered(events, every=True))


@pytest.mark.parametrize("effect", EFFECTS)
def test_the_references_of_a_dpo_run(job, tmp_path, effect):
    def choose(events):
        """From the making of that file's temporary one to the sync of its folder, and removal."""
        places = [at for at, event in numbered(events) if "references" in event]
        assert places
        return [(at, events[at - 1]) for place in places for at in range(place - 4, place + 2)]

    check_fresh_run(job | faults.dpo_options(tmp_path), tmp_path, effect, choose)


@pytest.mark.parametrize("effect", EFFECTS)
def test_the_frozen_shard_of_a_qlora_run(job, tmp_path, effect):
    def choose(events):
        """Its writing, and each later use of its name."""
        first = next(at for at, event in numbered(events) if "metrics" in event)
        places = [at for at, event in numbered(events, every=True) if "frozen" in event]
        assert places
        near = {at for place in places for at in range(place - 3, place + 2)}
        return [(at, events[at - 1]) for at in sorted(near | set(range(1, first, 3)))]

    check_fresh_run(job | {"lora_rank": 1, "quantize": "nf4"}, tmp_path, effect, choose)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("effect", EFFECTS)
def test_a_save_on_two_ranks(job, tmp_path, effect, rank):
    def choose(events):
        """Starting ranks is slow, so just the steps at which one depends on another."""
        shared = r"mkdir .*saving-step-1|rename .*/(shard-|manifest|step-1$)"
        cases = numbered(events)
        return cases if faults.EVERY else [case for case in cases if re.match(shared, case[1])]

    check_fresh_run(job | {"ranks": 2, "steps": 1}, tmp_path, effect, choose, rank=rank)


@pytest.mark.parametrize("effect", EFFECTS)
def test_going_back_to_an_earlier_checkpoint(job, finished, tmp_path, effect):
    def prepare(out):
        shutil.copytree(finished, out)
        return train(job, out, resume=out / "checkpoints/step-1")

    events = faults.operations(prepare(tmp_path / "whole"), tmp_path / "whole")
    expected = faults.result_of(finished)

    def check(case):
        out = tmp_path / str(case[0])
        faults.strike(prepare(out), out, case[0], effect)
        assert_resumes(train(job, out), out, expected)
        shutil.rmtree(out)

    first_step = events.index("write /metrics.jsonl")
    faults.check_each(check, numbered(events if faults.EVERY else events[:first_step]))


@pytest.mark.parametrize("effect", EFFECTS)
def test_an_export_that_replaces_another(finished, tmp_path, effect):
    def export(out):
        return ["export", "--checkpoint", finished / "checkpoints/step-1", "--out", out / "model"]

    def prepare(out):
        shutil.copytree(finished / "model", out / "model")
        return export(out)

    events = faults.operations(prepare(tmp_path / "whole"), tmp_path / "whole")
    old, new = contents(finished / "model"), contents(tmp_path / "whole/model")
    assert old != new

    def check(case):
        out = tmp_path / str(case[0])
        outcome = faults.strike(prepare(out), out, case[0], effect)
        allowed = [new] if outcome.status == 0 else [old, new]
        assert contents(out / "model") in allowed, "the model is neither old nor new"
        again = faults.shardline(export(out), folder=out)
        assert again.status == 0, again.stderr
        assert contents(out / "model") == new, "the model is not the new one"
        assert not litter(out), litter(out)

    faults.check_each(check, numbered(events))


def test_all_is_synced_before_it_gets_its_name_and_before_an_old_checkpoint_goes(job, tmp_path):
    """A kill leaves the kernel's caches whole, so only the order shows what a power cut would."""
    unsynced = set()
    for event in faults.operations(train(job, tmp_path / "run"), tmp_path / "run"):
        operation, _, path = event.partition(" ")
        if operation == "sync":
            unsynced.discard(path)
        elif operation == "write":
            unsynced.add(path)
        elif operation == "rename":
            assert not unsynced, event
            unsynced.add(path.rpartition("/")[0])
    assert not unsynced
