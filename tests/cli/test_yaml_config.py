"""A YAML config gives what its flags give, or a message with the file, the line and the cause."""

import json
import shlex

import pytest
from harness.examples import byte_model, write_rows
from harness.programs import SHARDLINE, run, shardline

MODEL = {"model_type": "gpt2", "vocab_size": 64, "n_positions": 16, "n_embd": 24, "n_layer": 2}
CLEAN = "# a run\nlr: 2e-5\nfreeze:\n  - '*.wte.*'\n  - \"*.wpe.*\"\nout: résumé  # its folder\n"
CLEAN_FLAGS = "--lr 2e-5 --freeze '*.wte.*' '*.wpe.*' --out résumé"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps(MODEL))


def plan(words="", content=None, *, name="run.yaml", status=0):
    arguments = [SHARDLINE, "plan", "--json", "--model", "model.json", *shlex.split(words)]
    if content is not None:
        with open(name, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        arguments += ["--config", name]
    result = run(arguments, status=status, env={"HOME": "/home/someone"})
    return result.stderr if status else json.loads(result.stdout)["options"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", ""),
        ("# nothing yet\n", ""),
        ("lr: 2e-5\nweight-decay: .1\nclip: +1.5", "--lr 0.00002 --weight-decay 0.1 --clip 1.5"),
        ("steps: 1_000\nwarmup_steps: 1e2", "--steps 1000 --warmup-steps 100"),
        ("steps: 010\nseed: '7'\nbatch_size: 4.0", "--steps 10 --seed 7 --batch-size 4"),
        ("seed: 9007199254740993", "--seed 9007199254740993"),
        ("lr: !!float 1e-3\nsteps: 1e4", "--lr 0.001 --steps 10000"),
        ("shuffle: no\npacking: Off\nparanoid: yes", "--shuffle off --packing off --paranoid"),
        ("shuffle: FALSE\nbf16: on", "--shuffle off --precision bf16"),
        ("reshard_after_forward: yes", "--reshard-after-forward on"),
        ("backward_prefetch: off\neval_strategy: no", "--backward-prefetch off --eval-every 0"),
        ("lr: null\nsteps: ~\nepochs:\nmax_length: None\ndeepspeed:", ""),
        ("out: 010\ntext_field: no", "--out 010 --text-field no"),
        ("out: 'null'\ntext_field: 1_000", "--out null --text-field 1_000"),
        ("out: ~/run", "--out /home/someone/run"),
        ("output_dir: ~/run", "--out /home/someone/run"),
        ("out: a#1 # b", "--out 'a#1'"),
        ('end_token: "<|im_end|>"', "--end-token '<|im_end|>'"),
        ("eos_token: <|im_end|>", "--end-token '<|im_end|>'"),
        ("chat_template: true", "--chat-template on"),
        ("memory_limit: 1.5 GB\nkeep: all", "--memory-limit 1500000000 --keep all"),
        ("freeze: '*.wte.*'", "--freeze '*.wte.*'"),
        ("freeze: ['*.wte.*', '*.wpe.*',]", "--freeze '*.wte.*' '*.wpe.*'"),
        ("offload: [params, optimizer]", "--offload params,optimizer"),
        (
            "lora_rank: 2\nlora_targets:\n- c_attn\n- c_fc",
            "--lora-rank 2 --lora-targets c_attn,c_fc",
        ),
        ("lora_rank: &r 4\nlora_alpha: *r", "--lora-rank 4 --lora-alpha 4"),
        ("%YAML 1.1\n---\nsteps:\t3\t# tabs\n...\n---\n", "--steps 3"),
        ('{"steps": 3, "shuffle": false}', "--steps 3 --shuffle off"),
        (
            "use_peft: true\nlora_r: 4\nlora_target_modules: [c_attn, c_fc]\nmax_length: 9\n"
            "learning_rate: 1.0e-4\nreport_to: []\nlogging_steps: 5\npacking: false\n"
            "gradient_checkpointing_kwargs:\n  use_reentrant: false\n",
            "--lora-rank 4 --lora-alpha 32 --lora-dropout 0.05 --lora-targets c_attn,c_fc "
            "--seq-len 8 --overlong truncate --lr 1e-4 --packing off --log-every 5",
        ),
    ],
)
def test_values_as_people_type_them_are_those_of_the_flags(content, words):
    assert plan(content=content) == plan(words)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  \n\n"),
    ],
    ids=["bom", "utf-16", "utf-16-be", "crlf", "cr", "spaces"],
)
def test_a_file_as_editors_save_it_gives_the_clean_files_options(content):
    assert plan(content=content, name="RUN.YML") == plan(CLEAN_FLAGS)


