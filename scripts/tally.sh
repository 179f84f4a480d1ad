# shellcheck shell=bash
# Runs steps and test suites to the end, whatever fails, and counts the results. Sourced after
# setup.sh.

: "${root:?}" "${reference:?}"
passed=0
failed=0
skipped=0
failures=()
background_names=()
background_ids=()
background_logs=()
# For pytest: a test file on each core. Each starts ranks of its own, so more than 4 gain little.
# The order is that of tests/conftest.py.
side_by_side=(--numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder)

# record NAME STATUS PASSED FAILED [SKIPPED]: a suite that ends badly without a failed test counts
# as one.
record() {
    local failures_here=$(($2 != 0 && $4 == 0 ? 1 : $4))
    passed=$((passed + $3))
    failed=$((failed + failures_here))
    skipped=$((skipped + ${5:-0}))
    ((failures_here == 0)) || failures+=("$1")
}

# step NAME COMMAND...: one check. Returns the command's status.
step() {
    local name=$1 status=0
    shift
    echo "== $name"
    "$@" || status=$?
    record "$name" "$status" $((status == 0)) 0
    return "$status"
}

# background_step NAME COMMAND...: a step that runs beside the later ones. `report` waits for it.
background_step() {
    local log
    log=$(mktemp)
    (
        trap - INT # a background job would ignore Ctrl-C
        "${@:2}"
    ) &>"$log" </dev/null &
    background_names+=("$1")
    background_ids+=($!)
    background_logs+=("$log")
}

# finish_background_step INDEX: prints its output, and returns its status.
finish_background_step() {
    local status=0
    wait "${background_ids[$1]}" || status=$?
    cat "${background_logs[$1]}"
    rm -f "${background_logs[$1]}"
    return "$status"
}

# skip NAME REASON: a check that cannot run here.
skip() {
    echo "== Skipped: $1, $2"
    record "$1" 0 0 0 1
}

# c_tests FOLDER [CTEST'S ARGUMENTS]: counts cmocka's cases, and a program with none as one test.
c_tests() {
    local log=$root/$1/Testing/Temporary/LastTest.log status=0 counts
    echo "== C tests in $1"
    rm -f "$log"
    ctest --test-dir "$root/$1" --parallel "$(nproc)" --timeout 600 --output-on-failure \
        --no-tests=error "${@:2}" || status=$?
    counts=$(awk '
        /^[0-9]+\/[0-9]+ Test: / { cases = 0; unfinished = 0 }
        /^\[ RUN      \]/ { cases++; unfinished++; running = 1 }
        /^\[       OK \]/ { passed++; unfinished-- }
        /^\[  SKIPPED \]/ && running { skipped++; unfinished-- }
        /^\[ +(OK|SKIPPED|FAILED) +\]/ { running = 0 }
        /^Skipped: / { print > "/dev/stderr" }
        /^Skip regular expression found/ { skipped++ }
        /^Test Passed/ { passed += !cases }
        /^Test Failed/ { failed += unfinished ? unfinished : 1 }
        END { print passed + 0, failed + 0, skipped + 0 }' "$log") || counts="0 1"
    # shellcheck disable=SC2086 # several counts
    record "C tests in $1" "$status" $counts
}

# python_tests NAME [PYTEST'S ARGUMENTS]
python_tests() {
    local name=$1 report=$root/build/pytest.xml status=0 counts
    shift
    echo "== $name"
    rm -f "$report"
    # -qq leaves out pytest's own totals, so that ours are the only ones.
    "$reference/bin/python" -m pytest -qq --junit-xml "$report" "$@" || status=$?
    counts=$("$reference/bin/python" - "$report" <<'PYTHON'
import sys
from xml.etree import ElementTree

cases = [{part.tag for part in case} for case in ElementTree.parse(sys.argv[1]).iter("testcase")]
failed = sum(bool(case & {"failure", "error"}) for case in cases)
passed = sum(not case & {"failure", "error", "skipped"} for case in cases)
print(passed, failed, len(cases) - passed - failed)
PYTHON
    ) || counts="0 1"
    # shellcheck disable=SC2086 # several counts
    record "$name" "$status" $counts
}

# The command's tests of stopping, resuming and exporting, on build-sanitize. Reports go to files,
# since a test that expects a failure, or ignores a process's status, would not notice one.
sanitized_python_tests() {
    local reports=$root/build-sanitize/reports
    rm -rf "$reports"
    mkdir -p "$reports"
    # MPI leaks from plug-ins that are unloaded before a suppression could name them.
    SHARDLINE_BUILD=$root/build-sanitize \
        ASAN_OPTIONS="log_path='$reports/report':exitcode=99:detect_leaks=0" \
        UBSAN_OPTIONS="log_path='$reports/report':exitcode=99:print_stacktrace=1" \
        python_tests "Python tests, with sanitizers" "${side_by_side[@]}" \
        tests/{cli/test_signals,job/test_{rescue,resume,run_folder},engine/test_export}.py \
        tests/project/test_run_script.py
    step "no reports from the sanitizers" is_empty "$reports"
}

# is_empty FOLDER: prints the files that are there.
is_empty() {
    ! find "$1" -type f -exec cat {} + | grep ''
}

# The last line of output. Returns whether all went well.
report() {
    local index
    for index in "${!background_names[@]}"; do
        step "${background_names[index]}" finish_background_step "$index"
    done
    ((failed == 0)) || printf 'Failed: %s\n' "${failures[@]}"
    echo "$passed passed, $failed failed, $skipped skipped"
    ((failed == 0))
}
