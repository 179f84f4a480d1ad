"""Turns a conversation into texts, each with the spans that are trained.

Replies share an example for as long as each prompt continues the text so far. Where a template
rewrites earlier turns a new example begins, so every reply is trained once, after exactly the text
that precedes it when the model is served.
"""

import os
import re
from dataclasses import dataclass
from typing import Any

from shardline._errors import InputError
from shardline._helper.conversation import Conversation
from shardline._helper.dialect import Dialect
from shardline._helper.fields import OptionError, check_unicode, ignoring
from shardline._helper.messages import SYSTEM_ROLES, TOOL_ROLES, Message, Span
from shardline._helper.omissions import Omissions, lacks_role
from shardline._helper.template import Template, Turn

THINK_TAG = re.compile("</?think>")


@dataclass
class Example:
    text: str
    replies: list[Span]
    untrained: list[Span]  # within the replies


def without_spaces(text: str) -> str:
    return "".join(text.split())


def check_whole(text: str, field: str, prompt: str, reply: str) -> None:
    """A template may respace a reply, and respell the tags around its thinking, but no more."""
    if text.strip() in reply:
        return
    written = without_spaces(prompt[-40:] + reply)  # the prompt may have opened the reply
    if not all(without_spaces(piece) in written for piece in THINK_TAG.split(text)):
        raise InputError(f'the chat template leaves out some of the field "{field}", or changes it')


def find_untrained(message: Message, start: int, reply: str) -> list[Span]:
    """The message's untrained parts, in a text that has the reply at `start`."""
    content = message.content
    found = reply.rfind(content.strip())
    if found < 0:
        raise InputError(
            f'the chat template changes the field "{message.content_field}", so its untrained '
            "parts cannot be found"
        )
    shift = start + found - (len(content) - len(content.lstrip()))
    spans = []
    for first, end in message.untrained:
        # A space at the edge belongs to the token of the word next to it.
        if word := (part := content[first:end]).strip():
            begin = first + part.index(word)
            spans.append((shift + (begin if first else 0), shift + begin + len(word)))
    return spans


class ExampleMaker:
    def __init__(self, template: Template) -> None:
        self.template, self.dialect = template, Dialect(template)
        self.omissions = Omissions(self.dialect)
        self.endings = tuple(filter(None, (template.end_token, template.tokenizer.eos_token)))

    def tidy(self, conversation: Conversation) -> None:
        """Takes out end tokens that the template will add, and a system message of no use."""
        messages = conversation.messages
        for message in messages:
            while message.role == "assistant" and message.content.rstrip().endswith(self.endings):
                content = message.content.rstrip()
                message.content = min((content.removesuffix(end) for end in self.endings), key=len)
        first = messages[0]
        unwritten = first.role in SYSTEM_ROLES and first.role not in self.dialect.roles
        if unwritten and not first.content.strip() and not messages[1].trained:
            del messages[0]

    def next_header(self, reply: Message, rest: list[Message]) -> str:
        """GLM-4 writes a call as a reply with its function's name in "metadata"."""
        calls = reply.calls or ("metadata" in self.template.quoted and reply.others.get("metadata"))
        awaits_result = rest[0].role in TOOL_ROLES if rest else calls
        return (awaits_result and self.dialect.result_header) or self.template.end_token

    def split(
        self, conversation: Conversation, turns: list[Turn], variables: dict[str, Any]
    ) -> tuple[str, str, str]:
        """The prompt for the last of `turns`, that turn, and the reply with which it begins."""
        messages = conversation.messages[: len(turns)]
        last = messages[-1]
        try:
            prompt, turn = self.template.split_turn(turns, variables)
            if self.template.leaves_open:
                turn += self.next_header(last, conversation.messages[len(turns) :])
            return prompt, turn, self.template.reply_in(prompt, turn)
        except OptionError as error:
            thinks = last.reasoning and self.dialect.reasoning_name
            remedy = f", or {ignoring(last.reasoning_name)}" if thinks else ""
            if thinks and "enable_thinking" in self.template.words:
                remedy += ', or set "enable_thinking" to true in "chat_template_kwargs"'
            raise OptionError(f'at the field "{last.field}", {error}{remedy}') from None
        except InputError as error:
            for message in messages:
                if message.role not in self.dialect.roles:
                    raise lacks_role(message) from None
            raise InputError(f'at the field "{last.field}", {error}') from None

    def make(self, conversation: Conversation) -> list[Example]:
        self.tidy(conversation)
        self.omissions.check_variables(conversation)
        turns, variables = self.dialect.spell(conversation)
        examples: list[Example] = []
        changed: InputError | None = None
        for index in conversation.replies:
            prompt, turn, reply = self.split(conversation, turns[: index + 1], variables)
            last = examples[-1] if examples else None
            if not last or not prompt.startswith(last.text[: last.replies[-1][1]]):
                examples.append(Example("", [], []))
            example, message = examples[-1], conversation.messages[index]
            example.text = prompt + turn
            example.replies.append((len(prompt), len(prompt) + len(reply)))
            try:
                check_whole(message.content, message.content_field, prompt, reply)
                field = f"{message.field}.{message.reasoning_name}"
                check_whole(message.reasoning, field, prompt, reply)
                if message.untrained:
                    example.untrained += find_untrained(message, len(prompt), reply)
            except InputError as error:
                changed = changed or error
        self.omissions.check(conversation)  # first, because it knows more of the cause
        if changed:
            raise changed
        for example in examples:
            check_unicode(example.text, "the row")
        return examples

    def make_compared(self, conversation: Conversation, shared: int) -> Example:
        """For DPO, which counts all that the template writes after the first `shared` messages."""
        later = len(conversation.messages) - shared
        (example,) = self.make(conversation)
        start = example.replies[0][0]
        if later > 1:
            turns, variables = self.dialect.spell(conversation)
            prompt = self.template.render(turns[:-later], variables, prompt=True)
            start = len(os.path.commonprefix([prompt, example.text]))
        return Example(example.text, [(start, len(example.text))], [])

    def make_scored(self, conversation: Conversation) -> Example:
        """The text that apply_chat_template gives, since a scoring model is served with that."""
        self.omissions.check_variables(conversation)
        text = self.template.render(*self.dialect.spell(conversation))
        self.omissions.check(conversation, whole=True)
        check_unicode(text, "the row")
        if not text:
            raise InputError("the chat template writes nothing for the row")
        return Example(text, [], [])
