"""`generate --chat` holds the conversation that transformers would, from a pipe or a terminal."""

import json
import os
import pty
import re
import select
import shlex
import shutil
import signal
import subprocess
import time

import pytest
import torch
import transformers
from harness import chat_templates, models, programs
from harness.chat_templates import KINDS, assistant, said, user
from harness.families import QWEN3_5
from harness.files import edit_json
from harness.jobs import hear_signals
from harness.programs import SHARDLINE, TIMEOUT_SECONDS

MESSAGES = ["Hello there", " Grüße, 猫 ", "And then?"]


def make_chat_model(folder, kind, family="llama", **fields):
    tokenizer = chat_templates.make_tokenizer(folder, kind)
    return models.make_model(
        folder, family, vocab_size=len(tokenizer), max_position_embeddings=512, **fields
    )


@pytest.fixture
def model(shared):
    return shared(make_chat_model, "chatml")


def command(model, **options):
    options = {"model": model, "chat": True, "max_new_tokens": 8} | options
    return [str(SHARDLINE), "generate", *programs.flags(options)]


def chat(model, typed, status=0, **options):
    """The replies, and what was said beside them."""
    done = subprocess.run(
        command(model, json=True, **options),
        input=typed,
        capture_output=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert done.returncode == status, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr.decode()


def replies_in_transformers(folder, kind, messages, turns=()):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    model, turns = models.load_model(folder), list(turns)
    start = tokenizer("").input_ids[:1]
    ends = tokenizer.convert_tokens_to_ids([KINDS[kind].end, tokenizer.eos_token])
    for message in messages:
        turns.append(user(message))
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        ids = ids if ids[: len(start)] == start else start + ids
        new = model.generate(torch.tensor([ids]), max_new_tokens=8, eos_token_id=ends)[
            0, len(ids) :
        ]
        turns.append(assistant(tokenizer.decode(new, skip_special_tokens=True)))
        yield ids, new.tolist()


def ids_of(replies):
    return [(reply["prompt_ids"], reply["ids"]) for reply in replies]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("chatml", {}), ("qwen3", {"system": "Be brief."}), ("gemma", {"ranks": 2})],
)
def test_a_conversation_has_the_ids_of_transformers(shared, kind, options):
    model = shared(make_chat_model, kind)
    typed = "\ufeff{}\r\n\r\n \t\n{}\n{}".format(*MESSAGES).encode()
    system = [said("system", options["system"])] if "system" in options else []
    expected = list(replies_in_transformers(model, kind, MESSAGES, system))
    assert ids_of(chat(model, typed, **options)[0]) == expected


def test_a_recurrent_state_starts_anew_where_the_text_has_changed(shared):
    """A random reply's bytes are no UTF-8, so it comes back as other tokens."""
    model = shared(make_chat_model, "chatml", "qwen3_5_text", **QWEN3_5)
    expected = list(replies_in_transformers(model, "chatml", MESSAGES))
    read = expected[0][0] + expected[0][1][:-1]
    assert expected[1][0][: len(read)] != read
    assert ids_of(chat(model, "\n".join(MESSAGES).encode())[0]) == expected


def test_a_prompt_gets_one_reply_through_a_given_template(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / "chat_template.jinja").rename(tmp_path / "own.jinja")
    assert "has no chat template" in chat(copy, b"hi\n", status=2)[1]
    words = command(copy, json=True, prompt="Hello", chat_template=tmp_path / "own.jinja")
    reply = json.loads(programs.run(words, stdin="never read\n").stdout)
    assert ids_of([reply]) == list(replies_in_transformers(model, "chatml", ["Hello"]))


def test_a_reply_stops_at_the_end_of_its_turn(model, train, tmp_path):
    turns = [user("Hi"), assistant("Hello."), user("Name?"), assistant("Ada")]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": turns}))
    tuned = train(model=model, data=tmp_path / "chat.jsonl", steps=60, lr=0.02).model
    for file in ("config.json", "generation_config.json"):  # so only the template tells
        edit_json(tuned / file, eos_token_id=None)
    edit_json(tuned / "tokenizer_config.json", eos_token="<s>")
    assert programs.run(command(tuned), stdin="Hi\nName?\n").stdout == "Hello.\nAda\n"


def test_each_turn_has_draws_of_its_own(model):
    options = {"temperature": 1e30}  # so the logits do not matter
    first, second = chat(model, b"a\na\n", **options)[0]
    assert first["ids"] != second["ids"]


def test_a_later_turn_reads_only_what_is_new(model, tmp_path):
    def programs_run(typed):
        trace = tmp_path / f"trace-{len(typed)}.json"
        chat(long_model, typed, trace=trace, max_new_tokens=1)
        return trace.read_text().count("embed_tokens")

    long_model = shutil.copytree(model, tmp_path / "model")
    edit_json(long_model / "config.json", max_position_embeddings=4096)
    opening = "猫".encode() * 500 + b"\n"  # several micro-batches
    counts = [programs_run(typed) for typed in (b"a\n", opening + b"b\n", opening + b"b\nc\n")]
    assert counts[2] - counts[1] == counts[0] < counts[1] / 3


