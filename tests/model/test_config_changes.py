"""--set gives what a config file with those values gives, or is refused."""

import json

import pytest
import shardline
from harness import programs
from harness.families import FULL, LINEAR, SLIDING, rope, rope_by_type
from harness.files import write_json
from harness.runs import CONFIG, IDS, NARROW_LLAMA, outcome, tiny_job

LLAMA3 = {"rope_type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3 |= {"original_max_position_embeddings": 4}
QWEN = NARROW_LLAMA | {"model_type": "qwen2", "num_key_value_heads": 2}
GEMMA3 = QWEN | {"model_type": "gemma3_text", "head_dim": 8, "sliding_window": 3}
GEMMA3 |= {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
MINISTRAL3 = QWEN | {"model_type": "ministral3", "head_dim": 8}
USUAL_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "llama_4_scaling_beta": 0.1}
USUAL_YARN |= {"mscale": 1, "mscale_all_dim": 1}
NEOX = NARROW_LLAMA | {"model_type": "gpt_neox"}


@pytest.mark.parametrize(
    ("config", "changes", "changed"),
    [
        (CONFIG, ["n_layer=1", "n_layer=3", "n_embd=16"], {"n_layer": 3, "n_embd": 16}),
        (CONFIG, ["hidden_size=16"], {"n_embd": 16}),
        (CONFIG, ["activation_function=relu"], {"activation_function": "relu"}),
        (CONFIG, ["tie_word_embeddings=False"], {"tie_word_embeddings": False}),
        (
            NARROW_LLAMA | {"rope_parameters": {"rope_theta": 50, "rope_type": "default"}},
            ["rope_theta=5"],
            {"rope_parameters": {"rope_theta": 5, "rope_type": "default"}},
        ),
        (
            NARROW_LLAMA | {"rope_parameters": LLAMA3},
            ["rope_parameters.factor=16"],
            {"rope_parameters": LLAMA3 | {"factor": 16}},
        ),
        (NARROW_LLAMA, [f"rope_scaling={json.dumps(LLAMA3)}"], {"rope_scaling": LLAMA3}),
        (NARROW_LLAMA | {"rope_scaling": LLAMA3}, ["rope_scaling=null"], {"rope_scaling": None}),
        (
            QWEN | {"layer_types": ["full_attention"] * 2},
            ["num_hidden_layers=3"],
            {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3},
        ),
        (
            GEMMA3,
            ["num_hidden_layers=5"],
            {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL] * 2 + [SLIDING]},
        ),
        (
            GEMMA3 | rope_by_type(LINEAR, {"rope_theta": 50}),
            ["rope_local_base_freq=5"],
            rope_by_type(LINEAR, {"rope_theta": 5}),
        ),
        (
            MINISTRAL3,
            ["rope_parameters.original_max_position_embeddings=2"],
            rope(**USUAL_YARN, original_max_position_embeddings=2),
        ),
        (
            NEOX | rope(rope_theta=50, partial_rotary_factor=0.5),
            ["rotary_emb_base=5"],
            rope(rope_theta=5, partial_rotary_factor=0.5),
        ),
    ],
)
def test_a_change_trains_and_exports_as_a_changed_file_does(
    tmp_path, train, config, changes, changed
):
    job = tiny_job(tmp_path) | {"steps": 4, "lr": 0.01}
    plain = train(**job | {"model": write_json(tmp_path / "plain.json", config)})
    edited = train(**job | {"model": write_json(tmp_path / "edited.json", config | changed)})
    job |= {"model": tmp_path / "plain.json", "set": changes, "out": tmp_path / "set"}
    programs.shardline("train", **job, stop_after=2)
    programs.shardline("train", **job, resume="auto", stop_after=3)
    programs.shardline("train", out=job["out"], resume="auto")
    (metrics, files), (wanted_metrics, wanted_files) = outcome(job["out"]), outcome(edited.folder)
    assert metrics == wanted_metrics != outcome(plain.folder)[0]
    assert files["model.safetensors"] == wanted_files["model.safetensors"]
    exported, wanted = (
        programs.evaluate(model=run / "model", data=job["data"], seq_len=8)
        for run in (job["out"], edited.folder)
    )
    assert exported == wanted


