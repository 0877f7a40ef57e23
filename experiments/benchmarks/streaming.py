"""Streaming Parquet shards through GPT-2's tokenizer, beside that tokenizer alone."""

import functools
import os
import random
from pathlib import Path

import numpy as np

from experiments.benchmarks.contest import Work, alone, in_slices, resident_bytes, table
from experiments.benchmarks.inputs import Inputs
from flaxformer_lite.data.files import open_file
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.survey.context import Wanted
from flaxformer_lite.data.tokens import marks_between, windows_of
from flaxformer_lite.pretrained.hub import Repository
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.recipes.run_data import new_data
from flaxformer_lite.recipes.tokenizers import named_tokenizer

GPT2 = "openai-community/gpt2"
GROUP, GROUPS = 1000, 2
"""Rows in a row group, as in FineWeb's shards, and row groups in a shard."""


def _write(inputs: Inputs, folder: Path, shards: int) -> None:
    """Write documents of about 3 kB. Shards past the sixteenth are links, which read like any other."""
    import pyarrow
    from pyarrow import parquet

    text, chance = "".join(open_file(inputs.text).chunks()), random.Random(0)
    folder.mkdir()
    for number in range(shards):
        if number >= 16:
            os.link(folder / f"{number % 16:04}.parquet", folder / f"{number:04}.parquet")
            continue
        starts = [chance.randrange(len(text) - 6000) for _ in range(GROUP * GROUPS)]
        texts = [text[start : start + chance.randrange(6000)] for start in starts]
        parquet.write_table(pyarrow.table({"text": texts}), folder / f"{number:04}.parquet", GROUP)


def _ours(folder: Path) -> Work:
    """The work gives its tokens and the peak memory. What was read ahead and not used does not count."""
    tokenizer, numbers = named_tokenizer(GPT2), np.arange(256)

    def run(steps: int | None) -> tuple[int, int]:
        data = Data(train=(str(folder),), stream=True, overlap=True)  # All are cut from one short text.
        ((text, _),) = new_data(Request({}), data, Wanted()).splits
        rows = windows_of(text, tokenizer, 1024, marks_between(tokenizer))
        for step in range(steps := steps or rows.count // 256):
            rows.training_batch(0, step, 256, numbers)
        rows.streams(0)[0][0].close()
        return steps * 256 * 1024, resident_bytes(peak=True)

    return run


def _theirs(folder: Path) -> Work:
    """Time the tokenizer's fastest call, on documents that are already in memory."""
    import tokenizers
    from pyarrow import parquet

    tokenizer = tokenizers.Tokenizer.from_file(str(Repository(GPT2).file("tokenizer.json")))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    texts = parquet.read_table(folder)["text"].to_pylist()
    groups = [texts[i : i + GROUP] for i in range(0, len(texts), GROUP)]
    return lambda _: sum(len(each.ids) for some in groups for each in encode(some, add_special_tokens=False))


def streaming(inputs: Inputs) -> None:
    rows = []
    for shards in (10, 100, 1000):
        alone(_write, inputs, folder := inputs.scratch / f"{shards} shards", shards)
        ours = {"ours": functools.partial(_ours, folder)}
        rows.append([shards, f"{in_slices(ours, 1)['ours'].seconds:.1f}", "", "", ""])
        if shards <= 100:
            mine, theirs = in_slices(ours | {"theirs": functools.partial(_theirs, folder)}, None).values()
            speed, memory = mine.output[0] / mine.seconds, mine.output[1]
            rows[-1][2:] = (
                f"{speed:,.0f}",
                f"{speed * theirs.seconds / theirs.output:.0%}",
                f"{memory / 1e6:.0f}",
            )
    header = ("shards of 6 MB", "s to the first batch", "tokens/s", "of the tokenizer's", "peak memory, MB")
    table("Streaming Parquet through GPT-2's tokenizer", header, rows)
