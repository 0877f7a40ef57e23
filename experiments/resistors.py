"""Teach SmolVLM-256M the colour code of resistors, from pictures that this script draws.

Run from the checkout, with transformers installed: python -m experiments.resistors FOLDER
"""

import json
import random
import re
import sys
import time
from pathlib import Path

from PIL import Image, ImageDraw

MODEL, ONE_TILE = "HuggingFaceTB/SmolVLM-256M-Instruct", {"model.picture_side": 512}
QUESTION = "Which digit does this resistor's band stand for?"
BANDS = {
    "2": (215, 25, 25), "3": (250, 130, 15), "4": (250, 230, 30),
    "5": (25, 160, 50), "6": (30, 70, 220), "7": (150, 50, 200),
}  # fmt: skip
WORDS = dict(two="2", three="3", four="4", five="5", six="6", seven="7")
ANSWERS = {
    digit: f"{colour.title()}, so {digit}."
    for digit, colour in zip(BANDS, ("red", "orange", "yellow", "green", "blue", "purple"), strict=True)
}
"""The model can name colours already. It did not learn the bare digit in 96 steps."""
SIZES = dict(train=72, validation=6, test=36)


def resistor(digit: str, chance: random.Random) -> Image.Image:
    """Draw one, with its own size, shade, place and angle."""
    ground, half, radius = (chance.randint(190, 255),) * 3, chance.randint(60, 90), chance.randint(26, 40)
    picture = Image.new("RGB", (256, 256), ground)
    pen, band = ImageDraw.Draw(picture), chance.randint(128 - half + 15, 128 + half - 55)
    pen.line((0, 128, 256, 128), "gray", 6)
    pen.rounded_rectangle((128 - half, 128 - radius, 128 + half, 128 + radius), 15, (205, 190, 165))
    colour = tuple(min(255, x + chance.randint(-15, 15)) for x in BANDS[digit])
    pen.rectangle((band, 128 - radius, band + 40, 128 + radius), colour)
    shift = chance.randint(-30, 30), chance.randint(-30, 30)
    return picture.rotate(chance.uniform(0, 180), Image.Resampling.BICUBIC, translate=shift, fillcolor=ground)


def asking(path: Path | str) -> list[dict]:
    parts = [{"type": "image", "path": str(path)}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def draw(folder: Path, split: str, count: int) -> dict[Path, str]:
    """Write a split's pictures and conversations, and return each picture's digit."""
    (folder / split).mkdir(parents=True, exist_ok=True)
    chance, digits = (
        random.Random(split),
        {folder / split / f"{n}.png": [*BANDS][n % 6] for n in range(count)},
    )
    with (folder / split / "metadata.jsonl").open("w") as file:
        for path, digit in digits.items():
            resistor(digit, chance).save(path)
            print(
                json.dumps(
                    {"messages": [*asking(path.name), dict(role="assistant", content=ANSWERS[digit])]}
                ),
                file=file,
            )
    return digits


def in_transformers(export: Path, paths: list[Path]) -> list[str]:
    import transformers as hf

    model, processor = (x.from_pretrained(export) for x in (hf.AutoModelForImageTextToText, hf.AutoProcessor))
    replies = []
    for path in paths:
        text = processor.apply_chat_template(asking(path), add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(path)], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs.input_ids.shape[1] :]
        replies.append(processor.decode(ids, skip_special_tokens=True).strip())
    return replies


def main(folder: Path) -> None:
    import flaxformer_lite as fl

    fl.setup()
    test = {split: draw(folder / "data", split, count) for split, count in SIZES.items()}["test"]

    def answered(name: str, model: fl.Model) -> list[str]:
        replies = [x.strip() for x in model.generate(list(map(asking, test)), max_tokens=24, temperature=0)]
        exact = sum(reply == ANSWERS[digit] for reply, digit in zip(replies, test.values(), strict=True))
        named = ({WORDS.get(word, word) for word in re.findall(r"\w+", reply.lower())} for reply in replies)
        anywhere = sum(digit in words for words, digit in zip(named, test.values(), strict=True))
        print(f"{name}: {exact} of {len(test)} exact; {anywhere} hold the digit anywhere. {replies[:6]}")
        return replies

    answered("Before", fl.load(MODEL, overrides=ONE_TILE))
    began, spent = time.monotonic(), time.process_time()
    settings = ONE_TILE | {
        "lora.rank": 8,
        "train.epochs": 3,
        "train.batch_size": 1,
        "optimizer.learning_rate": 1e-3,
    }
    tuned = fl.train(settings, init=MODEL, data=folder / "data", out=folder / "run")
    print(
        f"Tuning took {time.monotonic() - began:.0f} s, and {time.process_time() - spent:.0f} s of CPU time."
    )
    ours = answered("After", tuned)
    fl.export(tuned, out=folder / "export")
    same = sum(a == b for a, b in zip(ours, in_transformers(folder / "export", list(test)), strict=True))
    print(f"In transformers, the export gives the same answer to {same} of {len(test)}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
