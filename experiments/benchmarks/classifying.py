"""MiniLM: fine-tuned on SST-2 beside transformers, and embedding beside sentence-transformers."""

import functools
import math
from pathlib import Path
from typing import Any

import flaxformer_lite as fl
from experiments.benchmarks.contest import AS_INSTALLED, Contender, Work, alone, contest, table, tuned_jax
from experiments.benchmarks.inputs import Inputs, downloaded
from flaxformer_lite.data import kinds
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.survey.context import Wanted
from flaxformer_lite.recipes.request import Request, make_request
from flaxformer_lite.recipes.run_data import new_data, read_dataset
from flaxformer_lite.storage.directory import RunDirectory

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# From the Stanford Sentiment Treebank (Socher et al. 2013), labelled by its authors' crowd workers.
_SST2 = "https://raw.githubusercontent.com/clairett/pytorch-sentiment-classification/457ffd83de90a9d6d472d8ffc31bbffe40a8b236/data/SST2"
_CHECKSUMS = {
    "train.tsv": "ec192f833a64da08f475488a77b0d0b47db47acd0f458bd18433fc793b569920",
    "dev.tsv": "eddea6b39e601dd4e7a672b53cc40fdf6019fa80522f351206c24340ca5d9359",
}


def _reviews(inputs: Inputs) -> list[str]:
    if inputs.reviews_folder:
        return [str(Path(inputs.reviews_folder, name)) for name in _CHECKSUMS]
    return [
        downloaded(f"{_SST2}/{name}#sha256={checksum}", "--reviews") for name, checksum in _CHECKSUMS.items()
    ]


def _our_accuracy(train: str, dev: str, out: Path) -> float:
    tuned_jax()
    return fl.evaluate(fl.train(init=MINILM, data=train, out=out), data=dev)["accuracy"]


def _their_accuracy(train: str, dev: str, ours: Path) -> float:
    """The same examples, steps, passes and optimizer. It also keeps the checkpoint that validates best."""
    import torch
    import transformers as hf

    torch.manual_seed(0)
    settings = RunDirectory(ours).read_config().settings
    ((learnt, held),) = new_data(Request({}), Data(train=train), Wanted([kinds.LABELS])).splits
    examples, steps = list(learnt), settings["train.steps"]
    tokenizer, model = (
        hf.AutoTokenizer.from_pretrained(MINILM),
        hf.AutoModelForSequenceClassification.from_pretrained(MINILM),
    )

    def run(pairs: Any) -> tuple[Any, int]:
        texts, labels = zip(*pairs, strict=True)
        targets = torch.tensor(list(map(int, labels)))
        out = model(**tokenizer(list(texts), padding=True, return_tensors="pt"), labels=targets)
        return out.loss, int((out.logits.argmax(-1) == targets).sum())

    optimizer = torch.optim.AdamW(
        model.parameters(), settings["optimizer.learning_rate"], (0.9, 0.99), weight_decay=0
    )
    schedule = hf.get_wsd_schedule(
        optimizer,
        settings["optimizer.warmup_steps"],
        round(0.7 * steps),
        num_training_steps=steps,
        decay_type="linear",
    )
    order, best = torch.cat([torch.randperm(len(examples)) for _ in range(3)]), (math.inf, 0.0)
    for step, batch in enumerate(order.tensor_split(steps), 1):
        model.train()
        by_length = sorted((examples[index] for index in batch), key=lambda pair: len(pair[0]))
        for half in (
            by_length[: len(batch) // 2],
            by_length[len(batch) // 2 :],
        ):  # Less padding, one gradient.
            (run(half)[0] * len(half) / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % settings["train.checkpoint_every"] == 0 or step == steps:
            model.eval()
            with torch.no_grad():
                scored = list(read_dataset(make_request(files={"data": dev}), Wanted([kinds.LABELS])))
                best = min(best, (float(run(held)[0]), run(scored)[1] / len(scored)))
    return best[1]


def sst2(inputs: Inputs) -> None:
    arguments = *_reviews(inputs), inputs.scratch / "sst2"
    rows = [
        (name, f"{alone(tune, *arguments):.1%}")
        for name, tune in (("ours", _our_accuracy), ("transformers", _their_accuracy))
    ]
    table("MiniLM fine-tuned on SST-2", ("", "accuracy on dev.tsv"), rows)


def _our_embedder() -> Work:
    tuned_jax()
    return fl.load(MINILM).embed


def _their_embedder(batch_size: int) -> Work:
    from sentence_transformers import SentenceTransformer

    return functools.partial(
        SentenceTransformer(MINILM, device="cpu").encode, batch_size=batch_size, show_progress_bar=False
    )


def embedding(inputs: Inputs) -> None:
    contenders: dict[str, Contender] = {"ours": _our_embedder}
    for name, size in ((", batch 32", 32), (", batch 128", 128), (AS_INSTALLED, 32)):
        contenders["sentence-transformers" + name] = functools.partial(_their_embedder, size)
    (results,) = contest(contenders, inputs.rounds, [inputs.sentences(1000)])
    rows = [
        (name, f"{1000 / r.seconds:.0f}", f"{r.seconds / results['ours'].seconds:.2f}×")
        for name, r in results.items()
    ]
    table("MiniLM, embedding 1,000 captions", ("", "sentences/s", "time against ours"), rows)
