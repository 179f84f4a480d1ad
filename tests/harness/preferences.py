"""Rows of pairs and of classes, a model that reads them, and TRL's steps on them."""

import json
import random
import warnings

import datasets
import huggingface_hub
import torch
import transformers
import trl

from harness import models
from harness.tokenizer_kinds import byte_tokenizer

END, PAD = "<|end|>", "<|pad|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# SGD without clipping shows a gradient's scale. The third step ends the epoch, and is short.
LOOP = {"batch_size": 4, "steps": 4, "shuffle": "off", "optimizer": "sgd", "clip": 0}
LOOP |= {"schedule": "constant"}
ROWS = 10


def make_model(folder, family="llama", **fields):
    """Its tokenizer has the 256 bytes, END and PAD."""
    models.make_model(folder, family, vocab_size=258, eos_token_id=256, **fields)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(END, PAD),
        eos_token=END,
        pad_token=PAD,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder


def words(dice, letters):
    return "".join(dice.choices(letters, k=dice.randint(2, 14)))


def pairs(chat=False, count=ROWS, seed=0):
    dice = random.Random(seed)

    def said(role, letters):
        text = words(dice, letters)
        return [{"role": role, "content": text}] if chat else text

    return [
        {
            "prompt": said("user", "pqrs"),
            "chosen": said("assistant", "abcd"),
            "rejected": said("assistant", "cdef"),
        }
        for _ in range(count)
    ]


def labelled(count=ROWS, seed=0):
    dice = random.Random(seed)
    kinds = ["abc", "cde", "efg"]
    return [{"text": words(dice, kinds[i % 3]), "label": i % 3} for i in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def trl_trainer(objective, model, folder, rows, out, **settings):
    """DPO's reference is a second copy of `folder`'s model, or with PEFT's the one beneath."""
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report its use
    datasets.disable_progress_bars()
    kind, config = (
        (trl.DPOTrainer, trl.DPOConfig)
        if objective == "dpo"
        else (trl.RewardTrainer, trl.RewardConfig)
    )
    more = {}
    if objective == "dpo" and not hasattr(model, "peft_config"):
        more["ref_model"] = models.load_model(folder)
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return kind(
            model=model,
            args=config(output_dir=str(out), **plain, **settings),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(folder),
            **more,
        )


def trl_loss(trainer, rows):
    """The loss and the accuracy on those of the trainer's rows."""
    batch = trainer.data_collator([trainer.train_dataset[row] for row in rows])
    loss = trainer.compute_loss(trainer.model.train(), batch)
    metrics = trainer._metrics["train"]
    return loss, (metrics.get("rewards/accuracies") or metrics["accuracy"])[-1]


def take_steps(model, loss_of, lr):
    """LOOP's steps, as lines of metrics. `loss_of` gives the loss and accuracy of some rows."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, size = torch.optim.SGD(trained, lr), LOOP["batch_size"]
    epoch = [range(first, min(first + size, ROWS)) for first in range(0, ROWS, size)]
    lines = []
    for step in range(LOOP["steps"]):
        loss, accuracy = loss_of(epoch[step % len(epoch)])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in trained]).item()
        optimizer.step()
        lines.append({"loss": loss.item(), "grad_norm": norm, "accuracy": accuracy})
    return lines
