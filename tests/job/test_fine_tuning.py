"""A whole fine-tune, where the parts meet: a spreadsheet, LoRA, packing, ranks and resuming."""

import csv
import json
import shutil

import peft
import pytest
import torch
from harness import compare, programs, runs
from harness.examples import write_rows
from harness.models import load_model
from harness.tokenizer_kinds import byte_tokenizer
from tokenizers import Tokenizer

END, VOCABULARY = 256, 257
PAIRS = [(f'"{n}"; squared\né' + "?" * n, f" {n * n}") for n in range(11)]
TRAINED, EVALUATED = PAIRS[:8], PAIRS[8:]


@pytest.fixture
def base(model_folder, tmp_path):
    """A model whose tokenizer pads with a token that has no embedding."""
    folder = shutil.copytree(model_folder("llama", vocab_size=VOCABULARY), tmp_path / "base")
    tokenizer = byte_tokenizer("</s>", "<pad>")
    tokenizer.enable_padding(pad_id=VOCABULARY, pad_token="<pad>")
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"eos_token": "</s>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return folder


def write_jsonl(path, pairs):
    return write_rows(path, [{"prompt": prompt, "completion": answer} for prompt, answer in pairs])


def write_sheet(path, pairs):
    """As a spreadsheet exports a titled table with a note beside it."""
    rows = [["Squares", "", "", ""], [""] * 4, ["No.", "Prompt", "Completion", ""]]
    rows += [[n, *pair, "check" if n == 2 else ""] for n, pair in enumerate(pairs)]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([*rows, [""] * 4])
    return path


@torch.no_grad()
def eval_loss(network, tokenizer):
    total, count = 0, 0
    for pair in EVALUATED:
        prompt, answer = (tokenizer.encode(text).ids for text in pair)
        ids, labels = [*prompt, *answer, END], [*[-100] * len(prompt), *answer, END]
        loss = network(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        total += loss.item() * (len(answer) + 1)
        count += len(answer) + 1
    return total / count


def test_a_stopped_lora_run_on_a_spreadsheet_gives_a_model_to_serve(base, tmp_path):
    eval_data = write_jsonl(tmp_path / "eval.jsonl", EVALUATED)
    options = {"model": base, "eval_data": eval_data, "eval_every": 2, "ranks": 2, "seq_len": 64}
    options |= {"lora_rank": 4, "lora_dropout": 0.1, "lr": 0.02, "batch_size": 5, "epochs": 3}
    whole = programs.train(
        tmp_path / "whole", data=write_jsonl(tmp_path / "rows.jsonl", TRAINED), **options
    )
    options["data"] = write_sheet(tmp_path / "Squares 1.CSV", TRAINED)
    run = programs.train(tmp_path / "parts", **options, stop_after=4)
    halfway = runs.checkpoint(run.folder, 4)
    programs.shardline("export", checkpoint=halfway, out=tmp_path / "halfway")
    programs.train(run.folder, **options, resume="auto")
    assert runs.outcome(run.folder) == runs.outcome(whole.folder)
    assert "After step 6 of 6" in (run.folder / "report.html").read_text()

    tokenizer = Tokenizer.from_file(str(run.model / "tokenizer.json"))
    tuned = peft.PeftModel.from_pretrained(load_model(base), run.folder / "adapter").eval()
    for step, network, folder in (
        (4, load_model(tmp_path / "halfway").eval(), tmp_path / "halfway"),
        (6, tuned, run.model),
    ):
        expected = pytest.approx(eval_loss(network, tokenizer), abs=compare.LOSS_TOLERANCE)
        assert run.metrics[step - 1]["eval_loss"] == expected
        assert programs.evaluate(model=folder, data=eval_data)["loss"] == expected

    asking = {"prompt": EVALUATED[0][0], "max_new_tokens": 5, "json": True}
    found = json.loads(programs.shardline("generate", model=run.model, **asking).stdout)
    prompt = torch.tensor([tokenizer.encode(asking["prompt"]).ids])
    greedy = tuned.generate(input_ids=prompt, max_new_tokens=5, do_sample=False, eos_token_id=END)
    assert found["prompt_ids"] + found["ids"] == greedy[0].tolist()

    refusal = programs.shardline("generate", model=run.folder / "adapter", status=2, **asking)
    assert "--adapter" in refusal.stderr
    refusal = programs.shardline(
        "train", model=halfway, data="random", steps=1, out=tmp_path / "new", status=2
    )
    assert "is a checkpoint" in refusal.stderr
