"""What is right: one unsharded PyTorch process that trains a transformers model.

It takes the command's options, with the same defaults, and reads rows as `--shuffle off` does.
"""

import contextlib
import functools
import re
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from harness.dropout import shardline_masks
from harness.models import load_model

NO_TARGET = -100
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DROPOUT_FIELDS = {
    "gpt2": ("embd_pdrop", "attn_pdrop", "resid_pdrop"),
    "gpt_neox": ("attention_dropout", "hidden_dropout"),
    "phi3": ("attention_dropout", "resid_pdrop"),
}


@dataclass
class Training:
    """Weights before and after a run, and its metrics by field."""

    activation_type: torch.dtype
    start: dict
    weights: dict = field(default_factory=dict)
    loss: list = field(default_factory=list)
    grad_norm: list = field(default_factory=list)
    lr: list = field(default_factory=list)
    tokens: list = field(default_factory=list)


def cut_rows(tokens, length):
    """Rows of `length` inputs and one more token, the last input's target."""
    stream = torch.as_tensor(np.asarray(tokens, np.int64))
    return [stream[start : start + length + 1] for start in range(0, len(stream) - 1, length)]


def mean_loss(model, rows, z_loss=0.0):
    """The loss and the number of targets. Attention is causal, so padding at the end is unseen."""
    inputs = pad_sequence([row[:-1] for row in rows], batch_first=True)
    targets = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=NO_TARGET)
    logits = model(inputs, use_cache=False).logits
    losses = cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    if z_loss:
        log_sums = logits.flatten(0, 1).float().logsumexp(-1)
        losses = losses + z_loss * log_sums.square() * (targets.flatten() != NO_TARGET)
    count = int((targets != NO_TARGET).sum())
    return losses.double().sum() / count, count


@torch.no_grad()
def evaluate(model, tokens, length):
    """Row by row, since longrope would give a short row the frequencies of the long ones."""
    network = load_model(model).eval()
    losses = [mean_loss(network, [row]) for row in cut_rows(tokens, length)]
    total = sum(count for _, count in losses)
    return sum(loss.item() * count for loss, count in losses) / total, total


def load_for_training(folder, dropout):
    family = transformers.AutoConfig.from_pretrained(folder).model_type
    fields = DROPOUT_FIELDS.get(family, ("attention_dropout",))
    rates = {} if dropout is None else dict.fromkeys(fields, dropout)
    return load_model(folder, attn_implementation="eager", **rates).train()


def trained_parameters(model):
    """By their names in the files, which for an adapter leave out its own name."""
    named = model.named_parameters()
    return {name.replace(".default", ""): each for name, each in named if each.requires_grad}


def is_muons(name, parameter):
    return parameter.ndim == 2 and bool(re.search(r"\.(h|layers)\.\d+\.", name))


def decay_groups(model, weight_decay, muon=False):
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    return [
        {"params": [parameter], "weight_decay": weight_decay if name in decayed else 0.0}
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and not (muon and is_muons(name, parameter))
    ]


def make_muon(matrices, lr, weight_decay, **keywords):
    return torch.optim.Muon(matrices, lr, weight_decay, adjust_lr_fn="match_rms_adamw", **keywords)


def newton_schulz_in_fp64(gradient, coefficients, steps, epsilon):
    a, b, c = coefficients
    x = gradient.double()
    x = x / x.norm().clamp(min=epsilon)
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.float()


def muon_iteration(exact):
    """Within this context torch.optim.Muon iterates in fp64, or else in its own bf16."""
    name = "torch.optim._muon._zeropower_via_newtonschulz"
    return mock.patch(name, newton_schulz_in_fp64) if exact else contextlib.nullcontext()


def make_optimizers(model, name, lr, weight_decay, **of_adamw):
    groups = decay_groups(model, weight_decay, name == "muon")
    if name == "sgd":
        return [torch.optim.SGD(groups, lr)]
    optimizers = [torch.optim.AdamW(groups, lr, **of_adamw)] if groups else []
    if name == "muon":
        trained = trained_parameters(model).items()
        matrices = [parameter for each, parameter in trained if is_muons(each, parameter)]
        optimizers.append(make_muon(matrices, lr, weight_decay))
    return optimizers


def make_schedule(optimizer, name, warmup_steps, steps, min_lr_ratio):
    if name == "constant":
        return transformers.get_constant_schedule_with_warmup(optimizer, warmup_steps)
    if name == "cosine":
        return transformers.optimization.get_cosine_with_min_lr_schedule_with_warmup(
            optimizer, warmup_steps, steps, min_lr_rate=min_lr_ratio
        )
    return transformers.get_polynomial_decay_schedule_with_warmup(
        optimizer, warmup_steps, steps, lr_end=optimizer.defaults["lr"] * min_lr_ratio, power=1.0
    )


def copy_weights(model):
    return {name: each.detach().clone() for name, each in trained_parameters(model).items()}


@functools.cache
def train(
    *,
    model,
    data,
    seq_len,
    batch_size=8,
    steps=None,
    epochs=1,
    seed=0,
    optimizer="adamw",
    lr=5e-5,
    beta1=0.9,
    beta2=0.999,
    adam_eps=1e-8,
    weight_decay=0.0,
    schedule="linear",
    warmup_steps=0,
    min_lr_ratio=0.0,
    clip=1.0,
    z_loss=0.0,
    dropout=None,
    precision="fp32",
    loss_scale=1.0,
    adapter=None,
    exact_iteration=False,
):
    """A 16-bit `precision` means autocast. The loss scale is fixed, and must not overflow."""
    network = load_for_training(model, dropout)
    if adapter:
        import peft

        network = peft.PeftModel.from_pretrained(network, adapter, is_trainable=True)
    rows = cut_rows(np.load(data), seq_len)
    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    steps = steps or epochs * len(batches)

    updaters = make_optimizers(
        network, optimizer, lr, weight_decay, betas=(beta1, beta2), eps=adam_eps
    )
    schedulers = [
        make_schedule(each, schedule, warmup_steps, steps, min_lr_ratio) for each in updaters
    ]

    training = Training(TYPES[precision], start=copy_weights(network))
    for step in range(1, steps + 1):
        with (
            shardline_masks(network.config, seed, step),
            torch.autocast("cpu", TYPES[precision], enabled=precision != "fp32"),
        ):
            loss, count = mean_loss(network, batches[(step - 1) % len(batches)], z_loss)
        (loss * loss_scale).backward()
        for parameter in trained_parameters(network).values():
            parameter.grad /= loss_scale
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), clip or float("inf"))
        training.loss.append(loss.item())
        training.grad_norm.append(norm.item())
        training.lr.append(schedulers[0].get_last_lr()[0])
        training.tokens.append(count)
        for updater, scheduler in zip(updaters, schedulers, strict=True):
            with muon_iteration(exact_iteration):
                updater.step()
            updater.zero_grad()
            scheduler.step()
    training.weights = copy_weights(network)
    return training
