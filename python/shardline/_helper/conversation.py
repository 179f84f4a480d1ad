"""Checks a row, and gathers its fields into one list of messages and the template's variables."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardline._errors import InputError
from shardline._helper.fields import (
    OptionError,
    check_unique,
    expect,
    ignoring,
    is_blank,
    parse_if_text,
    plain_name,
    without_nulls,
)
from shardline._helper.messages import SYSTEM_ROLES, Message, MessageReader, text_message
from shardline._helper.tools import Tool, read_list, read_tools


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # through the last reply that is trained
    tools: list[Tool]
    documents: list[dict[str, Any]]
    variables: dict[str, Any]  # the rest of chat_template_kwargs
    names: dict[str, str]  # what the row calls "tools", "documents" and "chat_template_kwargs"

    @property
    def replies(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message.trained]

    @property
    def is_empty(self) -> bool:
        replies = (message for message in self.messages if message.trained)
        return not any(each.content.strip() or each.calls or each.reasoning for each in replies)


def is_message(value: Any) -> bool:
    names = set(map(plain_name, value)) if isinstance(value, dict) else set()
    return {"from", "value"} <= names or (
        "role" in names and bool(names & {"content", "tool_calls"})
    )


def messages_if_text(value: Any) -> Any:
    """The messages, if `value` is the JSON of a list of them, as a CSV file would hold it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(InputError):
            parsed = parse_if_text(value, "")
            if isinstance(parsed, list) and parsed and all(map(is_message, parsed)):
                return parsed
    return value


def transposed(value: Any) -> Any:
    """`datasets` stores a Sequence of objects as one object of lists."""
    columns = list(value.values()) if isinstance(value, dict) else []
    if columns and all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return value


