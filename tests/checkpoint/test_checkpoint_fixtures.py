"""Every release must open the checkpoints in fixtures/.

That of version 2 has Muon and z-loss, that of version 3 is of DPO, and that of version 4 has QLoRA,
a frozen shard and state in bf16.
If these tests fail, mend the code: neither a checkpoint nor its expected.json may be made again.
"""

import hashlib
import json

import pytest
from harness import compare, programs
from harness.checkpoints import assert_same_tensors, read_manifest, read_state

FIXTURES = programs.ROOT / "tests" / "fixtures"
PEFT = "base_model.model."


@pytest.fixture(params=[1, 2, 3, 4])
def checkpoint(request):
    folder = FIXTURES / f"checkpoint-v{request.param}" / "step-3"
    assert read_manifest(folder)["version"] == request.param
    return folder


@pytest.fixture
def expected(checkpoint):
    return json.loads(checkpoint.with_name("expected.json").read_text())


def test_it_exports(checkpoint, expected, models, tmp_path):
    programs.shardline("export", checkpoint=checkpoint, out=tmp_path / "model")
    models.load_model(tmp_path / "model")
    merge = expected.get("merge", True)
    programs.shardline("export", checkpoint=checkpoint, out=tmp_path / "stored", merge=merge)
    weights = models.read_weights(tmp_path / "stored")
    values = b"".join(weights[name].numpy().tobytes() for name in sorted(weights))
    assert hashlib.sha256(values).hexdigest() == expected["weights_sha256"]
    state = read_state(checkpoint)
    assert_same_tensors(
        weights, {name: state[f"weights/{name.removeprefix(PEFT)}"] for name in weights}
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_resumes_as_its_unbroken_run_went_on(checkpoint, expected, train, ranks):
    inputs = {"model": checkpoint / "config.json", "data": next(checkpoint.parent.glob("data.*"))}
    run = train(**inputs, **expected["options"], resume=checkpoint, ranks=ranks)
    assert run.column("step") == expected["step"]
    assert run.column("lr") == pytest.approx(expected["lr"], rel=1e-6, abs=0)
    assert run.column("loss") == pytest.approx(expected["loss"], abs=compare.LOSS_TOLERANCE)
    norms = pytest.approx(expected["grad_norm"], rel=compare.GRADIENT_TOLERANCE)
    assert run.column("grad_norm") == norms


def test_a_run_goes_on_with_the_ids_that_its_release_gave(train):
    """Its tokenizer has \\p{Han}, a gap in its ids, a token in the settings and no end token.

    Its config has a misspelt field. The second resume is from a checkpoint of this release.
    """
    fixture = FIXTURES / "checkpoint-v1-tokenizer"
    run = train(resume=fixture / "step-1", data=fixture / "data.txt", stop_after=3)
    programs.train(run.folder, resume="auto", data=fixture / "data.txt", stop_after=5)
    expected = json.loads((fixture / "expected.json").read_text())
    assert run.column("loss") == pytest.approx(expected["loss"], abs=compare.LOSS_TOLERANCE)


def test_frozen_weights_that_are_cut_into_the_ranks_shards_resume(train):
    """Version 1 allows any cut, and the first release made that one."""
    fixture = FIXTURES / "checkpoint-v1-lora"
    expected = json.loads((fixture / "expected.json").read_text())
    assert read_manifest(fixture / "step-3")["shards"][0]["file"] == "shard-00000.safetensors"
    for options in ({"ranks": 1}, {"ranks": 2, "save_every": 1}):
        run = train(resume=fixture / "step-3", data=fixture / "data.txt", **options)
        assert run.column("loss") == pytest.approx(expected["loss"], abs=compare.LOSS_TOLERANCE)
    rounding = train(resume=fixture / "step-3", data=fixture / "data.txt", precision="bf16")
    before = read_state(fixture / "step-3")
    frozen = {name: each for name, each in before.items() if "lora" not in name}
    for each in (run, rounding):
        after = read_state(each.folder / "checkpoints" / "step-8")
        assert_same_tensors({name: after[name] for name in frozen}, frozen)
