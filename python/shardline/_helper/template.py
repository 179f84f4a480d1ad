"""Renders a model's chat template, and finds the assistant's turn in the result.

A reply is what the template adds to the prompt that the model would be given for it, up to the
token that ends the turn. That needs no {% generation %} marks. In GLM's templates that token is
the one that opens the next turn, so it is added to a last turn.
"""

import inspect
import re
import shlex
from datetime import datetime
from typing import Any

from shardline._errors import InputError
from shardline._helper.fields import OptionError

Turn = dict[str, Any]  # a message as a template takes it

IGNORE = -100
QUESTION: Turn = {"role": "user", "content": "A question?"}
ANSWER: Turn = {"role": "assistant", "content": "Probe1"}
# Spellings that are meant as tokens: <|im_end|>, also with DeepSeek's wide bars, and <end_of_turn>.
MARKER = re.compile(r"<[|\uff5c][^\s<>]+[|\uff5c]>|<\w+_of_\w+>")
# A prompt ends so to turn thinking off.
EMPTY_THOUGHT = re.compile(r"(<think>|<\|channel>thought)\s*(</think>|<channel\|>)\s*\Z")
ANOTHER = "give --chat-template FILE with one that does"


class Template:
    def __init__(self, tokenizer: Any, now: datetime) -> None:
        self.tokenizer, self.now = tokenizer, now
        sources = tokenizer.chat_template
        source = "\n".join(sources.values()) if isinstance(sources, dict) else str(sources)
        self.words = set(re.findall(r"\w+", source))
        self.quoted = set(re.findall(r"""['"](\w+)['"]""", source))
        # What apply_chat_template would take for its own settings, and not pass on.
        self.reserved = {"messages", "conversations", "strftime_now"}
        self.reserved.update(inspect.signature(tokenizer.apply_chat_template).parameters)
        self.tokens = tuple(token for token in tokenizer.get_added_vocab() if token.strip())
        header = self.find_next_header()
        self.leaves_open = header is not None
        self.end_token, self.after_end = (header, "") if header else self.find_end()
        self.end_id: int = tokenizer.convert_tokens_to_ids(self.end_token)

    def render(self, turns: list[Turn], variables: dict[str, Any], *, prompt: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                turns,
                tokenize=False,
                add_generation_prompt=prompt,
                strftime_now=self.now.strftime,
                **variables,
            )
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            line = f" at its line {number}" if (number := getattr(error, "lineno", 0)) else ""
            raise InputError(f"the chat template fails{line}: {str(error)[:300]}") from None
        return text

    def try_render(self, turns: list[Turn], variables: dict[str, Any]) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(turns, variables)
        except InputError:
            return ""

    def refuse_end(self, text: str, ending: str) -> InputError:
        marker = MARKER.search(ending)
        word = marker.group() if marker else ending.strip()
        vocabulary = self.tokenizer.get_vocab()
        if len(word.split()) != 1 or word in vocabulary:
            return InputError(
                "the chat template does not end the assistant's turn with a special token of the "
                f"tokenizer, so the model could not learn to stop; {ANOTHER}"
            )
        lacking = dict.fromkeys([*MARKER.findall(text), word])
        words = shlex.join(token for token in lacking if token not in vocabulary)
        return InputError(
            f"the chat template ends the assistant's turn with {word}, which is not a token of the "
            f"tokenizer, so the model could not learn to stop; give --train-tokens {words}"
        )

    def token_after(self, last: str, text: str) -> str | None:
        """The token that directly follows the last `last` in the text."""
        _, found, rest = text.rpartition(last)
        return max(filter(rest.startswith, self.tokens), key=len, default=None) if found else None

    def find_next_header(self) -> str | None:
        """The token that opens a question, if nothing else ends the reply before it."""
        if not self.try_render([QUESTION, ANSWER], {}).endswith(ANSWER["content"]):
            return None
        longer = self.try_render([QUESTION, ANSWER, QUESTION], {})
        return self.token_after(ANSWER["content"], longer)

    def find_end(self) -> tuple[str, str]:
        """The token that ends the assistant's turn, and what the template puts after it."""
        text = self.render([QUESTION, ANSWER], {})
        _, found, tail = text.rpartition(ANSWER["content"])
        if not found:
            raise InputError(f"the chat template does not write the assistant's replies; {ANOTHER}")
        places = [(tail.find(token), -len(token), token) for token in self.tokens if token in tail]
        start, _, token = min(places, default=(len(tail), 0, ""))
        if not token or MARKER.search(tail[:start]):
            raise self.refuse_end(text, tail[:start])
        # Cohere's templates close the reply with one token, and every turn with the next.
        both = token + (eos := self.tokenizer.eos_token or "")
        if eos and tail.startswith(both, start):
            longer = self.try_render([QUESTION, ANSWER, QUESTION, ANSWER], {})
            if longer.count(ANSWER["content"] + tail[:start] + both) == 2:
                start, token = start + len(token), eos
        return token, tail[start + len(token) :]

    def split_turn(self, turns: list[Turn], variables: dict[str, Any]) -> tuple[str, str]:
        """The prompt for the last message, and all that the template writes for that message."""
        prompt = self.render(turns[:-1], variables, prompt=True)
        whole = self.render(turns, variables)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The larger Gemma 4 models are prompted with an empty thought, which their turns lack.
        if (empty := EMPTY_THOUGHT.search(prompt)) and whole.startswith(prompt[: empty.start()]):
            turn = whole[empty.start() :]
            if not turn.lstrip().startswith(empty[1]):
                return prompt, turn
        # Mistral's templates show the system message only while the user's turn is the last.
        if turns[0]["role"] == "system" and len(turns) > 2:
            _, reply = self.split_turn(turns[1:], variables)
            if whole.endswith(reply):
                return prompt, reply
        raise OptionError(
            f"the chat template prompts for a reply with {prompt[-40:]!r}, but does not continue "
            f"from that when it writes the reply, so the reply cannot be told from the rest; "
            f"{ANOTHER}"
        )

    def reply_in(self, prompt: str, turn: str) -> str:
        """What the model writes of a turn: all through the token at which it stops."""
        reply = turn.removesuffix(self.after_end).rstrip()
        # Cohere's template for tools prompts for another reply, whether or not it is asked to.
        before, end, after = turn.rpartition(self.end_token)
        if end and prompt.endswith(after):
            reply = before + end
        if not reply.endswith(self.tokens):
            raise OptionError(
                f"the chat template does not end this turn with a token such as {self.end_token}; "
                f"{ANOTHER}"
            )
        return reply
