"""The manual's commands run, its options exist, and its links lead somewhere.

Commands run as written, among tiny stand-ins for the models and files that they name.
"""

import os
import re
import shlex
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import programs, tokenizer_kinds
from harness.examples import write_rows
from harness.families import QWEN_EXPERTS
from harness.jobs import MPIEXEC_ALLOWANCES
from harness.programs import ROOT, SHARDLINE, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PRE_TRAINING = ROOT / "docs/pre-training.md"
COMMANDS = ("train", "plan", "eval", "generate", "tokenize", "export", "report")

# Commands that match are not run, though any shardline options in them are parsed.
NOT_RUN = [
    r"\./run|(\./test|\.ci/run|tests/(bare|fuzz|soak)/run).*",  # the tests themselves, and the Hub
    r"(sudo|cmake|cpack|pip|export|cc) .*|scripts/wheel",  # builds and installs
    r"(/usr/bin/time |bench/).*|.* OPTIONS",  # measurements
    r"(mpirun|torchrun|python examples/).*",  # the examples, which have their own tests
    r"#!/bin/bash\n#SBATCH.*",
]

# Other programs' options, and the manual's word for any option.
FOREIGN = {"--allow-run-as-root", "--bind-to", "--map-by", "--mpi"}
FOREIGN |= {"--only", "--peak", "--stand-in", "--name", "--help"}

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands_of(page):
    """Each command, and the lines of output that the page shows for it."""
    for language, block in FENCE.findall(page.read_text()):
        if language == "console":
            for part in re.split(r"^\$ ", block, flags=re.M)[1:]:
                command, *output = part.splitlines()
                yield command, output
        elif language == "sh" and block.startswith("#!"):
            yield block, []
        elif language == "sh":
            for line in block.replace("\\\n", "").splitlines():
                if command := re.sub(r"(^|\s+)# .*", "", line):
                    yield command, []
        else:
            assert not re.search(r"^(shardline|\./run) ", block, re.M), f"mark as sh:\n{block}"


def spans_of(page):
    prose = FENCE.sub("", page.read_text())
    return [" ".join(span.split()).replace("\\|", "|") for span in re.findall("`([^`]+)`", prose)]


def complaint(command, words):
    """What shardline says against the options, if anything. The empty value stops it running."""
    last = "--out" if command in ("export", "report") else "--model"
    message = run([SHARDLINE, command, *words, f"{last}="], status=2).stderr
    return None if f"{last} needs a value that is not empty" in message else message


def assert_options_parse(text):
    for command, rest in re.findall(rf"(?:shardline|\./run) ({'|'.join(COMMANDS)})\b(.*)", text):
        words = [word for word in shlex.split(rest) if word != "..."]
        assert_words_parse([command], words, text)


def assert_words_parse(commands, words, text):
    """Prose may name an option without its value, or with a placeholder such as N or FILE."""
    for name, values in re.findall(r"(--[\w-]+)((?:\0(?!--)[^\0]*)*)", "\0".join(words)):
        values = values.split("\0")[1:]
        if any(re.search(r"\b[A-Z]+\b|^[a-z]$", value) for value in values):
            values = []
        complaints = []
        for command in commands:
            complaints.append(complaint(command, [name, *values]))
            if not complaints[-1] or (not values and "needs a value;" in complaints[-1]):
                break
            if not values and name == "--config":
                break
        else:
            pytest.fail(f"{text}\n{complaints[0]}")


def make_model(models, folder, family, **fields):
    folder.mkdir(parents=True)
    models.make_model(folder, family, vocab_size=400, max_position_embeddings=1024, **fields)
    tokenizer_kinds.train_bytes(folder, [tokenizer_kinds.byte_level()], text="to be " * 9, size=300)
    tokenizer = models.transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_end|>"]})
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)


