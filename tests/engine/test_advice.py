"""What a refusal says would fit."""

import re
import shlex

import pytest
from harness import programs, runs
from harness.files import write_json

LLAMA_1B = runs.LLAMA_405B | {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 1000}
LLAMA_1B |= {"num_hidden_layers": 16, "num_attention_heads": 32}
OFFLOAD, STATE, LORA = "--offload all", "--state-precision bf16", "--lora-rank 16"


@pytest.fixture
def options(tmp_path):
    config = write_json(tmp_path / "config.json", LLAMA_1B)
    return {"model": config, "seq_len": 64, "offload": "none", "threads": 1}


def suggested(message):
    found = re.search(r"It would fit with (.*)\. Note that (.*)", message)
    if not found:
        return []
    for flag in re.findall(r"--\S+ \w+", found[1]):
        assert re.search(rf"{flag} [a-z]+s ", found[2])
    return re.sub(r" \(offloading [^)]* a rank\)", "", found[1]).split(", or ")


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("10GiB", [OFFLOAD, STATE, LORA]),
        ("5GiB", [OFFLOAD, LORA]),
        ("3GiB", [OFFLOAD, f"--precision bf16 {LORA}", f"{LORA} --quantize nf4"]),
        ("1GiB", [OFFLOAD, f"{LORA} --quantize nf4"]),
        ("70MiB", []),
    ],
)
def test_each_suggestion_fits_and_says_what_it_changes(options, limit, expected):
    command = [programs.SHARDLINE, "plan", *programs.flags(options), f"--memory-limit={limit}"]
    refusal = programs.run(command, status=2).stderr
    assert suggested(refusal) == expected
    for flags in expected:
        programs.run([*command, *shlex.split(flags)])


def test_a_plan_beyond_its_card_says_so_too(tmp_path):
    config = write_json(tmp_path / "config.json", LLAMA_1B | {"num_hidden_layers": 32})
    printed = programs.shardline("plan", model=config, gpu="rtx4090", offload="none", seq_len=64)
    assert suggested(printed.stdout) == [OFFLOAD, STATE, LORA]


def test_evaluation_needs_no_adapter_for_4_bits(options):
    refusal = programs.shardline(
        "eval", **options, data="random", eval_rows=1, memory_limit="3GiB", status=2
    )
    assert suggested(refusal.stderr) == [OFFLOAD, "--precision bf16", "--quantize nf4"]


def test_a_resumed_run_is_offered_only_what_it_may_change(out, tmp_path):
    job = runs.wide_job(tmp_path) | {"offload": "none", "stop_after": 1}
    write_json(job["model"], runs.WIDE_CONFIG | {"num_hidden_layers": 8})
    programs.train(out, **job)
    again = {"out": out, "resume": "auto", "offload": "none", "memory_limit": "130MiB"}
    assert suggested(programs.shardline("train", **again, status=2).stderr) == [OFFLOAD, STATE]


def test_an_offload_is_named_with_its_size_and_other_refusals_get_no_advice(options):
    refusal = programs.shardline("plan", **options, memory_limit="10GiB", status=2).stderr
    assert re.search(r"--offload all \(offloading 1\d\.\d GiB a rank\)", refusal)
    assert not suggested(programs.shardline("plan", **options, wrap="*lora*", status=2).stderr)