def join_calls(messages: list[Message]) -> list[Message]:
    """ms-swift gives each call of a turn a message of its own, after any text of that turn."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else None
        continues = message.only_calls and not (message.reasoning or message.others)
        if continues and last and (last.role, last.trained) == ("assistant", message.trained):
            last.calls += message.calls
        else:
            joined.append(message)
    return joined


def count_repeated(prompt: list[Message], completion: list[Message]) -> int:
    """In preference data, an answer may be the whole chat, which says the prompt again."""
    asked, said = ([(it.role, it.content.strip()) for it in side] for side in (prompt, completion))
    starts = (0, 1) if completion and completion[0].role in SYSTEM_ROLES else (0,)
    return next((at + len(asked) for at in starts if said[:-1][at : at + len(asked)] == asked), 0)


class RowReader:
    def __init__(self, row: dict[str, Any], ignored: frozenset[str], names: dict[str, str]) -> None:
        for name in getattr(row, "repeated", ()):
            raise InputError(f'the field "{names.get(name, name)}" appears twice')
        self.row, self.ignored, self.names = dict(row), ignored, dict(names)
        self.variables = self.read_variables()
        self.tools: list[Tool] = []
        for name in ("tools", "functions"):
            if tools := self.has(name) and read_tools(self.row[name], self.name(name)):
                self.tools += [tool for tool in tools if tool not in self.tools]
                self.names["tools"] = self.name(name)

    def name(self, canonical: str) -> str:
        return self.names.get(canonical, canonical)

    def has(self, name: str) -> bool:
        return not is_blank(self.row.get(name))

    def read_variables(self) -> dict[str, Any]:
        if not self.has("chat_template_kwargs"):
            return {}
        field = self.name("chat_template_kwargs")
        given = expect(parse_if_text(self.row["chat_template_kwargs"], field), dict, field)
        check_unique(given, field)
        variables = {
            name: value
            for name, value in without_nulls(given).items()
            if plain_name(name) not in self.ignored
        }
        for name in ("tools", "documents"):
            if is_blank(value := variables.pop(name, None)):
                continue
            if self.has(name) and without_nulls(self.row[name]) != value:
                raise InputError(f'the fields "{self.name(name)}" and "{field}.{name}" differ')
            self.row[name] = value
        return variables

    def read_documents(self) -> list[dict[str, Any]]:
        if not self.has("documents"):
            return []
        field = self.name("documents")
        given = transposed(parse_if_text(self.row["documents"], field))
        if isinstance(given, list):
            given = [{"text": item} if isinstance(item, str) else item for item in given]
        return [without_nulls(document) for document, _ in read_list(given, field)]

    def read_messages(self, given: Any, field: str) -> list[Message]:
        items = read_list(expect(transposed(parse_if_text(given, field)), list, field), field)
        # Arrow gives every message the same members.
        padded = all(item.keys() == items[0][0].keys() for item, _ in items)
        reader = MessageReader(self.ignored, self.tools, padded)
        return [reader.read(item, name) for item, name in items]

    def read_side(self, given: Any, name: str, role: str) -> list[Message]:
        """A prompt or a completion."""
        field, given = self.name(name), transposed(given)
        if isinstance(given, list):
            return self.read_messages(given, field)
        if isinstance(given, dict):
            return [MessageReader(self.ignored, self.tools, True).read(given, field)]
        return [text_message(role, str(given) if type(given) is int else given, field)]

    def read_chat(self) -> list[Message]:
        if "messages" in self.row or "prompt" not in self.row:
            return self.read_messages(self.row.get("messages"), self.name("messages"))
        prompt, completion = messages_if_text(self.row["prompt"]), self.row.get("completion")
        if not isinstance(prompt, str):  # after plain text, such JSON is what the model is to write
            completion = messages_if_text(completion)
        context = self.read_side(prompt, "prompt", "user")
        rest = self.read_side(completion, "completion", "assistant")
        if repeated := count_repeated(context, rest):
            context, rest = rest[:repeated], rest[repeated:]
        for message in context:
            message.trained = False
        return context + rest

    def read_history(self) -> list[Message]:
        if not self.has("history"):
            return []
        field = self.name("history")
        pairs = expect(parse_if_text(self.row["history"], field), list, field)
        if all(map(is_message, pairs)):
            return self.read_messages(pairs, field)
        messages = []
        for index, pair in enumerate(pairs):
            name = f"{field}[{index}]"
            if not isinstance(pair, list) or len(pair) != 2:
                raise InputError(f'the field "{name}" must be a list of a question and its answer')
            messages.append(text_message("user", pair[0], f"{name}[0]"))
            messages.append(text_message("assistant", pair[1], f"{name}[1]"))
        return messages

    def add_system(self, messages: list[Message]) -> None:
        field = self.name("system")
        system = text_message("system", "", field)
        MessageReader(self.ignored, [], False).read_content(system, self.row["system"], "system")
        own = messages[0] if messages and messages[0].role in SYSTEM_ROLES else None
        if own is None:
            messages.insert(0, system)
        elif not own.content.strip():
            own.content, own.content_field = system.content, field
        elif own.content.strip() != system.content.strip():
            raise OptionError(
                f'the fields "{field}" and "{own.field}" are two different system messages; '
                f"{ignoring(field)} keeps the chat's own"
            )

    def complete(self, messages: list[Message]) -> list[Message]:
        """Adds the messages that the row has in other fields."""
        start = next((at for at, each in enumerate(messages) if each.role not in SYSTEM_ROLES), 0)
        messages[start:start] = self.read_history()
        if self.has("system"):
            self.add_system(messages)
        return join_calls(messages)

    def conversation(self, messages: list[Message]) -> Conversation:
        names = {name: self.name(name) for name in ("tools", "documents", "chat_template_kwargs")}
        return Conversation(messages, self.tools, self.read_documents(), self.variables, names)

    def read(self) -> Conversation:
        messages = self.complete(self.read_chat())
        if messages:
            messages[0].trained = False  # an opening greeting answers no prompt
        while messages and not messages[-1].trained:  # no trained token could attend to these
            messages.pop()
        if not messages:
            field = self.name("messages" if "messages" in self.row else "completion")
            raise InputError(f'the field "{field}" has no reply of the assistant\'s to train on')
        return self.conversation(messages)


def read_conversation(
    row: dict[str, Any], ignored: frozenset[str], names: dict[str, str]
) -> Conversation:
    """The row's members have their canonical names, and `names` has the user's for them."""
    return RowReader(row, ignored, names).read()
