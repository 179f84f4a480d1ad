"""Models with a score head go in and out as transformers' and PEFT's sequence classifiers."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from harness import programs
from harness.files import edit_json
from harness.tokenizer_kinds import byte_tokenizer
from safetensors.torch import load_file

END, PADDING, VOCABULARY = 256, 257, 258
LABELS = ["bad", "good", "so-so"]
TEXTS = [
    {"text": text, "label": LABELS[number % 3]}
    for number, text in enumerate(["no", "very fine", "hm, é", "awful!", "yes", "it will do"])
]
PAIRS = [
    {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    for prompt, chosen, rejected in [
        ("2+2=", "4", "five</s>or six"),
        ("The sky</s> is ", "blue<pad> today", "no"),
        ("Hi. ", "Hello!", "Go."),
    ]
]
CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture
def new_model(model_folder, tmp_path):
    """A language model whose tokenizer has no padding token, unless one is named."""

    def make(family="llama", pad_token=None, **fields):
        source = model_folder(family, vocab_size=VOCABULARY, eos_token_id=END, **fields)
        folder = shutil.copytree(source, tmp_path / "base")
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=byte_tokenizer("</s>", "<pad>"),
            eos_token="</s>",
            pad_token=pad_token,
            padding_side="left",
        ).save_pretrained(folder)
        return folder

    return make


@pytest.fixture
def job(tmp_path):
    def options(objective, **others):
        data = tmp_path / f"{objective}.jsonl"
        data.write_text("\n".join(map(json.dumps, TEXTS if objective == "classify" else PAIRS)))
        return {"objective": objective, "data": data, "steps": 3, "lr": 0.01} | others

    return options


def load(folder, **keywords):
    model, report = CLASSIFIER.from_pretrained(folder, output_loading_info=True, **keywords)
    assert not any(report.values()), report
    return model


def loss_of(model, tokenizer_folder):
    """Over one padded batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)

    def scores(texts):
        return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits

    if model.config.num_labels > 1:
        labels = torch.tensor([model.config.label2id[row["label"]] for row in TEXTS])
        return torch.nn.functional.cross_entropy(scores([row["text"] for row in TEXTS]), labels)
    chosen, rejected = (
        scores([row["prompt"] + row[side] + "</s>" for row in PAIRS])
        for side in ("chosen", "rejected")
    )
    return -torch.nn.functional.logsigmoid(chosen - rejected).mean()


def assert_evaluates_to(loss, options, **keywords):
    found = programs.evaluate(data=options["data"], **keywords)["loss"]
    assert found == pytest.approx(loss.item(), abs=2e-6)  # a few roundings of fp32


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*") if file.is_file()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("family", "objective", "fields"),
    [
        ("gpt2", "classify", {"num_labels": 1}),
        ("gpt2", "reward", {"tie_word_embeddings": False}),
        ("llama", "reward", {"tie_word_embeddings": True, "pad_token": "<pad>"}),
        ("mistral", "classify", {"sliding_window": 3}),
        ("qwen2", "reward", {}),
        ("qwen3", "classify", {"head_dim": 8, "pad_token": "<pad>"}),
    ],
)
def test_an_export_gives_our_scores_in_transformers(
    new_model, job, train, tmp_path, family, objective, fields
):
    options = job(objective)
    run = train(model=new_model(family, **fields), **options)
    model = load(run.model)
    assert model.config.architectures == [type(model).__name__]
    assert model.config.pad_token_id == (PADDING if "pad_token" in fields else END)
    assert not (run.model / "generation_config.json").exists()
    loss, checkpoint = loss_of(model, run.model), run.folder / "checkpoints/step-3"
    for folder in (run.model, checkpoint):
        assert_evaluates_to(loss, options, model=folder)
    programs.shardline("export", checkpoint=checkpoint, out=tmp_path / "again")
    assert files_of(tmp_path / "again") == files_of(run.model)
    if objective == "classify":
        classify = transformers.pipeline("text-classification", str(run.model), top_k=None)
        answers = classify([row["text"] for row in TEXTS], batch_size=4)
        odds = [
            next(each["score"] for each in answer if each["label"] == row["label"])
            for row, answer in zip(TEXTS, answers, strict=True)
        ]
        assert_evaluates_to(-torch.tensor(odds).log().mean(), options, model=run.model)


