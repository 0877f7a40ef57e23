"""MiniLM learns to match Multi30k's English and German captions, beside sentence-transformers."""

import time
from pathlib import Path
from typing import Any

import numpy as np

import flaxformer_lite as fl
from experiments.benchmarks.classifying import MINILM
from experiments.benchmarks.contest import alone, table, tuned_jax
from experiments.benchmarks.inputs import Inputs
from flaxformer_lite.data.files import open_file
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.survey.context import Wanted
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.recipes.run_data import new_data
from flaxformer_lite.storage.directory import RunDirectory


def _found(embed: Any, files: list[str]) -> float:
    """The share of English validation captions whose nearest German one is their translation."""
    english, german = (embed(list(open_file(path).lines())) for path in files[2:])
    return float(((english @ german.T).argmax(axis=1) == np.arange(len(english))).mean())


def _ours(files: list[str], out: Path) -> tuple[float, float, float]:
    tuned_jax()
    before, start = _found(fl.load(MINILM).embed, files), time.perf_counter()
    model = fl.train(init=MINILM, task="contrastive", source=files[0], target=files[1], out=out)
    return time.perf_counter() - start, before, _found(model.embed, files)


def _theirs(files: list[str], ours: Path) -> tuple[float, float, float]:
    """The same pairs, steps, optimizer and schedule. It neither validates nor saves."""
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    settings, model = RunDirectory(ours).read_config().settings, st.SentenceTransformer(MINILM, device="cpu")
    before, start = _found(model.encode, files), time.perf_counter()
    ((pairs, _),) = new_data(Request({}), Data(source=files[0], target=files[1]), Wanted()).splits
    data = datasets.Dataset.from_list([dict(anchor=anchor, positive=positive) for anchor, positive in pairs])
    steps = settings["train.steps"]
    arguments = st.SentenceTransformerTrainingArguments(
        str(ours / "theirs"), max_steps=steps, per_device_train_batch_size=round(len(data) / steps),
        learning_rate=settings["optimizer.learning_rate"], warmup_steps=settings["optimizer.warmup_steps"],
        weight_decay=settings["optimizer.weight_decay"], adam_beta2=settings["optimizer.beta2"],
        lr_scheduler_type="warmup_stable_decay", use_cpu=True, report_to="none", save_strategy="no",
        lr_scheduler_kwargs=dict(num_decay_steps=round(0.7 * steps), decay_type="linear"), disable_tqdm=True,
    )  # fmt: skip
    st.SentenceTransformerTrainer(model, arguments, data, loss=MultipleNegativesRankingLoss(model)).train()
    return time.perf_counter() - start, before, _found(model.encode, files)


def contrastive(inputs: Inputs) -> None:
    files = [inputs.captions(f"{split}.{code}.gz") for split in ("train", "val") for code in ("en", "de")]
    out = inputs.scratch / "contrastive"
    results = {"ours": alone(_ours, files, out), "sentence-transformers": alone(_theirs, files, out)}
    rows = [
        (name, f"{s:.0f}", f"{before:.1%}", f"{after:.1%}") for name, (s, before, after) in results.items()
    ]
    table("MiniLM on Multi30k's pairs", ("", "s", "translations found before", "after"), rows)
