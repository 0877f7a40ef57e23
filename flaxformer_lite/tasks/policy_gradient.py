"""Learning from rewards, by group-relative policy gradient (GRPO; Shao et al. 2024).

The objective is E[r(y)] - β · KL(π ‖ π_reference). Its gradient is E[A · ∇ log π(y)], where A is
r(y) - β · log(π(y) / π_reference(y)), less any baseline that does not depend on y. Here that is the mean over
the other replies to the same prompt. Each step makes one update from fresh replies, so nothing is clipped.
"""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float
from pydantic import Field

from flaxformer_lite.data.batches import Arrays
from flaxformer_lite.data.prompts import PromptReader, Prompts
from flaxformer_lite.decoding.generate import Draw
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.scoring import on_network
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.data_task import RowShape, Scoring, Settings
from flaxformer_lite.tasks.rewards import Rewards, columns_wanted
from flaxformer_lite.tasks.sampling import PromptRows, Reply, Sampling, SamplingSettings
from flaxformer_lite.tasks.task import START, Step
from flaxformer_lite.training.loss import Batch, cross_entropy, in_chunks
from flaxformer_lite.training.network import Network

logger = logging.getLogger(__name__)

_LOGGED = "_log "
_PATIENCE = 20
_WARNINGS = {
    "tied": "every group tied: all replies to a prompt got the same reward, which teaches nothing. Unless "
    "the task is learnt, try easier prompts, a graded reward, or a larger train.group_size",
    "cut": "every reply was cut off before it ended. Raise train.max_tokens, unless the reward needs no more",
}


class RewardSettings(SamplingSettings, frozen=True):
    group_size: Annotated[int, Field(ge=2, le=2**16)] = 8
    kl: Annotated[float, Field(ge=0)] = 0.0
    reward_weights: Annotated[
        tuple[float, ...],
        pydantic.BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
    ] = ()


