"""Reads the chats of a pair, or a chat that is to be classified. Each makes exactly one example."""

from typing import Any

from shardline._errors import InputError
from shardline._helper.conversation import Conversation, RowReader, count_repeated, messages_if_text
from shardline._helper.fields import OptionError, ignoring
from shardline._helper.messages import SYSTEM_ROLES, Message

SIDES = ("chosen", "rejected")


def says_nothing(message: Message) -> bool:
    return not (message.content.strip() or message.calls or message.reasoning)


def as_whole(reader: RowReader, messages: list[Message]) -> Conversation:
    """Only the last message must be written as a reply is."""
    for message in messages[:-1]:
        message.trained = False
    return reader.conversation(messages)


def read_scored_chat(reader: RowReader) -> Conversation:
    field = reader.name("messages")
    messages = reader.read_messages(reader.row.get("messages"), field)
    if all(map(says_nothing, messages)):
        raise InputError(f'the field "{field}" is empty; fill it or remove the row')
    return as_whole(reader, reader.complete(messages))


def join_prompt(reader: RowReader, rest: list[Message], name: str) -> list[Message]:
    """Many data sets give the question as a text, and again within both chats."""
    given, field = messages_if_text(reader.row["prompt"]), reader.name("prompt")
    context = reader.read_side(given, "prompt", "user")
    if count_repeated(context, rest):
        return rest
    if isinstance(given, str) and rest[0].role in ("user", *SYSTEM_ROLES):
        if any(given.strip() in message.content for message in rest[:-1]):
            return rest
        raise InputError(
            f'the field "{name}" is a whole chat, which does not have the text of "{field}"; '
            f"{ignoring(field)} takes the chats as they are"
        )
    for message in context:
        message.trained = False
    return context + rest


def read_side(reader: RowReader, name: str) -> list[Message]:
    given = messages_if_text(reader.row.get(name))
    rest = reader.read_side(given, name, "assistant")
    if not rest or says_nothing(rest[-1]):
        what = f'"{name}" ends with a message that' if len(rest) > 1 else f'"{name}"'
        raise InputError(f"the field {what} is empty; fill it or remove the row")
    if reader.has("prompt"):
        return reader.complete(join_prompt(reader, rest, name))
    if isinstance(given, str):
        raise InputError(
            f'the field "{name}" is text, and a chat needs a "{reader.name("prompt")}" beside '
            "that; add one, or leave out --chat-template to train on whole texts"
        )
    return reader.complete(rest)


def count_shared(chosen: list[Message], rejected: list[Message]) -> int:
    """The messages that are the prompt. Each side keeps one at least."""

    def meaning(message: Message) -> tuple[Any, ...]:
        return message.role, message.content, message.reasoning, message.calls

    most = min(len(chosen), len(rejected)) - 1
    return next((at for at in range(most) if meaning(chosen[at]) != meaning(rejected[at])), most)


def check_compared(messages: list[Message], shared: int, name: str) -> None:
    """DPO compares all that follows the prompt."""
    if messages[-1].role != "assistant":
        raise InputError(f'the field "{name}" does not end with a reply of the assistant\'s')
    if not shared:
        raise InputError('the fields "chosen" and "rejected" do not begin with the same prompt')
    for message in messages[shared:]:
        if message.role == "assistant" and (message.untrained or not message.trained):
            raise OptionError(
                f'the field "{message.field}" is marked as untrained, but DPO compares whole '
                "replies; remove the mark, or name it in --ignore-fields"
            )


def read_pair(reader: RowReader, scored: bool) -> tuple[list[Conversation], int]:
    """Both sides as whole chats, and how many of their messages are the prompt."""
    sides = [read_side(reader, name) for name in SIDES]
    shared = count_shared(*sides)
    if not scored:
        for name, messages in zip(SIDES, sides, strict=True):
            check_compared(messages, shared, name)
    return [as_whole(reader, messages) for messages in sides], shared
