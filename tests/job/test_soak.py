"""A few stops of tests/soak/run, which is too long to be a test."""

import pytest
from harness import programs


@pytest.mark.parametrize(("number", "layout"), [(1, "Python, 2 rank"), (6, "command, 1 rank")])
def test_a_short_soak_passes(tmp_path, number, layout):
    env = {"SHARDLINE_BUILD": programs.BUILD, "TMPDIR": tmp_path}
    output = programs.run([programs.ROOT / "tests/soak/run", 1, 1, number], env=env).stdout
    assert output.startswith(f"run {number}: {layout}")
    assert output.endswith("1 stops in 1 runs, seed 1: 0 failed\n")
