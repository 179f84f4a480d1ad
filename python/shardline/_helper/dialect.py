"""Spells messages as one template expects them, which small trial chats find out.

Templates differ in the roles that they know, in what they call reasoning, and in whether they take
arguments and results as objects or as text. Most pass over what they do not expect in silence.
"""

import json
from functools import cached_property
from typing import Any

from shardline._helper.conversation import Conversation
from shardline._helper.messages import REASONINGS, SYSTEM_ROLES, TOOL_ROLES, Message
from shardline._helper.template import ANSWER, QUESTION, Template, Turn
from shardline._helper.tools import Call, wrapped

MARK = "Probe2"
AS_PART = "content"  # in place of a name for reasoning, which Ministral 3 takes as a part
RESULT_ROLES = (*TOOL_ROLES, "observation", "environment")  # with GLM's and OLMo 3's names
CALL_ID = "probe0001"  # Mistral's templates insist on nine characters
TOOL = {
    "name": "probe_tool",
    "description": "A tool.",
    "parameters": {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key."}},
        "required": ["key"],
    },
}


def trial_call(value: str) -> Call:
    function = {"name": TOOL["name"], "arguments": {"key": value}}
    return {"type": "function", "id": CALL_ID, "function": function}


def spell_calls(calls: list[Call], no_content: str | None, as_text: bool) -> Turn:
    def with_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    if as_text:
        calls = [call | {"function": with_text(call["function"])} for call in calls]
    return {"role": "assistant", "content": no_content, "tool_calls": calls}


def in_parts(reasoning: str, text: str) -> list[dict[str, str]]:
    return [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]


class Dialect:
    def __init__(self, template: Template) -> None:
        self.template, self.render = template, template.try_render

    @cached_property
    def wraps_tools(self) -> bool:
        return "probe_tool" in self.render([QUESTION, ANSWER], {"tools": [wrapped(TOOL)]})

    def render_with_tool(self, turns: list[Turn], **variables: Any) -> str:
        tools = [wrapped(TOOL) if self.wraps_tools else TOOL]
        return self.render(turns, variables | {"tools": tools})

    @cached_property
    def call_form(self) -> tuple[str | None, bool]:
        """The content of a turn that only calls, and whether arguments are given as JSON text."""
        for form in (("", False), ("", True), (None, False), (None, True)):
            text = self.render_with_tool([QUESTION, spell_calls([trial_call(MARK)], *form)])
            if MARK in text and str({"key": MARK}) not in text:
                return form
        return "", False

    @cached_property
    def calling(self) -> Turn:
        return spell_calls([trial_call("a")], *self.call_form)

    @cached_property
    def call_end_id(self) -> int | None:
        """The token that ends a turn of tool calls, if not the usual one, as in gpt-oss."""

        def after_each(count: int) -> list[str]:
            calling = spell_calls([trial_call(MARK)] * count, *self.call_form)
            return self.render_with_tool([QUESTION, calling]).split(MARK)[1:]

        template = self.template
        if template.leaves_open:
            header = self.result_header
            is_own = header and header != template.end_token
            return int(template.tokenizer.convert_tokens_to_ids(header)) if is_own else None
        tail = "".join(after_each(1)[-1:]).removesuffix(template.after_end).rstrip()
        token = max(filter(tail.endswith, template.tokens), key=len, default=None)
        # DeepSeek's closes each call, so to stop there would cut off a second one.
        if not token or template.end_token in tail or token in "".join(after_each(2)[:-1]):
            return None
        return int(template.tokenizer.convert_tokens_to_ids(token))

    @cached_property
    def result_header(self) -> str | None:
        """The token that opens a tool's result, in a template that leaves replies open."""
        result = {"role": self.roles.get("tool", "tool"), "content": MARK}
        text = self.render([QUESTION, ANSWER, result], {})
        return self.template.token_after(ANSWER["content"], text)

    def render_result(self, role: str, content: Any) -> str:
        result = {"role": role, "content": content, "name": TOOL["name"], "tool_call_id": CALL_ID}
        after_call = self.render_with_tool([QUESTION, self.calling, result, ANSWER])
        return after_call or self.render([QUESTION, ANSWER, result, ANSWER], {})

    def choose_roles(self, roles: tuple[str, ...], written: list[str]) -> dict[str, str]:
        """A role that is skipped takes the usual name, or else one that the template spells."""
        known = [role for role in written if role == roles[0] or role in self.template.quoted]
        return {role: known[0] for role in roles if known} | {role: role for role in written}

    @cached_property
    def roles(self) -> dict[str, str]:
        """For each role that the template can write, the name to give it."""
        systems = [
            role
            for role in SYSTEM_ROLES
            if MARK in self.render([{"role": role, "content": MARK}, QUESTION], {})
        ]
        tools = [role for role in RESULT_ROLES if MARK in self.render_result(role, MARK)]
        usual = {"user": "user", "assistant": "assistant"}
        return (
            usual
            | self.choose_roles(SYSTEM_ROLES, systems)
            | self.choose_roles(RESULT_ROLES, tools)
        )

    @cached_property
    def takes_objects(self) -> bool:
        """Whether the template itself writes a tool's result as JSON."""
        result = {"key": MARK}
        return json.dumps(result) in self.render_result(self.roles.get("tool", "tool"), result)

    @cached_property
    def reasoning_name(self) -> str | None:
        for name in REASONINGS:
            plain = self.render([QUESTION, ANSWER | {name: MARK}], {"enable_thinking": True})
            calling = [QUESTION, self.calling | {name: MARK}]
            if MARK in plain or MARK in self.render_with_tool(calling, enable_thinking=True):
                return name
        text = self.render([QUESTION, ANSWER | {"content": in_parts(MARK, "Then")}], {})
        # A template that knows no parts may yet print the list.
        return (
            AS_PART if MARK in text and repr(MARK) not in text and f'"{MARK}"' not in text else None
        )

    def turn(self, message: Message) -> Turn:
        role = self.roles.get(message.role, message.role)
        turn: Turn = {"role": role, "content": message.content}
        if message.calls:
            turn = spell_calls(message.calls, *self.call_form)
            turn["content"] = message.content or turn["content"]
        if isinstance(message.result, dict | list) and self.takes_objects:
            turn["content"] = message.result
        if message.reasoning and self.reasoning_name == AS_PART:
            turn["content"] = in_parts(message.reasoning, message.content)
        elif message.reasoning and self.reasoning_name:
            turn[self.reasoning_name] = message.reasoning
        return message.others | turn

    def spell(self, conversation: Conversation) -> tuple[list[Turn], dict[str, Any]]:
        """The template's messages, and its other variables."""
        variables = dict(conversation.variables)
        if tools := conversation.tools:
            variables["tools"] = list(map(wrapped, tools)) if self.wraps_tools else tools
        if conversation.documents:
            variables["documents"] = conversation.documents
        return list(map(self.turn, conversation.messages)), variables
