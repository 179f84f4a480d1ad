"""The two scripts of docs/failures.md give unsharded PyTorch's gradients, at every step."""

import importlib.util
import re
from functools import partial

import pytest
import torch
import torch.distributed as distributed
import torch.distributed.fsdp as fsdp1
from harness.programs import ROOT
from harness.python_jobs import under_torchrun
from harness.torch_ranks import assert_close, on_ranks
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

CPU = torch.device("cpu")
SMALL = "--layers=3 --width=32 --heads=2 --vocabulary=53 --rows=2 --length=9 --steps=3"
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def path_of(name):
    return ROOT / f"examples/pytorch/{name}.py"


def load(name):
    spec = importlib.util.spec_from_file_location(name, path_of(name))
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def tolerance(precision):
    """Each rank's gradient has the reference's bits, so only the reduction differs.

    In 16 bits it rounds about once for each rank and once to divide, by half of eps at most.
    """
    half_eps = torch.finfo(DTYPES[precision]).eps / 2
    return 2e-6 if precision == "fp32" else (distributed.get_world_size() + 1) * half_eps


def record(script, options):
    """Runs the script. Each step's inputs, random state, and shards of weights and gradients."""
    steps = []

    def before_forward(module, inputs):
        if type(module) is script.LanguageModel:
            steps.append({"inputs": inputs, "random": torch.get_rng_state()})

    def before_step(optimizer, *_):
        parameters = optimizer.param_groups[0]["params"]
        steps[-1]["weights"] = [each.detach().to_local().clone() for each in parameters]
        steps[-1]["gradients"] = [each.grad.to_local().clone() for each in parameters]

    with (
        torch.nn.modules.module.register_module_forward_pre_hook(before_forward),
        register_optimizer_step_pre_hook(before_step),
    ):
        script.train(options, CPU)
    assert len(steps) == options.steps
    assert not any(map(torch.equal, steps[0]["weights"], steps[-1]["weights"]))
    return steps


def check(script, options, steps, loss_of):
    """Against the script's model with no wrapper and no checkpoint, and a mean in fp64."""
    model = script.LanguageModel(options).to(DTYPES[options.precision])
    parameters = dict(model.named_parameters())

    def joined(by_rank):
        """Shards are runs of rows, unless every rank has all."""
        pieces = zip(parameters.items(), *by_rank, strict=True)
        return {
            name: shards[distributed.get_rank()]
            if shards[0].shape == like.shape
            else torch.cat(shards)
            for (name, like), *shards in pieces
        }

    everyones = [None] * distributed.get_world_size()
    distributed.all_gather_object(everyones, steps)
    for step, on_each in zip(steps, zip(*everyones, strict=True), strict=True):
        for name, weight in joined(each["weights"] for each in on_each).items():
            parameters[name].detach().copy_(weight)
        model.zero_grad()
        torch.set_rng_state(step["random"])
        loss_of(model, *step["inputs"]).backward()
        mean = torch.cat([each.grad.flatten() for each in parameters.values()]).double()
        distributed.all_reduce(mean)
        means = (mean / len(everyones)).split([each.numel() for each in parameters.values()])
        expected = {n: m.view_as(p) for (n, p), m in zip(parameters.items(), means, strict=True)}
        found = joined(each["gradients"] for each in on_each)
        assert_close(found, expected, tolerance(options.precision))


def check_freed_weights():
    script = load("freed_weights")

    def loss_of(model, input_ids, mask, mixed):
        assert model.training and model.model.transformer.drop.p == 0.1
        with torch.autocast("cpu", torch.float16, enabled=mixed):
            return script.NextTokenLoss()(model(input_ids, mask), input_ids)

    for precision in ("fp16", "fp32"):
        for stage in range(4):
            options = script.parse([*SMALL.split(), f"--precision={precision}", f"--stage={stage}"])
            steps = record(script, options)
            check(script, options, steps, partial(loss_of, mixed=precision == "fp16"))


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_first_gives_unsharded_gradients_at_every_stage(ranks):
    on_ranks(ranks, check_freed_weights)


def run_with_fsdp1():
    def wrap(model, mixed_precision, reshard_after_forward, disable_reshard_on_root):
        """FSDP1's words for FairScale's."""
        assert mixed_precision and not reshard_after_forward
        return fsdp1.FullyShardedDataParallel(
            model,
            sharding_strategy=fsdp1.ShardingStrategy.SHARD_GRAD_OP,
            mixed_precision=fsdp1.MixedPrecision(*[torch.float16] * 3),
            device_id=CPU,
        )

    script = load("freed_weights")
    script.FullyShardedDataParallel = wrap
    with pytest.raises(RuntimeError, match="data is not allocated yet|storage of size 0"):
        script.train(script.parse(SMALL.split()), CPU)

    script.LanguageModel.checkpoint_blocks = lambda _: None  # the control
    script.train(script.parse(SMALL.split()), CPU)


def test_the_first_still_fails_with_fsdp1():
    on_ranks(2, run_with_fsdp1)


def unfused(norm, hidden, residual):
    total = hidden if residual is None else hidden + residual
    return functional.rms_norm(total, norm.weight.shape, norm.weight, 1e-5), total


def check_unowned_tensor(folder):
    for precision in ("bf16", "fp32"):
        for offload in ([], ["--offload"]):
            script = load("unowned_tensor")
            flags = [*SMALL.split(), f"--precision={precision}", *offload]
            unbroken = record(script, script.parse([*flags, "--steps=4"]))
            state = folder / f"{precision}{len(offload)}.pt"
            options = script.parse([*flags, "--steps=2", f"--state={state}"])
            steps = record(script, options) + record(script, options)
            assert all(map(torch.equal, steps[-1]["weights"], unbroken[-1]["weights"]))

            if precision == "fp32":  # this also checks the fused op's own backward pass
                script.Norm.forward = unfused
            loss = script.next_token_loss
            check(script, options, steps, lambda model, ids, loss=loss: loss(model(ids), ids))


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_second_gives_unsharded_gradients_and_resumes(ranks, tmp_path):
    on_ranks(ranks, check_unowned_tensor, tmp_path)


def test_the_second_scripts_first_norm_saves_a_view_of_its_input():
    hidden = torch.randn(2, 3, 8, requires_grad=True)
    normal, _ = load("unowned_tensor").Norm(8)(hidden, None)
    assert normal.grad_fn.saved_tensors[0].data_ptr() == hidden.data_ptr()


@pytest.mark.parametrize("name", ["freed_weights", "unowned_tensor"])
def test_a_script_names_shardline_once_and_runs_under_torchrun(name):
    assert len(re.findall("(?i)shardline", path_of(name).read_text())) == 1
    done = under_torchrun(2, path_of(name), *SMALL.split())
    assert re.findall(r"step (\d): loss \d\.\d+", done.stdout) == ["1", "2", "3"]
