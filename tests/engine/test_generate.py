"""`generate` against transformers, and the end token that an exported folder stops at."""

import json
import shutil

import pytest
import torch
import transformers
from harness import programs
from harness.files import edit_json
from harness.tokenizer_kinds import byte_tokenizer
from tokenizers import Tokenizer, processors

BOS, EOS, END_OF_TURN, VOCABULARY = 256, 257, 258, 259
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ '<turn>' if loop.index0 else '>' }}{% endfor %}"
)


def save_tokenizer(folder, *, adds_bos):
    tokenizer = byte_tokenizer("<s>", "</s>", "<turn>")
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=TEMPLATE, **names
    ).save_pretrained(folder)


@pytest.fixture
def new_model(model_folder, tmp_path):
    """A folder with a tokenizer, which the test may change."""

    def make(family="gpt2", **fields):
        source = model_folder(family, vocab_size=VOCABULARY, **fields)
        folder = shutil.copytree(source, tmp_path / "model")
        save_tokenizer(folder, adds_bos=family == "llama")
        return folder

    return make


def generate(model, prompt, **options):
    result = programs.shardline("generate", model=model, prompt=prompt, json=True, **options)
    return json.loads(result.stdout)


def greedy_ids(folder, prompt, count):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    mask = torch.ones_like(ids)
    both = model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return ids[0].tolist(), both[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("family", "layout"),
    [("gpt2", {"ranks": 2, "offload": "params"}), ("llama", {"ranks": 3, "sharding": "none"})],
)
def test_greedy_tokens_are_those_of_transformers(new_model, family, layout):
    model = new_model(family, tie_word_embeddings=False)
    prompt_ids, ids = greedy_ids(model, "Grüße", 20)
    assert len(set(ids)) > 3  # a random model may only repeat itself
    for options in [{}, layout | {"paranoid": True}]:
        found = generate(model, "Grüße", max_new_tokens=20, **options)
        assert (found["prompt_ids"], found["ids"]) == (prompt_ids, ids)
        assert found["stop"] == "max_new_tokens"


def test_a_prompt_that_has_its_bos_gets_no_second(new_model):
    model = new_model("llama")
    assert generate(model, "<s>hi", max_new_tokens=1)["prompt_ids"].count(BOS) == 1


def test_a_prompt_that_has_only_part_of_the_prefix_gets_all_of_it(new_model):
    model = new_model("llama")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> <turn> $A", special_tokens=[("<s>", BOS), ("<turn>", END_OF_TURN)]
    )
    tokenizer.save(str(model / "tokenizer.json"))
    for prompt, same in [("<s>hi", "<s>hi"), ("<s><turn>hi", "hi")]:
        found = generate(model, prompt, max_new_tokens=1)["prompt_ids"]
        assert found == tokenizer.encode(same).ids


def test_a_tokenizer_in_a_folder_named_like_bytes_is_read(new_model, tmp_path, monkeypatch):
    model = new_model("llama")
    save_tokenizer(tmp_path / "Bytes", adds_bos=True)
    monkeypatch.chdir(tmp_path)
    found = generate(model, "hi", tokenizer="Bytes", max_new_tokens=1)["prompt_ids"]
    assert found == transformers.AutoTokenizer.from_pretrained("Bytes")("hi").input_ids


def test_it_stops_at_each_kind_of_end_token_and_at_the_models_length(new_model):
    model = new_model("llama")
    whole = generate(model, "Grüße", max_new_tokens=500)
    assert (len(whole["prompt_ids"] + whole["ids"]), whole["stop"]) == (64, "model_length")

    late, middle, early = list(dict.fromkeys(whole["ids"]))[3:0:-1]
    spelling = Tokenizer.from_file(str(model / "tokenizer.json")).id_to_token(early)
    for file, fields, end in [
        ("config.json", {"eos_token_id": [EOS, late]}, late),
        ("generation_config.json", {"eos_token_id": middle}, middle),
        ("tokenizer_config.json", {"eos_token": spelling}, early),
    ]:
        edit_json(model / file, **fields)
        found = generate(model, "Grüße")
        assert found["ids"] == whole["ids"][: whole["ids"].index(end) + 1]
        assert found["stop"] == "end_token"


def test_samples_are_seeded_and_as_likely_as_the_softmax_says(new_model, models):
    model = new_model(n_positions=256, n_layer=1, tie_word_embeddings=False)
    edit_json(model / "tokenizer_config.json", eos_token=None)
    options = {"temperature": 0.4, "max_new_tokens": 250}
    found = generate(model, "a", seed=1, **options)
    options["max_new_tokens"] = 12
    assert generate(model, "a", seed=1, ranks=2, **options)["ids"] == found["ids"][:12]
    assert generate(model, "a", seed=2, **options)["ids"] != found["ids"][:12]

    ids = torch.tensor(found["prompt_ids"] + found["ids"])
    logits = models.load_model(model)(ids[None, :-1]).logits[0].detach().double()

    def surprise(temperature):
        """How many standard deviations the tokens' summed logits lie from their mean."""
        odds = torch.softmax(logits / temperature, -1)
        means = (odds * logits).sum(-1)
        variance = (odds * (logits - means[:, None]) ** 2).sum()
        return abs(logits.gather(1, ids[1:, None]).sum() - means.sum()) / variance.sqrt()

    assert surprise(0.4) < 3.5 < min(surprise(0.25), surprise(0.8))


