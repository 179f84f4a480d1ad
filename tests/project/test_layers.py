"""The check of the source's layout can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_layers.py"


def check(source, name, text):
    (source / name).parent.mkdir(parents=True, exist_ok=True)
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
        ("api/steps.c", '#include "job/job.h"'),
        ("checkpoint/save.c", '#include "engine/engine.h"'),
        ("checkpoint/save.c", '#include "runtime/runtime.h"'),
        ("tokenizer/bpe.c", '#include "data/read/text_file.h"'),
        ("comm/team.c", '#include "device/cuda/module.h"'),
        ("engine/planning.c", "bool trains = options->command == 1;"),
        ("job/job.c", "int kind = COMMAND_TRAIN;"),
        ("graph/op.c", '#include "graph/../cli/launch.h"'),
    ],
)
def test_a_line_that_reaches_up_or_into_a_hidden_folder_is_named(tmp_path, name, line):
    result = check(tmp_path, name, line)
    assert result.returncode == 1
    assert f"{name}:2:" in result.stderr


def test_an_unknown_layer_is_refused(tmp_path):
    assert "misc is not a layer" in check(tmp_path, "misc/helpers.c", "").stderr


def test_a_header_of_leftovers_is_refused(tmp_path):
    assert "split a header by job" in check(tmp_path, "job/job_parts.h", "").stderr


def test_a_folder_holds_at_most_25_c_files(tmp_path):
    (tmp_path / "data/read").mkdir(parents=True)
    for number in range(24):
        (tmp_path / f"data/read/{number}.c").touch()
    assert check(tmp_path, "data/read/24.c", "").returncode == 0
    assert check(tmp_path, "data/loader.c", "").returncode == 0
    assert "26 .c files" in check(tmp_path, "data/read/25.c", "").stderr
