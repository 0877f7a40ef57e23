"""sentence-transformers' files, which say how an encoder's vectors become one embedding."""

import json

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.family import Json
from flaxformer_lite.pretrained.hub import Repository
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

_MODES = {"first": "cls_token", "mean": "mean_tokens", "max": "max_tokens"}
_MODEL_FILE, _TEXT_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
_MODEL_KEYS = ("prompts", "default_prompt_name", "truncate_dim", "similarity_fn_name")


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


def read_embedding(repository: Repository, config: ModelConfig) -> Json:
    """Read the length limit and the embedding settings, which are stored with the tokenizer."""
    text, modules = repository.json(_TEXT_FILE), repository.json("modules.json", list)
    length = text.get("max_seq_length")
    if not length and (modules or not (config.labels or config.masked_head)):
        # Since version 6 the limit is the tokenizer's, where a huge number stands for none.
        length = repository.json("tokenizer_config.json").get("model_max_length")
        length = None if isinstance(length, int | float) and length >= config.context else length
    _check_size(repository, "the length limit", length)
    found = {"max_length": length} if length else {}
    if not modules:
        return found

    model = repository.json(_MODEL_FILE)
    settings = {key: model[key] for key in _MODEL_KEYS if model.get(key)}
    settings |= {"do_lower_case": True} if text.get("do_lower_case") else {}
    for module in modules:
        is_pooling = module["type"].endswith("Pooling")
        if is_pooling and repository.json(f"{module['path']}/config.json").get("include_prompt") is False:
            settings["include_prompt"] = False
    _check_size(repository, "truncate_dim", settings.get("truncate_dim"))
    if name := settings.get("default_prompt_name"):
        prompts = settings.get("prompts")
        if not isinstance(prompts, dict) or not isinstance(prompt := prompts.get(str(name)), str):
            raise UserError(f"{_MODEL_FILE} in {repository.name} lacks its default prompt, {name!r}.")
        if prompt and "include_prompt" in settings:
            raise UserError(
                f"{repository.name} leaves its default prompt out of the pooling (include_prompt = false), "
                "which is not implemented."
            )
    return found | {"embedding": settings}


def _check_size(repository: Repository, what: str, size: object) -> None:
    if size is not None and not (isinstance(size, int) and size > 0):
        raise UserError(f"In {repository.name}, {what} is {size!r}; it must be a positive whole number.")


def pooling_files(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, bytes]:
    settings = tokenizer.origin.get("embedding", {})

    def kept(*keys: str) -> Json:
        return {key: settings[key] for key in keys if key in settings}

    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | (
        {"Normalize": "2_Normalize"} if config.unit_embeddings else {}
    )
    modules = [
        dict(idx=index, name=str(index), path=path, type=f"sentence_transformers.models.{kind}")
        for index, (kind, path) in enumerate(kinds.items())
    ]
    modes = {f"pooling_mode_{mode}": ours == config.pooling for ours, mode in _MODES.items()}
    length = min(tokenizer.max_length or config.context, config.context)
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": config.width} | modes | kept("include_prompt"),
        _TEXT_FILE: {"max_seq_length": length} | kept("do_lower_case"),
        _MODEL_FILE: kept(*_MODEL_KEYS),
    }
    return {name: json.dumps(content, indent=2).encode() for name, content in files.items() if content}
