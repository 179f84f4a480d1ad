"""A checkpoint holds what its page says, whatever layout saved it and whatever layout loads it."""

import collections
import ctypes
import json
import os
import shutil
import struct

import numpy as np
import pytest
from harness import checkpoints, programs, reference
from harness.checkpoints import assert_same_tensors, read_manifest, read_state
from harness.files import contents, cut_off, flip_a_bit

LAYOUTS = [
    {"ranks": 1},
    {"ranks": 3, "sharding": "full", "wrap": "block"},
    {"ranks": 2, "sharding": "optimizer", "wrap": "root", "precision": "bf16"},
    {"ranks": 4, "sharding": "gradients", "shard_group": 2, "wrap": "block"},
    {"ranks": 2, "sharding": "none", "precision": "fp16"},
    {"ranks": 2, "wrap": "block", "precision": "bf16", "offload": "all"},
]


def probe(source, target, *, status=0, env=None, **options):
    """Trains, or loads `source` if there is one, and saves `target`. See checkpoint_probe.c."""
    flags = programs.flags(options | {"out": f"{target}-run"})
    return programs.tool("checkpoint_probe", source or "-", target, *flags, status=status, env=env)


@pytest.fixture(scope="module")
def job(model_folder, token_file):
    """Llama, whose q, k and v are one parameter to a trainer and three weights in a file."""
    data = token_file(60 * 19 + 1, 211)
    return {"model": model_folder("llama"), "data": data, "seq_len": 19, "steps": 2, "lr": 0.01}


def save_from_two_ranks(folder, job):
    probe(None, folder / "step-2", **job, ranks=2, wrap="block")
    return folder / "step-2"


@pytest.fixture
def saved(shared, job):
    return shared(save_from_two_ranks, job)


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def test_the_moments_are_those_of_pytorchs_gradient(job, tmp_path):
    options = job | {"steps": 1, "clip": 0, "shuffle": "off", "batch_size": 4, "ranks": 3}
    probe(None, tmp_path / "one", **options)
    state = read_state(tmp_path / "one")
    model = reference.load_for_training(job["model"], None)
    rows = reference.cut_rows(np.load(job["data"]), 19)
    reference.mean_loss(model, rows[:4])[0].backward()
    for name, parameter in model.named_parameters():
        for kind, expected in [
            ("first_moment", 0.1 * parameter.grad),
            ("second_moment", 0.001 * parameter.grad**2),
        ]:
            error = (state[f"{kind}/{name}"] - expected).abs().max()
            assert error < 1e-4 * expected.abs().max(), name  # as compare.GRADIENT_TOLERANCE


def test_state_passes_through_every_layout_unchanged(job, saved, tmp_path):
    expected, source = read_state(saved), saved
    for number, layout in enumerate(LAYOUTS):
        target = tmp_path / str(number)
        foreseen = json.loads(probe(source, target, **job, **layout).stdout)["bytes"]
        assert_same_tensors(read_state(target), expected)
        manifest = read_manifest(target)
        assert (manifest["steps"], manifest["updates"]) == (2, 2)
        assert manifest["loss_scaler"]["dynamic"] == (layout.get("precision") == "fp16")
        group = layout.get("shard_group", layout["ranks"])
        assert len(manifest["shards"]) == (1 if layout.get("sharding") == "none" else group)
        assert 0.9 * foreseen < sum(map(len, contents(target).values())) < foreseen
        source = target
    probe(source, tmp_path / "back", **job, ranks=2, wrap="block")
    assert contents(tmp_path / "back") == contents(saved)


@pytest.mark.parametrize("layout", LAYOUTS[2:], ids=str)
def test_a_loaded_trainer_computes_and_saves_the_same(job, tmp_path, layout):
    """The loss shows the working weights on every rank, which a save does not read."""
    options = job | layout | {"eval_data": job["data"], "eval_rows": 8}
    first = probe(None, tmp_path / "first", **options)
    second = probe(tmp_path / "first", tmp_path / "second", **options)
    assert json.loads(second.stdout)["loss"] == json.loads(first.stdout)["loss"] > 0
    assert contents(tmp_path / "second") == contents(tmp_path / "first")


def test_frozen_weights_are_stored_unrounded_and_without_moments(job, models, tmp_path):
    options = job | {"precision": "bf16", "freeze": "*mlp*"}
    probe(None, tmp_path / "first", **options, ranks=2, sharding="optimizer")
    probe(tmp_path / "first", tmp_path / "second", **options)
    state = read_state(tmp_path / "first")
    assert_same_tensors(read_state(tmp_path / "second"), state)
    for name, start in models.read_weights(job["model"]).items():
        assert (f"first_moment/{name}" in state) == ("mlp" not in name)
        if "mlp" in name:
            assert_same_tensors({name: state[f"weights/{name}"]}, {name: start})
    thawed = probe(tmp_path / "first", tmp_path / "third", **job, status=1)
    assert "no AdamW moments" in thawed.stdout


