"""Refuses a conversation of which the template would leave something out.

To search the text for a message would prove little: "yes" may be there anyway, and a template may
quote or trim what it writes. So a copy of the conversation is rendered, with a unique mark in place
of each text. The outcome depends only on the conversation's shape, which is tried once.
"""

import re
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from shardline._errors import InputError
from shardline._helper.conversation import Conversation
from shardline._helper.dialect import Dialect
from shardline._helper.fields import OptionError, ignoring, is_blank, plain_name
from shardline._helper.messages import CONTENTS, MEDIA, REASONINGS, ROLES, TOOL_ROLES, Message
from shardline._helper.template import ANOTHER
from shardline._helper.tools import Tool, function_of

REMEMBERED_SHAPES = 1024
PROSE_WORDS = 8
# Members of a message that are for the model to read or write, as is any other that holds prose.
# The rest, such as ids, times and ratings, are labels: a template may use them, but need not.
MEANT = {
    *CONTENTS,
    *REASONINGS,
    *("name", "refusal", "parts", "message", "system", "context", "documents", "attachments"),
    *("instruction", "input", "prompt", "question", "output", "response", "answer", "completion"),
    *("think", "thoughts", "analysis", "rationale", "cot", "chain_of_thought"),
    *("reasoning_details", "thinking_blocks", "tools", "functions", "arguments", "observation"),
    *("tool_call", "tool_calls", "toolcalls", "function_call", "function_calls"),
    *("tool_response", "tool_responses", "tool_result", "tool_results"),
}
LONG_LABELS = ("id", "url", "source", "meta", "metadata", "note", "notes", "comment", "comments")


def not_written(field: str, name: str | None = None) -> str:
    remedy = f", or {ignoring(name)} to leave it out" if name else ""
    return f'the chat template does not write the field "{field}"; {ANOTHER}{remedy}'


def lacks_role(message: Message) -> OptionError:
    is_field = message.field == message.content_field  # the row's own "system"
    remedy = f", or {ignoring(message.field)} to leave it out" if is_field else ""
    return OptionError(
        f'the field "{message.field}" is a {message.role} message, which the chat template does '
        f"not write; {ANOTHER}{remedy}"
    )


def meant_members(message: Message) -> tuple[str, ...]:
    def is_meant(name: str, value: Any) -> bool:
        if name == "name" and (message.role in TOOL_ROLES or plain_name(str(value)) in ROLES):
            return False
        if name in MEANT or MEDIA.fullmatch(name):
            return not isinstance(value, int | float)
        is_prose = isinstance(value, str) and len(value.split()) >= PROSE_WORDS
        return is_prose and name not in LONG_LABELS

    return tuple(key for key, value in message.others.items() if is_meant(plain_name(key), value))


def body_of(document: dict[str, Any]) -> str:
    """The member with a document's text. A template need not write its title or its id."""
    usual = (name for name in ("text", "content", "contents") if name in document)
    return next(usual, None) or max(document, key=lambda name: len(str(document[name])), default="")


def shape_of(conversation: Conversation) -> Hashable:
    messages = tuple(
        (
            each.role,
            each.trained,
            is_blank(each.content),
            bool(each.reasoning),
            len(each.calls),
            (tuple(each.others), meant_members(each)) if each.others else None,
        )
        for each in conversation.messages
    )
    tools = tuple((str(tool.get("type")), "function" in tool) for tool in conversation.tools)
    documents = tuple(map(body_of, conversation.documents))
    return messages, tools, documents, repr(conversation.variables)


def with_mark(value: Any, mark: str) -> Any:
    """`value` with `mark` after each of its texts, but those that say what kind it is."""
    if isinstance(value, dict):
        return {
            key: each if key == "type" else with_mark(each, mark) for key, each in value.items()
        }
    if isinstance(value, list):
        return [with_mark(item, mark) for item in value]
    return value + mark if isinstance(value, str) else value


