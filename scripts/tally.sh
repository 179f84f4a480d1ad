# shellcheck shell=bash
# Runs steps and test suites to the end, whatever fails, and counts the results. Sourced after
# setup.sh.

: "${root:?}" "${reference:?}"
passed=0
failed=0
failures=()

# record NAME STATUS PASSED FAILED: a suite that ends badly without a failed test counts as one.
record() {
    local failures_here=$(($2 != 0 && $4 == 0 ? 1 : $4))
    passed=$((passed + $3))
    failed=$((failed + failures_here))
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
        /^\[  SKIPPED \]/ && running { unfinished-- }
        /^\[ +(OK|SKIPPED|FAILED) +\]/ { running = 0 }
        /^Skipped: / { print > "/dev/stderr" }
        /^Test Passed/ { passed += !cases }
        /^Test Failed/ { failed += unfinished ? unfinished : 1 }
        END { print passed + 0, failed + 0 }' "$log") || counts="0 1"
    record "C tests in $1" "$status" "${counts% *}" "${counts#* }"
}

# python_tests [PYTEST'S ARGUMENTS]
python_tests() {
    local report=$root/build/pytest.xml status=0 counts
    echo "== Python tests"
    rm -f "$report"
    # -qq leaves out pytest's own totals, so that ours are the only ones.
    "$reference/bin/python" -m pytest -qq --junit-xml "$report" "$@" || status=$?
    counts=$("$reference/bin/python" - "$report" <<'PYTHON'
import sys
from xml.etree import ElementTree

cases = [{part.tag for part in case} for case in ElementTree.parse(sys.argv[1]).iter("testcase")]
failed = sum(bool(case & {"failure", "error"}) for case in cases)
print(sum(not case & {"failure", "error", "skipped"} for case in cases), failed)
PYTHON
    ) || counts="0 1"
    record "Python tests" "$status" "${counts% *}" "${counts#* }"
}

# The last line of output. Returns whether all went well.
report() {
    ((failed == 0)) || printf 'Failed: %s\n' "${failures[@]}"
    echo "$passed passed, $failed failed"
    ((failed == 0))
}
