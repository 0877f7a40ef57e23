"""Run from the checkout: python -m experiments.benchmarks [NAME]..."""

import argparse
import os
import tempfile
from importlib import metadata
from pathlib import Path

from experiments.benchmarks import (
    accelerator,
    adapting,
    classifying,
    commands,
    contrasting,
    decoding,
    hybrids,
    media,
    rewarding,
    scaling,
    streaming,
    tagging,
    training,
)
from experiments.benchmarks.inputs import Inputs

BENCHMARKS = {
    "steps": training.steps,
    "race": commands.race_to_loss,
    "loop": training.loop_overhead,
    "lora": adapting.lora,
    "conversations": adapting.conversations,
    "speech": media.speech,
    "pictures": media.pictures,
    "reward": rewarding.reward,
    "gpt2": decoding.gpt2,
    "t5": decoding.t5,
    "lengths": decoding.output_lengths,
    "prompts": decoding.mixed_prompts,
    "embedding": classifying.embedding,
    "contrastive": contrasting.contrastive,
    "sst2": classifying.sst2,
    "wnut": tagging.wnut,
    "loading": decoding.precisions,
    "startup": commands.startup,
    "window": scaling.window,
    "delta": hybrids.delta,
    "experts": scaling.experts,
    "tokenizing": scaling.tokenizing,
    "streaming": streaming.streaming,
    "depth": scaling.depth,
    "accelerator": accelerator.check_and_time,
    "gpu-lora": accelerator.lora,
    "gpu-decoding": accelerator.decoding,
}
ON_A_CPU = list(BENCHMARKS)[: list(BENCHMARKS).index("depth")]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"{', '.join(BENCHMARKS)}; by default those before depth")
    parser.add_argument("--text", help="a local copy of tiny Shakespeare")
    parser.add_argument("--sentences", help="a local copy of Multi30k's val.en.gz")
    parser.add_argument("--captions", help="a folder with Multi30k's train and val, in .en.gz and .de.gz")
    parser.add_argument("--reviews", help="a folder with SST-2's train.tsv and dev.tsv")
    parser.add_argument("--posts", help="a folder with WNUT 17's wnut17train.conll and emerging.dev.conll")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B", help="what a GPU tunes and runs")
    parser.add_argument("--rounds", type=int, default=3, help="timed turns for each contender")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")

    peers = {"jax", "torch", "transformers", "ctranslate2"}
    versions = sorted(
        f"{found.name} {found.version}" for found in metadata.distributions() if found.name in peers
    )
    print(f"{os.cpu_count()} cores; {', '.join(versions)}")
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(
            arguments.text,
            arguments.sentences,
            arguments.reviews,
            arguments.rounds,
            Path(folder),
            arguments.captions,
            arguments.posts,
            arguments.model,
        )
        for name in arguments.names or ON_A_CPU:
            BENCHMARKS[name](inputs)


if __name__ == "__main__":
    main()