class Marker:
    """Makes the marked copy, and keeps for each mark the error to raise if it is not written."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.errors: dict[str, InputError] = {}

    def mark(self, error: InputError) -> str:
        mark = f"Probe{len(self.errors)}Mark"
        self.errors[mark] = error
        return mark

    def content_error(self, message: Message) -> InputError:
        if message.role not in self.dialect.roles:
            return lacks_role(message)
        where = (
            "beside tool calls" if message.calls else f"of a {message.role} message in this place"
        )
        return InputError(
            f'the chat template does not write the field "{message.content_field}", the text '
            f"{where}; {ANOTHER}"
        )

    def message(self, message: Message) -> Message:
        marked = replace(message, calls=[], others=dict(message.others), result=None)
        if not is_blank(message.content):
            marked.content = self.mark(self.content_error(message))
        # Templates that know of reasoning hide that of earlier turns, as they do when serving.
        if message.reasoning and (message.trained or not self.dialect.reasoning_name):
            name = message.reasoning_name
            marked.reasoning = self.mark(OptionError(not_written(f"{message.field}.{name}", name)))
        for index, call in enumerate(message.calls):
            calls = "more than one tool call" if index else "the tool calls"
            problem = f'the chat template does not write {calls} of "{message.field}"; {ANOTHER}'
            error = InputError(problem) if index else OptionError(problem)
            function = {"name": self.mark(error), "arguments": {"key": self.mark(error)}}
            marked.calls.append(call | {"function": call["function"] | function})
        for name in meant_members(message):
            mark = self.mark(OptionError(not_written(f"{message.field}.{name}", name)))
            marked.others[name] = with_mark(message.others[name], mark)
        return marked

    def tool(self, tool: Tool, field: str) -> Tool:
        function = function_of(tool) | {"name": self.mark(OptionError(not_written(field, field)))}
        return tool | {"function": function} if "function" in tool else function

    def document(self, document: dict[str, Any], field: str) -> dict[str, Any]:
        return document | {body_of(document): self.mark(OptionError(not_written(field, field)))}

    def conversation(self, given: Conversation) -> Conversation:
        return replace(
            given,
            messages=list(map(self.message, given.messages)),
            tools=[self.tool(tool, given.names["tools"]) for tool in given.tools],
            documents=[self.document(each, given.names["documents"]) for each in given.documents],
        )


class Omissions:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect, self.template = dialect, dialect.template
        self.complete: set[Hashable] = set()

    def check_variables(self, conversation: Conversation) -> None:
        """A switch that the template lacks loses nothing, but text would."""
        for name, value in conversation.variables.items():
            field = f"{conversation.names['chat_template_kwargs']}.{name}"
            if name in self.template.reserved:
                raise OptionError(
                    f'the field "{field}" is a setting of transformers, and not a variable of the '
                    f"chat template; {ignoring(name)} leaves it out"
                )
            is_switch = isinstance(value, int | float) or is_blank(value)
            if not is_switch and name not in self.template.words:
                raise OptionError(not_written(field, name))

    def check(self, conversation: Conversation, *, whole: bool = False) -> None:
        """Everything must be in the text of some reply or of its prompt, or in the `whole` text."""
        if (shape := (shape_of(conversation), whole)) in self.complete:
            return
        marker = Marker(self.dialect)
        turns, variables = self.dialect.spell(marker.conversation(conversation))
        missing = marker.errors
        for index in [len(turns) - 1] if whole else reversed(conversation.replies):
            for prompt in (False,) if whole else (False, True):
                if missing:
                    given = turns[:index] if prompt else turns[: index + 1]
                    text = self.template.render(given, variables, prompt=prompt)
                    for mark in re.findall(r"Probe\d+Mark", text):
                        missing.pop(mark, None)
        if missing:  # what needs another option goes first, as skipping the row would hide it
            raise min(missing.values(), key=lambda error: not isinstance(error, OptionError))
        if len(self.complete) == REMEMBERED_SHAPES:
            self.complete.clear()
        self.complete.add(shape)
