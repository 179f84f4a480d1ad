"""An export gives transformers the ids, the end token and the config that were trained."""

import shutil

import numpy as np
import pytest
from harness import programs, runs
from harness.files import contents, edit_json, read_json, write_json
from harness.hub import MockHub
from harness.tokenizer_kinds import END, FAMILIES, random_text
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

VOCABULARY = 1300
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = SIZES | {"num_key_value_heads": 1, "intermediate_size": 8, "head_dim": 4}
TEXT = "Two  words\n\n12. <s> x<new> <extra>" + random_text(5, 300) + " cafe\u0301;"


def shape(path, family, **fields):
    sizes = SIZES if family == "gpt2" else LLAMA
    return write_json(path, {"model_type": family, "vocab_size": VOCABULARY} | sizes | fields)


def tokenizer_folder(folder, kind, **settings):
    folder.mkdir(exist_ok=True)
    FAMILIES[kind](folder)
    write_json(folder / "tokenizer_config.json", {"eos_token": END} | settings)
    return folder


def library_ids(folder, text=TEXT):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.encode(text, add_special_tokens=False).ids


def auto_ids(folder, text=TEXT, **keywords):
    return AutoTokenizer.from_pretrained(folder, **keywords).encode(text, add_special_tokens=False)


def special_ids(settings):
    return settings.bos_token_id, settings.eos_token_id, settings.pad_token_id


@pytest.fixture(autouse=True)
def private_modules(monkeypatch, tmp_path_factory):
    """transformers copies the code that it is told to trust into a cache."""
    folder = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    return tmp_path / "text.txt"


@pytest.fixture
def trained_ids(text, tmp_path):
    """The ids that a run with these options trains on, the end token included."""

    def find(**options):
        out = tmp_path / "ids.npy"
        out.unlink(missing_ok=True)
        programs.shardline("tokenize", data=text, out=out, seq_len=8, **options)
        return np.load(out).tolist()

    return find


@pytest.fixture
def export(train, text, tmp_path):
    """Trains one step. The checkpoint must be exported again to the same bytes."""

    def run_and_compare(**options):
        run = train(**{"data": text, "seq_len": 8, "steps": 1, "threads": 1} | options)
        again = run.folder / "again"
        programs.shardline("export", checkpoint=runs.checkpoint(run.folder, 1), out=again)
        assert contents(again) == contents(run.model)
        return run.model

    return run_and_compare


def test_another_tokenizer_brings_its_own_special_ids(export, tmp_path):
    words = tokenizer_folder(tmp_path / "words", "llama3", bos_token="<s>", pad_token="<unk>")
    ids = {"bos_token_id": 40, "eos_token_id": [41, 42], "pad_token_id": 43}
    model = shape(tmp_path / "shape/config.json", "llama", **ids)
    write_json(
        tmp_path / "shape/generation_config.json", ids | {"suppress_tokens": [44], "top_k": 3}
    )
    out = export(model=model, tokenizer=words)
    settings = GenerationConfig.from_pretrained(out)
    assert special_ids(AutoTokenizer.from_pretrained(out)) == (2, 0, 1)
    assert special_ids(AutoConfig.from_pretrained(out)) == special_ids(settings) == (2, 0, 1)
    assert (settings.suppress_tokens, settings.top_k) == (None, 3)


def test_the_shapes_padding_id_freezes_no_embedding_of_another_tokenizer(export, tmp_path):
    padded = shape(tmp_path / "padded.json", "llama", pad_token_id=ord(" "))
    plain = shape(tmp_path / "plain.json", "llama")
    first, second = (export(model=model, tokenizer="bytes") for model in (padded, plain))
    assert contents(first, "*.safetensors") == contents(second, "*.safetensors")


