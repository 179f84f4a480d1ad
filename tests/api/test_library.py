"""The C library's numbers against transformers, and its files against the command's."""

import itertools

import numpy as np
import pytest
import torch
from harness import compare, programs
from harness.library import drive

LR = 0.1
SGD = {"optimizer": "sgd", "clip": 0, "seq_len": 12, "batch_size": 12, "micro_batch": 2}

# For each rank, the length of its rows and each one's padding on the left and on the right.
PADDING = [(12, [(0, 0), (5, 0), (0, 4)]), (0, []), (7, [(2, 2)]), (9, [(9, 0), (1, 0)])]


def padded_batches():
    """Padding holds ids and labels that no model has."""
    generator = np.random.default_rng(0)
    batches = []
    for length, rows in PADDING:
        tokens, labels = generator.integers(0, 211, (2, len(rows), length))
        labels[generator.random(labels.shape) < 0.2] = -100
        mask = np.array(
            [[left <= at < length - right for at in range(length)] for left, right in rows]
        )
        arrays = np.where(mask, tokens, 10**6), np.where(mask, labels, -7), mask.astype(int)
        batches.append([array.tolist() for array in arrays] if rows else [[], [], []])
    return batches


def backward(model, batches):
    """transformers' loss on the padded rows, and their count of targets."""
    total, count = 0, 0
    for batch in batches:
        if batch[0]:
            tokens, labels, mask = map(torch.tensor, batch)
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            logits = model(tokens * mask, attention_mask=mask, position_ids=positions).logits
            trained = (mask[:, :-1] * mask[:, 1:] == 1) & (labels[:, 1:] != -100)
            total += torch.nn.functional.cross_entropy(
                logits[:, :-1][trained], labels[:, 1:][trained], reduction="sum"
            )
            count += trained.sum().item()
    (total / count).backward()
    return total.item() / count, count


def tensors(read):
    return {
        name: torch.frombuffer(bytearray(data), dtype=torch.float32).reshape(shape)
        for name, (shape, data) in read.items()
    }


def relative_error(ours, theirs):
    assert {name: ours[name].shape for name in ours} == {n: t.shape for n, t in theirs.items()}
    return compare.distance(ours, theirs) / torch.cat([t.flatten() for t in theirs.values()]).norm()


LAYOUTS = [
    *(
        {"sharding": sharding, "offload": offload, "precision": precision}
        for sharding, offload, precision in itertools.product(
            ("none", "optimizer", "gradients", "full"), ("none", "all"), ("fp32", "bf16", "fp16")
        )
    ),
    {"sharding": "optimizer", "shard_group": 2, "offload": "optimizer", "loss_scale": 1000},
    {"shard_group": 2, "offload": "params", "paranoid": "on", "recompute": "reentrant"},
]


@pytest.mark.parametrize(("family", "layouts"), [("gpt2", LAYOUTS), ("llama", LAYOUTS[-2:])])
def test_uneven_padded_rows_give_transformers_numbers_in_every_layout(
    models, model_folder, family, layouts
):
    folder, batches = model_folder(family), padded_batches()
    model = models.load_model(folder, attn_implementation="eager")
    loss, targets = backward(model, batches)
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    start = models.read_weights(folder)

    calls = [["evaluate", batches], ["step", batches, LR], ["evaluate", batches]]
    calls += [["read", "gradient"], ["read", "parameter"]]
    script = [
        call
        for layout in layouts
        for call in (["create", {"model": folder} | SGD | layout], *calls)
    ]
    first, *others = drive(script, ranks=len(PADDING))
    assert all(results == first for results in others)
    for index, layout in enumerate(layouts):
        _, before, step, after, gradient, weights = first[6 * index : 6 * index + 6]
        # A 16-bit tensor is rounded at each of a few layers, and a mean of many by less.
        narrow = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(layout.get("precision"))
        rounding = torch.finfo(narrow).eps if narrow else 0
        near_loss = pytest.approx(loss, abs=rounding or compare.LOSS_TOLERANCE)
        tolerance = 4 * rounding or compare.GRADIENT_TOLERANCE
        assert before == (near_loss, targets), layout
        assert step == (near_loss, pytest.approx(norm, rel=tolerance)), layout
        assert after[0] < before[0], layout
        assert relative_error(tensors(gradient), gradients) < tolerance, layout
        moved = {name: (start[name] - now) / LR for name, now in tensors(weights).items()}
        assert relative_error(moved, gradients) < tolerance, layout


