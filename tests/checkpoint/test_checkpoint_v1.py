"""Every release must open the version 1 checkpoint in fixtures/checkpoint-v1.

If these tests fail, mend the code: neither the checkpoint nor expected.json may be made again.
"""

import hashlib
import json

import pytest
from harness import compare, programs
from harness.checkpoints import assert_same_tensors, read_state

FIXTURE = programs.ROOT / "tests" / "fixtures" / "checkpoint-v1"
CHECKPOINT = FIXTURE / "step-3"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


def test_it_exports(models, tmp_path):
    programs.shardline("export", checkpoint=CHECKPOINT, out=tmp_path / "model")
    weights = models.read_weights(tmp_path / "model")
    values = b"".join(weights[name].numpy().tobytes() for name in sorted(weights))
    assert hashlib.sha256(values).hexdigest() == EXPECTED["weights_sha256"]
    state = read_state(CHECKPOINT)
    assert_same_tensors(weights, {name: state[f"weights/{name}"] for name in weights})
    models.load_model(tmp_path / "model")


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_resumes_as_its_unbroken_run_went_on(train, ranks):
    inputs = {"model": CHECKPOINT / "config.json", "data": FIXTURE / "data.txt"}
    run = train(**inputs, **EXPECTED["options"], resume=CHECKPOINT, ranks=ranks)
    assert run.column("step") == EXPECTED["step"]
    assert run.column("lr") == pytest.approx(EXPECTED["lr"], rel=1e-6, abs=0)
    assert run.column("loss") == pytest.approx(EXPECTED["loss"], abs=compare.LOSS_TOLERANCE)
    norms = pytest.approx(EXPECTED["grad_norm"], rel=compare.GRADIENT_TOLERANCE)
    assert run.column("grad_norm") == norms


def test_a_run_goes_on_with_the_ids_that_its_release_gave(train):
    """Its tokenizer has \\p{Han}, a gap in its ids, a token in the settings and no end token.

    Its config has a misspelt field. The second resume is from a checkpoint of this release.
    """
    fixture = FIXTURE.with_name("checkpoint-v1-tokenizer")
    run = train(resume=fixture / "step-1", data=fixture / "data.txt", stop_after=3)
    programs.train(run.folder, resume="auto", data=fixture / "data.txt", stop_after=5)
    expected = json.loads((fixture / "expected.json").read_text())
    assert run.column("loss") == pytest.approx(expected["loss"], abs=compare.LOSS_TOLERANCE)
