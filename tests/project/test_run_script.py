"""./run stops with its training, and goes on from there."""

import os
import shutil
import signal

import pytest
from harness import programs
from harness.jobs import (
    background,
    ends,
    read_to,
)
from harness.runs import endless_job, saved_steps


@pytest.fixture
def checkout(tmp_path):
    """./run with nothing to install or build, and with a tiny job in place of its own."""
    root = tmp_path / "checkout"
    for folder in ("scripts", "build"):
        (root / folder).mkdir(parents=True)
    shutil.copy(programs.ROOT / "run", root)
    (root / "scripts/setup.sh").write_text(
        f"source {programs.ROOT}/scripts/setup.sh\ninstall_build_packages() {{ :; }}\n"
        "build() { :; }\n"
    )
    own = " ".join(programs.flags(endless_job(tmp_path) | {"out": None}))
    (root / "build/shardline").write_text(f"""#!/bin/bash
        [[ $1 == train ]] || exit 0
        [[ $* =~ --overwrite|--resume\\ auto ]] && start=$BASH_REMATCH
        exec {programs.SHARDLINE} train {own} --ranks 2 --out runs/distilgpt2 $start
    """)
    (root / "build/shardline").chmod(0o755)
    return root


def test_the_run_script_stops_with_its_training_and_goes_on_from_there(checkout):
    out = checkout / "runs/distilgpt2"
    out.parent.mkdir()
    step = 0
    for send, number in [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]:
        with (
            ends(os.pipe()) as (ours, pipe),
            background([checkout / "run"], out, stdout=pipe, stderr=pipe) as run,
        ):
            pipe.close()
            assert (b"Resuming" in read_to(ours, b"tokens/s")) == (step > 0)
            run.reach(step + 1)
            ours.close()  # as tee ends at Ctrl-C
            send(run.command.pid, number)
            assert run.finish()[0] == 75
        step = run.steps()
        assert saved_steps(out)[-1] == step
