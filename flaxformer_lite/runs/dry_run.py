"""All that comes before a run's first step, with two examples as the model will see them."""

import itertools
import logging
import re
import textwrap
from typing import Any

import numpy as np

from flaxformer_lite.data.batches import Arrays
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.runs.branches import Branch
from flaxformer_lite.runs.plan import plan_training
from flaxformer_lite.runs.understanding import Json, in_words, understood
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tasks.facts import NoWeightsError
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def dry_run(request: Request, run: RunDirectory, branch: Branch | None = None) -> Json:
    """Show what training would do. Nothing is written into `run`."""
    run.check_usable()
    plan = plan_training(request, origin := branch.origin_of(run) if branch else run)
    if branch and origin is not run:
        branch.check(plan, origin.read_config())
    if run.has_trained:
        logger.info(f"{run.name} holds a run already, which this would resume.")
    for notice in plan.spec.changes.values():
        logger.warning(notice)
    try:
        batch = plan.first_batch()
    except NoWeightsError:
        batch = plan.batch(0, 0)
    tokenizer, shape = plan.spec.tokenizer, batch["rows"].shape
    assert tokenizer is not None
    rows = (
        {
            name: x[place]
            for name, x in batch.items()
            if name != "rows" and not name.startswith(("_", "picture_"))
        }
        for place in np.ndindex(shape)
    )
    examples = (
        _shown(example, tokenizer, plan.spec.recipe.model)
        for row in rows
        for example in plan.spec.task.examples_in(row)
        if example["weights"].any()
    )
    return understood(plan) | {"examples": list(itertools.islice(examples, 2))}


def dry_run_in_words(found: Json) -> str:
    lines = in_words(found)
    for number, example in enumerate(found["examples"], 1):
        lines.append(f"\nExample {number}, with what the loss counts between ⟦ and ⟧:")
        for name, value in example.items():
            text = value["text"] if isinstance(value, dict) else str(value)
            lines.append(f"  {name}: {textwrap.indent(text, '    ', lambda _: True)[4:]}")
    return "\n".join(lines)


def _shown(example: Arrays, tokenizer: Tokenizer, config: ModelConfig) -> Json:
    shown: dict[str, Any] = {}
    if "pixels" in example:
        del example["pixels"]
        shown["picture"] = f"{config.picture_size} × {config.picture_size} pixels"
    if config.mel_bins:
        shown["sound"] = "{:,} frames of {} mel bands".format(*example.pop("source").shape)
    if "scores" in example and config.labels:
        shown["score"] = f"⟦{example.pop('scores')[-1]:g}⟧"
    if config.labels and "labels" in example:
        shown["label"] = f"⟦{config.labels[example.pop('labels')[-1]]}⟧"
    if config.tags_tokens and "tags" in example:
        firsts = example["weights"] > 0
        pairs = zip(example["tokens"][firsts].tolist(), example.pop("tags")[firsts], strict=True)
        shown["tags"] = " ".join(f"{tokenizer.piece(x).strip()}⟦{config.labels[tag]}⟧" for x, tag in pairs)
    texts = {"source": _marked(example.pop("source"), None, tokenizer)} if "source" in example else {}
    for side in [name.removesuffix("tokens") for name in example if name.endswith("tokens")]:
        tokens, targets = example.pop(f"{side}tokens"), example.pop(f"{side}targets", None)
        weights, name = example.pop(f"{side}weights", None), side.rstrip("_") or "tokens"
        if targets is not None and weights is not None and "places" in example:  # Masked tokens.
            places, counted = example.pop("places")[weights > 0], np.zeros(len(tokens))
            counted[places] = 1
            texts[name] = _marked(tokens, counted, tokenizer)
            texts["targets"] = dict(
                text=" ".join(f"⟦{tokenizer.piece(t)}⟧" for t in targets[weights > 0].tolist())
            )
        elif targets is None or weights is None or not tokens.shape == targets.shape == weights.shape:
            texts[name] = _marked(tokens, None, tokenizer)
            shown |= {} if targets is None else {f"{side}targets": targets.tolist()}
        elif (tokens[1:] == targets[:-1]).all():
            texts[name] = _marked(np.append(tokens, targets[-1]), np.pad(weights, (1, 0)), tokenizer)
        else:
            texts[name] = _marked(tokens, None, tokenizer)
            texts[f"{side}targets"] = _marked(targets, weights, tokenizer)
    return texts | shown | {name: array.tolist() for name, array in example.items() if name != "weights"}


def _marked(tokens: np.ndarray, weights: np.ndarray | None, tokenizer: Tokenizer) -> Json:
    ids = tokens.tolist()
    counted = [False] * len(ids) if weights is None else (weights != 0).tolist()
    names = {token: f"⟨{token}⟩" for token in ids if not 0 <= token < tokenizer.size}
    names |= {token: tokenizer.piece(token) for token in (*tokenizer.unused_ids, *tokenizer.end_ids)}
    names |= {} if tokenizer.kind == "ids" else {token: name for name, token in tokenizer.markers.items()}
    text, before = "", list[int]()
    for counts, span in itertools.groupby(zip(ids, counted, strict=True), lambda pair: pair[1]):
        written = ""
        for is_named, group in itertools.groupby((token for token, _ in span), names.__contains__):
            if is_named:
                written, before = written + "".join(names[token] for token in group), []
            else:  # Some tokenizers drop the space from the first token of a text.
                skipped, before = len(tokenizer.decode(before)), [*before, *group]
                written += tokenizer.decode(before)[skipped:]
        text += f"⟦{written}⟧" if counts else written
    text = re.sub(
        r"(<[^<>\s]+>)\1{3,}", lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", text
    )  # A picture.
    return dict(text=text, ids=ids, counted=counted)