def test_a_new_head_is_seeded_and_has_the_configs_spread(new_model, job, train, models):
    base = new_model(initializer_range=0.5)
    first, again, other = (
        models.read_weights(train(model=base, **job("classify", lr=0, **more)).model)
        for more in [{}, {"ranks": 3}, {"seed": 1}]
    )
    head = first.pop("score.weight")
    assert torch.equal(head, again["score.weight"])
    assert not torch.equal(head, other["score.weight"])
    assert head.std().item() == pytest.approx(0.5, rel=0.25)  # 3.5 deviations, of 96 values
    stored = models.read_weights(base)
    assert stored.keys() - first.keys() == {"lm_head.weight"}
    assert all(torch.equal(tensor, stored[name]) for name, tensor in first.items())


@pytest.mark.parametrize("first_padding", [None, PADDING])
def test_only_the_first_configs_padding_row_is_left_untrained_also_on_resuming(
    new_model, job, train, models, first_padding
):
    base = new_model(pad_token_id=first_padding)
    options = job("reward", model=base)
    whole = train(**options)
    name = "model.embed_tokens.weight"
    moved = (models.read_weights(whole.model)[name] != models.read_weights(base)[name]).any(1)
    assert (moved[END], moved[PADDING]) == (True, first_padding is None)

    half = train(stop_after=1, **options)
    shutil.rmtree(base)
    rest = train(resume=half.folder / "checkpoints/step-1")
    assert files_of(rest.model) == files_of(whole.model)
    assert [field for field in config_of(rest.model) if "pad_token" in field] == ["pad_token_id"]


@pytest.mark.parametrize("padding", [PADDING, END])
def test_transformers_classifier_is_tuned_on_with_its_own_head(new_model, job, train, padding):
    """It is read where its config says, although the tokenizer pads with another token."""
    base, options = new_model(pad_token="<pad>"), job("classify")
    labels = dict(enumerate(reversed(LABELS)))
    ids = {name: number for number, name in labels.items()}
    model = CLASSIFIER.from_pretrained(base, id2label=labels, label2id=ids, pad_token_id=padding)
    model.score.weight.data.normal_()
    model.save_pretrained(base)
    run = train(model=base, **options)
    assert run.column("loss")[0] == pytest.approx(loss_of(model, run.model).item(), abs=1e-5)
    config = load(run.model).config
    assert (config.id2label, config.pad_token_id) == (labels, padding)


@pytest.mark.parametrize(
    ("family", "objective", "more"),
    [
        ("gpt2", "reward", {"lora_targets": "all-linear", "train_tokens": "x"}),
        ("llama", "classify", {"lora_targets": "all-linear", "train_tokens": "<|new|>"}),
        ("llama", "reward", {"freeze": "score.*", "precision": "bf16"}),
    ],
)
def test_an_adapter_holds_the_whole_head_and_loads_in_peft(
    new_model, job, train, tmp_path, family, objective, more
):
    base = new_model(family)
    options = job(objective, model=base, lora_rank=2, **more)
    run, still = train(**options), train(**options | {"lr": 0})
    adapter, name = run.folder / "adapter", "base_model.model.score.weight"
    heads = [load_file(each.folder / "adapter/adapter_model.safetensors") for each in (run, still)]
    assert [key for key in heads[0] if "score" in key] == [name]
    assert torch.equal(heads[0][name], heads[1][name]) == ("freeze" in more)

    fields = json.loads((adapter / "score_config.json").read_text())
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(adapter, **fields)
    assert isinstance(model, peft.PeftModelForSequenceClassification)
    loss = loss_of(model, adapter)
    assert_evaluates_to(loss, options, adapter=adapter)
    assert_evaluates_to(loss, options, model=run.model)
    checkpoint = run.folder / "checkpoints/step-3"
    programs.shardline("export", checkpoint=checkpoint, out=tmp_path / "again", merge=False)
    assert files_of(tmp_path / "again") == files_of(adapter)


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2, "merge": False}])
def test_a_classifier_resumes_on_other_ranks_and_knows_when_it_is_finished(
    new_model, job, train, more
):
    options = job("classify", model=new_model(), **more)
    whole, half = train(**options), train(stop_after=1, **options)
    rest = programs.train(half.folder, resume="auto", ranks=2, **options)
    assert rest.column("loss") == pytest.approx(whole.column("loss"), abs=1e-5)
    shutil.rmtree(rest.folder / "checkpoints")
    assert len(programs.train(rest.folder, resume="auto", **options).metrics) == 3


