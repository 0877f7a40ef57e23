"""Saving a model as a run directory that has one checkpoint and no training."""

import dataclasses
import os

from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.stored import Provenance
from flaxformer_lite.layers.kernels.quantized import dequantize
from flaxformer_lite.layers.parameters import Params, flatten, unflatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.specs import check_shapes, model_specs
from flaxformer_lite.model.storing import held_as, is_quantizing
from flaxformer_lite.storage.buckets import destination
from flaxformer_lite.storage.checkpoints import Saver
from flaxformer_lite.storage.directory import RunDirectory, Start
from flaxformer_lite.storage.folders import new_folder
from flaxformer_lite.storage.functions import code_fingerprint, names_of
from flaxformer_lite.storage.scores import write_scores
from flaxformer_lite.tokenizing.tokenizer import Tokenizer
from flaxformer_lite.training.network import TASK


def save_model(
    params: Params,
    config: ModelConfig,
    tokenizer: Tokenizer,
    parts: Parts,
    task_params: Params,
    provenance: Provenance,
    out: str | os.PathLike,
) -> None:
    if not isinstance(tokenizer, Tokenizer):
        raise UserError(
            "A saved model needs one of our tokenizers: another model's, or one from train_tokenizer."
        )
    check_shapes(params, model_specs(config, parts), "this model")
    functions = {f"parts.{name}": part for name, part in parts.items()}
    settings = flatten({"model": dataclasses.asdict(config)}) | {
        key: names_of(f)[0] for key, f in functions.items()
    }
    own = {TASK: task_params} if task_params else {}
    arrays = unflatten({path: dequantize(x) for path, x in flatten(params | own).items()})
    with destination(out, last="config.json") as path, new_folder(path, last="config.json") as stage:
        staged = RunDirectory(stage)
        staged.name = os.fspath(out)  # For messages.
        with Saver(staged) as saver:
            saver.save(staged.checkpoints / "0", {"params": arrays}, {})
        if provenance.scores and not is_quantizing(held_as(params)):
            write_scores(staged, 0, dict(provenance.scores), counts=[])
        staged.write_config(
            settings,
            tokenizer,
            text={},
            start=Start(lineage=provenance.lineage()),
            code={key: code_fingerprint(f) for key, f in functions.items()},
            task_shapes={path: x.shape for path, x in flatten(task_params).items()},
        )
