"""Keeps the messages of `generate --chat`, and gives the ids that prompt for each reply."""

from array import array

from shardline._errors import InputError
from shardline._helper.chats import Chats
from shardline._helper.template import QUESTION, Turn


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

    def hear(self, reply: list[int] | None, message: str) -> bytes:
        """Takes the reply to the last message, if any, and gives the next prompt's ids as int32."""
        if reply is not None:
            said = self.chats.encoder.decode(reply, skip_special_tokens=True)
            self.turns.append({"role": "assistant", "content": said})
        self.turns.append({"role": "user", "content": message})
        text = self.template.render(self.turns, {}, prompt=True)
        ids = self.chats.encoder.encode(text, add_special_tokens=False).ids
        if self.chats.bos is not None and ids[:1] != [self.chats.bos]:
            ids.insert(0, self.chats.bos)
        return array("i", ids).tobytes()