@pytest.mark.parametrize(
    ("config", "change", "complaint"),
    [
        (CONFIG, "n_layers=3", "--set n_layers=3: a gpt2 model has no such field; did you mean n_"),
        (CONFIG, "rope_theta=5", "no such field"),
        (NARROW_LLAMA, "rope_scaling.factor=8", 'type "default" has no "factor"'),
        (NARROW_LLAMA | {"rope_scaling": LLAMA3}, "rope_scaling.facter=8", 'has no "facter"'),
        (CONFIG, "n_layer", "write FIELD=VALUE"),
        (CONFIG, "n_layer=", "write FIELD=VALUE"),
        (CONFIG, "=3", "write FIELD=VALUE"),
        (CONFIG, "n_layer.deep=3", '"n_layer" is no object'),
        (CONFIG, "n_layer=many", "n_layer"),
        (CONFIG, "n_embd=30", "must be a multiple"),
        (CONFIG | {"num_hidden_layers": 2}, "n_layer=3", "overrules it"),
        (NARROW_LLAMA, 'rope_scaling={"factor":', "--set rope_scaling="),
        (NARROW_LLAMA | {"rope_scaling": LLAMA3}, "rope_parameters.factor=2", "overrules it"),
        (GEMMA3 | rope_by_type({}, LINEAR), "rope_theta=5", 'is in "rope_parameters"'),
        (GEMMA3, "rope_parameters.full_attention.factor=2", 'has no "factor"'),
        (MINISTRAL3, "rope_theta=5", 'is in "rope_parameters"'),
        (GEMMA3, "sliding_window_pattern=1", "has no effect"),
        (GEMMA3, "hidden_act=relu", "has no effect"),
        (NEOX | {"rope_theta": 10000}, "rope_theta=5", "overrules it"),
    ],
)
def test_a_change_that_would_not_take_is_refused(tmp_path, config, change, complaint):
    model = write_json(tmp_path / "config.json", config)
    assert complaint in programs.shardline("plan", model=model, set=change, status=2).stderr


def test_a_built_in_shape_can_be_changed():
    width, layers = 64, 2
    block = 12 * width * width + 13 * width
    plan = programs.plan(model="gpt2", set=[f"n_embd={width}", f"n_layer={layers}", "n_head=2"])
    assert plan["parameters"] == (50257 + 1024 + 2) * width + layers * block


def test_weights_of_another_shape_are_refused(tmp_path, train):
    job = tiny_job(tmp_path) | {"steps": 1}
    job |= {"model": train(**job).model, "set": "n_embd=16", "out": tmp_path / "other"}
    assert "without --from-scratch" in programs.shardline("train", **job, status=2).stderr
    programs.shardline("train", **job, from_scratch=True)


def test_the_library_takes_changes_as_a_list_or_a_dict(tmp_path, built_library):
    model = write_json(tmp_path / "config.json", CONFIG)
    changes = {"n_layer": 1, "tie_word_embeddings": False}
    wanted = programs.plan(model=write_json(tmp_path / "changed.json", CONFIG | changes))
    for given in (changes, ["n_layer=1", "tie_word_embeddings=false"]):
        assert shardline.plan(model, set=given)["parameters"] == wanted["parameters"]
    with shardline.Trainer(model, set=changes, seq_len=8, batch_size=2) as trainer:
        trainer.step(IDS, lr=1e-3)
        trainer.save(tmp_path / "saved")
        trainer.resume(tmp_path / "saved")
    with (
        shardline.Trainer(model, seq_len=8) as other,
        pytest.raises(shardline.InputError, match="another model"),
    ):
        other.resume(tmp_path / "saved")


def test_a_token_id_that_the_tokenizer_overrules_is_refused(tmp_path):
    job = tiny_job(tmp_path) | {"set": "eos_token_id=5"}
    assert "--end-token" in programs.shardline("plan", **job, status=2).stderr


def test_changes_on_the_command_line_add_to_those_of_a_config_file(tmp_path):
    options = {"model": "gpt2", "set": ["n_layer=2", "n_embd=24"]}
    both = programs.plan(config=write_json(tmp_path / "run.json", options), set="n_layer=1")
    wanted = programs.plan(model="gpt2", set=["n_layer=1", "n_embd=24"])
    assert both["parameters"] == wanted["parameters"]
