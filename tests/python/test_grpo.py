"""The example of reinforcement learning raises its reward."""

import re

from harness import models, preferences, programs
from harness.python_jobs import python


def test_a_tiny_model_learns_an_easier_task_on_two_ranks(shared, tmp_path):
    """The task is to name any number."""
    source = (programs.ROOT / "examples/python/grpo.py").read_text()
    easier = source.replace(" and found[0] == str(max(problem))", "")
    assert easier != source
    (tmp_path / "grpo.py").write_text(easier)
    options = {"model": shared(preferences.make_model), "out": tmp_path / "tuned"}
    options |= {"steps": 20, "updates": 2, "lr": 5e-3}
    done = python(tmp_path / "grpo.py", *programs.flags(options), ranks=2)
    before, after = map(float, re.findall(r"held-out reward \w+: ([\d.]+)", done.stdout))
    assert before < 0.3
    assert after > 0.9
    models.load_model(tmp_path / "tuned")
