"""Calling reward functions as TRL does, and saying which prompt one failed on."""

import asyncio
import dataclasses
import functools
import inspect
import logging
import math
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from flaxformer_lite.errors import UserError
from flaxformer_lite.tasks.answers import answer_field, built_in_reward, has_answer, needs_math_verify
from flaxformer_lite.tasks.facts import Step
from flaxformer_lite.tasks.formulas import require_math_verify
from flaxformer_lite.tasks.sampling import Prompt, Reply

logger = logging.getLogger(__name__)

_PATIENCE = 20
_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class RewardError(UserError):
    """Nothing is wrong with the model, so the run is saved before it stops."""


@dataclasses.dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float
    answers: str | None
    """The field that the built-in one reads."""

    @property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @property
    def takes_any(self) -> bool:
        return any(each.kind == each.VAR_KEYWORD for each in self.parameters)

    @property
    def named(self) -> list[inspect.Parameter]:
        return [each for each in self.parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def columns_wanted(given: Sequence[Any]) -> tuple[str, ...] | None:
    """Name the fields that these functions can read. None means all of them."""
    rewards = Rewards(given, ()).each
    if any(reward.takes_any for reward in rewards):
        return None
    return tuple(sorted({each.name.lower() for reward in rewards for each in reward.named}))


class Rewards:
    """A weighted sum of functions. Each is given every reply of a step in one call."""

    def __init__(self, given: Sequence[Any], weights: Sequence[float]) -> None:
        if weights and len(weights) != len(given):
            raise UserError(f"train.reward_weights has {len(weights)} number(s), for {len(given)} reward(s).")
        functions = [built_in_reward(each) if isinstance(each, str) else each for each in given]
        names = [getattr(getattr(f, "func", f), "__name__", type(f).__name__).strip("<>") for f in functions]
        names = [f"{name}_{i + 1}" if names.count(name) > 1 else name for i, name in enumerate(names)]
        fields = [answer_field(each) if isinstance(each, str) else None for each in given]
        self.each = list(map(Reward, names, functions, weights or [1.0] * len(given), fields))
        self.logged: dict[str, float] = {}
        """The newest value of each metric that a function has passed to `log_metric`."""
        self._columns: dict[str, None] = {}
        self._said: set[str] = set()
        self._streaks: dict[str, int] = {}

    def check(self, prompts: Sequence[Prompt], name: str) -> None:
        """Refuse now what would fail at the first reply."""
        columns = dict.fromkeys(column for prompt in prompts for column in prompt.example["columns"])
        if taken := [column for column in columns if column in _GIVEN]:
            raise UserError(f"{name} has a field {taken[0]!r}, and a reward has another use for that name.")
        known = {*_GIVEN, *map(str.lower, columns)}
        for reward in self.each:
            for wanted in reward.named:
                if wanted.default is wanted.empty and wanted.name.lower() not in known:
                    raise UserError(
                        f"The reward {reward.name} takes {wanted.name!r}, and {name} has no such field. "
                        "A reward is called as f(prompts=, completions=, **fields). For the built-in one, "
                        "name the field of answers as answer=FIELD."
                    )
            if reward.answers:
                _check_answers(prompts, reward.answers, name)
        self._columns |= columns

    def __call__(self, replies: Sequence[Reply], step: Step) -> Float[np.ndarray, "rewards replies"]:
        """Return each function's scores, with NaN where it does not apply."""
        scores = np.array([self._scores(reward, replies, step) for reward in self.each], np.float64)
        if any(reward.answers and np.isnan(row).any() for reward, row in zip(self.each, scores, strict=True)):
            try:
                require_math_verify("A reply gives its answer as a formula.")
            except UserError as error:
                if not step.has_weights:  # This is `evaluate`, whose figures would be too low.
                    raise
                self._say(f"{error} Until then, the reward answer leaves such replies out.", "formula")
        elif (unscored := np.isnan(scores).all(axis=0)).any():
            prompt = replies[int(unscored.argmax())].prompt
            self._say(
                f"Every reward gave None for a reply to {str(prompt)!r}. Such a reply is left out.", "None"
            )
        return scores

    def total(self, scores: Float[np.ndarray, "rewards replies"]) -> Float[np.ndarray, " replies"]:
        """Return the weighted sum, which is NaN for a reply that no function scored."""
        total = np.array([reward.weight for reward in self.each]) @ np.nan_to_num(scores)
        return np.where(np.isnan(scores).all(axis=0), np.nan, total)

    def warn_if(self, holds: Any, message: str, step: Step) -> None:
        """Warn the first time that something holds for a whole step, and whenever it has for many steps."""
        if holds and message not in self._streaks:
            logger.warning(f"In step {step.number + 1:,}, {message}.")
        if holds or message in self._streaks:
            self._streaks[message] = self._streaks.get(message, 0) + 1 if holds else 0
        if self._streaks.get(message) == _PATIENCE:
            logger.warning(f"For {_PATIENCE} steps in a row, {message}.")

    def _scores(self, reward: Reward, replies: Sequence[Reply], step: Step) -> list[float]:
        try:
            result = self._call(reward, replies, step)
        except Exception as error:
            raise self._raised(reward, replies, step, error) from error
        scores = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(scores, list | tuple) or len(scores) != len(replies):
            what = f"{len(scores)} values" if isinstance(scores, list | tuple) else repr(scores)[:60]
            raise RewardError(
                f"The reward {reward.name} returned {what}, and must return a list with a number for each of "
                f"the {len(replies)} completions. The first was for the prompt {str(replies[0].prompt)!r}."
            )
        for score, reply in zip(scores, replies, strict=True):
            if score is not None and not _is_number(score):
                raise RewardError(
                    f"The reward {reward.name} returned {repr(score)[:60]} {_about(reply)}. It must return a "
                    "finite number, or None or NaN where it does not apply."
                )
        return [math.nan if score is None else float(score) for score in scores]

    def _raised(self, reward: Reward, replies: Sequence[Reply], step: Step, error: Exception) -> RewardError:
        """Word a function's error. It is given the replies one by one, to find one that causes it."""
        where = f"on {len(replies)} replies together, the first {_about(replies[0])}"
        for reply in replies:
            try:
                self._call(reward, [reply], step)
            except Exception as again:
                if repr(again) == repr(error):
                    where = _about(reply)
                    break
        return RewardError(f"The reward {reward.name} raised {type(error).__name__} ({error}) {where}.")

    def _call(self, reward: Reward, replies: Sequence[Reply], step: Step) -> Any:
        examples = [reply.prompt.example for reply in replies]
        columns = {name: [example["columns"].get(name) for example in examples] for name in self._columns}
        # The built-in reward must know that a reply which was cut off is still reasoning.
        texts = [(reply.prompt.opened if reward.answers else "") + reply.text for reply in replies]
        arguments = {name: values for name, values in columns.items() if name != "prompt"} | dict(
            prompts=[example["prompt"] for example in examples],
            completions=[
                text if isinstance(example["prompt"], str) else [dict(role="assistant", content=text)]
                for text, example in zip(texts, examples, strict=True)
            ],
            completion_ids=[list(reply.draw.ids) for reply in replies],
            trainer_state=types.SimpleNamespace(global_step=step.updates, max_steps=step.steps),
            log_metric=lambda name, value: self.logged.update({str(name): float(value)}),
            log_extra=lambda *_: self._say("What a reward passes to log_extra is not kept.", "log_extra"),
        )
        in_any_case = {name.lower(): value for name, value in (columns | arguments).items()}
        named = {p.name: in_any_case[p.name.lower()] for p in reward.named if p.name.lower() in in_any_case}
        result = reward.function(**(arguments if reward.takes_any else {}) | named)
        if not inspect.iscoroutine(result):
            return result
        return asyncio.run_coroutine_threadsafe(result, _event_loop()).result()

    def _say(self, message: str, kind: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            logger.warning(message)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Start one loop for all asynchronous rewards, since their locks and clients belong to a loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _check_answers(prompts: Sequence[Prompt], field: str, name: str) -> None:
    for prompt in prompts:
        columns = {column.lower(): value for column, value in prompt.example["columns"].items()}
        if not has_answer(value := columns.get(field.lower())):
            raise UserError(
                f"In {name}, the {field} to {str(prompt)!r} is {str(value)[:40]!r}. "
                "It must be one number or text."
            )
        if needs_math_verify(value):
            require_math_verify(
                f"In {name}, the {field} to {str(prompt)!r} is the formula {str(value)[-40:]!r}."
            )


def _is_number(score: Any) -> bool:
    try:
        return not isinstance(score, str) and not abs(float(score)) >= 1e30
    except (TypeError, ValueError, RuntimeError):
        return False


def _about(reply: Reply) -> str:
    return f"for the prompt {str(reply.prompt)!r} and the reply {reply.text[:160]!r}"
