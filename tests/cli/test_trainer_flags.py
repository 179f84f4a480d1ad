"""The flags of Trainer and of TRL mean here what they mean there, or are refused by name."""

import dataclasses
import json
import re
import shlex
from dataclasses import MISSING
from types import SimpleNamespace

import pytest
from harness.jobs import MPIEXEC_ALLOWANCES
from harness.programs import SHARDLINE, Run, run

ROWS = 22  # no multiple of any batch here, so each epoch's last step is short
CONFIG = {"model_type": "gpt2", "vocab_size": 64, "n_positions": 8, "n_embd": 24, "n_layer": 2}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps(CONFIG))


@pytest.fixture
def rows(tmp_path):
    ids = [[(row * 7 + place * place * 3) % 64 for place in range(8)] for row in range(ROWS)]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in ids))
    return ids


def command(words, config=None, *, status=0, launcher=()):
    arguments = shlex.split(words)
    if config is not None:
        with open("flags.json", "w") as file:
            json.dump(config, file)
        arguments += ["--config", "flags.json"]
    return run([*launcher, SHARDLINE, *arguments], status=status, env=MPIEXEC_ALLOWANCES)


def planned(words, config=None):
    return json.loads(command(f"plan --json --model model.json {words}", config).stdout)["options"]


@pytest.mark.parametrize(
    ("words", "ranks"),
    [
        ("--num_train_epochs 1.6 --max_steps -1 --gradient_accumulation_steps 3", 2),
        ("--max_steps 5 --num_train_epochs 9 --max_grad_norm 0 --lr_scheduler_type cosine", 1),
        ("--max_steps 4 --lr_scheduler_type constant --gradient_checkpointing --bf16 False", 1),
        (
            "--max_steps 5 --lr_scheduler_type constant_with_warmup --warmup_steps 2 "
            "--max_grad_norm 0.5 --gradient_accumulation_steps 2 --save_steps 2",
            1,
        ),
        ("--max_steps 7 --warmup_steps 0.3 --save_steps 0.2 --save_total_limit 3 --do_train", 1),
        ("--num_train_epochs 2 --save_strategy epoch --gradient_accumulation_steps 4", 1),
    ],
)
def test_a_command_line_trains_as_it_does_in_trainer(
    models, model_folder, rows, tmp_path, words, ranks
):
    """Trainer runs in one process, which takes the rows of all ranks."""
    import transformers
    from harness import compare

    folder = model_folder("llama")
    words += " --learning_rate 0.2 --per_device_train_batch_size"
    shared = "--optim sgd --use_cpu --logging_steps 1 --train_sampling_strategy sequential "
    shared += "--report_to none --disable_tqdm True --save_total_limit 9"
    theirs = f"{shared} {words} {2 * ranks} --output_dir theirs"
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    (arguments,) = parser.parse_args_into_dataclasses(theirs.split())
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(models.load_model(folder), arguments, train_dataset=dataset)
    trainer.train()
    trainer.save_model("theirs/model")
    steps = [record for record in trainer.state.log_history if "loss" in record]

    command(
        f"train {shared} {words} 2 --output_dir ours --model_name_or_path {folder} "
        f"--train_file rows.jsonl --ranks {ranks}"
    )
    ours = Run(tmp_path / "ours")
    assert ours.column("lr") == pytest.approx([step["learning_rate"] for step in steps], rel=1e-6)
    losses = [step["loss"] for step in steps]
    assert ours.column("loss") == pytest.approx(losses, abs=compare.LOSS_TOLERANCE)
    weights = {"start": models.read_weights(folder), "weights": models.read_weights("theirs/model")}
    compare.assert_weights_match(ours, SimpleNamespace(**weights))
    saved = [
        sorted(path.name.split("-")[1] for path in tmp_path.glob(pattern))
        for pattern in ("ours/checkpoints/step-*", "theirs/checkpoint-*")
    ]
    assert saved[0] == saved[1]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--bf16", "--precision bf16"),
        ("--bf16 True --fp16 False", "--precision bf16"),
        ("--fp16=yes --bf16 False", "--precision fp16"),
        ("--bf16 False --device cuda", "--precision fp32 --device cuda"),
        ("--fp16 False --precision bf16", "--precision bf16"),
        ("--full_determinism False", ""),
        ("--gradient_checkpointing", "--recompute non-reentrant"),
        ("--gradient_checkpointing False", "--recompute none"),
        ("--gradient_checkpointing True --recompute reentrant", "--recompute reentrant"),
        ("--fsdp", "--sharding full --reshard-after-forward on"),
        ("--fsdp ''", "--sharding none"),
        ("--fsdp False", "--sharding none"),
        ("--fsdp no_shard", "--sharding none"),
        ("--fsdp 'full_shard auto_wrap'", "--sharding zero3 --wrap block"),
        ("--fsdp 'auto_wrap shard_grad_op' --wrap size:99", "--sharding gradients --wrap size:99"),
        ("--fsdp 'full_shard offload'", "--sharding zero3 --offload params,optimizer"),
        ("--fsdp hybrid_shard --shard-group 2", "--sharding zero3 --shard-group 2"),
        ("--sharding zero3", "--sharding full --reshard-after-forward on"),
        ("--sharding 3", "--sharding full --reshard-after-forward on"),
        ("--sharding FULL_SHARD", "--sharding full --reshard-after-forward on"),
        ("--reshard-after-forward off --sharding zero3", "--reshard-after-forward off"),
        ("--fsdp hybrid_shard_zero2 --shard-group 2", "--sharding gradients --shard-group 2"),
        ("--per-device-train-batch-size 3", "--batch-size 12 --micro-batch 3"),
        ("--gradient_accumulation_steps 2", "--batch-size 64 --micro-batch 8"),
        ("--gradient_accumulation_steps 2 --micro-batch 3", "--batch-size 24 --micro-batch 3"),
        ("--learning_rate 1e-3 --lr 0.001", "--lr 0.001"),
        ("--learning_rate 1e-3 --learning_rate 2e-3", "--lr 0.002"),
        ("--max_steps -1 --steps 7", "--steps 7"),
        ("--save_steps 500.0", "--save-every 500"),
        ("--resume_from_checkpoint False", ""),
        ("--eval_steps 50", "--eval-every 50"),
        ("--eval_strategy steps --eval_steps 0.25 --max_steps 10", "--eval-every 3 --steps 10"),
        ("--eval_strategy steps --logging_steps 7", "--eval-every 7 --log-every 7"),
        ("--logging_steps 0.25 --max_steps 10", "--log-every 3 --steps 10"),
        ("--logging_steps 0.25", ""),
        ("--logging_steps 0 --logging_strategy no", ""),
        ("--eval_strategy steps", "--eval-every 500"),
        ("--eval_strategy steps --eval-every 3", "--eval-every 3"),
        ("--evaluation_strategy epoch --eval_steps 5", "--eval-every epoch"),
        ("--eval_strategy no --eval_steps 5", "--eval-every 0"),
        ("--load_best_model_at_end --metric_for_best_model eval_loss", "--keep-best"),
        ("--save_strategy no --save_steps 5", "--save-every 0"),
        ("--save_strategy steps", "--save-every 500"),
        ("--save_total_limit 3", "--keep 3"),
        ("--save_total_limit 0", "--keep all"),
        ("--warmup_ratio 0.1", "--warmup-steps 0.1"),
        ("--warmup_ratio 0.1 --warmup_steps 0", "--warmup-steps 0.1"),
        ("--warmup_ratio 0 --warmup_steps 5", "--warmup-steps 5"),
        ("--optim adamw_torch_fused --adam_beta2 0.95", "--beta2 0.95"),
        ("--adam_beta1 0.8 --adam_epsilon 1e-6", "--beta1 0.8 --adam-eps 1e-6"),
        ("--overwrite_output_dir --no_cuda", "--overwrite --device cpu"),
        ("--do_train --report_to tensorboard --push_to_hub False --dataloader_num_workers 4", ""),
        ("--max_length 6", "--seq-len 5 --overlong truncate"),
        ("--max_seq_length 6 --overlong drop", "--seq-len 5 --overlong drop"),
        ("--max_length None --assistant_only_loss --dataset_text_field text", ""),
        ("--objective dpo --beta 0.3 --loss_type sigmoid", "--objective dpo --dpo-beta 0.3"),
        ("--objective dpo --max_length 6", "--objective dpo --seq-len 5 --overlong truncate"),
        ("--objective reward --max_length 6", "--objective reward --seq-len 6 --overlong drop"),
        ("--objective dpo --use_peft", "--objective dpo --lora-rank 16 --lora-alpha 32"),
        (
            "--objective reward --use_peft --lora_dropout 0.1 --disable_dropout "
            "--lora_task_type SEQ_CLS --lora_modules_to_save score",
            "--objective reward --lora-rank 16 --lora-alpha 32",
        ),
        ("--disable_dropout", "--dropout 0"),
        ("--dataset_text_field body", "--text-field body"),
        ("--use_peft", "--lora-rank 16 --lora-alpha 32 --lora-dropout 0.05"),
        ("--use_peft --lora_r 4 --lora_dropout 0", "--lora-rank 4 --lora-alpha 32"),
        (
            "--use_peft True --lora_alpha 8 --lora_target_modules c_attn c_fc",
            "--lora-rank 16 --lora-alpha 8 --lora-dropout 0.05 --lora-targets c_attn,c_fc",
        ),
        ("--use_peft False --lora_r 4 --lora_alpha 8 --lora_target_modules c_fc", ""),
        ("--lora-rank 2 --lora-targets c_attn c_fc", "--lora-rank 2 --lora-targets c_attn,c_fc"),
        ("--lora-rank 2 --lora-targets c_attn, c_fc", "--lora-rank 2 --lora-targets c_attn,c_fc"),
        ("--offload params optimizer", "--offload params,optimizer"),
    ],
)
def test_flags_stand_for_options(theirs, ours):
    assert planned(f"--ranks 4 {theirs}") == planned(f"--ranks 4 {ours}")


