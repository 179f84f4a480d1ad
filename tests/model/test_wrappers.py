"""A multimodal model trains its text side, and all else goes through checkpoints and exports."""

import json
import shutil

import numpy as np
import peft
import pytest
import shardline
import torch
import transformers
from harness import adapters, faults, models, programs, reference, runs
from harness.examples import write_rows
from harness.families import GEMMA4_SHARING, TYPES
from harness.files import contents, edit_json, read_json, write_json
from harness.hub import MockHub
from safetensors.torch import save_file

WRAPPERS = ["gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe"]
PROCESSOR = {"image_processor_type": "SomeImageProcessor"}


@pytest.fixture
def case(sgd_case, tmp_path):
    """Options whose model is a copy, in bf16."""

    def make(kind):
        options = sgd_case(kind, **TYPES[kind][1], dtype=torch.bfloat16) | {"steps": 2}
        model = shutil.copytree(options["model"], tmp_path / "model")
        write_json(model / "preprocessor_config.json", PROCESSOR)
        return options | {"model": model}

    return make


def others(folder, keep=lambda name: not models.is_of_text(name)):
    return {
        name: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist())
        for name, tensor in models.read_weights(folder).items()
        if keep(name)
    }


def rewrite(model, change):
    save_file(change(models.read_weights(model)), model / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_other_tensors_keep_their_bytes_in_any_export(case, train, tmp_path, kind):
    options = case(kind)
    wanted, config = others(options["model"]), read_json(options["model"] / "config.json")
    run = train(**options, ranks=2, lora_rank=2, export_precision="fp32")
    shutil.rmtree(options["model"])
    split = tmp_path / "split"
    programs.shardline(
        "export", checkpoint=runs.checkpoint(run.folder, 2), out=split, max_file_size="20KB"
    )
    assert len(list(split.glob("*.safetensors"))) > 3
    for folder in (run.model, split):
        assert others(folder) == wanted != {}
        assert read_json(folder / "preprocessor_config.json") == PROCESSOR
        exported = read_json(folder / "config.json")
        assert exported.keys() - {"torch_dtype"} == config.keys()
        for field in ("model_type", "architectures", "vision_config"):
            assert exported[field] == config[field]
        models.load_model(folder)
    assert [file.name for file in (run.folder / "adapter").glob("*.safetensors")] == [
        "adapter_model.safetensors"
    ]


def test_integer_tensors_are_carried_and_a_stray_one_is_refused(case, train, tmp_path):
    options = case("gemma3")
    rewrite(options["model"], lambda all: all | {"vision_tower.position_ids": torch.arange(5)})
    assert others(train(**options).model) == others(options["model"])
    rewrite(options["model"], lambda all: all | {"language_model.model.extra": torch.ones(1)})
    said = programs.shardline("train", **options, out=tmp_path / "no", status=2).stderr
    assert "unknown tensor language_model.model.extra" in said


def test_files_may_have_the_modules_names(case):
    options = case("mistral3")
    asked = {name: options[name] for name in ("model", "data", "seq_len")}
    before = programs.evaluate(**asked)
    state = models.load_model(options["model"]).state_dict()
    rewrite(options["model"], lambda _: state)
    assert programs.evaluate(**asked) == before


def test_keys_that_a_sharing_layer_never_reads_are_carried(sgd_case, train, tmp_path):
    """Gemma 4's published files have them."""
    options = sgd_case("gemma4_text", **GEMMA4_SHARING) | {"steps": 1}
    model = shutil.copytree(options["model"], tmp_path / "model")
    unread = {
        f"model.layers.2.self_attn.{name}.weight": torch.randn(24, 32)
        for name in ("k_proj", "v_proj")
    }
    rewrite(model, lambda all: all | unread)
    run = train(**options | {"model": model})
    assert run.column("loss") == train(**options).column("loss")
    assert others(run.model, unread.__contains__) == others(model, unread.__contains__)
    models.load_model(run.model)


def test_the_wrappers_own_end_tokens_and_tying_count(case, train):
    options = case("gemma3")
    config = read_json(options["model"] / "config.json")
    text = config["text_config"] | {"eos_token_id": 1, "tie_word_embeddings": False}
    edit_json(options["model"] / "config.json", eos_token_id=[1, 106], text_config=text)
    (options["model"] / "generation_config.json").unlink()
    model = models.load_model(train(**options).model)
    assert model.generation_config.eos_token_id == [1, 106]
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_run_from_scratch_makes_the_text_model_alone(case, train, kind):
    options = case(kind) | {"from_scratch": True, "eval_rows": 2}
    run = train(**options, eval_data=options["data"], stop_after=1)
    programs.shardline("train", **options, eval_data=options["data"], out=run.folder, resume="auto")
    model = models.load_model(run.model)
    assert type(model).__name__.endswith("ForCausalLM")
    rows = reference.cut_rows(np.load(options["data"]), 19)[:2]
    loss = reference.mean_loss(model, rows)[0].item()
    assert run.metrics[-1]["eval_loss"] == pytest.approx(loss, abs=1e-5)


def test_set_changes_the_text_side(case, train):
    options = case("gemma3")
    run = train(**options, set=["rope_theta=77", "sliding_window=3"])
    text = transformers.AutoConfig.from_pretrained(run.model).text_config
    assert (text.sliding_window, text.rope_parameters["full_attention"]["rope_theta"]) == (3, 77)
    assert text.rope_parameters["sliding_attention"]["rope_theta"] == 20
    said = programs.shardline("plan", model=run.model, set="text_config.sliding_window=2", status=2)
    assert 'without "text_config."' in said.stderr


def test_a_hub_models_processor_is_fetched_for_the_export(case, tmp_path):
    options = case("mistral3")
    with MockHub(contents(options["model"])) as hub:
        environment = {"HF_ENDPOINT": hub.endpoint, "HF_HUB_CACHE": tmp_path / "hub"}
        run = programs.train(
            tmp_path / "run", **options | {"model": "some-owner/tiny"}, env=environment
        )
    assert read_json(run.model / "preprocessor_config.json") == PROCESSOR
    assert others(run.model) == others(options["model"])


def test_pefts_adapters_in_a_vision_tower_may_go_only_if_they_are_untrained(case, tmp_path):
    options = case("gemma3")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(models.load_model(options["model"]), lora)
    asked = {"model": options["model"], "adapter": tmp_path / "adapter", "data": options["data"]}
    model.save_pretrained(asked["adapter"])
    assert "more than text" in programs.shardline("eval", **asked, seq_len=19, status=2).stderr
    for name, parameter in model.named_parameters():
        if "vision_tower" in name and "lora_B" in name:
            parameter.data.zero_()
    model.save_pretrained(asked["adapter"])
    loss, _ = reference.mean_loss(model, reference.cut_rows(np.load(options["data"]), 19))
    assert programs.evaluate(**asked, seq_len=19)["loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize("has_head", [True, False])
@pytest.mark.parametrize("outer", [{}, {"tie_word_embeddings": True}])
def test_the_files_decide_a_tying_on_which_the_configs_differ(case, train, outer, has_head):
    options = case("mistral3") | {"steps": 1, "batch_size": 60}
    config = read_json(options["model"] / "config.json")
    assert not config.pop("tie_word_embeddings")
    write_json(options["model"] / "config.json", config | outer)
    rewrite(
        options["model"],
        lambda all: {name: all[name] for name in all if has_head or "lm_head" not in name},
    )
    loss, _ = reference.evaluate(options["model"], np.load(options["data"]), 19)
    run = train(**options)
    assert run.column("loss") == pytest.approx([loss], abs=1e-5)
    assert models.load_model(run.model).config.tie_word_embeddings != has_head


def test_freezing_the_vision_tower_is_no_mistake(case):
    assert programs.plan(model=case("gemma3")["model"], freeze="*vision_tower*", seq_len=8)


def test_every_exported_tensor_is_aligned(sgd_case, train):
    """Three layer scalars in bf16 would misplace the fp32 tensors after them."""
    options = sgd_case("gemma4", **GEMMA4_SHARING) | {"steps": 0, "export_precision": "bf16"}
    stored = (train(**options).model / "model.safetensors").read_bytes()
    header = json.loads(stored[8 : 8 + int.from_bytes(stored[:8], "little")])
    wide = [entry["data_offsets"][0] for entry in header.values() if entry.get("dtype") == "F32"]
    assert {offset % 4 for offset in wide} == {0}


def test_the_library_resumes_only_beside_the_same_vision_tower(case, built_library, tmp_path):
    model = case("gemma3")["model"]
    with shardline.Trainer(model, seq_len=8, batch_size=2) as trainer:
        trainer.step(runs.IDS, lr=1e-3)
        trainer.save(tmp_path / "saved")
        trainer.export(tmp_path / "exported")
    with shardline.Trainer(tmp_path / "exported", seq_len=8, batch_size=2) as trainer:
        trainer.resume(tmp_path / "saved")
    rewrite(model, lambda all: {name: all[name] + (not models.is_of_text(name)) for name in all})
    with (
        shardline.Trainer(model, seq_len=8, batch_size=2) as trainer,
        pytest.raises(shardline.InputError, match="vision tower"),
    ):
        trainer.resume(tmp_path / "saved")


def test_a_kill_during_a_save_leaves_no_copy_of_the_tower(case, tmp_path):
    options = case("gemma3") | {"steps": 1, "resume": "auto", "threads": 1}

    def command(out):
        return ["train", *programs.flags(options | {"out": out})]

    events = faults.operations(command(tmp_path / "whole"), tmp_path / "whole")
    last = max(
        at
        for at, event in enumerate(events, 1)
        if event.startswith("rename") and event.endswith("manifest.json")
    )
    out = tmp_path / "killed"
    faults.strike(command(out), out, last, "kill")
    assert list(out.glob("checkpoints/.*/carried.safetensors"))
    programs.run([programs.SHARDLINE, *command(out)])
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-1"]


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_a_text_model_that_transformers_took_from_a_wrapper_keeps_the_wrappers_names(
    case, train, tmp_path, kind
):
    options, alone = case(kind), tmp_path / "alone"
    transformers.AutoModelForCausalLM.from_pretrained(options["model"]).save_pretrained(alone)
    assert "model.language_model.norm.weight" in models.read_weights(alone)
    run = train(**options | {"model": alone})
    assert run.column("loss") == train(**options).column("loss")
    models.load_model(run.model)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_an_adapter_of_the_text_model_fits_its_wrapper(case, train, tmp_path, kind):
    options, adapter = case(kind), tmp_path / "adapter"
    text = transformers.AutoModelForCausalLM.from_pretrained(options["model"], dtype=torch.float32)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "in_proj_z"], init_lora_weights=False)
    model = peft.get_peft_model(text, lora)
    model.save_pretrained(adapter)
    rows = reference.cut_rows(np.load(options["data"]), 19)
    loss = pytest.approx(reference.mean_loss(model, rows)[0].item(), abs=1e-5)
    asked = {"model": options["model"], "data": options["data"], "seq_len": 19}
    assert programs.evaluate(**asked, adapter=adapter)["loss"] == loss
    again = train(**options | {"steps": 0}, adapter=adapter).folder / "adapter"
    whole = peft.PeftModel.from_pretrained(models.load_model(options["model"]), again)
    assert reference.mean_loss(whole, rows)[0].item() == loss


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_classifiers_adapter_loads_as_the_manual_says(shared, train, tmp_path, kind):
    rows = [{"text": "word" * (1 + label), "label": label} for label in (0, 1, 2)]
    base = shared(adapters.make_base, kind, **TYPES[kind][1])
    options = {"model": base, "data": write_rows(tmp_path / "rows.jsonl", rows)}
    run = train(**options, objective="classify", lora_rank=2, steps=1)
    fields = read_json(run.folder / "adapter/score_config.json")
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        run.folder / "adapter", **fields
    )
    merged = transformers.AutoModelForSequenceClassification.from_pretrained(run.model)
    ids = torch.tensor([[5, 6, 7], [8, 9, merged.config.get_text_config().pad_token_id]])
    torch.testing.assert_close(model(input_ids=ids).logits, merged(input_ids=ids).logits)
