"""Reads checkpoints as docs/checkpoint-format.md describes them, with none of Shardline's code."""

import ctypes
import json
import math
from pathlib import Path

import torch
from safetensors.torch import load_file

OPENING = b'{\n  "checksum": "'

xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
xxh3.argtypes = [ctypes.c_char_p, ctypes.c_size_t]
xxh3.restype = ctypes.c_uint64


def checksum(data):
    return f"{xxh3(data, len(data)):016x}"


def sealed(text):
    """A manifest's bytes with the right checksum."""
    rest = text[len(OPENING) + 16 :]
    return OPENING + checksum(rest).encode() + rest


def read_manifest(folder):
    """The manifest, once it and every file that it lists have been checked."""
    text = (Path(folder) / "manifest.json").read_bytes()
    assert text == sealed(text)
    manifest = json.loads(text)
    assert manifest["format"] == "shardline-checkpoint"
    assert manifest["version"] in (1, 2, 3, 4)
    for entry in manifest["description"] + manifest["shards"]:
        data = (Path(folder) / entry["file"]).read_bytes()
        assert (len(data), checksum(data)) == (entry["bytes"], entry["checksum"])
    return manifest


def rewrite_manifest(folder, **changes):
    """Changes fields as another writer might, with a right checksum."""
    path = Path(folder) / "manifest.json"
    manifest = json.loads(path.read_bytes()) | changes
    path.write_bytes(sealed(json.dumps(manifest, indent=2).encode()))


def kinds_of(weight, optimizer):
    if optimizer == "sgd" or weight["frozen"]:
        return ["weights"]
    if optimizer == "muon" and weight["muon"]:
        return ["weights", "first_moment"]
    return ["weights", "first_moment", "second_moment"]


def read_state(folder):
    """Whole tensors by "<kind>/<weight>". Insists that the shards hold nothing else."""
    manifest = read_manifest(folder)
    shards = [load_file(Path(folder) / entry["file"]) for entry in manifest["shards"]]
    state = {}
    for weight in manifest["weights"]:
        count, start, stride = math.prod(weight["shape"]), weight["start"], weight["stride"]
        for kind in kinds_of(weight, manifest["optimizer"]):
            name = f"{kind}/{weight['name']}"
            pieces = []
            for number, shard in enumerate(shards):
                size = min(count, (number + 1) * stride - start) - max(0, number * stride - start)
                if size > 0:
                    pieces.append(shard.pop(name))
                    assert pieces[-1].shape == (size,)
            state[name] = torch.cat(pieces).reshape(weight["shape"])
    assert not any(shards)
    return state


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name], tensor), name
