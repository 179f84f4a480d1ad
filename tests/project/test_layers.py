"""The check that includes point down the layers can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_layers.py"


def check(source, name, text):
    (source / name).parent.mkdir(parents=True)
    (source / name).write_text(f"// A file.\n{text}\n")
    return subprocess.run([sys.executable, SCRIPT, source], capture_output=True, text=True)


@pytest.mark.parametrize("header", ['"base/error.h"', '"plan/plan.h"', "<stdio.h>"])
def test_includes_may_point_down_or_stay_in_their_layer(tmp_path, header):
    assert check(tmp_path, "plan/pass.c", f"#include {header}").returncode == 0


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("api/steps.c", '#include "cli/launch/launch.h"'),
        ("cli/main.c", '#include "api/call.h"'),
        ("base/file.c", '#include "graph/op.h"'),
        ("plan/plan.h", "#  include <device/device.h>"),
        ("device/cpu/norm.c", '#include "comm/world.h"'),
        ("device/cpu/norm.c", '#include "plan/plan.h"'),
        ("graph/op.c", '#include "graph/../cli/launch.h"'),
    ],
)
def test_an_include_that_points_up_or_at_a_hidden_layer_is_named(tmp_path, name, line):
    result = check(tmp_path, name, line)
    assert result.returncode == 1
    assert f"{name}:2:" in result.stderr


def test_an_unknown_layer_is_refused(tmp_path):
    assert "misc is not a layer" in check(tmp_path, "misc/helpers.c", "").stderr