def test_a_plan_for_a_built_in_shape_needs_no_network():
    options = {"model": "gpt2", "objective": "reward", "json": True}
    programs.shardline("plan", env={"HF_HUB_OFFLINE": 1, "HF_HOME": "/nonexistent"}, **options)


def test_pefts_adapter_is_trained_on(new_model, job, train, tmp_path):
    base, options = new_model(), job("reward")
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, lora_dropout=0.5)
    model = CLASSIFIER.from_pretrained(base, num_labels=1, pad_token_id=END)
    model = peft.get_peft_model(model, config).eval()
    model.score.modules_to_save["default"].weight.data.normal_()
    model.save_pretrained(tmp_path / "adapter")
    run = train(adapter=tmp_path / "adapter", **options)
    assert run.column("loss")[0] == pytest.approx(loss_of(model, run.model).item(), abs=1e-5)


def test_a_language_models_adapter_gains_a_head(new_model, job, train, tmp_path):
    (tmp_path / "text.txt").write_text("some text " * 20)
    base = new_model()
    first = train(model=base, data=tmp_path / "text.txt", lora_rank=2, train_tokens="e", lr=0.01)
    options = job("classify", lr=0)
    merged = train(model=first.model, **options)
    adapted = train(adapter=first.folder / "adapter", **options)
    assert adapted.column("loss") == pytest.approx(merged.column("loss"), abs=2e-6)


@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_pairs_train_without_dropout_which_the_export_keeps(new_model, job, train, objective):
    options = job(objective, model=new_model("gpt2", resid_pdrop=0.3))
    run = train(**options)
    assert run.column("loss") == train(dropout=0, **options).column("loss")
    assert run.column("loss") != train(dropout=0.3, **options).column("loss")
    assert config_of(run.model)["resid_pdrop"] == 0.3
    if objective == "dpo":  # whose checkpoint is a language model's
        programs.shardline("generate", model=run.folder / "checkpoints/step-3", prompt="a")


def test_a_head_that_does_not_suit_the_objective_is_refused(new_model, job, train, tmp_path):
    base = new_model()
    reward = train(model=base, lora_rank=2, **job("reward"))
    classifier = train(model=base, **job("classify")).model
    language = train(model=base, data="random", steps=1).folder / "checkpoints/step-1"
    checkpoint, adapter = reward.folder / "checkpoints/step-3", reward.folder / "adapter"
    pairs, texts = (job(name)["data"] for name in ("reward", "classify"))
    out = {"out": tmp_path / "refused"}
    for command, options, words in [
        ("generate", {"model": reward.model, "prompt": "a"}, "is a reward model"),
        ("generate", {"model": checkpoint, "prompt": "a"}, "is a reward model"),
        ("generate", {"adapter": adapter, "prompt": "a"}, f"--adapter {adapter} is a reward"),
        ("train", {"model": classifier, "data": texts} | out, "--objective classify"),
        ("train", job("dpo", model=reward.model, **out), "--objective reward"),
        ("train", job("reward", model=classifier, **out), "head has 3 labels"),
        ("train", job("classify", model=reward.model, **out), "gives one score"),
        ("train", job("reward", model=base, freeze="lm_head.*", **out), "takes its place"),
        ("eval", {"model": language, "data": pairs, "objective": "reward"}, "no score head"),
    ]:
        assert words in programs.shardline(command, status=2, **options).stderr
    said = programs.shardline("eval", model=base, data=pairs, objective="reward").stderr
    assert "its scores are random" in said
    train(model=classifier, from_scratch=True, data="random", steps=1)

    edit_json(base / "config.json", architectures=["LlamaForSequenceClassification"], num_labels=1)
    for fields, folder, words in [
        ({}, base, "lack tensor score.weight"),
        ({"problem_type": "multi_label_classification"}, classifier, "problem_type"),
        ({"id2label": {"1": "a"}}, classifier, 'each class from "0" on'),
    ]:
        edit_json(folder / "config.json", **fields)
        data = pairs if folder == base else texts
        assert words in programs.shardline("eval", status=2, model=folder, data=data).stderr