@pytest.mark.parametrize(
    ("config", "words", "ours"),
    [
        (
            {"bf16": True, "learning_rate": 1e-3, "max_steps": None},
            "",
            "--precision bf16 --lr 1e-3",
        ),
        ({"fsdp": ["shard_grad_op", "auto_wrap"]}, "", "--sharding gradients"),
        ({"fsdp": []}, "", "--sharding none"),
        ({"report_to": ["wandb"]}, "--report_to none", ""),
        ({"report_to": [], "gradient_checkpointing_kwargs": {"use_reentrant": False}}, "", ""),
        ({"eval_strategy": False, "eval_steps": 5}, "", "--eval-every 0"),
        ({"eval_strategy": "no"}, "--eval_steps 5", "--eval-every 5"),
        ({"use_peft": True, "lora_r": 4, "lora_alpha": 8}, "--use_peft False", ""),
        ({"use_peft": True}, "--lora-rank 0", ""),
        ({"max_length": 8}, "--seq-len 4", "--seq-len 4 --overlong truncate"),
        ({"bf16": True}, "--fp16", "--precision fp16"),
        ({"deterministic": False}, "--full_determinism", ""),
        ({"bf16": True}, "--precision fp32", "--precision fp32"),
        ({"precision": "bf16"}, "--bf16 False", "--precision fp32"),
        ({"lr": 1}, "--learning_rate 2", "--lr 2"),
        ({"max_steps": 9, "num_train_epochs": 2}, "--max_steps -1", "--epochs 2"),
        ({"max_steps": 9}, "--epochs 2", "--epochs 2"),
        ({"num_train_epochs": 2}, "--steps 9", "--steps 9"),
        ({"epochs": 2}, "--max_steps 9", "--steps 9"),
        ({"tokens": "1M"}, "--max_steps 9", "--steps 9"),
        ({"tokens": "1M"}, "--steps 9", "--steps 9"),
        ({"steps": 9}, "--tokens 1M", "--tokens 1M"),
        ({"max_steps": 9}, "--tokens 1M", "--tokens 1M"),
        ({"steps": 9}, "--num_train_epochs 2", "--epochs 2"),
        ({"warmup_steps": 9}, "--lr_scheduler_type constant", "--schedule constant"),
        (
            {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2},
            "--gradient_accumulation_steps 5 --ranks 2",
            "--batch-size 30 --micro-batch 3 --ranks 2",
        ),
    ],
)
def test_a_config_takes_them_and_flags_override_it_under_either_name(config, words, ours):
    assert planned(words, config) == planned(ours)


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        ("--learning_rate 0.1 --lr 0.2", None, "means --lr 0.1, but --lr is 0.2;"),
        ("", {"learning_rate": 1, "lr": 2}, "flags.json: --learning_rate 1: that means --lr 1"),
        ("--model_name_or_path gpt2", None, "but --model is model.json"),
        ("--bf16 --fp16", None, "--bf16 is True too"),
        ("--bf16 --precision fp32", None, "but --precision is fp32"),
        ("--bf16 False --precision bf16", None, "but --precision is bf16"),
        ("--full_determinism --deterministic off", None, "but --deterministic is off"),
        ("--bf16 maybe", None, "--bf16 maybe: give True or False"),
        ("--gradient_checkpointing --recompute none", None, "but --recompute is none"),
        ("--per_device_train_batch_size 4 --ranks 2 --batch-size 4", None, "means --batch-size 8"),
        ("--per_device_train_batch_size 4 --micro-batch 2", None, "but --micro-batch is 2"),
        ("--per_device_train_batch_size 0", None, "a whole number from 1"),
        ("--gradient_accumulation_steps 2e9 --ranks 999", None, "too large a batch"),
        ("--max_steps 0", None, "or -1"),
        ("--max_steps 5 --epochs 1", None, "not both"),
        ("--max_steps 5 --num_train_epochs many", None, "--num_train_epochs many: "),
        ("--max_grad_norm -1", None, "--max_grad_norm -1: --clip must be at least 0"),
        ("--lr_scheduler_type polynomial", None, "polynomial: not offered"),
        ("--lr_scheduler_type constant --warmup_steps 5", None, "give constant_with_warmup"),
        ("--fsdp 'full_shard no_shard'", None, "give full_shard or no_shard"),
        ("--fsdp 'full_shard wrap'", None, "'wrap' is unknown"),
        ("--fsdp full_shard --sharding none", None, "but --sharding is none"),
        ("--fsdp auto_wrap --wrap root", None, "but --wrap is root"),
        ("--fsdp hybrid_shard --ranks 16", None, "give them as --shard-group"),
        ("--save_steps 0.1", None, "--save_steps 0.1: a fraction of the run needs --max_steps"),
        ("--eval_steps 2.5", None, "--eval_steps 2.5: give a whole number"),
        ("--save_strategy best", None, "--keep-best keeps"),
        ("--do_eval", None, "needs --eval-data or --eval-split"),
        ("--warmup_ratio 1", None, "from 0 to below 1"),
        ("--warmup_ratio 0.1 --warmup_steps 5", None, "but --warmup-steps is 5"),
        ("--warmup_ratio 0.1 --lr_scheduler_type constant", None, "give constant_with_warmup"),
        ("--optim paged_adamw_8bit", None, "choose from adamw_torch"),
        ("--train_file a --data b", None, "but --data is given too"),
        ("--max_length 1", None, "at least 2"),
        ("--max_length 8 --seq-len 8", None, "means --seq-len 7, but --seq-len is 8"),
        ("--max_length 8 --packing", None, "counts packed rows"),
        ("--beta 0.1", None, "--beta 0.1: that needs --objective dpo"),
        ("--loss_type sigmoid", None, "the loss of --objective dpo"),
        ("--objective dpo --loss_type nll", None, "the loss of --objective next-token"),
        ("--objective dpo --loss_type ipo", None, "--loss_type ipo (not offered; write"),
        ("--objective dpo --sync_ref_model", None, "the model that the run starts from"),
        ("--objective dpo --disable_dropout False", None, "give --dropout"),
        ("--objective dpo --disable_dropout --dropout 0.1", None, "but --dropout is 0.1"),
        ("--objective reward --center_rewards_coefficient 0.01", None, "not offered"),
        ("--objective reward --pad_token x", None, "decides which token is scored"),
        ("--use_peft --lora_task_type SEQ_CLS", None, "needs --objective reward or classify"),
        ("--lora_r 8", None, "add --use_peft, or give --lora-rank"),
        ("--use_peft --lora_r 0", None, "a whole number from 1"),
        ("--use_peft False --lora-rank 8", None, "but --lora-rank is 8"),
        ("--use_peft --use_dora", None, "--use_dora True (not offered)"),
        ("--assistant_only_loss False", None, "only answers are trained"),
        ("--chat_template_path Qwen/Qwen3-4B", None, "give its chat_template.jinja"),
        ("--resume_from_checkpoint a --resume auto", None, "but --resume is auto"),
        ("--output_dir", None, "--output_dir needs a value"),
        ("", {"output_dir": True}, "--output_dir takes a string or a number"),
        ("", {"fsdp": [1]}, "--fsdp takes a string or a number"),
        ("--learning_rat 1", None, "did you mean --learning_rate?"),
        (
            "--do_train --block_size 8 --report_to a b --data_seed=1",
            {"push_to_hub": True},
            "push_to_hub True in flags.json (upload the run's model/ with hf upload), "
            "--block_size (give --seq-len), --report_to a b (give none or tensorboard; "
            "metrics.jsonl and tensorboard/ have every step), --data_seed (give --seed)\n",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_one_line(words, config, message):
    refusal = command(f"plan --model model.json {words}", config, status=2).stderr
    assert message in refusal
    assert refusal.count("\n") == 1


def test_other_commands_name_their_own_option():
    assert "stands for --model" in command("eval --model_name_or_path gpt2", status=2).stderr


def trls_fields(*configs):
    import trl

    names = (*configs, "ModelConfig", "ScriptArguments", "DatasetMixtureConfig")
    fields = [field for name in names for field in dataclasses.fields(getattr(trl, name))]
    return {field.name: field for field in fields if field.init}.values()


def test_every_argument_of_trl_and_trainer_is_taken_or_refused_with_advice_that_holds():
    taken = set(re.findall(r"^  --([\w-]+)", command("train --help").stdout, re.M))
    for field in trls_fields("SFTConfig", "DPOConfig", "RewardConfig"):
        if not {field.name, field.name.replace("_", "-")} & taken:
            refusal = command(f"train --{field.name} 7", status=2).stderr
            advice = re.fullmatch(rf".*not taken: --{field.name}(?: 7)? \((.*)\)\n", refusal)
            assert advice or "train needs --model" in refusal, refusal
            assert not advice or set(re.findall(r"--([\w-]+)", advice[1])) <= taken


def test_trls_defaults_are_taken_when_they_are_written_out():
    """But for training on whole conversations, and for not training, which TRL ignores."""
    fields = trls_fields("SFTConfig")
    defaults = {each.name: each.default for each in fields if each.default != MISSING}
    del defaults["assistant_only_loss"], defaults["do_train"]
    options = planned("--max_length 9", defaults)
    assert (options["lr"], options["epochs"], options["seed"]) == (2e-5, 3, 42)
    assert (options["lora_rank"], options["eval_every"], options["save_every"]) == (0, 0, 500)


@pytest.mark.parametrize(
    ("objective", "config", "lr"), [("dpo", "DPOConfig", 1e-6), ("reward", "RewardConfig", 1e-4)]
)
def test_so_are_those_of_its_trainers_on_pairs(objective, config, lr):
    defaults = {each.name: each.default for each in trls_fields(config) if each.default != MISSING}
    del defaults["do_train"]
    assert planned(f"--objective {objective} --max_length 8", defaults)["lr"] == lr


def test_a_command_line_trains_as_it_does_in_trl(models, model_folder, tmp_path):
    """Rows of up to 12 ids are cut to 6, and the test split is evaluated after each epoch."""
    import datasets
    import trl
    from harness import compare
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import HfArgumentParser, PreTrainedTokenizerFast

    splits = {}
    (tmp_path / "set").mkdir()
    for name, first in (("train", 0), ("validation", 10), ("test", 20)):
        ids = [[(row * 5 + at * at) % 60 + 1 for at in range(3 + row % 10)] for row in range(30)]
        splits[name] = [{"input_ids": row} for row in ids[first : first + 10]]
        (tmp_path / f"set/{name}.jsonl").write_text("\n".join(map(json.dumps, splits[name])))
    words = "--max_length 6 --num_train_epochs 2 --eval_strategy epoch --learning_rate 0.2 "
    words += "--per_device_train_batch_size 4 --per_device_eval_batch_size 10 --optim sgd "
    words += "--use_cpu --bf16 False --logging_steps 1 --train_sampling_strategy sequential "
    words += "--report_to none --disable_tqdm True --save_strategy no --warmup_steps 0.2"
    (config,) = HfArgumentParser(trl.SFTConfig).parse_args_into_dataclasses(words.split())
    tokenizer = Tokenizer(WordLevel({"<end>": 0}, "<end>"))
    trainer = trl.SFTTrainer(
        models.load_model(model_folder("llama")),
        config,
        train_dataset=datasets.Dataset.from_list(splits["train"]),
        eval_dataset=datasets.Dataset.from_list(splits["test"]),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>"),
    )
    trainer.train()

    command(f"train {words} --model {model_folder('llama')} --dataset_name set --output_dir ours")
    ours = [json.loads(line) for line in (tmp_path / "ours/metrics.jsonl").read_text().splitlines()]
    for name, count in (("loss", 6), ("eval_loss", 2)):
        theirs = {each["step"]: each[name] for each in trainer.state.log_history if name in each}
        found = {each["step"]: each[name] for each in ours if name in each and each["step"] > 0}
        assert len(theirs) == count
        assert found == pytest.approx(theirs, abs=compare.LOSS_TOLERANCE)


def test_a_data_sets_name_gives_the_files_of_its_splits(tmp_path):
    for name in ("a/train.jsonl", "a/train_2.jsonl", "a/val.jsonl", "a/test.jsonl", "b/x.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"input_ids": [1, 2, 3]}')

    def files(words):
        options = planned(f"--dataset_name {words}")
        return options["data"], options["eval_data"]

    train = ["a/train.jsonl", "a/train_2.jsonl"]
    assert files("a") == (train, [])
    assert files("a --eval_strategy epoch") == (train, ["a/test.jsonl"])
    assert files("a --eval_steps 2 --dataset_test_split validation") == (train, ["a/val.jsonl"])
    assert files("b") == (["b"], [])
    assert files("b/x.jsonl --eval_steps 2 --eval-data a/val.jsonl")[1] == ["a/val.jsonl"]
    (tmp_path / "a/more.jsonl").write_text("{}")
    for words, message in [
        ("a", "a/more.jsonl is in no split"),
        ("b --eval_steps 2", "no test split; give --eval-data or --eval-split"),
        ("b --dataset_train_split train[:9]", "slices and sums are not read"),
    ]:
        assert (
            message in command(f"plan --model model.json --dataset_name {words}", status=2).stderr
        )


def test_the_ranks_of_mpirun_multiply_the_batch_and_a_host_is_a_shard_group(rows, tmp_path):
    words = "train --model model.json --data rows.jsonl --output_dir run --max_steps 1 "
    words += "--per_device_train_batch_size 3 --gradient_accumulation_steps 2 --fsdp hybrid_shard"
    command(words, launcher=["mpiexec", "-n", 2])
    assert Run(tmp_path / "run").column("tokens") == [3 * 2 * 2 * 7]
    manifest = json.loads((tmp_path / "run/checkpoints/step-1/manifest.json").read_text())
    assert manifest["run"]["options"]["shard_group"] == 2


def test_resuming_needs_a_checkpoint_of_shardlines(rows, tmp_path):
    words = "train --model model.json --data rows.jsonl --output_dir run --max_steps 4 "
    words += "--save_steps 1 --resume_from_checkpoint"
    assert "no checkpoint" in command(f"{words} True --ranks 2", status=2).stderr
    assert not (tmp_path / "run").exists()
    command(f"{words} False --stop-after 2")
    assert "after step 1," in command(f"{words} run/checkpoints/step-1 --stop-after 3").stdout
    assert "after step 3," in command(f"{words} True").stdout
    (tmp_path / "checkpoint-500").mkdir()
    (tmp_path / "checkpoint-500/trainer_state.json").write_text("{}")
    assert "give it as --model" in command(f"{words} checkpoint-500", status=2).stderr
