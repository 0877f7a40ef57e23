"""Running lm-evaluation-harness's tasks on our language models, as its own back end for transformers does."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import Array

from flaxformer_lite.decoding.decoder import Decoder, bucket, equal_batches, group_by_length, pad_rows
from flaxformer_lite.errors import UserError, check_whole, import_extra, suggestion
from flaxformer_lite.hardware.layout import tracing_on
from flaxformer_lite.inference.abilities import abilities
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.scoring import TOKENS_AT_ONCE
from flaxformer_lite.model.transformer import final_states
from flaxformer_lite.training.loss import losses_from_states


def run_tasks(
    model: Model, tasks: Sequence[Any], *, limit: int | None, fewshot: int | None
) -> dict[str, Any]:
    """Return each task's metrics. A task is a name that the harness knows, or the path of a YAML file."""
    if "chat" not in (able := abilities(model.config))[1]:
        raise UserError(f"The harness's tasks are for language models, and this model {able[0]}.")
    harness, names = import_extra("lm_eval", "harness"), list(map(os.fspath, tasks))
    named = [name for name in names if not name.endswith((".yaml", ".yml"))]
    manager = import_extra("lm_eval.tasks", "harness").TaskManager(include_defaults=bool(named))
    for name in names:
        if name not in manager.all_tasks if name in named else not os.path.isfile(name):
            raise UserError(
                f"There is no task {name!r}. {suggestion(name, manager.all_tasks) if name in named else ''}"
            )
    limit = None if limit is None else check_whole("limit", limit, 1)
    fewshot = None if fewshot is None else check_whole("fewshot", fewshot, 0)
    try:
        results = harness.simple_evaluate(
            _adapter()(model),
            tasks=names,
            task_manager=manager,
            limit=limit,
            num_fewshot=fewshot,
            log_samples=False,
        )["results"]
    except (ConnectionError, FileNotFoundError) as error:
        raise UserError(f"The harness could not get a task's data: {error}") from error
    return {
        task: {
            name.removesuffix(",none"): float(value)
            for name, value in found.items()
            if "," in name and not isinstance(value, str)
        }
        for task, found in results.items()
    }


@functools.cache
def _adapter() -> type:
    """Define the harness's model class on first use, because its base is an optional dependency."""
    base: Any = import_extra("lm_eval.api.model", "harness").TemplateLM
    return type("Adapter", (_Methods, base), {})


class _Methods:
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.ours, self.max_length = model, model.config.context

    @property
    def eot_token_id(self) -> int:
        return (*self.ours.tokenizer.end_ids, 0)[0]

    @property
    def prefix_token_id(self) -> int:
        return self.ours.tokenizer.start_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self.ours.tokenizer
        return [*(() if add_special_tokens is False else tokenizer.prefix), *tokenizer.encode(string)]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        rows = [(context + continuation)[-self.max_length - 1 :] for _, context, continuation in requests]
        if any(len(request[2]) > self.max_length for request in requests):
            raise UserError(
                f"One of the task's answers is longer than this model's context of {self.max_length} tokens."
            )
        found: dict[int, tuple[float, bool]] = {}
        for room, chosen in group_by_length(rows, lambda n: bucket(n - 1, self.max_length, least=32) + 1):
            for batch in equal_batches(chosen, TOKENS_AT_ONCE // (room - 1), chosen[0]):
                ids, _real = pad_rows([rows[index] for index in batch], room)
                scored = jax.device_get(decoder_of(self.ours).finite(_scored, ids))
                for index, missed, nats in zip(batch, *scored, strict=True):
                    answer = slice(len(rows[index]) - 1 - len(requests[index][2]), len(rows[index]) - 1)
                    found[index] = -math.fsum(nats[answer]), not missed[answer].any()
        return [found[index] for index in range(len(rows))]

    def loglikelihood_rolling(self, requests: list[Any], **_: Any) -> list[float]:
        utils = import_extra("lm_eval.utils", "harness")

        def total(text: str) -> float:
            windows = utils.get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.max_length, 1
            )
            scores = self._loglikelihood_tokens([(None, *utils.make_disjoint_window(w)) for w in windows])
            return math.fsum(score for score, _ in scores)

        return [total(request.args[0]) for request in requests]

    def generate_until(self, requests: list[Any], **_: Any) -> list[str]:
        normalize = import_extra("lm_eval.models.utils", "harness").normalize_gen_kwargs
        texts: dict[int, str] = {}
        for kind in dict.fromkeys(repr(request.args[1]) for request in requests):
            chosen = [index for index, request in enumerate(requests) if repr(request.args[1]) == kind]
            options = normalize(requests[chosen[0]].args[1], 256)
            if (room := self.max_length - options["max_gen_toks"]) < 1:
                raise UserError(
                    f"The task asks for {options['max_gen_toks']} tokens, and the context holds "
                    f"{self.max_length}."
                )
            sampling: dict[str, Any] = dict(
                temperature=options.get("temperature", 1.0) if options.get("do_sample") else 0.0
            )
            sampling |= {
                name: options[name] for name in ("top_k", "top_p", "repetition_penalty") if options.get(name)
            }
            prompts = [self.tok_encode(requests[index].args[0])[-room:] for index in chosen]
            stop = [text for text in options.get("until") or () if text]
            written = self.ours.generate(
                prompts, max_tokens=options["max_gen_toks"], stop=stop, seed=0, **sampling
            )
            texts |= dict(zip(chosen, written, strict=True))
        return [texts[index] for index in range(len(requests))]


@jax.jit
def _scored(decoder: Decoder, ids: Array) -> tuple[Array, Array]:
    """Say for each next token whether greedy decoding would have missed it, and give its loss."""
    with tracing_on(decoder.mesh):
        states = final_states(decoder.params, decoder.config, ids[:, :-1], parts=dict(decoder.parts))
        return losses_from_states(
            decoder.params,
            decoder.config,
            [states],
            ids[:, 1:],
            loss=lambda logits, targets: logits.argmax(-1) != targets,
        )
