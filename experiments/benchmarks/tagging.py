"""MiniLM, fine-tuned to find WNUT 17's named entities, beside the same tuning in transformers."""

import functools
import math
import shutil
from pathlib import Path
from typing import Any

import flaxformer_lite as fl
from experiments.benchmarks.classifying import MINILM
from experiments.benchmarks.contest import Work, alone, in_slices, table, tuned_jax
from experiments.benchmarks.inputs import Inputs, downloaded
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.runs.plan import plan_training
from flaxformer_lite.storage.directory import RunDirectory

# By Derczynski, Nichols, van Erp and Limsopatham (2017), labelled by their crowd workers, under CC BY 4.0.
_WNUT = (
    "https://raw.githubusercontent.com/leondz/emerging_entities_17/e52a2d2a71ac1a051ca2d532eef28653c5c02603"
)
_CHECKSUMS = {
    "wnut17train.conll": "731820e13f71af324c6b55a1575ec2ce59fbaa2a0806f8f0400b98d56cd6a7a5",
    "emerging.dev.conll": "e053b752b8155113ca66e7db08af5f2f5f43ab993694e4774f1ec5bad42312d8",
}


def _posts(inputs: Inputs) -> Path:
    if inputs.posts_folder:
        return Path(inputs.posts_folder)
    (folder := inputs.scratch / "posts").mkdir()
    for name, checksum in _CHECKSUMS.items():
        shutil.copy(downloaded(f"{_WNUT}/{name}#sha256={checksum}", "--posts"), folder / name)
    return folder


def _our_defaults(folder: Path, out: Path) -> dict[str, Any]:
    recipe = plan_training(make_request(files={"data": folder}, init=MINILM), RunDirectory(out)).spec.recipe
    return dict(recipe.optimizer) | dict(recipe.train)


def _ours(out: Path) -> Work:
    tuned_jax()

    def tune(folder: Path) -> float:
        model = fl.train(init=MINILM, data=folder, out=out, progress=False)
        return fl.evaluate(model, data=folder / "emerging.dev.conll")["entity_f1"]

    return tune


def _theirs(settings: dict[str, Any], out: Path) -> Work:
    """The same steps, passes, optimizer and dropout, with each word's label on its first token."""
    import torch
    import transformers as hf
    from seqeval.metrics import f1_score

    def tune(folder: Path) -> float:
        torch.manual_seed(0)
        train, dev = (
            [[line.split("\t") for line in post.split("\n")] for post in text.strip().split("\n\n")]
            for text in ((folder / name).read_text().replace("\n\t\n", "\n\n") for name in _CHECKSUMS)
        )
        tags, steps = sorted({tag for post in train for _, tag in post}), settings["steps"]
        tokenizer = hf.AutoTokenizer.from_pretrained(MINILM)
        model = hf.AutoModelForTokenClassification.from_pretrained(
            MINILM, num_labels=len(tags), attention_probs_dropout_prob=0.0
        )

        def encoded(post: list[list[str]]) -> dict[str, list[int]]:
            found = tokenizer([word for word, _ in post], is_split_into_words=True)
            pairs = zip(found.word_ids(), [None, *found.word_ids()], strict=False)
            labels = [-100 if n in (None, before) else tags.index(post[n][1]) for n, before in pairs]
            return dict(found, labels=labels)

        def batches(posts: list[Any], size: int) -> list[Any]:
            """Batch posts of like length, so that little is padding."""
            posts = sorted(posts, key=lambda post: len(post["labels"]))
            pad = hf.DataCollatorForTokenClassification(tokenizer)
            return [pad(posts[start : start + size]) for start in range(0, len(posts), size)]

        @torch.no_grad()
        def validated() -> tuple[float, float]:
            nats, true, given = 0.0, [], []
            for batch in held:
                found, counted = model.eval()(**batch), batch["labels"] >= 0
                nats += float(found.loss * counted.sum())
                for side, ids in ((true, batch["labels"]), (given, found.logits.argmax(-1))):
                    side += [[tags[n] for n in row[kept]] for row, kept in zip(ids, counted, strict=True)]
            return nats, f1_score(true, given)

        examples, held = list(map(encoded, train)), batches(list(map(encoded, dev)), 64)
        optimizer = torch.optim.AdamW(
            model.parameters(), settings["learning_rate"], (0.9, 0.99), weight_decay=0, fused=True
        )
        schedule = hf.get_wsd_schedule(
            optimizer, settings["warmup_steps"], round(0.7 * steps), steps, decay_type="linear"
        )
        order, best = torch.cat([torch.randperm(len(examples)) for _ in range(3)]), (math.inf, 0.0)
        for step, chosen in enumerate(order.tensor_split(steps), 1):
            halves = batches([examples[index] for index in chosen], -(-len(chosen) // 2))
            counts = [(half["labels"] >= 0).sum() for half in halves]
            for half, count in zip(halves, counts, strict=True):
                (model.train()(**half).loss * count / sum(counts)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if step % settings["checkpoint_every"] == 0 or step == steps:
                best = min(best, validated())
                model.save_pretrained(out)
        return best[1]

    return tune


def wnut(inputs: Inputs) -> None:
    folder, out = _posts(inputs), inputs.scratch / "wnut"
    contenders = {
        "ours": functools.partial(_ours, out),
        "transformers": functools.partial(
            _theirs, alone(_our_defaults, folder, out), inputs.scratch / "peer"
        ),
    }
    rows = [
        (name, f"{r.output:.1%}", f"{r.seconds:.0f}") for name, r in in_slices(contenders, folder).items()
    ]
    table("MiniLM fine-tuned on WNUT 17", ("", "entity F1 on the development set", "seconds"), rows)