class PolicyGradient(Sampling):
    name, settings = "reward", RewardSettings()
    scoring_keys = ("max_tokens", "temperature", "chat", "reward_weights")

    def __init__(self, given: Sequence[Any] = ()) -> None:
        """Functions, and the names of built-in ones."""
        self.given, self.data_reader = given, PromptReader(columns_wanted(given))

    def configured(self, train: pydantic.BaseModel) -> Self:
        task = super().configured(train)
        task.rewards, task.group = Rewards(self.given, task.settings.reward_weights), task.settings.group_size
        task._streaks = {}
        return task

    rewards: Rewards
    _streaks: dict[str, int]

    def frozen(self) -> dict[str, str]:
        return {"reference": START} if self.settings.kl else {}

    def batch(self, batch: Arrays, step: Step) -> Arrays:
        replies, places = self.replies(batch, step)
        arrays, count = self.laid_out(replies), len(replies)
        is_scored = step.has_weights and count
        self.rewards.steps = step.steps
        scores = self.rewards(replies, step.updates) if is_scored else np.zeros((len(self.given), count))
        returns = rewards = self.rewards.total(scores)
        logged = {"reward": rewards} | self._other_metrics(scores)
        if self.settings.kl:
            logged["kl"] = self._log_ratios(replies, arrays, step, len(places)) if is_scored else 0 * rewards
            returns = rewards - self.settings.kl * logged["kl"]
        advantages = np.zeros(count)
        if step.is_training:
            groups, size = returns.reshape(-1, self.group), self.group
            advantages = ((groups - groups.mean(axis=1, keepdims=True)) * size / (size - 1)).ravel()
            logged["tied"] = np.repeat(np.ptp(rewards.reshape(-1, size), axis=1) == 0, size)
        if step.is_training and is_scored:
            self._warn(step, "tied", logged["tied"].all())
            self._warn(step, "cut", arrays["_cut_off"][:-1].all())
        self.show(step, replies, [f"  [reward {reward:.3g}]" for reward in rewards])
        per_reply = {"_advantages": advantages} | {_LOGGED + name: values for name, values in logged.items()}
        arrays |= {name: np.pad(np.asarray(values, np.float32), (0, 1)) for name, values in per_reply.items()}
        return {name: array[places] for name, array in arrays.items()} | {"weights": batch["weights"]}

    def loss(self, model: Network, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """-A · log π(reply). Its value says nothing, so the reward is logged in its place, with a minus."""
        lengths = batch["segments"][:, -self.max_tokens :].sum(axis=1)
        metrics = {name.removeprefix(_LOGGED): x for name, x in batch.items() if name.startswith(_LOGGED)}
        metrics |= dict(
            loss=-metrics["reward"], reply_tokens=lengths, cut_off=batch["_cut_off"], tokens=lengths
        )
        return -batch["_advantages"] * self._log_probs(model, batch), metrics

    def _log_probs(self, model: Network, batch: Batch) -> Float[Array, " rows"]:
        def of_tokens(states: Array, targets: Array) -> Array:
            return -cross_entropy(self.policy_logits(model, states), targets, 0.0)[1]

        targets, is_real = (batch[name][:, -self.max_tokens :] for name in ("tokens", "segments"))
        states = self.reply_states(model, batch)
        return jnp.where(is_real > 0, in_chunks(of_tokens, model.chunk(states), states, targets), 0).sum(1)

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
        """Each of several functions has its mean over the replies that it applies to."""
        each = zip(self.rewards.each, scores, strict=True) if len(scores) > 1 else ()
        means = {r.name: np.nansum(row) / max(1, np.isfinite(row).sum()) for r, row in each}
        return {
            f"reward.{name}": np.full(scores.shape[1], x) for name, x in (self.rewards.logged | means).items()
        }

    def _warn(self, step: Step, kind: str, holds: Any) -> None:
        """The first time that it holds for a whole step, and whenever it has for many in a row."""
        if holds and kind not in self._streaks:
            logger.warning(f"In step {step.number + 1:,}, {_WARNINGS[kind]}.")
        if holds or kind in self._streaks:
            self._streaks[kind] = self._streaks.get(kind, 0) + 1 if holds else 0
        if self._streaks.get(kind) == _PATIENCE:
            logger.warning(f"For {_PATIENCE} steps in a row, {_WARNINGS[kind]}.")

    def rows(self, text: Prompts, shape: RowShape) -> PromptRows:
        rows = super().rows(text, shape)
        self.rewards.check(self._prompts[rows.numbers.start :], text.name)
        return rows

    def tuning_defaults(self, given: Settings, config: ModelConfig) -> Settings:
        rate = 2e-4 if given.get("lora.rank") else 1e-5
        size = 4 * given.get("train.group_size", RewardSettings().group_size)
        return super().tuning_defaults(given, config) | {
            "optimizer.learning_rate": rate,
            "train.batch_size": size,
        }

    def understood(self) -> dict[str, str]:
        terms = [f"{r.weight:g} × {r.name}".removeprefix("1 × ") for r in self.rewards.each]
        penalty = (
            f", less {self.settings.kl:g} × the KL divergence from the start" if self.settings.kl else ""
        )
        return {"Reward": " + ".join(terms) + penalty} | super().understood()

    def verdict(self, best: dict[str, Any]) -> str:
        return f"Validation reward {0 - best['valid_loss']:.4f}"

    def evaluate(self, model: Model, text: Prompts, scoring: Scoring) -> dict[str, Any]:
        """pass@k is the chance that one of k replies gets at least 1 from the first reward."""
        rows = self.rows(text, RowShape(model.tokenizer, model.config, model.config.context))
        size, each = self.group, []
        prompts_at_once = min(len(rows.numbers), max(1, 256 // size))
        for first in range(0, len(rows.numbers), prompts_at_once):
            chosen = rows.numbers[first : first + prompts_at_once]
            asked = [
                (prompt := self._prompts[number], Draw(prompt.ids, scoring.seed, number * size + j))
                for number in chosen
                for j in range(size)
            ]
            replies = self.written(model, asked, min(prompts_at_once * size, 64))
            ends = [(len(reply.draw.ids), not reply.draw.finished) for reply in replies]
            each.append(np.vstack([np.transpose(ends), self.rewards(replies, 0)]))
        lengths, is_cut, *scores = np.hstack(each)
        failed = (~(scores[0] >= 1)).reshape(-1, size).sum(axis=1).tolist()
        # Of all ways to choose k of a prompt's replies, the share in which not all fail (Chen et al. 2021).
        passes = {
            f"pass@{k}": 1 - float(np.mean([math.comb(n, k) / math.comb(size, k) for n in failed]))
            for k in sorted({size, *(2**power for power in range(size.bit_length()))})
        }
        others = {name: float(values[0]) for name, values in self._other_metrics(np.array(scores)).items()}
        sizes = dict(
            reply_tokens=float(lengths.mean()), cut_off=float(is_cut.mean()), prompts=len(rows.numbers)
        )
        found = {"reward": float(self.rewards.total(np.array(scores)).mean())} | passes | others | sizes
        return found | ({"left_out": rows.left_out} if rows.left_out else {})
