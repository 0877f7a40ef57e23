"""Learning from rewards, by group-relative policy gradient (GRPO; Shao et al. 2024).

The objective is E[r(y)] - β · KL(π ‖ π_reference). Its gradient is E[A · ∇ log π(y)], where A is
r(y) - β · log(π(y) / π_reference(y)), less any baseline that does not depend on y. Here that is the mean over
the other replies to the same prompt. Each step makes one update from fresh replies, so nothing is clipped.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float
from pydantic import Field

from flaxformer_lite.data.batches import Arrays
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.decoding.generate import Draw
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.scoring import on_network
from flaxformer_lite.tasks.facts import Examples, Facts, Prediction, RowShape, Scoring, Settings, Step
from flaxformer_lite.tasks.rewards import Rewards
from flaxformer_lite.tasks.sampling import Prompt, PromptRows, Reply, Sampling
from flaxformer_lite.tasks.scoring import rows_to_score
from flaxformer_lite.tasks.settings import COLDEST, NO_SETTING
from flaxformer_lite.tasks.task import START
from flaxformer_lite.training.loss import Batch, cross_entropy, in_chunks
from flaxformer_lite.training.network import Network

_LOGGED = "_log "
_TIED = (
    "every group tied: all replies to a prompt got the same reward, which teaches nothing. Unless the task "
    "is learnt, try easier prompts, a graded reward, or a larger train.group_size"
)
_CUT = "every reply was cut off before it ended. Raise train.max_tokens, unless the reward needs no more"

_Numbers = Annotated[
    tuple[float, ...],
    pydantic.BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
]


@dataclasses.dataclass(frozen=True)
class PolicyGradient(Sampling):
    group_size: Annotated[int, Field(ge=2, le=2**16)] = 8
    kl: Annotated[float, Field(ge=0)] = 0.0
    reward_weights: _Numbers = ()
    given: Sequence[Any] = dataclasses.field(default=(), metadata=NO_SETTING)
    """The reward functions, and the names of built-in ones."""

    name, needs = "reward", ("init", "reward")
    validation_keys = ("max_tokens", "temperature", "chat", "reward_weights", "variables")
    evaluation_keys = (*validation_keys, "group_size", "seed", "allow_dropped")
    predicted_at_once = 32

    @property
    def group(self) -> int:
        return self.group_size

    @functools.cached_property
    def rewards(self) -> Rewards:
        return Rewards(self.given, self.reward_weights)

    def suggest(self, facts: Facts) -> Settings:
        rate, size = (
            2e-4 if facts.has_lora else 1e-5,
            4 * facts.given.get("train.group_size", self.group_size),
        )
        return super().suggest(facts) | {"optimizer.learning_rate": rate, "train.batch_size": size}

    def rows(self, dataset: Dataset, shape: RowShape) -> PromptRows:
        rows = super().rows(dataset, shape)
        self.rewards.check(self.prompts.every[rows.numbers.start : rows.numbers.stop], dataset.name)
        return rows

    def frozen(self) -> dict[str, str]:
        return {"reference": START} if self.kl else {}

    def batch(self, batch: Arrays, step: Step) -> Arrays:
        replies, places = self.replies(batch, step)
        arrays, count = self.laid_out(replies), len(replies)
        is_scored = step.has_weights and count
        scores = self.rewards(replies, step) if is_scored else np.zeros((len(self.given), count))
        returns = rewards = self.rewards.total(scores)
        logged = {"reward": np.nan_to_num(rewards)} | self._other_metrics(scores)
        if self.kl:
            logged["kl"] = (
                self._log_ratios(replies, arrays, step, len(places)) if is_scored else np.zeros(count)
            )
            returns = rewards - self.kl * logged["kl"]
        advantages = np.zeros(count)
        if step.is_training:
            advantages = _leave_one_out(returns.reshape(-1, self.group)).ravel()
            groups = np.ma.masked_invalid(rewards.reshape(-1, self.group))
            logged["tied"] = np.repeat(groups.ptp(axis=1).filled(0) == 0, self.group)
        if step.is_training and is_scored:
            self.rewards.warn_if(logged["tied"].all(), _TIED, step)
            self.rewards.warn_if(arrays["_cut_off"][:-1].all(), _CUT, step)
        self.show(step, replies, [f"  [reward {reward:.3g}]" for reward in rewards])
        per_reply = {"_advantages": advantages, "weights": ~np.isnan(rewards)}
        per_reply |= {_LOGGED + name: values for name, values in logged.items()}
        arrays |= {name: np.pad(np.asarray(values, np.float32), (0, 1)) for name, values in per_reply.items()}
        placed = {name: array[places] for name, array in arrays.items()}
        return placed | {"weights": batch["weights"] * placed["weights"][:, None]}

    def loss(self, model: Network, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """-A · log π(reply). Its value says nothing, so the reward is logged in its place, with a minus."""
        lengths = batch["segments"][:, -self.reply_length :].sum(axis=1)
        metrics = {name.removeprefix(_LOGGED): x for name, x in batch.items() if name.startswith(_LOGGED)}
        metrics |= dict(
            loss=-metrics["reward"], reply_tokens=lengths, cut_off=batch["_cut_off"], tokens=lengths
        )
        return -batch["_advantages"] * self._log_probs(model, batch), metrics

    def _log_probs(self, model: Network, batch: Batch) -> Float[Array, " rows"]:
        def of_tokens(states: Array, targets: Array) -> Array:
            return -cross_entropy(self.policy_logits(model, states), targets, 0.0)[1]

        targets, is_real = (batch[name][:, -self.reply_length :] for name in ("tokens", "segments"))
        states, weights = self.reply_states(model, batch), model.settings.counted(is_real)
        log_probs = in_chunks(of_tokens, model.chunk(states), states, targets, weights=weights)
        return jnp.where(is_real > 0, log_probs, 0).sum(1)

    @functools.cached_property
    def _frozen_log_probs(self) -> Any:
        return on_network(self._log_probs)

    def _log_ratios(self, replies: Sequence[Reply], arrays: Arrays, step: Step, rows: int) -> np.ndarray:
        """log π(reply) - log π_reference(reply). The first is known from drawing it."""
        reference = decoder_of(step.frozen("reference"))
        size = min(rows, max(1, 2**14 // arrays["tokens"].shape[1]))
        pieces = np.pad(np.arange(len(replies)), (0, -len(replies) % size)).reshape(-1, size)
        found = [
            self._frozen_log_probs(reference, {n: x[piece] for n, x in arrays.items()}) for piece in pieces
        ]
        return np.array([reply.draw.log_chance for reply in replies]) - np.concatenate(found)[: len(replies)]

    def _other_metrics(self, scores: Float[np.ndarray, "rewards replies"]) -> dict[str, np.ndarray]:
        """Give each of several rewards its mean over the replies that it applies to."""
        each = zip(self.rewards.each, scores, strict=True) if len(scores) > 1 else ()
        means = {r.name: np.nansum(row) / max(1, np.isfinite(row).sum()) for r, row in each}
        return {
            f"reward.{name}": np.full(scores.shape[1], x) for name, x in (self.rewards.logged | means).items()
        }

    def method_lines(self) -> dict[str, str]:
        terms = [f"{r.weight:g} × {r.name}".removeprefix("1 × ") for r in self.rewards.each]
        penalty = f", less {self.kl:g} × the KL divergence from the start" if self.kl else ""
        return {"Reward": " + ".join(terms) + penalty} | super().method_lines()

    def verdict(self, best: Mapping[str, Any]) -> str:
        return f"Validation reward {0 - best['valid_loss']:.4f}"

    def predict(self, model: Model, examples: Examples) -> list[Prediction | None]:
        """Score a group of replies to each prompt, or one reply in a run or at temperature 0.

        pass@k is the chance that one of k replies gets at least 1 from the first reward.
        """
        size, seed = (
            self.group if self.temperature >= COLDEST and not examples.is_validation else 1,
            examples.options.seed,
        )
        prompts = [self.prompts.by_example.get(repr(example)) for example in examples]
        asked = [
            (prompt, Draw(prompt.ids, seed, number * size + j))
            for number, prompt in enumerate(prompts, examples.first)
            if prompt
            for j in range(size)
        ]
        if not asked:
            return [None] * len(examples)
        replies = self.written(model, asked, min(len(examples) * size, 64))
        scores, groups = self.rewards(replies, Step(0, seed, False)), iter(range(0, len(replies), size))

        def prediction(prompt: Prompt, first: int) -> Prediction:
            group, own = replies[first : first + size], scores[:, first : first + size]
            named = {"reward": self.rewards.total(own)}
            named |= {
                f"reward.{r.name}": x for r, x in zip(self.rewards.each, own, strict=True) if len(own) > 1
            }
            counts = {name: int(np.isfinite(x).sum()) for name, x in named.items()}
            found = {name: np.nansum(x) / (counts[name] or np.nan) for name, x in named.items()}
            # Of all ways to choose k replies, the share in which not all fail (Chen et al. 2021).
            failed, ks = int((~(own[0] >= 1)).sum()), {size, *(2**n for n in range(size.bit_length()))}
            found |= {f"pass@{k}": 1 - math.comb(failed, k) / math.comb(size, k) for k in sorted(ks)}
            found["reply_tokens"] = np.mean([len(reply.draw.ids) for reply in group])
            found["cut_off"] = np.mean([not reply.draw.finished for reply in group])
            columns = {name: x for name, x in prompt.example["columns"].items() if name != "prompt"}
            output = [reply.text for reply in group] if size > 1 else group[0].text
            counted = {f"_{name}": count for name, count in counts.items()}
            return Prediction(prompt.example["prompt"], columns, output, found | counted)

        return [prediction(prompt, next(groups)) if prompt else None for prompt in prompts]

    def aggregate(self, scores: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Average each reward over the replies that it applies to, and the rest over the prompts."""
        means = dict(super().aggregate(scores))
        counts = {name: scores[f"_{name}"] for name in means if f"_{name}" in scores}
        return means | {name: np.nansum(scores[name] * x) / x.sum() for name, x in counts.items()}

    def breakdown(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        if not any(each.scores["_reward"] for each in predictions):
            raise UserError("Every reward gave None or NaN for every reply.")
        return {f"reward.{name}": x for name, x in self.rewards.logged.items()} | {
            "prompts": len(predictions)
        }

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        rows = rows_to_score(self, dataset, shape)
        return {"left_out": rows.left_out} if rows.left_out else {}


def _leave_one_out(returns: Float[np.ndarray, "prompts group"]) -> Float[np.ndarray, "prompts group"]:
    """Subtract from each return the mean of the others in its group. One that is NaN takes no part."""
    counts = np.isfinite(returns).sum(axis=1, keepdims=True)
    means = np.nansum(returns, axis=1, keepdims=True) / np.maximum(counts, 1)
    return np.nan_to_num((returns - means) * counts / np.maximum(counts - 1, 1))