def make_data(folder):
    for name in ("notes", "shards"):
        (folder / name).mkdir()
    for name in ("book.txt", "held-out.txt", "notes/a.txt"):
        (folder / name).write_text("It was a dark and stormy night. " * 4)
    for name in ("train.jsonl", "held-out.jsonl", "pairs.jsonl"):
        write_rows(folder / name, [{"prompt": "Team:", "completion": " billing"}] * 3)
    (folder / "answers.csv").write_text("question,answer\nWhy?,Because.\n")
    turns = [{"role": "user", "content": "Peru?"}, {"role": "assistant", "content": "Lima."}]
    pair = {"prompt": turns[:1], "chosen": turns[1:], "rejected": [turns[1] | {"content": "No."}]}
    write_rows(folder / "preferences.jsonl", [pair] * 10)
    (folder / "reviews.csv").write_text("text,label\nFine.,good\nDull.,bad\n")
    write_rows(folder / "chats.jsonl", [{"messages": turns}])
    pq.write_table(pa.table({"messages": [turns] * 4}), folder / "chats.parquet")
    ids = np.arange(1, 99, dtype=np.uint16)
    np.save(folder / "shards/0.npy", ids)
    for name in ("fineweb_train_0.bin", "fineweb_val.bin"):
        ids.tofile(folder / name)


def make_program(path, *command):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)


@pytest.fixture(scope="module")
def stand_ins(models, tmp_path_factory):
    """A local path wins over a Hub name. `earlier` is a LoRA run, with a checkpoint."""
    folder = tmp_path_factory.mktemp("manual")
    for name, family in (("gpt2", "gpt2"), ("distilgpt2", "gpt2"), (CHAT_MODEL, "llama")):
        make_model(models, folder / name, family)
    make_model(models, folder / "Qwen/Qwen3-30B-A3B", "qwen3_moe", **QWEN_EXPERTS)
    make_data(folder)
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "bin").mkdir()
    (folder / "bin/shardline").symlink_to(SHARDLINE)
    chat = "from shardline._chat.command import start; start()"
    make_program(folder / "bin/shardline-chat", sys.executable, "-c", chat)
    cache = {"XDG_CACHE_HOME": folder / "cache"}
    job = {"model": folder / "gpt2", "data": folder / "book.txt", "lora_rank": 2, "steps": 1}
    programs.train(folder / "earlier", **job, env=cache)
    return folder


def set_the_scene(command, folder):
    """A page's runs are alternatives with one name, and too short to reach the step it names."""
    if re.search(r"--(out|output_dir) run\b", command):
        shutil.rmtree(folder / "run", ignore_errors=True)
    for checkpoint in re.findall(r"run/checkpoints/step-\d+", command):
        shutil.rmtree(folder / checkpoint, ignore_errors=True)
        shutil.copytree(folder / "earlier/checkpoints/step-1", folder / checkpoint)