@pytest.mark.parametrize("beside_the_config", [False, True])
def test_a_bare_tokenizer_is_not_given_an_end_token_by_chance(
    export, text, tmp_path, beside_the_config
):
    words = tokenizer_folder(tmp_path / "words", "gpt2")
    (words / "tokenizer_config.json").unlink()
    options = {"model": shape(tmp_path / "shape.json", "llama"), "tokenizer": words}
    if beside_the_config:
        options = {"model": shape(words / "config.json", "llama")}
    said = programs.shardline("train", **options, data=text, out=tmp_path / "no", status=2).stderr
    assert "--end-token" in said
    out = export(**options, end_token=END)
    for kind in (AutoConfig, GenerationConfig, AutoTokenizer):
        assert kind.from_pretrained(out).eos_token_id == 0


def test_a_models_id_serves_a_bare_tokenizer_that_has_an_end_token_there(trained_ids, tmp_path):
    words = tokenizer_folder(tmp_path / "words", "llama2")
    (words / "tokenizer_config.json").unlink()
    assert trained_ids(model=shape(tmp_path / "shape.json", "llama"), tokenizer=words)[-1] == 2


def test_a_given_end_token_is_in_every_file(export, model_folder, tmp_path):
    model = shutil.copytree(model_folder(vocab_size=VOCABULARY, eos_token_id=0), tmp_path / "model")
    tokenizer_folder(model, "gpt2")
    write_json(model / "special_tokens_map.json", {"eos_token": END})
    out = export(model=model, end_token="<s>")
    assert read_json(out / "config.json")["eos_token_id"] == 2
    assert read_json(out / "special_tokens_map.json")["eos_token"] == "<s>"
    assert AutoTokenizer.from_pretrained(out).eos_token_id == 2
    assert GenerationConfig.from_pretrained(out).eos_token_id == [2, 0]


def entry(content, **flags):
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"content": content} | plain | flags


def decoder_of(tree):
    entries = {str(token["id"]): token.copy() for token in tree["added_tokens"]}
    for token in entries.values():
        del token["id"]
    return entries


def in_the_decoder(folder, tree):
    more = {"901": entry("<new>"), "900": entry("<extra>", lstrip=True)}
    return {"added_tokens_decoder": decoder_of(tree) | more}


def in_a_gap_of_the_decoder(folder, tree):
    tree["added_tokens"][-1]["id"] += 1
    gap = str(tree["added_tokens"][-1]["id"] - 1)
    return {"added_tokens_decoder": decoder_of(tree) | {gap: entry("<new>")}}


def with_gaps(folder, tree):
    for count, token in enumerate(tree["added_tokens"][3:]):
        token["id"] += 5 * (count + 1)
    return {}


def in_the_older_files(folder, tree):
    write_json(folder / "added_tokens.json", {"words": 950, "Two": 940})
    extra = {"content": "<extra>", "lstrip": True}
    write_json(
        folder / "special_tokens_map.json",
        {"eos_token": extra, "additional_special_tokens": ["<new>"]},
    )
    return {}


ADDITIONS = {
    "decoder": in_the_decoder,
    "gap of the decoder": in_a_gap_of_the_decoder,
    "gaps": with_gaps,
    "older files": in_the_older_files,
    "additional": lambda *_: {"additional_special_tokens": ["<extra>", "<new>"], "pad_token": "x"},
    "named": lambda *_: {"extra_special_tokens": {"a_token": "<extra>"}, "b_token": "<new>"},
    "split": lambda *_: {"split_special_tokens": True},
}


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("addition", ADDITIONS)
def test_added_tokens_get_auto_tokenizers_ids(export, trained_ids, tmp_path, addition, name):
    words = tokenizer_folder(tmp_path / "words", "gpt2")
    tree = read_json(words / "tokenizer.json")
    settings = ADDITIONS[addition](words, tree) | {"tokenizer_class": name, "eos_token": END}
    write_json(words / "tokenizer.json", tree)
    write_json(words / "tokenizer_config.json", settings)
    options = {"model": shape(tmp_path / "shape.json", "llama"), "tokenizer": words}
    expected = [*auto_ids(words), AutoTokenizer.from_pretrained(words).eos_token_id]
    assert trained_ids(**options) == expected
    out = export(**options)
    assert auto_ids(out) == expected[:-1]
    assert trained_ids(model=out) == expected


