"""The last line of .ci/run counts every check and test, the skipped ones too."""

import os
import re
import shutil
import sys

from harness import programs

# A machine without CUDA, on which the builds and these tools do nothing and succeed.
SETUP = """
reference=$root/.reference
for name in install_build_packages install_reference clang clang-format shellcheck; do
    eval "$name() { :; }"
done
install_cuda() { false; }
find_nvcc() { false; }
build() { cmake -S "$root" -B "$root/$2" >/dev/null; }
"""
C_TESTS = r"""
cmake_minimum_required(VERSION 3.20)
project(tally NONE)
enable_testing()
file(WRITE ${CMAKE_BINARY_DIR}/compile_commands.json "[{\"file\": \"none.c\"}]")
add_test(NAME cases COMMAND cat ${CMAKE_SOURCE_DIR}/cmocka.txt)
add_test(NAME absent COMMAND echo "Skipped: no headers")
set_tests_properties(absent PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
"""
CMOCKA = """\
[ RUN      ] one
[       OK ] one
[ RUN      ] two
[  SKIPPED ] two
[==========] 2 test(s) run.
[  PASSED  ] 1 test(s).
[  SKIPPED ] 1 test(s), listed below:
[  SKIPPED ] two
"""
PYTHON_TESTS = """
import os, pytest
def test_passes():
    if "log_path" in os.environ.get("ASAN_OPTIONS", ""):
        open(os.environ["SHARDLINE_BUILD"] + "/reports/report.1", "w").write("overflow")
def test_skips():
    pytest.skip("absent")
"""


def test_ci_counts_skipped_stages_and_cases_a_sanitizers_report_and_a_background_step(tmp_path):
    nothing = "#!/bin/sh\n"
    files = {
        "scripts/setup.sh": SETUP,
        "CMakeLists.txt": C_TESTS,
        "cmocka.txt": CMOCKA,
        "tests/cli/test_signals.py": PYTHON_TESTS,
        ".reference/bin/python": f'{nothing}exec "{sys.executable}" "$@"\n',
    }
    files |= {f"tests/job/test_{name}.py": "" for name in ("rescue", "resume", "run_folder")}
    files |= {"tests/engine/test_export.py": "", "tests/project/test_run_script.py": ""}
    files |= {f".reference/bin/{name}": nothing for name in ("ruff", "mypy")}
    files |= {".reference/bin/clang-tidy": f"{nothing}echo a finding; exit 1\n"}
    files |= {"tests/fuzz/run": nothing, "scripts/check_layers.py": "", ".ci/run": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    for name in ".ci/run", "test", "scripts/tally.sh":
        shutil.copy(programs.ROOT / name, tmp_path / name)

    path = f"{tmp_path}/.reference/bin:{os.environ['PATH']}"
    output = programs.run([tmp_path / ".ci/run"], status=1, env={"PATH": path}).stdout
    stages = sum(line.startswith("== Skipped") for line in output.splitlines())
    assert stages == 3, output
    # The C tests and the Python tests each run twice.
    last = output.splitlines()[-1]
    assert re.fullmatch(rf"\d\d passed, 2 failed, {stages + 2 * 2 + 2} skipped", last), output
    assert "overflow" in output
    assert "== clang-tidy\na finding\n" in output and "Failed: clang-tidy\n" in output
