"""Measure what a quantized base costs: python -m experiments.four_bits TEXT OUT [MODEL].

It gives the perplexity of the text's last 20 kB before and after a short LoRA run on the rest.
"""

import math
import sys
from pathlib import Path

import flaxformer_lite as fl

TUNING = {"lora.rank": 8, "train.steps": 30, "train.batch_size": 1, "train.sequence_length": 256}


def main(text: str, out: str, name: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    whole = Path(text).read_text(encoding="utf-8")
    data = dict(data=[{"text": whole[:-20_000]}], valid_data=[{"text": whole[-20_000:]}])
    print("| `lora.dtype` | Perplexity before | After | Gain in nats |\n|---|---|---|---|")
    for dtype in ("float32", "int4"):
        losses: list[float] = []

        def note(event: fl.Event, losses: list[float] = losses) -> None:
            if event.kind == "validation":
                losses.append(event.metrics["valid_loss"])

        settings = TUNING | {"lora.dtype": dtype, "train.checkpoint_every": TUNING["train.steps"]}
        fl.train(settings, init=name, out=Path(out, dtype), callbacks=[note], **data)
        before, after = losses
        print(f"| `{dtype}` | {math.exp(before):.2f} | {math.exp(after):.2f} | {before - after:.3f} |")


if __name__ == "__main__":
    fl.setup()
    main(*sys.argv[1:])
