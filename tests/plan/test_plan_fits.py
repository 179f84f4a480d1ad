"""A plan counts all that a run takes: each thread's memory, the disk, and the ranks' traffic."""

import json
import shutil

import pytest
from harness import programs

MIB, GIB = 2**20, 2**30
QWEN_HALF_BILLION = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}


@pytest.fixture
def config(tmp_path):
    def write(**fields):
        (tmp_path / "config.json").write_text(json.dumps(QWEN_HALF_BILLION | fields))
        return tmp_path / "config.json"

    return write


def with_largest_file(size, command, *, status=0, **options):
    words = [programs.SHARDLINE, command, *programs.flags(options)]
    return programs.run(["prlimit", f"--fsize={size}", *words], status=status)


def test_128_threads_in_the_matrix_library_stay_within_the_plan(config, tmp_path):
    """Each packs its part of a large vocabulary. --paranoid touches all of the arena."""
    shape = {"hidden_size": 384, "intermediate_size": 512, "num_attention_heads": 4}
    options = {"model": config(**shape, num_hidden_layers=1), "out": tmp_path / "run"}
    options |= {"data": "random", "steps": 2, "seq_len": 128, "batch_size": 1, "save_every": 0}
    options |= {"threads": 128, "precision": "bf16", "optimizer": "sgd", "paranoid": True}
    limit = programs.plan(**options)["memory_bytes"]
    words = [programs.SHARDLINE, "train", *programs.flags(options | {"memory_limit": limit})]
    assert programs.peak_bytes(words, env={"SHARDLINE_CPU_KERNELS": "baseline"}) < limit


def test_the_files_of_a_hosts_ranks_fit_its_disk(config, tmp_path):
    """Unhindered, each rank would take 122 GiB."""
    free = shutil.disk_usage(tmp_path).free
    ranks = free // (100 * GIB) + 1
    options = {"model": config(), "lora_rank": 8, "seq_len": 32768, "memory_limit": "16GiB"}
    plan = programs.plan(**options, ranks=ranks, batch_size=8 * ranks, threads=2, out=tmp_path)
    assert plan["memory_bytes"] <= 16 * GIB
    assert ranks * plan["offload_bytes"] < free


@pytest.fixture
def deep_job(config, tmp_path):
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    options = {"model": config(**shape, vocab_size=64, num_hidden_layers=12), "data": "random"}
    options |= {"steps": 1, "seq_len": 1024, "batch_size": 1, "threads": 1}
    return options | {"out": tmp_path / "run", "offload": "activations"}


def test_a_run_recomputes_as_much_as_makes_its_file_fit(deep_job):
    unhindered = programs.plan(**deep_job)
    assert unhindered["options"]["recompute"] == "none"
    room = unhindered["offload_bytes"] // 2
    plan = json.loads(with_largest_file(room, "plan", **deep_job, json=True).stdout)
    assert 0.8 * room < plan["offload_bytes"] <= room
    with_largest_file(room, "train", **deep_job)


def test_a_run_whose_file_cannot_fit_is_refused_with_the_remedy(deep_job):
    refusal = with_largest_file(MIB, "train", **deep_job, status=2).stderr
    assert "room for 1.00 MiB" in refusal and "--offload-dir" in refusal


@pytest.mark.parametrize(
    ("layout", "bytes_a_parameter"),
    [
        ({"sharding": "optimizer"}, 4 + 4),  # the two halves of an all-reduce, one by one
        ({"sharding": "none"}, 4 + 4),
        ({"sharding": "none", "reduce_precision": "bf16"}, 2 + 4),
        ({"sharding": "none", "reduce_precision": "bf16", "device": "cuda"}, 2 + 2),
        ({"sharding": "optimizer", "shard_group": 2}, 4 + 4 + (4 + 4) / 2),
    ],
    ids=str,
)
def test_traffic_counts_both_halves_of_an_all_reduce(layout, bytes_a_parameter):
    plan = programs.plan(model="gpt2", ranks=4, batch_size=4, memory_limit="80GiB", **layout)
    traffic = plan["gathered_bytes"] + plan["reduced_bytes"]
    assert traffic == pytest.approx(bytes_a_parameter * plan["parameters"], rel=1e-3)  # padding
