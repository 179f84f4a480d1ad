"""Runs the Python helper as the command does, on requests that are known beforehand."""

import io
import json
import os
import subprocess
import sys

from harness.programs import ROOT

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "python")}


def command(before=""):
    return [sys.executable, "-c", f"{before}\nfrom shardline._helper import serve; serve()"]


def spell_path(path):
    return os.fsencode(path).hex()


def message(header, payload=b""):
    return json.dumps(header | {"size": len(payload)}).encode() + b"\n" + payload


def receive(stream):
    header = json.loads(stream.readline())
    return header, stream.read(header.pop("size"))


def converse(*messages, before=""):
    """The reply to each message, and what the helper printed."""
    ended = subprocess.run(
        command(before), input=b"".join(messages), capture_output=True, env=ENVIRONMENT, check=True
    )
    stream = io.BytesIO(ended.stdout)
    replies = [receive(stream) for _ in messages]
    assert not stream.read()
    return replies, ended.stderr.decode()


MOCK = """
import struct, sys
while line := sys.stdin.buffer.readline():
    size = int(line.rpartition(b":")[2].strip(b"}\\n"))
    chats = sys.stdin.buffer.read(size).count(b"\\n")
    payload = struct.pack("6i", 0, 1, 6, -100, 1, 6) * chats
    if b'"open"' in line:
        unread = b'{"messages": [{"role": "user"}], "system": "a"}\\n' * 2
    elif b'"read"' in line:
        payload, unread = unread, b""
    elif b'"message"' in line:
        payload = struct.pack("2i", 0, 1)
    rows = b",".join([b"[3]"] * chats)
    reply = b'{"done": 1, "end_token": 6, "rows": [%s], "size": %d}\\n' % (rows, len(payload))
    sys.stdout.buffer.write(reply + payload)
    sys.stdout.buffer.flush()
"""


def write_mock(path):
    """A SHARDLINE_PYTHON that starts at once. Any table has two chats, and any chat three ids."""
    path.write_text(f"#!{sys.executable} -IS{MOCK}")
    path.chmod(0o755)
    return path