def test_a_changed_file_beside_the_tokenizer_is_not_hidden_by_the_cache(trained_ids, tmp_path):
    words = tokenizer_folder(tmp_path / "words", "gpt2")
    options = {"model": shape(tmp_path / "shape.json", "llama"), "tokenizer": words}
    before = trained_ids(**options)
    write_json(words / "added_tokens.json", {"<new>": 999})
    assert before[:-1] != trained_ids(**options)[:-1] == auto_ids(words)


@pytest.mark.parametrize(
    ("family", "kind", "name", "exported"),
    [
        ("llama", "llama3", "LlamaTokenizerFast", "TokenizersBackend"),  # as deepseek-coder
        ("llama", "llama2", "LlamaTokenizer", "TokenizersBackend"),
        ("llama", "smollm2", "GPT2Tokenizer", "TokenizersBackend"),
        ("gpt2", "mistral", None, "TokenizersBackend"),
        ("gpt2", "gpt2", None, "GPT2Tokenizer"),
        ("qwen3", "llama3", None, "TokenizersBackend"),
        ("qwen2", "llama2", "PreTrainedTokenizerFast", "TokenizersBackend"),
        ("qwen2", "qwen2", "LlamaTokenizerFast", "Qwen2Tokenizer"),
    ],
)
def test_the_exported_class_gives_the_trained_ids(export, tmp_path, family, kind, name, exported):
    words = tokenizer_folder(
        tmp_path / "words", kind, **({"tokenizer_class": name} if name else {})
    )
    out = export(model=shape(tmp_path / "shape.json", family), tokenizer=words)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert type(tokenizer).__name__ == exported
    assert tokenizer(TEXT).keys() == {"input_ids", "attention_mask"}
    assert auto_ids(out) == auto_ids(out, trust_remote_code=True) == library_ids(words)
    assert (out / "tokenizer.json").read_bytes() == (words / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_an_export_trained_on_bytes_reads_bytes(export, tmp_path, family):
    out = export(model=shape(tmp_path / "shape.json", family), tokenizer="bytes")
    assert auto_ids(out, TEXT + END) == list((TEXT + END).encode())


def test_ids_that_a_run_was_given_keep_the_class_that_made_them(export, token_file, tmp_path):
    options = {"model": shape(tmp_path / "shape.json", "llama"), "data": token_file(50, 100)}
    words = tokenizer_folder(tmp_path / "words", "smollm2", tokenizer_class="GPT2Tokenizer")
    assert auto_ids(export(**options, tokenizer=words)) == auto_ids(words) != library_ids(words)
    tokenizer_folder(words, "llama3", tokenizer_class="LlamaTokenizerFast")
    assert auto_ids(export(**options, tokenizer=words)) == library_ids(words)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen2", "qwen3"])
def test_every_value_that_was_used_is_written(export, tmp_path, family):
    model = shape(tmp_path / "shape.json", family)
    written = read_json(export(model=model, data="random") / "config.json")
    defaults = AutoConfig.for_model(**read_json(model)).to_dict()
    if family == "gpt2":
        fields = ["n_embd", "n_head", "n_layer", "n_positions", "layer_norm_epsilon", "attn_pdrop"]
        fields += ["activation_function", "scale_attn_weights"]
        assert (written["n_ctx"], written["n_inner"]) == (1024, 32)
        assert written["eos_token_id"] is None  # the default is beyond the vocabulary
    else:
        fields = ["rms_norm_eps", "hidden_act", "max_position_embeddings", "eos_token_id"]
        fields += ["sliding_window"] if family == "mistral" else []
        assert written["rope_theta"] == defaults["rope_parameters"]["rope_theta"]
    for field in [*fields, "tie_word_embeddings", "initializer_range"]:
        assert written[field] == defaults[field], field


def test_the_dropout_that_was_used_is_written(export, tmp_path):
    model = shape(tmp_path / "shape.json", "gpt2", attn_pdrop=0.5)
    config = AutoConfig.from_pretrained(export(model=model, data="random", dropout=0.3))
    assert (config.attn_pdrop, config.embd_pdrop, config.resid_pdrop) == (0.3, 0.3, 0.3)


def test_a_hub_models_shape_brings_its_tokenizer_to_token_files(token_file, tmp_path):
    words = tokenizer_folder(tmp_path / "words", "gpt2")
    shape(words / "config.json", "gpt2")
    options = {"model": "some-owner/tiny", "from_scratch": True, "data": token_file(50, 100)}
    with MockHub(contents(words)) as hub:
        environment = {"HF_ENDPOINT": hub.endpoint, "HF_HUB_CACHE": tmp_path / "cache"}
        run = programs.train(tmp_path / "run", **options, seq_len=8, steps=1, env=environment)
    assert auto_ids(run.model) == library_ids(words)


def test_a_built_in_shape_trains_on_token_files_without_the_hub(token_file, tmp_path):
    options = {"model": "distilgpt2", "from_scratch": True, "data": token_file(50, 100)}
    options |= {"seq_len": 4, "batch_size": 1, "steps": 1, "lora_rank": 1, "merge": False}
    environment = {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path / "cache"}
    options |= {"save_every": 0, "out": tmp_path / "run"}
    said = programs.shardline("train", **options, env=environment)
    assert "The export will have no tokenizer" in said.stdout + said.stderr


def test_generation_settings_in_the_config_stay_in_force(export, model_folder, tmp_path):
    model = shutil.copytree(model_folder(vocab_size=VOCABULARY, eos_token_id=0), tmp_path / "model")
    tokenizer_folder(model, "gpt2")
    (model / "generation_config.json").unlink()
    wishes = {"do_sample": True, "temperature": 0.7, "max_new_tokens": 5, "bad_words_ids": [[9]]}
    edit_json(model / "config.json", **wishes)
    source, exported = (
        AutoModelForCausalLM.from_pretrained(folder).generation_config.to_dict()
        for folder in (model, export(model=model))
    )
    assert wishes.items() <= exported.items()
    assert {name for name in source if source[name] != exported[name]} <= {"_from_model_config"}


def test_named_chat_templates_are_exported(export, tmp_path):
    words = tokenizer_folder(tmp_path / "words", "gpt2")
    tokenizer = AutoTokenizer.from_pretrained(words)
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(words)
    out = export(model=shape(tmp_path / "shape.json", "llama"), tokenizer=words)
    assert AutoTokenizer.from_pretrained(out).chat_template == tokenizer.chat_template


@pytest.mark.parametrize("has_code", [True, False])
def test_auto_map_is_exported_with_its_code_or_not_at_all(export, model_folder, tmp_path, has_code):
    model = shutil.copytree(model_folder(vocab_size=VOCABULARY, eos_token_id=0), tmp_path / "model")
    tokenizer_folder(model, "gpt2", auto_map={"AutoTokenizer": [None, "words.Words"]})
    classes = {"auto_map": {"AutoModelForCausalLM": "network.Network"}}
    edit_json(model / "config.json", **classes)
    code = {
        "network.py": "from .base import GPT2LMHeadModel\nclass Network(GPT2LMHeadModel): pass\n",
        "base.py": "from transformers import GPT2LMHeadModel\n",
        "words.py": "import transformers\nclass Words(transformers.TokenizersBackend): pass\n",
    }
    for name, source in ((code if has_code else {}) | {"private.py": ""}).items():
        (model / name).write_text(source)
    out = export(model=model)
    assert contents(out, "*.py").keys() == (code.keys() if has_code else set())
    loaded = [
        type(kind.from_pretrained(out, trust_remote_code=True)).__name__
        for kind in (AutoModelForCausalLM, AutoTokenizer)
    ]
    assert loaded == (["Network", "Words"] if has_code else ["GPT2LMHeadModel", "GPT2Tokenizer"])


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("gpt2", "gpt2", {}),
        ("mistral", "llama3", {"eos_token": END, "tokenizer_class": "LlamaTokenizer"}),
        ("qwen2", "qwen2", {"eos_token": END, "tokenizer_class": "LlamaTokenizerFast"}),
    ],
)
def test_an_adapter_has_the_tokenizer(
    train, model_folder, token_file, tmp_path, family, kind, settings
):
    source = model_folder(family, vocab_size=VOCABULARY, eos_token_id=0)
    model = tokenizer_folder(shutil.copytree(source, tmp_path / "model"), kind)
    write_json(model / "tokenizer_config.json", settings)
    run = train(model=model, data=token_file(50, 100), seq_len=8, steps=1, lora_rank=2, merge=False)
    assert auto_ids(run.folder / "adapter") == auto_ids(model) == library_ids(model)
    assert AutoTokenizer.from_pretrained(run.folder / "adapter").eos_token_id == 0


