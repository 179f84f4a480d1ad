"""The Python helper's chats, under the habits of GLM, Gemma 4, Phi, OLMo, Cohere and Ministral."""

import importlib.util
import json
import shutil
from array import array
from pathlib import Path

import pytest
from harness import tokenizer_kinds
from harness.chat_server import TALK, TOOLS, looping
from harness.chat_templates import KINDS, Kind, assistant, call, reference, said, user
from tokenizers import AddedToken, Tokenizer, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

TRL = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CALLING = [user("a"), assistant("", tool_calls=[call("add", {"a": 1})]), said("tool", "1")]

# No token ends a turn. A call is a reply with "metadata", and its result is an "observation".
GLM = looping(
    "{% if m.role in ('system', 'user', 'assistant', 'observation') %}"
    "<|{{ m.role }}|>{{ m.get('metadata', '') + '\n' + m.content }}{% endif %}",
    after="{{ '<|assistant|>' if add_generation_prompt }}",
)
GLM_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
GEMMA4_TOKENS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_response>"]


def use(chats, template, tokens, **members):
    """Gives the tokens at which the model stops."""
    reply = chats.use("chatml", template, added=tokens, **members)
    assert "error" not in reply, reply
    chats.tokenizer = chats.server.chats.maker.template.tokenizer
    return chats.tokenizer.convert_ids_to_tokens(list(reply.values()))


def next_prompt(chats, reply):
    """The ids of `generate --chat` for the question "b", after the model's reply to "a"."""
    chats.server.answer({"do": "dialogue", "system": None})
    chats.server.answer({"do": "message", "reply": None}, b"a")
    ids = chats.tokenizer.encode(reply, add_special_tokens=False)
    return array("i", chats.server.answer({"do": "message", "reply": ids}, b"b")[1]).tolist()


def test_a_turn_may_end_with_the_header_of_the_next(chats):
    assert use(chats, GLM, GLM_TOKENS) == ["<|user|>", "<|observation|>"]
    assert chats.marked({"messages": TALK}) == [
        "<|system|>\nBe brief<|user|>\nyes<|assistant|>«\nyes<|user|>»\nSure?"
        "<|assistant|>«\nQuite.<|user|>»"
    ]
    calling = [user("a"), assistant("{}", metadata="add"), said("tool", "1"), assistant("b")]
    first = "<|user|>\na<|assistant|>«add\n{}<|observation|>»"
    assert chats.marked({"messages": calling}, {"messages": calling[:2]}) == [
        first + "\n1<|assistant|>«\nb<|user|>»",
        first,
    ]


def test_a_published_template_of_that_kind_ends_a_call_with_the_results_header(chats):
    use(chats, (TRL / "glm4moe.jinja").read_text(), GLM_TOKENS)
    (text,) = chats.marked({"messages": CALLING, "tools": TOOLS})
    assert text.endswith("</tool_call><|observation|>»")


def test_such_a_chat_is_scored_without_that_header(chats):
    use(chats, GLM, GLM_TOKENS, scores=True)
    assert chats.marked({"messages": TALK[1:3]}) == ["<|user|>\nyes<|assistant|>\nyes"]


def test_what_the_template_writes_around_a_reply_is_not_doubled_in_a_dialogue(chats):
    talk = [user("a"), assistant("the end"), user("b")]
    wrapping = looping("{{ m.role + ':(' + m.content + ')<|im_end|>' }}", after="assistant:")
    for template, reply in (GLM, "\nthe end"), (wrapping, "(the end)"):
        use(chats, template, GLM_TOKENS)
        wanted = chats.tokenizer.apply_chat_template(talk, add_generation_prompt=True)
        assert next_prompt(chats, reply) == wanted["input_ids"]


