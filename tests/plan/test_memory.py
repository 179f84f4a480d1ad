"""A rank takes the memory that `plan` said it would, loading and exporting included."""

import pytest
from harness import programs
from harness.files import write_json
from harness.runs import LLAMA_405B

MIB = 2**20


def peak_bytes(command, **options):
    words = [programs.SHARDLINE, command, *programs.flags(options)]
    return programs.peak_bytes(words)


@pytest.fixture
def options(model_folder):
    """43M parameters in several files: 163 MiB, so a whole copy of them cannot go unseen."""
    model = model_folder(
        "llama",
        shard_size="50MB",
        num_hidden_layers=12,
        hidden_size=512,
        num_attention_heads=8,
        num_key_value_heads=8,
        intermediate_size=1408,
        vocab_size=4096,
    )
    return {"model": model, "data": "random", "steps": 2, "seq_len": 16, "batch_size": 4}


@pytest.mark.parametrize(
    "layout",
    [
        {"ranks": 1},
        {"ranks": 2, "precision": "bf16", "recompute": "non-reentrant"},
        {"ranks": 4, "reshard_after_forward": "on"},
        {"ranks": 2, "sharding": "optimizer"},
        {"ranks": 1, "offload": "all"},
        {"ranks": 2, "lora_rank": 4},
        {"ranks": 2, "optimizer": "muon", "precision": "bf16"},
    ],
    ids=str,
)
def test_the_peak_is_within_100_mib_of_the_plan(options, tmp_path, layout):
    run = programs.Run(tmp_path / "run")
    options |= layout | {"out": run.folder}
    planned = programs.plan(**options)["memory_bytes"]
    peak = peak_bytes("train", **options)
    assert peak == pytest.approx(planned, abs=100 * MIB)
    # The metrics' last peak is from before the export, which may add a buffer but not the model.
    assert run.column("peak_rss_bytes")[-1] == pytest.approx(peak, abs=40 * MIB)


@pytest.mark.parametrize(("ranks", "threads", "limit_mib"), [(2, 1, 450), (1, 1, 200), (1, 2, 210)])
def test_the_peak_stays_under_the_limit(options, tmp_path, ranks, threads, limit_mib):
    options |= {
        "ranks": ranks,
        "threads": threads,
        "out": tmp_path / "run",
        "seq_len": 64,
        "steps": 1,
    }
    assert programs.plan(**options)["memory_bytes"] > limit_mib * MIB
    assert peak_bytes("train", **options, memory_limit=f"{limit_mib}MiB") < limit_mib * MIB


def test_llama_405b_plans_and_verifies_for_16384_ranks_in_200_mib(tmp_path):
    model = write_json(tmp_path / "config.json", LLAMA_405B | {"max_position_embeddings": 131072})
    options = {"model": model, "ranks": 16384, "batch_size": 16384, "seq_len": 2048}
    options |= {"precision": "bf16", "memory_limit": "80GiB"}

    plan = programs.plan(**options)
    assert plan["parameters"] == 405_853_388_800
    assert 16 * plan["parameters"] / 16384 < plan["memory_bytes"] <= 80 * 2**30
    assert plan["flops"] > 6 * (plan["parameters"] - 128256 * 16384) * 16384 * 2048
    assert peak_bytes("plan", **options) < 200 * MIB


def test_more_logits_than_32_bits_can_count_give_the_same_loss(model_folder, tmp_path):
    model = model_folder(n_layer=1, n_embd=8, n_head=1, vocab_size=50257, n_positions=1024)
    options = {"model": model, "data": "random", "steps": 1, "batch_size": 42}
    assert 42 * 1024 * 50257 > 2**31
    whole, by_rows = programs.Run(tmp_path / "whole"), programs.Run(tmp_path / "by-rows")
    assert peak_bytes("train", **options, micro_batch=42, out=whole.folder) < 1024 * MIB
    programs.train(by_rows.folder, **options, micro_batch=1)
    assert whole.column("loss") == pytest.approx(by_rows.column("loss"), abs=1e-5)
    assert whole.column("grad_norm") == pytest.approx(by_rows.column("grad_norm"), rel=1e-4)


def test_checkpoints_are_saved_loaded_and_exported_in_little_memory(options, tmp_path):
    """Each of the four shards has 122 MiB, and the weights alone have 163."""
    run = programs.Run(tmp_path / "run")
    options |= {"ranks": 4, "out": run.folder}
    saving = peak_bytes("train", **options, stop_after=1)
    training = run.column("peak_rss_bytes")[0]
    assert saving < training + 40 * MIB
    checkpoint = run.folder / "checkpoints" / "step-1"
    assert peak_bytes("export", checkpoint=checkpoint, out=tmp_path / "model") < 64 * MIB
    assert peak_bytes("train", **options, resume="auto", save_every=0) < training + 40 * MIB
