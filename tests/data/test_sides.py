"""The ids and targets of pairs are TRL's, and those of texts with a class are transformers'."""

import json
import os
from datetime import date
from types import SimpleNamespace

import datasets
import pytest
import transformers
import trl
from harness import programs, tokenizer_kinds
from harness.chat_templates import KINDS, assistant, make_tokenizer, said, tool, user
from harness.examples import write_rows
from tokenizers import Tokenizer, processors

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SIDES = ("chosen", "rejected")
TEXTS = [
    ("The sky is", " blue.", " green, 漢字 and\n\nlong."),
    ("Q: 2+2?\nA:", " It is 4", " It is 5"),
    ("Say it", " once", " once and twice"),
    ("Stop", " here<END>", " there"),
]
EARLIER = [said("system", "Be brief"), user("One?"), assistant("Two."), user("Three?")]
CHATS = [
    ([user("yes  2")], [assistant("漢字,\n\n1. Quite.")], [assistant("No")]),
    (EARLIER, [assistant("It is four")], [assistant("It is five")]),
    ([user("Go")], [assistant("A"), user("More"), assistant("B")], [assistant("C")]),
]


def explicit(triples):
    return [dict(zip(("prompt", *SIDES), triple, strict=True)) for triple in triples]


def implicit(triples):
    return [{"chosen": prompt + good, "rejected": prompt + bad} for prompt, good, bad in triples]


def make_kind(folder, kind):
    make_tokenizer(folder, kind)
    return folder


def copy_from_hub(folder, name):
    try:
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    except OSError as error:
        pytest.skip(f"the Hub does not serve {name}: {error}")
    return folder


@pytest.fixture
def tokenizer_of(shared):
    def load(kind):
        folder = shared(make_kind if kind in KINDS else copy_from_hub, kind)
        return transformers.AutoTokenizer.from_pretrained(folder)

    return load


def padding_of(tokenizer):
    return tokenizer.pad_token_id if tokenizer.pad_token else tokenizer.eos_token_id