@pytest.mark.parametrize("written", ["", "<s><|im_start|>"])
def test_two_start_tokens_come_once(chats, tmp_path, written):
    chats.use("chatml")
    folder = shutil.copytree(chats.folder, tmp_path / "two")
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = [(token, library.token_to_id(token)) for token in ("<s>", "<|im_start|>")]
    library.post_processor = processors.TemplateProcessing("<s> <|im_start|> $A", None, start)
    library.save(str(folder / "tokenizer.json"))
    use(chats, written + GLM, GLM_TOKENS, path=folder)
    assert chats.marked({"messages": TALK[1:3]})[0].startswith("<s><|im_start|><|user|>")
    wanted = chats.tokenizer.convert_tokens_to_ids(["<s>", "<|im_start|>", "<|user|>"])
    assert next_prompt(chats, "x")[:3] == wanted


def test_a_reply_follows_the_empty_thought_that_it_would_be_prompted_with(chats):
    ends = use(chats, (TRL / "gemma4_v10.jinja").read_text(), GEMMA4_TOKENS)
    assert ends == ["<turn|>", "<|tool_response>"]
    first = "<s><|turn>user\nyes<turn|>\n<|turn>model\n"
    empty = "<|channel>thought\n<channel|>"
    assert chats.marked({"messages": TALK[1:]}) == [
        f"{first}{empty}«yes<turn|>»\n",
        f"{first}yes<turn|>\n<|turn>user\nSure?<turn|>\n<|turn>model\n{empty}«Quite.<turn|>»\n",
    ]
    row = {"messages": [user("a"), assistant("b", reasoning="hm")]}
    assert '"enable_thinking"' in chats.refusal(row, skippable=False)
    (text,) = chats.marked(row | {"chat_template_kwargs": {"enable_thinking": True}})
    assert text.endswith("model\n«<|channel>thought\nhm\n<channel|>b<turn|>»\n")


def test_a_prompt_that_a_named_template_always_adds_is_not_trained(chats, tmp_path):
    turns = looping("<|im_start|>{{ '<|' + m.role + '|>' + m.content }}<|im_end|>", after="")
    header = "<|im_start|><|assistant|>"
    named = {
        "default": turns + "{% if add_generation_prompt %}" + header + "{% endif %}",
        "tool_use": "{{ tools | map(attribute='function.name') | join }}" + turns + header,
    }
    chats.use("chatml")
    folder = shutil.copytree(chats.folder, tmp_path / "named")
    (folder / "chat_template.jinja").unlink()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = [{"name": name, "template": text} for name, text in named.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    use(chats, None, GLM_TOKENS, path=folder)
    chat = f"<|im_start|><|user|>yes<|im_end|>{header}«yes<|im_end|>»"
    rows = {"messages": TALK[1:3]}, {"messages": TALK[1:3], "tools": TOOLS}
    assert chats.marked(*rows) == [chat, f"weatheradd{chat}{header}"]


def test_reasoning_is_given_as_a_part_to_a_template_that_takes_it_so(chats):
    parts = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '[T]' + part.thinking + '[/T]' if part.type == 'thinking' else part.text }}"
        "{% endfor %}{% endif %}"
    )
    row = {"messages": [user("a"), assistant("b", reasoning_content="hm")]}
    chats.use("chatml", looping(parts + "<|im_end|>", after=""))
    assert chats.marked(row) == ["a<|im_end|>«[T]hm[/T]b<|im_end|>»"]
    for printed in "m.content", "m.content if m.content is string else m.content | tojson":
        chats.use("chatml", looping("{{ " + printed + " }}<|im_end|>", after=""))
        assert "does not write" in chats.refusal(row, skippable=False)


@pytest.mark.parametrize("role", ["tool", "observation", "environment"])
def test_a_result_takes_the_only_role_that_the_template_has_for_it(chats, role):
    row = {"messages": [user("a"), assistant("b"), said(role, "1"), assistant("c")]}
    chats.use("chatml")
    assert "<|im_start|>tool\n1<" in chats.marked(row)[0]
    turn = "{{ m.role + m.content + eos_token if m.role in ('user', 'assistant', 'environment') }}"
    chats.use("chatml", looping(turn, after="{{ 'assistant' if add_generation_prompt }}"))
    assert "environment1<" in chats.marked(row)[0]


