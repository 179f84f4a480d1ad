"""The tests' shared inputs are made once for all workers, and a change to one is noticed."""

import time

import pytest
from harness.shared import SharedInputs


def write_time(folder):
    (folder / "time").write_text(str(time.time_ns()))
    return folder / "time", (folder / "time").read_text()


def test_an_input_is_made_once_and_refused_after_a_change(tmp_path):
    first, second = SharedInputs(tmp_path), SharedInputs(tmp_path)
    path, text = first.get(write_time)
    assert second.get(write_time) == (path, text)
    while time.time_ns() < path.stat().st_ctime_ns + 10**8:  # a file's clock is coarse
        time.sleep(0.02)
    path.write_text(text)
    with pytest.raises(AssertionError, match="a test changed"):
        second.get(write_time)