def ours(tmp_path, objective, tokenizer, rows, *more):
    data = write_rows(tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl", rows)
    today = date.today().strftime("%Y%m%d")
    arguments = (objective, tokenizer.name_or_path, padding_of(tokenizer), today)
    package = {"PYTHONPATH": programs.ROOT / "python"}
    printed = programs.tool("print_sides", *arguments, tmp_path / "ids", data, *more, env=package)
    return [tuple(json.loads(line)) for line in printed.stdout.splitlines()]


def scored(tokenizer, ids, label=0):
    """...ForSequenceClassification reads the rightmost token that is not padding."""
    last = max(at for at, token in enumerate(ids) if token != padding_of(tokenizer))
    return ids[: last + 1], [-100] * (last + 1) + [label]


def theirs(objective, tokenizer, rows):
    trainer = trl.DPOTrainer if objective == "dpo" else trl.RewardTrainer
    settings = SimpleNamespace(dataset_num_proc=None, max_length=None)
    data = datasets.Dataset.from_list(rows)
    own = SimpleNamespace(_tokenizer=tokenizer)
    sides = []
    for row in trainer._prepare_dataset(own, data, tokenizer, settings, "train"):
        for ids in (row["chosen_ids"], row["rejected_ids"]):
            prompt = row.get("prompt_ids")
            compared = prompt and (prompt + ids, [-100] * len(prompt) + ids)
            sides.append(compared if objective == "dpo" else scored(tokenizer, ids))
    return sides


def untrain_shared(sides):
    """TRL looks for a prompt in characters, and may leave out an id that cancels in the loss."""
    for (ids, labels), (other_ids, other_labels) in zip(sides[::2], sides[1::2], strict=True):
        shared = len(os.path.commonprefix([ids, other_ids]))
        labels[:shared] = other_labels[:shared] = [-100] * shared


@pytest.mark.parametrize("objective", ["dpo", "reward"])
@pytest.mark.parametrize("shape", [explicit, implicit])
@pytest.mark.parametrize("kind", [GPT2, SMOLLM2, "llama3", "gemma"])
def test_pairs_of_texts_are_trls(tokenizer_of, tmp_path, kind, shape, objective):
    tokenizer = tokenizer_of(kind)
    rows = shape([text.replace("<END>", tokenizer.eos_token) for text in row] for row in TEXTS)
    wanted = theirs(objective, tokenizer, rows)
    if shape is implicit and objective == "dpo":
        untrain_shared(wanted)
    assert ours(tmp_path, objective, tokenizer, rows) == wanted


@pytest.mark.parametrize(
    ("kind", "objective"),
    [*((kind, "dpo") for kind in (SMOLLM2, *KINDS)), (SMOLLM2, "reward"), ("qwen3", "reward")],
)
def test_pairs_of_chats_are_trls_in_every_shape(tokenizer_of, tmp_path, kind, objective):
    tokenizer, today = tokenizer_of(kind), date.today()
    wanted = theirs(objective, tokenizer, explicit(CHATS))
    assert wanted == theirs(objective, tokenizer, implicit(CHATS))
    ultrafeedback = [
        row | {"prompt": prompt[-1]["content"], "messages": row["chosen"], "score_chosen": 8.5}
        for row, (prompt, _, _) in zip(implicit(CHATS), CHATS, strict=True)
    ]
    rows = implicit(CHATS) + explicit(CHATS) + ultrafeedback
    assert ours(tmp_path, objective, tokenizer, rows) == 3 * wanted or today != date.today()


@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_texts_a_system_message_and_tools_go_through_the_template(
    tokenizer_of, tmp_path, objective
):
    tokenizer, tools = tokenizer_of("qwen3"), json.dumps([tool("look", "at", at="string")])
    plain = {"system": "Be brief", "prompt": "Hi", "chosen": "Yes", "rejected": "No"}
    chat = ([said("system", "Be brief"), user("Hi")], [assistant("Yes")], [assistant("No")])
    found = ours(tmp_path, objective, tokenizer, [plain | {"tools": tools}], "templated")
    assert found == theirs(objective, tokenizer, [explicit([chat])[0] | {"tools": tools}])
    assert "look" in tokenizer.decode(found[0][0])


def test_sides_are_compared_from_a_token_that_spans_the_templates_header(tokenizer_of, tmp_path):
    tokenizer = tokenizer_of(SMOLLM2)
    rows = explicit([([user("Hi")], [assistant("Yes")], [assistant("\n\nNo")])])
    found = ours(tmp_path, "dpo", tokenizer, rows)
    assert found == theirs("dpo", tokenizer, rows)
    assert tokenizer.decode([token for token in found[0][1] if token >= 0]).startswith("\nYes")


def test_only_a_reward_has_a_token_that_spans_a_plain_prompts_end(tokenizer_of, tmp_path):
    tokenizer, rows = tokenizer_of(GPT2), explicit([("It is ", "blue", "red")])
    assert ours(tmp_path, "reward", tokenizer, rows) == theirs("reward", tokenizer, rows)
    prompt, reply = tokenizer("It is ").input_ids, tokenizer("blue<|endoftext|>").input_ids
    found = ours(tmp_path, "dpo", tokenizer, rows)
    assert found[0] == (prompt + reply, [-100] * len(prompt) + reply)


def check_texts(tmp_path, tokenizer):
    texts = ["A fine film.", " 漢字\n", "<s> twice", f"padded{tokenizer.eos_token * 2}"]
    rows = [{"text": text, "label": label} for label, text in enumerate(texts)]
    wanted = [scored(tokenizer, tokenizer(row["text"]).input_ids, row["label"]) for row in rows]
    assert ours(tmp_path, "classify", tokenizer, rows) == wanted
    return wanted


@pytest.mark.parametrize("kind", [GPT2, SMOLLM2, "llama3", "gemma"])
def test_a_text_to_classify_has_the_tokenizers_ids(tokenizer_of, tmp_path, kind):
    check_texts(tmp_path, tokenizer_of(kind))


@pytest.mark.parametrize("roberta", [False, True])
def test_a_text_to_classify_ends_with_the_tokenizers_suffix(tmp_path, roberta):
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    made = Tokenizer.from_file(str(tokenizer_kinds.FAMILIES["gpt2"](folder)))
    first, last = (("<s>", made.token_to_id("<s>")), ("<unk>", made.token_to_id("<unk>")))
    made.post_processor = (
        processors.RobertaProcessing(last, first, add_prefix_space=False)
        if roberta
        else processors.TemplateProcessing("<s> $A <unk>", special_tokens=[first, last])
    )
    made.save(str(folder / "tokenizer.json"))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert all(ids[-1] == last[1] for ids, _ in check_texts(tmp_path, tokenizer))


@pytest.mark.parametrize("kind", ["chatml", "gemma"])
def test_a_chat_to_classify_has_the_templates_ids(tokenizer_of, tmp_path, kind):
    tokenizer, today = tokenizer_of(kind), date.today()
    chats = [[user("No reply")], EARLIER, [*EARLIER, assistant("Four.")]]
    rows = [{"messages": chat, "label": label} for label, chat in enumerate(chats)]
    wanted = [
        scored(tokenizer, tokenizer.apply_chat_template(chat)["input_ids"], label)
        for label, chat in enumerate(chats)
    ]
    assert ours(tmp_path, "classify", tokenizer, rows) == wanted or today != date.today()
