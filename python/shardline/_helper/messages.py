"""Reads one message, in the forms of OpenAI, ShareGPT, TRL, Axolotl, LLaMA-Factory and ms-swift."""

import json
import re
from dataclasses import dataclass
from typing import Any

from shardline._errors import InputError
from shardline._helper.fields import (
    OptionError,
    expect,
    ignoring,
    is_blank,
    parse_if_text,
    plain_name,
    read_members,
    read_text,
    without_nulls,
)
from shardline._helper.tools import Call, Tool, read_calls

Span = tuple[int, int]  # of characters

SYSTEM_ROLES = ("system", "developer")
TOOL_ROLES = ("tool", "ipython", "function")
CALL_ROLES = ("function_call", "tool_call")  # the assistant's turns whose content is its calls
# Many templates skip a role that they do not know, so a misspelt one must not reach them.
ROLES = (
    {role: role for role in SYSTEM_ROLES + TOOL_ROLES}
    | dict.fromkeys(("user", "human", "prompter"), "user")
    | dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant")
    | dict.fromkeys(("bing", "bard", *CALL_ROLES), "assistant")
    | dict.fromkeys(("observation", "tool_response", "tool_result", "function_response"), "tool")
    | {"environment": "tool"}
)
CONTENTS = ("content", "value", "text")
REASONINGS = ("reasoning_content", "thinking", "reasoning", "thought")
FLAGS = ("weight", "train", "training", "trainable", "loss", "loss_weight", "loss_scale", "masked")
DETAILS = ("train_detail", "training_detail")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
MEDIA = re.compile(r"(input_|output_)?(image|audio|video|file)(s|_url)?")
THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


@dataclass
class Message:
    field: str  # what the row calls it
    role: str
    content: str
    content_field: str
    reasoning: str
    reasoning_name: str  # the member or the kind of part that gave it
    calls: list[Call]
    others: dict[str, Any]  # members that go to the template as they are
    trained: bool
    untrained: list[Span]  # parts of the content
    result: Any = None  # what a tool returned, if not text; the content is then its JSON
    only_calls: bool = False  # it had one of CALL_ROLES, and may continue the turn before it


def text_message(role: str, text: Any, field: str) -> Message:
    content = read_text(text, field)
    return Message(field, role, content, field, "", "", [], {}, role == "assistant", [])


def read_flag(value: Any, field: str, name: str) -> bool:
    spelt = plain_name(str(value))
    if not re.fullmatch(r"true|false|[01](\.0*)?", spelt):
        raise OptionError(
            f'the field "{field}.{name}" is {json.dumps(value)[:40]}, but must be 0 or 1; '
            f"{ignoring(name)} leaves it out"
        )
    return spelt.startswith(("true", "1"))


def take_flags(members: dict[str, Any], field: str) -> dict[str, bool]:
    """What each member that says whether to train says."""
    given = {name: members.pop(name) for name in FLAGS if name in members}
    return {
        name: read_flag(value, field, name) != (name == "masked")
        for name, value in given.items()
        if not is_blank(value)
    }


def read_role(members: dict[str, Any], field: str) -> str:
    names = [name for name in ("role", "from") if not is_blank(members.get(name))] or ["role"]
    roles = []
    for name in names:
        given = expect(members.pop(name, None), str, f"{field}.{name}")
        roles.append(plain_name(given).replace("-", "_"))
        if roles[-1] not in ROLES:
            raise InputError(
                f'the field "{field}.{name}" is {given[:40]!r}, which is not a role such as '
                "system, user, assistant or tool"
            )
    if ROLES[roles[0]] != ROLES[roles[-1]]:
        raise InputError(f'the fields "{field}.role" and "{field}.from" differ; keep one')
    return roles[0]


def is_part(item: Any) -> bool:
    kind = item.get("type") if isinstance(item, dict) else None
    return isinstance(kind, str) and (kind in TEXT_PARTS or bool(MEDIA.fullmatch(kind)))


def gaps_between(spans: list[Span], size: int) -> list[Span]:
    gaps, at = [], 0
    for first, end in [*sorted(spans), (size, size)]:
        if first > at:
            gaps.append((at, first))
        at = max(at, end)
    return gaps


def read_details(details: Any, field: str, size: int) -> list[Span]:
    """What Axolotl's ranges leave untrained. A range includes its `end_offset`."""
    trained = []
    for index, given in enumerate(expect(parse_if_text(details, field), list, field)):
        name = f"{field}[{index}]"
        detail = read_members(given, name)
        first, last = detail.get("begin_offset"), detail.get("end_offset")
        if not (isinstance(first, int) and isinstance(last, int) and 0 <= first <= last):
            raise InputError(f'the field "{name}" needs a begin_offset, and an end_offset from it')
        if first >= size:
            raise InputError(f'the field "{name}" begins past the content\'s {size} characters')
        if all(take_flags(detail, name).values()):
            trained.append((first, last + 1))
    return gaps_between(trained, size)


def is_all_untrained(message: Message) -> bool:
    if not message.untrained or message.calls or message.reasoning:
        return False
    return not gaps_between(message.untrained, len(message.content))