@pytest.mark.parametrize("added", [[], ["<new>"]])
def test_a_run_whose_files_were_amended_resumes_as_it_began(train, text, tmp_path, added):
    extras = {"additional_special_tokens": added, "tokenizer_class": "LlamaTokenizer"}
    words = tokenizer_folder(tmp_path / "words", "llama3", pad_token="<unk>", **extras)
    options = {"model": shape(tmp_path / "shape.json", "llama", pad_token_id=43), "data": text}
    options |= {"tokenizer": words, "seq_len": 8, "steps": 3, "dropout": 0.1, "threads": 1}
    run = train(**options, stop_after=1)
    said = programs.shardline("train", **options, out=run.folder, resume="auto")
    if not added:  # so tokenizer.json itself is unchanged
        assert "reusing the tokens" in said.stdout + said.stderr
    assert runs.outcome(run.folder) == runs.outcome(train(**options).folder)


@pytest.mark.parametrize(
    ("family", "fields", "meant"),
    [
        ("llama", {"num_hiden_layers": 3}, "num_hidden_layers"),
        ("llama", {"RMS_norm_eps": 0.1}, "rms_norm_eps"),
        ("llama", {"rms_norm_epsilon": 0.1}, "rms_norm_eps"),
        ("gpt2", {"layer_norm_eps": 0.1}, "layer_norm_epsilon"),
        ("llama", {"rope_parameters": {"rope_tehta": 5.0}}, "rope_theta"),
        ("qwen2", {"tie_word_embedding": True}, "tie_word_embeddings"),
        ("mistral", {"eso_token_id": 1}, "eos_token_id"),
        ("gpt2", {"n_layers": 2}, "n_layer"),
        ("gpt2", {"n_embed": 16}, "n_embd"),
    ],
)
def test_a_near_miss_of_a_field_is_refused(tmp_path, family, fields, meant):
    model = shape(tmp_path / "shape.json", family, **fields)
    assert f'write "{meant}"' in programs.shardline("plan", model=model, status=2).stderr


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen2", "qwen3"])
def test_the_fields_of_published_configs_are_no_near_misses(tmp_path, family):
    config = AutoConfig.for_model(**read_json(shape(tmp_path / "shape.json", family))).to_dict()
    names = [*GenerationConfig().to_dict(), "eos_token_ids", "n_ctx", "n_special", "n_vocab"]
    names += ["use_mrope", "rope_interleaved", "is_llama_config", "attention_dropout_prob"]
    names += [f"{name}_token_id" for name in ["cls", "sep", "unk", "mask", "eot", "eod", "boi"]]
    write_json(tmp_path / "shape.json", dict.fromkeys(names, 5) | config)
    assert programs.plan(model=tmp_path / "shape.json", seq_len=8)
