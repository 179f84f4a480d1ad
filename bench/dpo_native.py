"""dpo_native.py OUT PAIRS_A_STEP COMMAND...: runs a DPO job, and makes its metrics count pairs.

TRL scores a pair with the reference model within its step, and Shardline before the first. So the
steps are charged with that time, each by its tokens.
"""

import json
import subprocess
import sys
import time
from pathlib import Path


def main() -> None:
    out, pairs, *command = sys.argv[1:]
    seen: dict[str, float] = {}  # when a line first began with each word
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            seen.setdefault(line.split()[0], time.perf_counter())
            print(line, end="")
    if process.returncode:
        sys.exit(process.returncode)
    path = Path(out, "metrics.jsonl")
    steps = [json.loads(line) for line in path.read_text().splitlines()]
    scoring = seen["step"] - seen["Scoring"] - steps[0]["step_seconds"]
    a_token = scoring / sum(step["input_tokens"] for step in steps)
    for step in steps:
        step["step_seconds"] += a_token * step["input_tokens"]
        step["tokens"] = int(pairs)
    path.write_text("".join(json.dumps(step) + "\n" for step in steps))


if __name__ == "__main__":
    main()
