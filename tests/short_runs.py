"""A short run of each task. `python -m tests.short_runs` prints what they log."""

import json
import tempfile
from pathlib import Path

import flaxformer_lite as fl
from tests.helpers import ids, metrics, number_pairs, story

_SHORT = {"train.steps": 3, "train.log_every": 1, "parallel.strategy": "single", "data.overlap": True}
_NEW = _SHORT | {"model.width": 16, "model.heads": 2, "model.context": 96, "tokenizer.kind": "bytes"}
_NEW |= {"model.init": "fan_in", "model.dropout": 0.1}
_DECODER = _NEW | {"model.layers": 1, "train.batch_size": 2}


def _records(make):
    pairs = number_pairs(count=40)
    return dict(data=[make(*pair) for pair in pairs[:32]], valid_data=[make(*pair) for pair in pairs[32:]])


def _chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


_RELEASED = dict(
    learning_rate=0.01, adam_learning_rate=0.01, momentum=0.9, weight_decay=0.4, decay_fraction=0.7
)
RUNS = {
    "language modelling": (
        _DECODER | {"model.experts": 2, "optimizer": _RELEASED},
        dict(data=[{"text": story(lines=60)}]),
    ),
    "completion": (_DECODER, _records(lambda a, b: {"prompt": a, "completion": b})),
    "chat": (_DECODER, _records(_chat)),
    "translation": (
        _DECODER | {"model.encoder_layers": 1, "train.consistency": 0.5},
        _records(lambda a, b: {"source": a, "target": b}),
    ),
    "classification": (
        _NEW | {"model.layers": 0, "model.encoder_layers": 1, "train.batch_size": 2},
        _records(lambda a, b: {"text": a, "label": len(b) % 2}),
    ),
    "own batches": (_DECODER, dict(data=lambda step: ids(2, 9, seed=step))),
    "preference": (
        _SHORT | {"lora.rank": 2, "optimizer.learning_rate": 0.02, "train.batch_size": 2},
        _records(lambda a, b: {"prompt": a, "chosen": b, "rejected": a}),
    ),
}


def short_run(name, folder):
    settings, data = RUNS[name]
    init = None
    if name == "preference":
        short_run("chat", init := folder / "start")
    fl.train(settings, **data, init=init and init / "run", out=folder / "run", progress=False)
    return metrics(folder / "run")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({name: short_run(name, Path(folder, name)) for name in RUNS}, indent=1))
