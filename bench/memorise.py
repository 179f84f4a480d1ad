"""Tunes distilgpt2 on two dozen prompts and completions, and checks that `generate` and
transformers both give each completion, with the same tokens, and stop there.

    python bench/memorise.py [path/to/shardline]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

# Made-up pairs, which the model cannot know beforehand.
ANIMALS = ["cat", "dog", "horse", "fish", "bear", "fox", "wolf", "duck"]
NAMES = ["Pixel", "Waffle", "Major Tom", "Bubbles", "Captain", "Ginger Snap", "Echo", "Pepper"]
FOODS = ["rice", "cold pizza", "mint", "beans", "toast and jam", "corn", "soup", "green apples"]
HOMES = ["a boat", "the attic", "Peru", "a red barn", "the library", "Oslo", "a tent", "the mill"]
ANSWERS = {
    f"The {animal}'s {fact}:": f" {answer}"
    for fact, answers in [("name", NAMES), ("food", FOODS), ("home", HOMES)]
    for animal, answer in zip(ANIMALS, answers, strict=True)
}
TRAINING = "--model distilgpt2 --batch-size 24 --steps 30 --lr 4e-4 --dropout 0 --save-every 0"


def count_right(shardline: Path, folder: Path) -> int:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    right = 0
    for prompt, answer in ANSWERS.items():
        command = [str(shardline), "generate", f"--model={folder}", "--prompt", prompt, "--json"]
        found = json.loads(subprocess.check_output(command))
        inputs = tokenizer(prompt, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=64, do_sample=False)[0].tolist()
        agrees = found["prompt_ids"] + found["ids"] == expected
        right += agrees and (found["text"], found["stop"]) == (answer, "end_token")
        print(f"{prompt}{found['text']}  [{found['stop']}; transformers agrees: {agrees}]")
    return right


def main() -> bool:
    transformers.logging.set_verbosity_error()
    built = Path(__file__).parents[1] / "build/shardline"
    shardline = Path(sys.argv[1]) if sys.argv[1:] else built
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "rows.jsonl"), Path(scratch, "run")
        rows = [json.dumps({"prompt": key, "completion": value}) for key, value in ANSWERS.items()]
        data.write_text("\n".join(rows))
        subprocess.check_call([shardline, "train", "--data", data, "--out", out, *TRAINING.split()])
        right = count_right(shardline, out / "model")
    print(f"{right} of {len(ANSWERS)} are right, in {time.monotonic() - start:.0f} s")
    return right != len(ANSWERS)


if __name__ == "__main__":
    sys.exit(main())
