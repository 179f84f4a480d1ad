"""Turns a batch of rows into the ids and labels of their examples."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice
from typing import Any

from tokenizers import processors

from shardline._errors import InputError
from shardline._helper.conversation import RowReader, read_conversation
from shardline._helper.examples import Example, ExampleMaker
from shardline._helper.fields import DECODER, OptionError
from shardline._helper.messages import Span
from shardline._helper.sides import read_pair, read_scored_chat
from shardline._helper.template import IGNORE, Template

Labelled = tuple["array[int]", "array[int]"]  # ids, and their labels


def read_row(line: bytes) -> dict[str, Any]:
    try:
        row = DECODER.decode(line.decode(errors="surrogateescape"))
    except ValueError as error:
        raise InputError(f"the row is not JSON ({getattr(error, 'msg', error)})") from None
    if not isinstance(row, dict):
        raise InputError("the row is not a JSON object")
    return row


def tokens_in(encoding: Any, span: Span) -> tuple[int, int]:
    """The range of the tokens that have a character in `span`."""
    tokens, characters = range(len(encoding)), encoding.token_to_chars
    first = bisect_left(tokens, span[0] + 1, key=lambda token: characters(token)[1])
    return first, bisect_left(tokens, span[1], first, key=lambda token: characters(token)[0])


def start_together(sides: list[Labelled]) -> None:
    """If a token of one side spans the end of the prompt, both are compared from its place."""
    (ids, labels), (other_ids, other_labels) = sides
    for at, (one, other) in enumerate(zip(ids, other_ids, strict=False)):
        if one != other or labels[at] != IGNORE or other_labels[at] != IGNORE:
            labels[at:], other_labels[at:] = ids[at:], other_ids[at:]
            return


class Chats:
    def __init__(
        self,
        template: Template,
        ignored: frozenset[str],
        names: dict[str, str],
        *,
        pairs: bool = False,
        scored: bool = False,
    ) -> None:
        self.pairs, self.scored = pairs, scored
        self.maker, self.ignored, self.names = ExampleMaker(template), ignored, names
        self.added = set(template.tokenizer.get_added_vocab().values())
        self.encoder = template.tokenizer.backend_tokenizer
        self.encoder.no_truncation()
        self.encoder.no_padding()
        sample = self.encoder.encode("a")
        mask = sample.special_tokens_mask
        self.start: list[int] = sample.ids[: mask.index(0) if 0 in mask else 0]  # GLM's has two
        # From here on it adds no tokens, and a token's offsets include its spaces.
        self.encoder.post_processor = processors.ByteLevel(trim_offsets=False)
        if template.end_id not in self.encoder.encode(template.end_token).ids:
            raise InputError(
                f"the tokenizer splits {template.end_token}, which ends the assistant's turn; "
                'take "split_special_tokens" out of its tokenizer_config.json'
            )

    def missing_start(self, ids: Sequence[int]) -> list[int]:
        """The tokens that the tokenizer puts before a text, unless the template has begun so."""
        return [] if self.start[:1] == list(ids[:1]) else self.start

    def label(self, example: Example, encoding: Any) -> Labelled:
        ids = array("i", encoding.ids)
        labels = array("i", [IGNORE]) * len(ids)
        for reply in example.replies:
            first, end = tokens_in(encoding, reply)
            # The header's last token may have swallowed the spaces that the reply begins with.
            first += ids[first] in self.added and encoding.token_to_chars(first)[0] < reply[0]
            labels[first:end] = ids[first:end]
        for span in example.untrained:
            first, end = tokens_in(encoding, span)
            labels[first:end] = array("i", [IGNORE]) * (end - first)
        start = [] if self.scored else self.missing_start(ids)
        return array("i", start) + ids, array("i", [IGNORE] * len(start)) + labels

    def make_sides(self, row: dict[str, Any]) -> list[Example]:
        reader = RowReader(row, self.ignored, self.names)
        if not self.pairs:
            return [self.maker.make_scored(read_scored_chat(reader))]
        sides, shared = read_pair(reader, self.scored)
        if self.scored:
            return list(map(self.maker.make_scored, sides))
        return [self.maker.make_compared(side, shared) for side in sides]

    def make(self, line: bytes) -> tuple[list[Example], dict[str, Any]]:
        """A row's examples, and what else there is to say of it."""
        try:
            if self.pairs or self.scored:
                return self.make_sides(read_row(line)), {}
            conversation = read_conversation(read_row(line), self.ignored, self.names)
            examples = self.maker.make(conversation)
        except InputError as error:
            problem = " ".join(str(error).split())
            return [], {"error": problem, "skippable": not isinstance(error, OptionError)}
        except RecursionError:
            return [], {"error": "the row is nested too deeply", "skippable": True}
        return examples, {"empty": True} if conversation.is_empty else {}

    def convert(self, lines: bytes) -> tuple[list[Any], bytes]:
        """An entry for each row, and as int32 the ids and then the labels of each example."""
        made = [self.make(line) for line in lines.removesuffix(b"\n").split(b"\n") if lines]
        texts = [example.text for examples, _ in made for example in examples]
        encodings = iter(self.encoder.encode_batch(texts, add_special_tokens=False))
        entries: list[Any] = []
        numbers = array("i")
        for examples, remarks in made:
            labelled = list(map(self.label, examples, islice(encodings, len(examples))))
            if labelled and self.pairs and not self.scored:
                start_together(labelled)
            for ids, labels in labelled:
                numbers += ids + labels
            lengths = [len(ids) for ids, _ in labelled]
            if "empty" in remarks:
                remarks["lengths"] = lengths
            entries.append(remarks or lengths)
        return entries, numbers.tobytes()