@dataclass(frozen=True)
class MessageReader:
    ignored: frozenset[str]
    tools: list[Tool]
    padded: bool  # Arrow may have filled these messages with nulls

    def add_reasoning(self, message: Message, text: str, name: str) -> None:
        if message.reasoning and message.reasoning.strip() != text.strip():
            raise OptionError(
                f'the field "{message.field}" has both "{message.reasoning_name}" and "{name}", '
                f"which differ; {ignoring(name)} leaves that one out"
            )
        message.reasoning, message.reasoning_name = text, name

    def read_parts(self, message: Message, parts: list[Any]) -> None:
        for index, given in enumerate(parts):
            field = f"{message.content_field}[{index}]"
            part = {"text": given} if isinstance(given, str) else read_members(given, field)
            media = [name for name in part if MEDIA.fullmatch(name) and not is_blank(part[name])]
            kind = expect(part.get("type", media[0] if media else "text"), str, f"{field}.type")
            if kind in self.ignored and kind != "text":
                continue
            if kind not in TEXT_PARTS + REASONING_PARTS:
                raise InputError(
                    f'the field "{field}" is {kind[:40]!r}, and only text is trained; '
                    f"{ignoring(kind[:40])} leaves such parts out"
                )
            name = next((key for key in (kind, *CONTENTS) if key in part), "text")
            text = part.get(name)
            if isinstance(text, list):  # Mistral's thinking has parts of its own
                inner = text_message(message.role, "", f"{field}.{name}")
                self.read_parts(inner, text)
                text = inner.content
            text = read_text(text, f"{field}.{name}")
            flags = take_flags({key: part[key] for key in part.keys() - self.ignored}, field)
            if kind in TEXT_PARTS:
                if not all(flags.values()):
                    start = len(message.content)
                    message.untrained.append((start, start + len(text)))
                message.content += text
            elif all(flags.values()):
                message.reasoning, message.reasoning_name = message.reasoning + text, kind
            else:
                raise InputError(f'the field "{field}" is reasoning, which cannot go untrained')

    def read_content(self, message: Message, content: Any, role: str) -> None:
        field = message.content_field
        if role in CALL_ROLES:
            # LLaMA-Factory lets a thought go before the calls.
            if isinstance(content, str) and (thought := THOUGHT.match(content)):
                message.content, content = thought.group().lstrip(), content[thought.end() :]
            message.calls = read_calls(content, field, self.tools, self.padded)
            if not message.calls:
                raise InputError(f'the field "{field}" holds no call')
            message.only_calls = not message.content
        elif isinstance(content, list) and (
            message.role not in TOOL_ROLES or (content and all(map(is_part, content)))
        ):
            self.read_parts(message, content)
        elif message.role in TOOL_ROLES and not isinstance(content, str | None):
            message.result = without_nulls(content) if self.padded else content
            message.content = json.dumps(message.result, ensure_ascii=False)
        else:
            message.content = read_text(content, field)

    def read_reply(self, message: Message, members: dict[str, Any]) -> None:
        """The members that only the assistant's messages have."""
        for name in ("tool_calls", "function_call"):
            if name in members:
                field = f"{message.field}.{name}"
                calls = read_calls(members.pop(name), field, self.tools, self.padded)
                if [call["function"] for call in calls] != [c["function"] for c in message.calls]:
                    message.calls += calls
        for name in REASONINGS:
            if isinstance(members.get(name), str):
                text = read_text(members.pop(name), f"{message.field}.{name}")
                self.add_reasoning(message, text, name)
        if "refusal" in members and not message.content:
            message.content_field = f"{message.field}.refusal"
            message.content = read_text(members.pop("refusal"), message.content_field)
        for name in DETAILS:
            if name in members:
                field = f"{message.field}.{name}"
                message.untrained += read_details(members.pop(name), field, len(message.content))

    def read_training(self, message: Message, members: dict[str, Any]) -> None:
        flags = take_flags(members, message.field)
        if message.role == "assistant":
            message.trained = all(flags.values()) and not is_all_untrained(message)
            return
        # Only Axolotl's flags ask for another role's tokens. A weight of 1 is just the default.
        asking = [name for name in ("train", "training") if flags.get(name)]
        for name in DETAILS:
            size, field = len(message.content), f"{message.field}.{name}"
            if name in members and read_details(members.pop(name), field, size) != [(0, size)]:
                asking.append(name)
        if asking:
            raise OptionError(
                f'the field "{message.field}.{asking[0]}" asks to train a {message.role} message, '
                f"but only the assistant's are trained; make it false, or give "
                f"{ignoring(asking[0])} to train every reply"
            )

    def read(self, given: Any, field: str) -> Message:
        members = read_members(given, field)
        usual = "value" if "from" in members else "content"
        role = read_role(members, field)
        names = [name for name in CONTENTS if name in members] or [usual]
        name = next((name for name in names if not is_blank(members.get(name))), names[0])
        content = members.pop(name, None)
        message = Message(field, ROLES[role], "", f"{field}.{name}", "", "", [], {}, False, [])
        # Tables pad messages with blank members, which a template would take as present.
        members = {
            key: value
            for key, value in members.items()
            if not is_blank(value)
            and not (key in CONTENTS and value == content)
            and (key not in self.ignored or (key == "name" and message.role in TOOL_ROLES))
        }
        if content is not None:
            self.read_content(message, content, role)
        if message.role == "assistant":
            self.read_reply(message, members)
        elif message.reasoning:
            raise InputError(f'the field "{field}" has reasoning, but is not the assistant\'s')
        if content is None and not (message.content or message.calls or message.reasoning):
            expect(content, str, message.content_field)
        self.read_training(message, members)
        if members:
            message.others = {key: given[key] for key in given if plain_name(key) in members}
        return message
