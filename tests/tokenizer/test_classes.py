"""Whatever class a tokenizer's folder implies, the export gives the ids that were trained."""

import numpy as np
import pytest
from harness import programs, runs
from harness.files import edit_json, read_json, write_json
from harness.tokenizer_kinds import END, FAMILIES, random_text
from tokenizers import Tokenizer
from transformers import AutoTokenizer

TEXT = "Two  words\n\n12345. <mask> <unused7>" + random_text(5, 300) + " cafe\u0301;"
GENERIC = "TokenizersBackend"


def make_folder(folder, kind, model_type, name):
    """Another family's tokenizer, beside the config that helps to choose its class."""
    folder.mkdir()
    FAMILIES[kind](folder)
    settings = {"eos_token": END, "bos_token": "<s>", "unk_token": "<unk>"}
    write_json(
        folder / "tokenizer_config.json", settings | ({"tokenizer_class": name} if name else {})
    )
    write_json(folder / "config.json", {"model_type": model_type})
    return folder


def job(tmp_path, words):
    (tmp_path / "a.txt").write_bytes(TEXT.encode())
    model = write_json(tmp_path / "shape.json", runs.NARROW_LLAMA | {"vocab_size": 1300})
    return {"model": model, "tokenizer": words, "data": tmp_path / "a.txt"}


@pytest.mark.parametrize(
    ("kind", "model_type", "name", "exported"),
    [
        ("gemma", "gemma3", "GemmaTokenizer", "GemmaTokenizer"),
        ("gemma", "gemma2", None, GENERIC),
        ("llama2", "gemma", "GemmaTokenizer", GENERIC),
        ("qwen3.5", "qwen3_5", "Qwen3_5Tokenizer", "Qwen3_5Tokenizer"),
        ("qwen3.5", "qwen3_5_moe", "Qwen2Tokenizer", GENERIC),
        ("qwen2", "qwen3_moe", "Qwen2Tokenizer", "Qwen2Tokenizer"),
        ("neox", "gpt_neox", "GPTNeoXTokenizer", "GPTNeoXTokenizer"),
        ("gpt2", "gpt_neox", None, GENERIC),
        ("command-r", "cohere2", "CohereTokenizerFast", "CohereTokenizer"),
        ("tiny-aya", "cohere2", "CohereTokenizerFast", GENERIC),
    ],
)
def test_an_export_keeps_the_class_that_gives_the_trained_ids(
    tmp_path, out, kind, model_type, name, exported
):
    words = make_folder(tmp_path / "words", kind, model_type, name)
    wanted = Tokenizer.from_file(str(words / "tokenizer.json")).encode(TEXT).ids
    programs.shardline("tokenize", **job(tmp_path, words), out=tmp_path / "ids.npy")
    assert np.load(tmp_path / "ids.npy").tolist()[:-1] == wanted
    run = programs.train(out, **job(tmp_path, words), seq_len=8, steps=1, threads=1)
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    assert (type(tokenizer).__name__, tokenizer.encode(TEXT)) == (exported, wanted)
    assert tokenizer.padding_side == AutoTokenizer.from_pretrained(words).padding_side
    assert len(tokenizer) == Tokenizer.from_file(str(words / "tokenizer.json")).get_vocab_size()


def test_a_class_that_would_drop_the_start_token_is_not_exported(tmp_path, out):
    words = make_folder(tmp_path / "words", "neox", "gpt_neox", "GPTNeoXTokenizer")
    FAMILIES["neox"](tmp_path, bos=True)
    write_json(words / "tokenizer.json", read_json(tmp_path / "tokenizer.json"))
    run = programs.train(out, **job(tmp_path, words), seq_len=8, steps=1, threads=1)
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id


@pytest.mark.parametrize(
    ("kind", "model_type", "name"),
    [
        *(("olmo2", each, "GPT2Tokenizer") for each in ("olmo2", "olmo3", "granite", "glm4")),
        *(
            ("llama2", each, "LlamaTokenizer")
            for each in ("phi3", "ministral", "mistral3", "mixtral")
        ),
    ],
)
def test_a_class_that_the_model_overrules_does_not_come_back_without_it(
    tmp_path, out, kind, model_type, name
):
    """An adapter's folder, for one, has no config.json. The ids that a run is given are as made."""
    words = make_folder(tmp_path / "words", kind, model_type, name)
    wanted = AutoTokenizer.from_pretrained(words).encode(TEXT)
    np.save(tmp_path / "ids.npy", np.array(wanted, np.int32))
    options = job(tmp_path, words) | {"data": tmp_path / "ids.npy"}
    run = programs.train(out, **options, seq_len=8, steps=1, threads=1)
    assert AutoTokenizer.from_pretrained(run.model).encode(TEXT) == wanted


def test_a_config_keeps_end_tokens_that_are_not_called_so(tmp_path, out):
    words = make_folder(tmp_path / "words", "gpt2", "llama", None)
    library = Tokenizer.from_file(str(words / "tokenizer.json"))
    ends = ["<turn|>", "<|tool_response>", "<|user|>", "<|observation|>"]
    library.add_special_tokens([*ends, "<|turn>"])
    library.save(str(words / "tokenizer.json"))
    ids = [library.token_to_id(token) for token in (END, *ends, "<|turn>")]
    options = job(tmp_path, words)
    edit_json(options["model"], eos_token_id=ids)
    run = programs.train(out, **options, seq_len=8, steps=1, threads=1)
    assert read_json(run.model / "generation_config.json")["eos_token_id"] == ids[:-1]