def test_a_conversation_that_outgrows_the_model_ends_after_its_last_reply(model):
    replies, told = chat(model, b"Tell me more.\n" * 100, status=2)
    assert 450 < len(replies[-1]["prompt_ids"]) < 512
    assert "leaves no room in the model's 512 positions; start a new one" in told


def test_so_does_one_that_outgrows_memory(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    edit_json(copy / "config.json", max_position_embeddings=1 << 20)
    typed = b"Hi\n" + "猫".encode() * 200_000 + b"\n"
    replies, told = chat(copy, typed, status=2, memory_limit="128MiB")
    assert len(replies) == 1
    assert "the conversation has grown too long" in told
    assert "--memory-limit" in told


def test_a_reply_begins_without_room_for_all_that_it_might_say(model, tmp_path):
    """The limit is the least with which the command starts, which leaves room for 1,024 tokens."""
    shape = json.loads((model / "config.json").read_text())
    shape |= {"max_position_embeddings": 4096, "num_hidden_layers": 16, "head_dim": 64}
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / "config.json").write_text(json.dumps(shape))
    edit_json(copy / "generation_config.json", eos_token_id=list(range(shape["vocab_size"])))
    options = {"from_scratch": True, "offload": "none", "max_new_tokens": None}
    refusal = chat(copy, b"", status=2, memory_limit="1MiB", **options)[1]
    least = re.search(r"--memory-limit (\d+\w+)", refusal)[1]
    assert len(chat(copy, "猫".encode() * 200 + b"\n", memory_limit=least, **options)[0]) == 1


def test_what_cannot_be_heard_is_refused(model, tmp_path):
    replies, told = chat(model, b"fine\n\nnot \xff\nfine\n", status=2)
    assert len(replies) == 1
    assert "standard input, line 3 is not UTF-8" in told
    assert "line 1 is longer than 8" in chat(model, b"a" * (9 << 20), status=2)[1]
    deaf = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
    (tmp_path / "deaf.jinja").write_text(deaf)
    options = {"system": "a", "chat_template": tmp_path / "deaf.jinja"}
    assert "leaves --system out" in chat(model, b"", status=2, **options)[1]


class Terminal:
    """Runs a command in the foreground of a terminal."""

    def __init__(self, words):
        self.descriptor, own = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *words], stdin=own, stdout=own, stderr=own, preexec_fn=hear_signals
        )
        os.close(own)

    def read_to_prompt(self):
        shown = b""
        while not shown.endswith(b"> ") or shown[-3:-2] not in (b"", b"\n", b"K"):
            assert select.select([self.descriptor], [], [], TIMEOUT_SECONDS)[0], shown
            shown += os.read(self.descriptor, 4096)
        return shown

    def type(self, keys):
        os.write(self.descriptor, keys)


@pytest.mark.parametrize(
    ("ranks", "key", "status"), [(1, b"\x04", 0), (2, b"\x03", -signal.SIGINT)]
)
def test_a_terminal_waits_for_its_user(model, ranks, key, status):
    terminal = Terminal(command(model, ranks=ranks, timeout=2, max_new_tokens=2))
    try:
        terminal.read_to_prompt()
        time.sleep(2.5)
        terminal.type(b"\xff\n")
        assert b"so it is left out" in terminal.read_to_prompt()
        terminal.type(b"Hello\n")
        assert b"Stopped after 2 tokens" in terminal.read_to_prompt()
        terminal.type(key)
        assert terminal.process.wait(TIMEOUT_SECONDS) == status
    finally:
        terminal.process.kill()
        os.close(terminal.descriptor)


def test_a_chat_in_the_background_leaves_the_terminal_to_the_shell(model, tmp_path):
    chatting = shlex.join(map(str, command(model, ranks=2, max_new_tokens=2)))
    waiting = f"until [ -e {shlex.quote(str(tmp_path / 'typed'))} ]; do sleep 0.05; done"
    script = f'{chatting} & {waiting}; read line; printf "shell: $line\\n> "; fg >/dev/null'
    terminal = Terminal(["bash", "-mc", script])
    try:
        terminal.read_to_prompt()
        terminal.type(b"ls\n")
        time.sleep(0.5)
        (tmp_path / "typed").touch()
        assert b"shell: ls" in terminal.read_to_prompt()
        terminal.type(b"Hello\n")
        assert b"Stopped after 2 tokens" in terminal.read_to_prompt()
        terminal.type(b"\x04")
        assert terminal.process.wait(TIMEOUT_SECONDS) == 0
    finally:
        terminal.process.kill()
        os.close(terminal.descriptor)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_reader_that_leaves_ends_the_chat_quietly(model, ranks):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as output:
        done = subprocess.run(
            command(model, ranks=ranks),
            input=b"Hello\n",
            stdout=output,
            stderr=subprocess.PIPE,
            timeout=TIMEOUT_SECONDS,
        )
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")