def stream_rows(path, step):
    """The four rows of 8 inputs that the command takes for a step, as two ranks' batches."""
    ids = np.load(path)
    rows = [ids[8 * row : 8 * row + 9].tolist() for row in range(4 * step - 4, 4 * step)]
    return [[rows[:2], [], []], [rows[2:], [], []]]


@pytest.mark.parametrize("tuning", [{}, {"lora_rank": 2, "lora_alpha": 6, "precision": "bf16"}])
def test_checkpoints_pass_between_the_command_and_the_library(
    models, model_folder, token_file, train, tmp_path, tuning
):
    data, saved = token_file(200, 211), tmp_path / "saved"
    shared = {"model": model_folder(), "batch_size": 4, "dropout": 0.1, "threads": 1} | tuning
    loop = {"data": data, "seq_len": 8, "shuffle": "off", "schedule": "constant", "lr": 0.01}
    run = train(**shared, **loop, ranks=2, steps=2, save_every=1, micro_batch=2)
    script = [
        ["create", shared | {"seq_len": 9, "micro_batch": 2}],
        ["folder", "resume", run.folder / "checkpoints/step-1"],
        ["step", stream_rows(data, 2), 0.01],
        ["folder", "save", saved],
        ["folder", "export", tmp_path / "direct"],
    ]
    assert drive(script, ranks=2)[0][2][0] == run.column("loss")[1]
    compare.assert_same_weights(tmp_path / "direct", run.model)
    programs.shardline("export", checkpoint=saved, out=tmp_path / "exported")
    compare.assert_same_weights(tmp_path / "exported", run.model)
    models.load_model(tmp_path / "direct")

    refusal = programs.shardline(
        "train", **shared, **loop, out=tmp_path / "on", resume=saved, status=2
    )
    assert "was saved through the library" in refusal.stderr
    if tuning:
        adapter = tmp_path / "adapter"
        script = [["create", shared | {"merge": "off"}], ["folder", "resume", saved]]
        drive([*script, ["folder", "export", adapter]])
        compare.assert_same_weights(adapter, run.folder / "adapter")


def test_a_plan_is_the_commands(model_folder):
    options = {"model": model_folder(), "lora_rank": 2, "memory_limit": "1GiB", "threads": 1}
    many, one = drive([["plan", options | {"ranks": 4}], ["create", options]])[0]
    assert many == programs.plan(**options, ranks=4)
    assert one == programs.plan(**options)


def make_locale_with_decimal_comma(folder):
    """From scratch, since a bare system has no locale but C."""
    letters = "".join(f"<U{code:04X}> \\x{code:02x}\n" for code in range(128))
    (folder / "map").write_text(f"<code_set_name> ANSI_X3.4-1968\nCHARMAP\n{letters}END CHARMAP\n")
    (folder / "source").write_text(
        'LC_NUMERIC\ndecimal_point ","\nthousands_sep "."\ngrouping 3\nEND LC_NUMERIC\n'
    )
    words = ["-f", folder / "map", "-i", folder / "source", folder / "comma"]
    programs.run(["localedef", "--force", *words], status=1)  # it warns of the other categories
    return {"LOCPATH": folder, "HOST_LOCALE": "comma"}


def test_the_hosts_locale_makes_no_difference(model_folder, tmp_path):
    options = {"model": model_folder(), "clip": 0.25, "memory_limit": "0.5GiB", "lora_rank": 2}
    results = []
    for name, env in ("plain", {}), ("local", make_locale_with_decimal_comma(tmp_path)):
        saved = tmp_path / name
        script = [["create", options | {"lora_alpha": 1.5}], ["step", padded_batches(), LR]]
        script += [["folder", "save", saved], ["folder", "resume", saved], ["decimal_point"]]
        results.append([drive(script, env=env)[0], (saved / "manifest.json").read_text()])
    assert [result[0].pop() for result in results] == [".", ","]
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("mishap", "status", "words"),
    [(["fill_disk", 1], 1, "rank 1: step 1: cannot write"), (["exit", 1, 3], 3, "")],
)
def test_a_rank_that_fails_alone_and_exits_ends_the_job(model_folder, mishap, status, words):
    options = {"model": model_folder(), "offload": "all"} | SGD
    script = [["create", options], mishap, ["step", padded_batches(), LR]]
    done = drive(script, ranks=2, status=None)
    assert done.returncode == status
    assert words in done.stdout
