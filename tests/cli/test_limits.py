"""Files beyond the limits of docs/limits.md are refused at once, and in little memory."""

import json
import os
import struct

import pytest
from harness import faults, programs

MIB = 2**20

# The libraries take about half of this. Building the largest tree here would take 900 MiB.
ADDRESS_SPACE = 256 * MIB
# Processor time, which other load does not add to. Each case takes a small part of a second.
PROCESSOR_SECONDS = 10

DEEP = b'{"a":' + b"[" * 1_000_000
MANY = b'{"a":[' + b"{}," * 2**22 + b"0]}"


@pytest.fixture
def job(tmp_path):
    return faults.write_job(tmp_path) | {"out": tmp_path / "run"}


def refusal(command, **options):
    limits = ["prlimit", f"--as={ADDRESS_SPACE}", f"--cpu={PROCESSOR_SECONDS}"]
    words = [programs.SHARDLINE, command, *programs.flags(options)]
    return programs.run(limits + words, status=2).stderr


def write(path, opening, size=0):
    """Pads with a hole, which takes no room on disk."""
    path.write_bytes(opening)
    os.truncate(path, max(size, len(opening)))


def refusal_of(job, name):
    if name == "options.json":
        return refusal("train", config=job["model"] / name)
    return refusal("train", **job | {"from_scratch": not name.startswith("model.")})


JSON_FILES = {
    "config.json": 4 * MIB,
    "options.json": 16 * MIB,
    "tokenizer.json": 256 * MIB,
    "tokenizer_config.json": 256 * MIB,
    "model.safetensors.index.json": 10**8,
}


@pytest.mark.parametrize(("name", "limit"), JSON_FILES.items())
def test_a_json_file_that_is_too_large_or_deep_or_has_too_many_values(job, name, limit):
    cases = [(b"{}", limit + 1, f"limit of {limit}"), (DEEP, 0, "100 levels")]
    if len(MANY) <= limit:
        cases.append((MANY, 0, "4194304 values"))
    for opening, size, cause in cases:
        write(job["model"] / name, opening, size)
        message = refusal_of(job, name)
        assert name in message and cause in message


@pytest.mark.parametrize(
    ("header", "length", "cause"),
    [
        (b"{}", 10**8 + 1, "limit of 100000000"),
        (DEEP, 0, "100 levels"),
        (MANY, 0, "4194304 values"),
    ],
    ids=["large", "deep", "many"],
)
def test_a_safetensors_header(job, header, length, cause):
    length = length or len(header)
    write(job["model"] / "model.safetensors", struct.pack("<Q", length) + header, 8 + length)
    message = refusal_of(job, "model.safetensors")
    assert "model.safetensors" in message and cause in message


def test_an_index_of_too_many_files(job):
    index = {"weight_map": {str(n): f"{n}.safetensors" for n in range(200_000)}}
    (job["model"] / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "limit of 4096 files" in refusal_of(job, "model.safetensors.index.json")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n_layer": 16385}, "16384"),
        ({"vocab_size": 2**24 + 1}, "16777216"),
        ({"n_layer": 16384, "n_embd": 2**22, "n_head": 1}, "2^46"),
    ],
)
def test_a_model_that_is_too_large(job, fields, cause):
    (job["model"] / "config.json").write_text(json.dumps({"model_type": "gpt2"} | fields))
    assert cause in refusal_of(job, "config.json")


def test_a_token_file_with_a_huge_header(job, tmp_path):
    write(tmp_path / "huge.npy", b"\x93NUMPY\2\0\xff\xff\xff\xff", 2**33)
    message = refusal("train", **job | {"data": tmp_path / "huge.npy"})
    assert "huge.npy has a damaged header" in message


def test_a_manifest_that_is_too_large(tmp_path):
    write(tmp_path / "manifest.json", b"{}", 2**33)
    assert "manifest.json" in refusal("export", checkpoint=tmp_path, out=tmp_path / "model")