def test_a_processors_template_serves_a_tokenizer_without_one(chats, tmp_path):
    chats.use("gemma")
    wanted = chats.examples({"messages": TALK})
    folder = shutil.copytree(chats.folder, tmp_path / "wrapper")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": KINDS["gemma"].plain}))
    assert "end_token" in chats.use("gemma", path=folder)
    assert chats.examples({"messages": TALK}) == wanted


def test_markers_that_swallow_the_line_break_after_them_leave_the_masks_right(chats, tmp_path):
    """As Phi-3's do. Its template also ends a whole chat with the tokenizer's own end token."""
    source = r"""
    {% for m in messages %}{{ '<|' + m.role + '|>\n' }}
      {% if m.role == 'assistant' %}«{{ m.content + '<|end|>' }}»
      {% else %}{{ m.content + '<|end|>' }}{% endif %}{{ '\n' }}
    {% endfor %}
    {{ '<|assistant|>\n' if add_generation_prompt else eos_token }}"""
    kind = Kind(source, "llama2", "<|end|>", ("<|system|>", "<|user|>", "<|assistant|>"))
    file = tokenizer_kinds.FAMILIES[kind.family](tmp_path)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file), eos_token=tokenizer_kinds.END)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A")
    tokenizer.add_tokens(
        [AddedToken(text, rstrip=True, special=True) for text in (*kind.others, kind.end)]
    )
    tokenizer.save_pretrained(tmp_path)
    assert use(chats, kind.plain, [], path=tmp_path) == ["<|end|>"]
    assert chats.examples({"messages": TALK}) == [reference(tokenizer, kind.marked, TALK)]


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("gemma4_v5", GEMMA4_TOKENS),
        ("phi3_5", ["<|end|>", *GLM_TOKENS]),
        ("phi4", ["<|im_sep|>"]),
        ("phi4_mini", ["<|end|>", *GLM_TOKENS]),
    ],
)
def test_published_templates_give_the_masks_of_trls_marked_twins(chats, name, tokens):
    end, *_ = use(chats, (TRL / f"{name}.jinja").read_text(), tokens)
    twin = (TRL / f"{name}_training.jinja").read_text()
    ids, labels = reference(chats.tokenizer, twin, TALK)
    # TRL also marks what follows the token at which the model stops.
    stopped, end = False, chats.tokenizer.convert_tokens_to_ids(end)
    for at, label in enumerate(labels):
        labels[at] = -100 if stopped else label
        stopped = label != -100 and (stopped or label == end)
    assert chats.examples({"messages": TALK}) == [(ids, labels)]


def test_each_reply_ends_with_the_token_that_a_last_reply_has(chats):
    assert use(chats, (TRL / "olmo3_instruct.jinja").read_text(), []) == [tokenizer_kinds.END]
    first, second = chats.marked({"messages": TALK})
    assert first.endswith("assistant\n«yes<|endoftext|>»")
    assert "assistant\nyes<|im_end|>" in second and second.endswith("«Quite.<|endoftext|>»")


@pytest.mark.parametrize(
    ("name", "variables", "end"),
    [
        ("ibm-granite/granite-3.3-2b-instruct", {}, "<|end_of_text|>"),
        ("HuggingFaceTB/SmolLM3-3B", {"enable_thinking": False}, "<|im_end|>"),
    ],
)
def test_published_tokenizers_train_the_replies_under_the_runs_date(chats, name, variables, end):
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(name, allow_patterns=["tokenizer*.json", "chat_template.*"])
    except OSError as error:
        pytest.skip(f"cannot get {name}: {error}")
    assert use(chats, None, [], path=folder) == [end]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    [(ids, labels)] = chats.examples({"messages": TALK[1:], "chat_template_kwargs": variables})
    assert ids == reference(tokenizer, None, TALK[1:], **variables)[0]
    assert "2031" in tokenizer.decode(ids)
    assert tokenizer.decode([each for each in labels if each >= 0]) == f"yes{end}Quite.{end}"
