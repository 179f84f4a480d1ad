"""Real models from the Hub give transformers' loss on real text, before and after training."""

from pathlib import Path

import pytest
import transformers
from harness import programs, reference

LENGTH = 128


def download(name):
    """Puts the model in the Hub cache, where Shardline finds it too."""
    try:
        transformers.AutoModelForCausalLM.from_pretrained(name)
        return transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the Hub does not serve {name}: {error}")


# At the usual learning rate, Pythia's first step overshoots in PyTorch too.
@pytest.mark.parametrize(
    ("name", "lr"),
    [
        ("openai-community/gpt2", 5e-5),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 5e-5),
        ("EleutherAI/pythia-160m", 2e-6),
    ],
)
def test_loss_on_real_text_matches_transformers_and_the_export_loads(train, tmp_path, name, lr):
    tokenizer = download(name)
    text = Path("/usr/share/common-licenses/GPL-3").read_text()[:900]
    data = tmp_path / "licence.txt"
    data.write_text(text)
    tokens = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    options = {"data": data, "seq_len": LENGTH}

    before, count = reference.evaluate(name, tokens, LENGTH)
    result = programs.evaluate(model=name, **options)
    assert result["tokens"] == count
    assert result["loss"] == pytest.approx(before, abs=1e-4)

    options |= {"eval_data": data, "steps": 1, "dropout": 0, "ranks": 2, "save_every": 0}
    run = train(model=name, **options, lr=lr, export_precision="fp32")
    after, _ = reference.evaluate(run.model, tokens, LENGTH)
    assert run.column("loss") == pytest.approx([before], abs=1e-4)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(after, abs=1e-4)
    assert after < before - 0.01
    assert transformers.AutoTokenizer.from_pretrained(run.model)(text).input_ids == tokens[:-1]
