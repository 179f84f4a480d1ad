"""Keeps the messages of `generate --chat`, and gives the ids that prompt for each reply."""

from array import array
from functools import cached_property

from shardline._errors import InputError
from shardline._helper.chats import Chats
from shardline._helper.template import ANSWER, QUESTION, Turn


class Dialogue:
    def __init__(self, chats: Chats, system: str | None) -> None:
        self.chats, self.template = chats, chats.maker.template
        self.turns: list[Turn] = [] if system is None else [{"role": "system", "content": system}]
        if system is None:
            return
        try:
            text = self.template.render([*self.turns, QUESTION], {}, prompt=True)
        except InputError as error:
            raise InputError(f"with --system, {error}") from None
        other = self.template.render(
            [{"role": "system", "content": "?" + system}, QUESTION], {}, prompt=True
        )
        if text == other:
            raise InputError("the chat template leaves --system out; put its text in the message")

    def decode(self, ids: list[int]) -> str:
        text: str = self.chats.encoder.decode(ids, skip_special_tokens=True)
        return text

    @cached_property
    def wrapping(self) -> tuple[str, str]:
        """What the model writes around a reply's content, and the template would write again."""
        try:
            _, turn = self.template.split_turn([QUESTION, ANSWER], {})
        except InputError:
            return "", ""
        written = turn.partition(self.template.end_token)[0]
        ids = self.chats.encoder.encode(written, add_special_tokens=False).ids
        before, _, after = self.decode(ids).partition(ANSWER["content"])
        return before, after

    def hear(self, reply: list[int] | None, message: str) -> bytes:
        """Takes the reply to the last message, if any, and gives the next prompt's ids as int32."""
        if reply is not None:
            before, after = self.wrapping
            said = self.decode(reply).removeprefix(before).removesuffix(after)
            self.turns.append({"role": "assistant", "content": said})
        self.turns.append({"role": "user", "content": message})
        text = self.template.render(self.turns, {}, prompt=True)
        ids = self.chats.encoder.encode(text, add_special_tokens=False).ids
        return array("i", self.chats.missing_start(ids) + ids).tobytes()