def test_text_is_whole_characters_with_controls_escaped(new_model):
    model = new_model(n_positions=256, n_layer=1, tie_word_embeddings=False)
    edit_json(model / "tokenizer_config.json", eos_token=None)
    options = {"temperature": 100, "max_new_tokens": 250, "tokenizer": "bytes", "seed": 4}
    found = generate(model, "a", **options)
    text = bytes(id for id in found["ids"] if id < 256).decode(errors="surrogateescape")
    assert any(0xA0 <= ord(letter) < 0xD800 for letter in text)

    def is_broken(letter):
        return "\udc80" <= letter <= "\udcff"

    def shown(letter):
        is_control = letter not in "\n\t" and (letter < " " or "\x7f" <= letter <= "\x9f")
        if is_control or is_broken(letter):
            return "".join(f"\\x{byte:02x}" for byte in letter.encode(errors="surrogateescape"))
        return letter

    printed = programs.shardline("generate", model=model, prompt="a", **options).stdout
    assert printed == "".join(map(shown, text)) + "\n"
    assert found["text"] == "".join("\ufffd" if is_broken(letter) else letter for letter in text)


def test_what_cannot_be_continued_is_refused(new_model, model_folder):
    model = new_model()
    for options, words in [
        ({"prompt": "a" * 64}, "no room in the model's 64 positions"),
        ({"prompt": "a\udcff"}, "not UTF-8 at byte 1"),
        ({"model": model_folder()}, "text needs a tokenizer"),
        ({"model": model_folder(), "tokenizer": "bytes", "prompt": "€"}, "vocabulary has 211"),
        ({"data": "random"}, "--data does not apply to generate"),
    ]:
        options = {"model": model, "prompt": "a"} | options
        assert words in programs.shardline("generate", status=2, **options).stderr
    (model / "generation_config.json").write_text("{")
    said = programs.shardline("generate", status=2, model=model, prompt="a").stderr
    assert "generation_config.json" in said


ANSWERS = {"sky>": "blue", "2+2>": "4", "a cat says>": "miaow, é", "no>": "yes"}


def overfit(train, tmp_path, **options):
    rows = [json.dumps({"prompt": key, "completion": value}) for key, value in ANSWERS.items()]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    return train(data=tmp_path / "rows.jsonl", steps=100, lr=1e-2, **options)


def assert_answers_and_stops(model, end):
    for prompt, answer in ANSWERS.items():
        found = generate(model, prompt)
        assert (found["text"], found["ids"][-1], found["stop"]) == (answer, end, "end_token")
        assert (found["prompt_ids"], found["ids"]) == greedy_ids(model, prompt, 40)


def test_a_model_whose_padding_is_its_end_token_learns_to_stop(new_model, train, tmp_path):
    model = new_model(eos_token_id=EOS, pad_token_id=EOS)
    (model / "generation_config.json").unlink()
    run = overfit(train, tmp_path, model=model, packing="off")
    assert set(run.column("tokens")) == {sum(len(text.encode()) + 1 for text in ANSWERS.values())}
    assert_answers_and_stops(run.model, EOS)
    settings = json.loads((run.model / "generation_config.json").read_text())
    assert (settings["eos_token_id"], settings["pad_token_id"]) == (EOS, EOS)


def test_the_export_stops_at_the_trained_end_of_turn(new_model, train, tmp_path):
    model = new_model("llama", bos_token_id=BOS, eos_token_id=EOS)
    edit_json(model / "generation_config.json", repetition_penalty=1.0)
    first = overfit(train, tmp_path, model=model, end_token="<turn>", stop_after=50)
    checkpoint = first.folder / "checkpoints/step-50"
    shutil.rmtree(model)
    run = overfit(train, tmp_path, model=model, resume=checkpoint)
    programs.shardline("export", checkpoint=checkpoint, out=tmp_path / "halfway")

    assert_answers_and_stops(run.model, END_OF_TURN)
    for folder in [run.model, tmp_path / "halfway"]:
        settings = json.loads((folder / "generation_config.json").read_text())
        assert (settings["eos_token_id"], settings["repetition_penalty"]) == ([END_OF_TURN, EOS], 1)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.eos_token_id, tokenizer.chat_template) == (END_OF_TURN, TEMPLATE)


@pytest.mark.parametrize("end_token", [None, "<turn>"])
def test_token_files_export_a_separate_tokenizers_end_token(
    model_folder, token_file, train, tmp_path, end_token
):
    save_tokenizer(tmp_path / "tokenizer", adds_bos=False)
    model = model_folder(vocab_size=VOCABULARY, eos_token_id=7)
    options = {"tokenizer": tmp_path / "tokenizer", "end_token": end_token}
    run = train(model=model, data=token_file(100, VOCABULARY), **options)
    settings = json.loads((run.model / "generation_config.json").read_text())
    assert settings["eos_token_id"] == ([END_OF_TURN, EOS] if end_token else EOS)


def test_a_model_trained_on_bytes_needs_only_its_folder(train, tmp_path):
    config = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 16, "n_layer": 1, "n_head": 2}
    (tmp_path / "shape.json").write_text(json.dumps(config | {"n_positions": 32}))
    data = tmp_path / "text.txt"
    text = "".join(map(chr, range(1, 400))).replace("\r", "") + " 猫 🐈 <|endoftext|>"
    data.write_text(text)
    run = train(model=tmp_path / "shape.json", tokenizer="bytes", data=data, eval_data=data)

    loss = programs.evaluate(model=run.model, data=data)["loss"]
    assert loss == pytest.approx(run.metrics[-1]["eval_loss"], abs=1e-6)
    assert Tokenizer.from_file(str(run.model / "tokenizer.json")).encode(text).ids == [
        *text.encode()
    ]
    found = generate(run.model, "é ", max_new_tokens=3)
    assert (found["prompt_ids"], found["ids"]) == greedy_ids(run.model, "é ", 3)
    assert transformers.GenerationConfig.from_pretrained(run.model).eos_token_id == 256
