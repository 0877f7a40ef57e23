"""sentence-transformers' files, which say how an encoder's vectors become one embedding."""

import json

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.family import Json
from flaxformer_lite.pretrained.hub import Repository

_MODES = {"first": "cls_token", "mean": "mean_tokens", "max": "max_tokens"}


def read_pooling(repository: Repository) -> Json:
    """Our fields. Without these files there are none, and an embedding is the mean, as it is there."""
    fields: Json = {}
    for module in repository.json("modules.json", list):
        kind = module["type"].rpartition(".")[2]
        if kind == "Normalize":
            fields["unit_embeddings"] = True
        elif kind == "Pooling":
            settings = repository.json(f"{module['path']}/config.json")
            modes = [
                key.removeprefix("pooling_mode_")
                for key, on in settings.items()
                if key.startswith("pooling_mode_") and on
            ]
            named = str(settings.get("pooling_mode") or " and ".join(modes))
            if not (
                found := [ours for ours, mode in _MODES.items() if named in (mode, mode.partition("_")[0])]
            ):
                raise UserError(f"pooling by {named} is not implemented.")
            fields["pooling"] = found[0]
        elif kind != "Transformer":
            raise UserError(f"sentence-transformers' module {kind} is not implemented.")
    return fields


def pooling_files(config: ModelConfig, max_length: int | None) -> dict[str, bytes]:
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | (
        {"Normalize": "2_Normalize"} if config.unit_embeddings else {}
    )
    modules = [
        dict(idx=index, name=str(index), path=path, type=f"sentence_transformers.models.{kind}")
        for index, (kind, path) in enumerate(kinds.items())
    ]
    modes = {f"pooling_mode_{mode}": ours == config.pooling for ours, mode in _MODES.items()}
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": config.width} | modes,
        "sentence_bert_config.json": {"max_seq_length": min(max_length or config.context, config.context)},
    }
    return {name: json.dumps(content, indent=2).encode() for name, content in files.items()}