def test_the_callers_object_comes_back_as_it_was(job, copy, tmp_path):
    run = {"rate": 0.1 + 0.2, "rows": [2**63 - 1, None], "name": "é\0"}
    checkpoints.rewrite_manifest(copy, run=run)
    probe(copy, tmp_path / "again", **job)
    assert read_manifest(tmp_path / "again")["run"] == run


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"intermediate_size": 80}, "has another shape"),
        ({"num_hidden_layers": 3}, "is not in it"),
        ({"num_hidden_layers": 1}, "it has 21 parameters, not 12"),
    ],
)
def test_another_model_is_refused(job, saved, model_folder, tmp_path, fields, words):
    other = job | {"model": model_folder("llama", **fields)}
    assert words in probe(saved, tmp_path / "again", **other, status=1).stdout


def count_opens(folder, action):
    """How often each file in a folder is opened during action(), by inotify."""
    libc = ctypes.CDLL(None)
    opened, closed = 0x20, 0x10  # closes keep the kernel from merging one open with the next
    with os.fdopen(libc.inotify_init(), "rb", buffering=0) as watch:
        assert libc.inotify_add_watch(watch.fileno(), bytes(folder), opened | closed) >= 0
        action()
        events = watch.read(1 << 20)
    counts = collections.Counter()
    while events:
        _, mask, _, length = struct.unpack_from("iIII", events)
        counts[events[16 : 16 + length].rstrip(b"\0").decode()] += mask == opened
        events = events[16 + length :]
    return counts


def test_ranks_that_hold_whole_weights_still_read_one_shard_each(job, tmp_path):
    options = job | {"ranks": 3, "sharding": "optimizer", "wrap": "block"}
    first = tmp_path / "first"
    probe(None, first, **options)
    opens = count_opens(first, lambda: probe(first, tmp_path / "second", **options))
    assert [opens[f"shard-0000{rank}.safetensors"] for rank in range(3)] == [2, 2, 2]  # check, load
    assert opens["config.json"] == 1


HARMS = {
    "damaged": flip_a_bit,
    "cut off": cut_off,
    "missing": os.remove,
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", ["shard-00001.safetensors", "config.json", "manifest.json"])
def test_export_names_a_damaged_file(copy, tmp_path, name, harm):
    HARMS[harm](copy / name)
    result = programs.shardline("export", checkpoint=copy, out=tmp_path / "model", status=2)
    assert f"{copy / name} is " in result.stderr
    assert harm in result.stderr.replace(str(copy), "")
    assert os.listdir(tmp_path) == ["copy"]


def test_every_rank_hears_of_damage_that_one_found(job, copy, tmp_path):
    shard = copy / "shard-00001.safetensors"
    flip_a_bit(shard)
    result = probe(copy, tmp_path / "again", **job, ranks=3, status=1)
    assert result.stdout.count(f"fault 1: {shard} is damaged") == 3


def test_a_newer_checkpoint_is_not_called_damaged(job, copy, tmp_path):
    checkpoints.rewrite_manifest(copy, version=5, shards="in some new way")
    result = probe(copy, tmp_path / "again", **job, status=1)
    assert "fault 2" in result.stdout
    assert "written by a newer Shardline" in result.stdout


def test_a_file_that_cannot_be_read_is_not_called_damaged(job, copy, tmp_path):
    shard = copy / "shard-00000.safetensors"
    shard.unlink()
    shard.symlink_to(shard.name)
    assert f"fault 0: cannot open {shard}" in probe(copy, tmp_path / "b", **job, status=1).stdout


def test_a_manifest_that_disagrees_with_its_shards_is_refused(copy, tmp_path):
    weights = [weight | {"stride": 2**40} for weight in read_manifest(copy)["weights"]]
    checkpoints.rewrite_manifest(copy, weights=weights)
    result = programs.shardline("export", checkpoint=copy, out=tmp_path / "model", status=2)
    assert "that the manifest puts there" in result.stderr
    assert os.listdir(tmp_path) == ["copy"]


def test_a_save_replaces_nothing(job, saved, copy):
    assert "exists already" in probe(None, copy, **job, status=1).stdout
    assert contents(copy) == contents(saved)


def test_a_save_that_fails_tells_every_rank_and_leaves_nothing(job, tmp_path):
    overflowing = job | {"lr": 3e38, "steps": 1, "ranks": 2}
    result = probe(None, tmp_path / "step-1", **overflowing, status=1)
    assert result.stdout.count(f"cannot save {tmp_path / 'step-1'}") == 2
    assert set(os.listdir(tmp_path)) - {"cache"} == {"step-1-run"}