def test_flags_and_later_files_override_it(tmp_path):
    (tmp_path / "base.yml").write_text("lr: 1\nsteps: 5\nseed: 3")
    options = plan("--config base.yml --seed 4", "lr: 2\nseed: 9")
    assert (options["lr"], options["steps"], options["seed"]) == (2, 5, 4)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("steps: 1\n\nlr: 2,5e-5", 3, "--lr takes a finite number, not '2,5e-5'"),
        ("steps: 1.000", 1, "takes a whole number"),
        ("lr: 1\nstepz: 2", 2, "did you mean --steps?"),
        ("lr: 1\nbf16: maybe", 2, "--bf16 maybe: give True or False"),
        ("lr: 1\nreport_to: wandb", 2, "give none or tensorboard"),
        ("lr: 1\nsteps: 2\nlr: 3", 3, "lr is given twice"),
        ("batch-size: 1\nbatch_size: 2", 2, "given on line 1 too"),
        ("lr: 1\n---\nlr: 2", 3, "a second document"),
        ("lr: 1\ntraining:\n  steps: 2", 2, "move those under 'training' to the top level"),
        ("lr:\n  value: 1", 1, "--lr takes a string or a number"),
        ("lr: [1, 2]", 1, "--lr takes a string or a number"),
        ("end_token: [END]", 1, "begins with [ or { in quotes"),
        ("freeze:\n\t- a", 2, "indent with spaces"),
        ("lr: 1\n steps: 2", 1, "all names in one column"),
        ("lr: 1\nsteps:2\nseed: 1", 2, "a space after the colon"),
        ("lr: 1\nsteps:\xa02\nseed: 1", 2, "a space after the colon"),
        ("lr:\xa01\nsteps: 2", 1, "a no-break space"),
        ("```yaml\nlr: 1\n```", 1, "remove any ``` line"),
        ("lr=1", 1, "expected lines such as `model: gpt2`"),
        ("- lr: 1", 1, "expected lines such as"),
        ("data:\n  a.txt\n  b.txt", 2, "runs over several lines"),
        ("lr: 1\nfreeze: *.mlp.*", 2, "begins with * or & in quotes"),
        ("lr: *rate", 1, "no anchor &rate"),
        ("freeze: &a [*a]", 1, "no anchor &a"),
        ("<<: {lr: 1}", 1, "several --config files"),
        ("out: !ENV HOME", 1, "the tag !ENV is not read"),
        ("out: 'run\nlr: 1\nsteps: 2", 1, "close the quotes"),
        ("data: [a, b\nlr: 1", 1, "close any bracket"),
        ("data: ['a'\nlr: 1", 1, "close the bracket"),
        ('out: "C:\\data"', 1, "single quotes"),
        ('out: "a\\0b"', 1, "null character"),
        ("lr: 1\nout: café\n".encode("cp1252"), 2, "save the file as UTF-8"),
        pytest.param("lr: " + "[" * 500_000, 1, "more than 16 levels", id="deep"),
        pytest.param(LAUGHS, 15, "aliases written out", id="laughs"),
    ],
)
def test_a_fault_is_named_with_its_line(content, line, cause):
    said = plan(content=content, status=2)
    assert f"run.yaml, line {line}" in said
    assert cause in said
    assert said.count("\n") == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("model_type: Llama\nbase_model: a/b\nadapter: lora", "Axolotl's config"),
        ("model_name_or_path: a/b\nstage: sft\nfinetuning_type: lora", "LLaMA-Factory's config"),
        ("distributed_type: FSDP\nnum_processes: 8", "give --ranks for num_processes"),
        ("datasets:\n- path: a/b\nsequence_len: 8", "as --data), sequence_len in run.yaml, line 3"),
        pytest.param("#" * (2 << 20), "run.yaml", id="huge"),
    ],
)
def test_another_tools_config_is_refused_with_our_names(content, words):
    assert words in plan(content=content, status=2)


def test_yaml_under_another_name_is_told_its_extension():
    assert "ends in .yaml" in plan(content="lr: 1", name="run.cfg", status=2)


OURS = """
model: {model}
tokenizer: bytes
from_scratch: true
data: rows.jsonl
text_field: body
seq_len: 7
overlong: truncate
out: run
overwrite: true
steps: 2
lr: 0.01
"""
THEIRS = """
model_name_or_path: {model}
tokenizer_name: bytes
dataset_name: rows.jsonl
dataset_text_field: body
max_length: 8
output_dir: run
max_steps: 2
learning_rate: 0.01
per_device_train_batch_size: 2
lr_scheduler_type: constant
logging_steps: 1
"""


@pytest.mark.parametrize("content", [OURS, THEIRS], ids=["ours", "theirs"])
def test_a_runs_config_serves_tokenize_and_eval(tmp_path, content):
    model = byte_model(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [{"body": "a text that is cut"}, {"body": "short"}])
    (tmp_path / "run.yaml").write_text(content.format(**model))
    reading = {"data": "rows.jsonl", "text_field": "body", "seq_len": 7, "overlong": "truncate"}
    shown = shardline("tokenize", config="run.yaml", show=2).stdout
    assert shown == shardline("tokenize", **model, **reading, show=2).stdout
    (tmp_path / "mine.jsonl").touch()
    assert "exists" in shardline("tokenize", config="run.yaml", out="mine.jsonl", status=2).stderr
    assert "give --data" in shardline("eval", config="run.yaml", status=2).stderr
    shardline("train", config="run.yaml")
    found = shardline("eval", config="run.yaml", model="run/model", data="rows.jsonl").stdout
    assert found == shardline("eval", model="run/model", **reading).stdout
    (tmp_path / "run.yaml").write_text(content.format(**model) + "seq_lne: 4")
    assert "did you mean --seq-len" in shardline("eval", config="run.yaml", status=2).stderr
