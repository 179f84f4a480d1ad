"""Answers the command's requests, one at a time, until its input ends.

A message in either direction is a line of JSON, an object with "size", and then that many bytes.
A request names its job in "do". A failed one is answered with "error", and with "input" true if the
user's file, options or packages are at fault. Paths are hexadecimal, as they need not be UTF-8.
"""

import json
import os
import signal
import sys
import warnings
from datetime import datetime
from typing import TYPE_CHECKING, Any, BinaryIO

from shardline._errors import InputError, RunError
from shardline._helper.fields import plain_name
from shardline._helper.template import Template

if TYPE_CHECKING:
    from shardline._helper.chats import Chats
    from shardline._helper.dialogue import Dialogue
    from shardline._helper.tables import Table

UNUSED_PACKAGES = ("torch", "tensorflow", "jax", "pandas", "sklearn")

Header = dict[str, Any]
Reply = tuple[Header, bytes]


def read_path(text: str) -> str:
    return os.fsdecode(bytes.fromhex(text))


def read_ignored(request: Header) -> frozenset[str]:
    return frozenset(map(plain_name, request.get("ignored") or ()))


def lacking(error: ImportError, need: str, packages: str) -> InputError:
    return InputError(
        f"{need}, which {sys.executable} cannot import ({error}); run `pip install {packages}` "
        "for that Python, or name another in SHARDLINE_PYTHON"
    )


class Server:
    """Each service imports its packages when it is first used, so neither needs the other's."""

    table: "Table | None" = None
    chats: "Chats"
    dialogue: "Dialogue"

    def open_table(self, request: Header) -> Reply:
        try:
            from shardline._helper.tables import Table
        except ImportError as error:
            raise lacking(error, "Parquet and Arrow files need pyarrow", "pyarrow") from None
        if self.table:
            self.table.close()
        self.table = None
        self.table = Table(read_path(request["path"]), request["format"], read_ignored(request))
        return {"classes": self.table.classes} if self.table.classes else {}, b""

    def read_table(self) -> Reply:
        assert self.table, "no table is open"
        lines = self.table.read()
        return {"done": self.table.done}, lines

    def load_template(self, request: Header) -> Reply:
        try:
            from shardline._helper.chats import Chats
            from shardline._helper.tokenizer import load_tokenizer
        except ImportError as error:
            need = "chats need transformers and jinja2"
            raise lacking(error, need, "transformers jinja2") from None
        path, added = read_path(request["tokenizer"]), request.get("added") or []
        tokenizer = load_tokenizer(
            path, request.get("template"), added, request.get("by_class", False)
        )
        template = Template(tokenizer, datetime.fromisoformat(request["date"]))
        self.chats = Chats(
            template,
            read_ignored(request),
            request.get("names") or {},
            pairs=request.get("sides") == 2,
            scored=request.get("scores", False),
        )
        ends = {"end_token": template.end_id}
        if (call_end := self.chats.maker.dialect.call_end_id) is not None:
            ends["call_end_token"] = call_end
        return ends, b""

    def dispatch(self, request: Header, payload: bytes) -> Reply:
        match request["do"]:
            case "open":
                return self.open_table(request)
            case "read":
                return self.read_table()
            case "template":
                return self.load_template(request)
            case "chats":
                rows, examples = self.chats.convert(payload)
                return {"rows": rows}, examples
            case "dialogue":
                from shardline._helper.dialogue import Dialogue

                self.dialogue = Dialogue(self.chats, request["system"])
                return {}, b""
            case "message":
                return {}, self.dialogue.hear(request["reply"], payload.decode())
        raise NotImplementedError(f"there is no request {request['do']!r}")

    def answer(self, request: Header, payload: bytes = b"") -> Reply:
        try:
            return self.dispatch(request, payload)
        except (InputError, RunError) as error:
            problem, of_input = str(error), isinstance(error, InputError)
        except MemoryError:
            problem, of_input = "the Python helper ran out of memory", False
        except Exception as error:
            problem, of_input = f"the Python helper failed: {type(error).__name__}: {error}", False
        return {"error": " ".join(problem.split()), "input": of_input}, b""

    def run(self, requests: BinaryIO, replies: BinaryIO) -> None:
        while (line := requests.readline()).endswith(b"\n"):
            request = json.loads(line.decode(errors="surrogateescape"))
            payload = requests.read(request["size"])
            if len(payload) < request["size"]:  # the command has ended
                return
            header, payload = self.answer(request, payload)
            text = json.dumps({"size": len(payload)} | header, ensure_ascii=False)
            # A message may quote half of a surrogate pair, which the command's parser refuses.
            replies.write(text.encode(errors="replace") + b"\n")
            replies.write(payload)
            replies.flush()


def serve() -> None:
    """Takes requests on descriptor 0, and replies on what was descriptor 1."""
    with open(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # what a library prints must not pass for a reply
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        warnings.simplefilter("ignore")
        os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="critical")
        # transformers and pyarrow would take seconds to import these, if they are installed.
        sys.modules.update(dict.fromkeys(UNUSED_PACKAGES))  # type: ignore[arg-type]
        Server().run(sys.stdin.buffer, replies)
