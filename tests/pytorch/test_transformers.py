"""transformers' and PEFT's own methods on a sharded model: generating, saving and loading."""

import copy
import gc
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as distributed
from accelerate import init_empty_weights
from harness.tiny_models import VOCABULARY, tiny
from harness.torch_ranks import assert_close, assert_equal, gradients, mean_gradients, on_ranks
from harness.trainers import as_under_torchrun, llama, lora_config, weights
from safetensors.torch import load_file
from shardline import InputError, StateError
from shardline.torch import barrier, full_state_dict, gathered, shard
from torch.distributed import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM


def rows_of(rank):
    return torch.randint(3, VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(rank))


def backward(model, rank):
    model(input_ids=rows_of(rank), labels=rows_of(rank)).loss.backward()


def assert_same_gradients(model, twin):
    backward(model, distributed.get_rank())
    assert_close(gradients(model), mean_gradients(twin, backward))


def generate():
    rank = distributed.get_rank()
    sharp = {"initializer_range": 0.5}  # so that replies are not one token over and over
    for twin in (
        llama(**sharp),
        peft.get_peft_model(llama(**sharp), lora_config(init_lora_weights=False)),
        tiny("bart", AutoModelForSeq2SeqLM, init_std=0.5, encoder_layers=2, decoder_layers=2),
    ):
        twin.eval()
        for keywords in ({}, {"reshard_after_forward": False}):
            model = shard(copy.deepcopy(twin), **keywords)
            for search in ({}, {"num_beams": 3}, {"do_sample": True}):
                replies = []
                for each in (model, twin):
                    torch.manual_seed(rank)
                    search |= {"input_ids": rows_of(rank), "max_new_tokens": 3 + 3 * rank}
                    replies.append(each.generate(**search))
                assert_equal(*replies)
                assert len(replies[0][:, -3:].unique()) > 2
            if rank == 1:  # alone
                assert_equal(
                    *(each.generate(**search | {"do_sample": False}) for each in (model, twin))
                )
            barrier(model)
            assert_same_gradients(model, twin)


def test_replies_are_the_unsharded_models_whatever_their_lengths():
    on_ranks(2, generate)


def tune_adapters(folder):
    as_under_torchrun()
    rows = rows_of(distributed.get_rank())
    for index, (dtype, fields) in enumerate(
        [
            (torch.bfloat16, {}),
            (torch.float32, {"use_dora": True, "modules_to_save": ["norm"]}),
            (torch.float32, {"trainable_token_indices": [4, 5, 6]}),
        ]
    ):
        twin = peft.get_peft_model(
            llama().to(dtype), lora_config(init_lora_weights=False, **fields)
        )
        model = shard(copy.deepcopy(twin))
        assert {each.dtype for each in model.parameters()} == {dtype, torch.float32}
        for _ in range(2):
            with torch.no_grad(), model.disable_adapter(), twin.disable_adapter():
                base = model(rows).logits
                assert_equal(base, twin(rows).logits)
            assert not torch.equal(base, model(rows).logits)
            model.zero_grad()
            assert_same_gradients(model, twin)

        model.save_pretrained(folder / f"{index}")
        twin.save_pretrained(folder / f"twin-{index}-{distributed.get_rank()}")
        places = f"{index}", f"twin-{index}-{distributed.get_rank()}"
        assert_equal(*(load_file(folder / each / "adapter_model.safetensors") for each in places))

    twin = peft.get_peft_model(llama(), lora_config(init_lora_weights=False))
    merged = shard(copy.deepcopy(twin)).merge_and_unload()
    gc.collect()
    twin = twin.merge_and_unload()
    assert_close(weights(merged), weights(twin))
    torch.testing.assert_close(merged(rows).logits, twin(rows).logits)
    with pytest.raises(InputError, match="q_proj got its adapter after shard"):
        shard(peft.get_peft_model(shard(llama()), lora_config()))


def test_adapters_train_switch_off_save_and_merge_as_unsharded(tmp_path):
    on_ranks(2, tune_adapters, tmp_path)


def save(folder):
    rank, twin = distributed.get_rank(), llama()
    model = shard(llama())
    model.save_pretrained(folder / "plain", max_shard_size="20KB")
    model.save_pretrained(folder / "shards", state_dict=model.state_dict())
    state = full_state_dict(model, rank0_only=True)
    if rank == 0:
        model.save_pretrained(folder / "given", state_dict=state)
    with gathered(model):
        if rank == 0:
            model.save_pretrained(folder / "gathered")
    barrier(model)
    for name in ("plain", "shards", "given", "gathered"):
        assert_equal(weights(AutoModelForCausalLM.from_pretrained(folder / name)), weights(twin))

    with pytest.raises(StateError, match="different calls" if rank else "all ranks must call"):
        barrier(model) if rank else model.save_pretrained(folder / "alone")
    assert not (folder / "alone").exists()


def test_save_pretrained_writes_whole_weights(tmp_path):
    on_ranks(3, save, tmp_path)


def empty_model(folder):
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model.tie_weights()
    return shard(model)


def load(folder):
    twin = AutoModelForCausalLM.from_pretrained(folder)
    model = empty_model(folder)
    first, *others = sorted(Path(folder).glob("*.safetensors"))
    model.load_state_dict(load_file(first), strict=False)
    with pytest.raises(StateError, match="still on the meta device"):
        backward(model, 0)
    for file in others:
        model.load_state_dict(load_file(file), strict=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_gradients(model, twin)

    model = shard(llama(seed=1))
    state = dict(model.named_parameters())  # a tied weight is stored once
    checkpoint.load(state, storage_reader=checkpoint.HuggingFaceStorageReader(str(folder)))
    assert_same_gradients(model, twin)

    # from_pretrained maps the files if it need not convert them.
    model = shard(AutoModelForCausalLM.from_pretrained(folder / "bf16")).float()
    assert_same_gradients(model, AutoModelForCausalLM.from_pretrained(folder / "bf16").float())


def test_a_model_is_loaded_shard_by_shard(tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="20KB")
    llama().bfloat16().save_pretrained(tmp_path / "bf16")
    on_ranks(2, load, tmp_path)


def read_dtype():
    model, seen = shard(llama(), precision="bf16"), []
    model.model.layers[1].register_forward_hook(lambda *_: seen.append(model.dtype))
    backward(model, 0)
    assert seen == [torch.bfloat16] and model.dtype == torch.float32


def test_inside_a_pass_a_models_dtype_is_the_one_that_it_computes_in():
    on_ranks(2, read_dtype)