@pytest.fixture
def reader(stand_ins, tmp_path, monkeypatch):
    """The folder and the environment in which a page is followed."""
    folder = shutil.copytree(stand_ins, tmp_path / "reader", symlinks=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.setenv("HF_HOME", str(folder / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(commands_of(page)) and page != PRE_TRAINING],
    ids=lambda page: page.name,
)
def test_the_commands_run(page, reader):
    for command, shown in commands_of(page):
        if any(re.fullmatch(pattern, command, re.S) for pattern in NOT_RUN):
            assert_options_parse(command)
            continue
        set_the_scene(command, reader)
        typed = re.sub(r"^\./run ", "shardline ", command)
        output = run(["bash", "-c", typed], env=MPIEXEC_ALLOWANCES).stdout
        if typed.startswith("shardline plan"):  # needs no stand-in, so the page can quote it
            for line in shown:
                assert re.search(".*".join(map(re.escape, line.strip().split("..."))), output), line


def test_the_fine_tune_ends_with_a_model_that_transformers_serves(reader):
    page = ROOT / "docs/fine-tuning.md"
    run(["bash", "-c", next(commands_of(page))[0]])
    run([sys.executable, "-c", python_of(page, "pipeline")])


def in_miniature(text):
    """The page's run with a thousandth of its steps, and small rows, batches and layers."""
    small = {
        "tokens: 2B": "tokens: 2560",
        "batch_size: 64": "batch_size: 4",
        "warmup_steps: 500": "warmup_steps: 1",
    }
    small |= {"eval_every: 1000": "eval_every: 4", "save_every: 5000": "save_every: 5"}
    small |= {
        "seq_len: 1024": "seq_len: 32",
        "--seq-len 4096": "--seq-len 128",
        "--batch-size 16": "--batch-size 1",
    }
    small |= {
        "layers=8": "layers=2",
        "step-10000": "step-10",
        "--steps 12000": "--steps 12",
        "--decay-steps 2000": "--decay-steps 2",
    }
    for written, tiny in small.items():
        text = text.replace(written, tiny)
    return text


def test_pre_training_goes_from_a_corpus_to_a_model(reader):
    (config,) = [block for kind, block in FENCE.findall(PRE_TRAINING.read_text()) if kind == "yaml"]
    (reader / "pretrain.yaml").write_text(in_miniature(config))
    for source, text in (("web", "To be, or not to be."), ("code", "def main(): pass")):
        (reader / source).mkdir()
        write_rows(reader / source / "0.jsonl", [{"text": f"{text} {row}"} for row in range(40)])
    for command, _ in commands_of(PRE_TRAINING):
        run(["bash", "-c", in_miniature(command)], env=MPIEXEC_ALLOWANCES)
    run([sys.executable, "-c", python_of(PRE_TRAINING, "pipeline")])
    planned = programs.train("planned", config="pretrain.yaml", tokens=12 * 128, decay_steps=2)
    weights = [
        (reader / run / "model/model.safetensors").read_bytes()
        for run in ("cooled", planned.folder)
    ]
    assert weights[0] == weights[1]
    assert len(programs.Run(reader / "long").metrics[-1]["sources"]) == 3
    assert "--seq-len" in (reader / "compared.html").read_text()


def python_of(page, name):
    blocks = FENCE.findall(page.read_text())
    (code,) = [block for kind, block in blocks if kind == "python" and name in block]
    return code


def test_the_readmes_trainer_runs(reader):
    library = {"SHARDLINE_LIBRARY": programs.BUILD / "libshardline.so"}
    run([sys.executable, "-c", python_of(PAGES[0], "shardline.Trainer")], env=library)
    assert (reader / "tuned/model.safetensors").exists()


def test_the_readmes_import_shards_a_model(reader):
    before = "import transformers\nmodel = transformers.AutoModel.from_pretrained('gpt2')\n"
    after = "print({type(weight).__name__ for weight in model.parameters()})"
    script = before + python_of(PAGES[0], "shardline.torch") + after
    assert run([sys.executable, "-c", script]).stdout == "{'DTensor'}\n"


@each_page
def test_the_options_in_prose_exist(page):
    for span in dict.fromkeys(spans_of(page)):
        if not span.startswith("--"):
            assert_options_parse(span)
        elif re.match(r"--[\w-]+", span)[0] not in FOREIGN and page.name != "options.md":
            assert_words_parse(COMMANDS, shlex.split(span), span)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_named_files_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
    for span in spans_of(page):
        if re.fullmatch(
            r"(src|tests|bench|scripts|examples|include|docs|cmake)/[a-z_\d/.*-]+", span
        ):
            assert any(ROOT.glob(span.rstrip("/"))), span


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"{page.relative_to(ROOT)})" not in readme] == []


def test_the_man_page_has_every_option_and_formats_without_warnings():
    source = run([SHARDLINE, "help", "--man"]).stdout
    formatted = run(["groff", "-man", "-ww", "-Tascii", "-P-cbou"], stdin=source)
    assert formatted.stderr == ""
    options = re.findall(r"^\| `(--[\w-]+)", (ROOT / "docs/options.md").read_text(), re.M)
    assert len(options) > 80
    assert set(options) <= set(re.findall(r"^ {4,7}(--[\w-]+)", formatted.stdout, re.M))
