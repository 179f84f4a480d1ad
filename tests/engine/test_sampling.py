"""Drawn tokens follow what transformers' logits processors make of the logits."""

import io

import numpy as np
import pytest
import torch
import transformers
from harness import programs


def draw(folder, logits, draws, earlier=(), penalty=1, temperature=1, top_k=0, top_p=1, min_p=0):
    logits.numpy().tofile(folder / "logits")
    settings = (penalty, temperature, top_k, top_p, min_p)
    printed = programs.tool("draw_tokens", folder / "logits", draws, *settings, *earlier).stdout
    table = torch.from_numpy(np.loadtxt(io.StringIO(printed), ndmin=2))
    return table[:, 0].long(), table[:, 1]


def processed(logits, earlier, penalty=1, temperature=1, top_k=0, top_p=1, min_p=0):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(float(penalty)),
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    scores = transformers.LogitsProcessorList(steps)(torch.tensor([earlier]), logits.double()[None])
    return scores[0].softmax(-1)


def random_logits(count, spread, shift=0.0):
    return torch.randn(count, generator=torch.Generator().manual_seed(count)) * spread + shift


@pytest.mark.parametrize("shift", [0, -2.5, 300])  # the likeliest may lie on both sides of 0
@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 1},
        {"top_k": 40, "temperature": 1e30},
        {"top_p": 0},
        {"top_p": 0.3},
        {"top_p": 0.8, "temperature": 0.4},
        {"min_p": 0.2},
        {"top_k": 5000, "min_p": 0.05, "temperature": 0.6},
        {"penalty": 1.3, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.1},
        {"penalty": 0.9, "top_k": 20, "top_p": 0.95, "temperature": 40},
    ],
    ids=str,
)
def test_the_same_tokens_are_left_with_the_same_odds(tmp_path, settings, shift):
    logits, draws = random_logits(503, 1, shift), 6000
    earlier = [*logits.topk(6).indices[::2].tolist() * 2, 0, 502]
    tokens, _ = draw(tmp_path, logits, draws, earlier, **settings)
    expected = processed(logits, earlier, **settings) * draws
    seen, kept = torch.bincount(tokens, minlength=len(logits)), expected > 0
    assert expected[kept].min() > 12  # so a token that is kept is sure to be seen
    assert torch.equal(seen > 0, kept)
    freedom = kept.sum().item() - 1
    chi_square = ((seen - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_square <= freedom + 4 * (2 * freedom) ** 0.5 + 1e-9


def test_tokens_that_tie_with_the_last_of_the_top_k_stay(tmp_path):
    logits = torch.tensor([-1, 0.0, 1, -0.0, -3, 0])
    assert set(draw(tmp_path, logits, 300, top_k=2)[0].tolist()) == {1, 2, 3, 5}
    assert (processed(logits, [0], top_k=2) > 0).sum() == 4


@pytest.mark.parametrize("settings", [{"temperature": 0, "penalty": 9}, {"temperature": 5}])
def test_log_probabilities_are_the_plain_softmaxs_in_a_large_vocabulary(tmp_path, settings):
    logits = random_logits(256_001, 3)
    best = logits.topk(2).indices.tolist()
    tokens, found = draw(tmp_path, logits, 20, best[:1], **settings)
    assert (found - logits.double().log_softmax(-1)[tokens]).abs().max() < 2e-6  # fp32, below 32
    assert (set(tokens.tolist()) == {best[1]}) == (settings["temperature"] == 0)
