"""Learning a teacher's whole distribution over the next token, and not only the one token that came."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import Field

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Arrays
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.tasks.facts import Architecture, RowShape, Step
from flaxformer_lite.tasks.sampling import Sampling
from flaxformer_lite.tasks.settings import NO_SETTING, Temperature
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.training.loss import Batch, in_chunks, position_losses
from flaxformer_lite.training.network import Network

TEACHER = "teacher"


def divergence(
    first: Float[Array, "*batch vocab"], second: Float[Array, "*batch vocab"]
) -> Float[Array, "*batch"]:
    """KL(p ‖ q) = Σ p (log p - log q), for the softmaxes p and q of two logits."""
    log_p, log_q = jax.nn.log_softmax(first), jax.nn.log_softmax(second)
    return (jnp.exp(log_p) * (log_p - log_q)).sum(axis=-1)


@dataclasses.dataclass(frozen=True)
class _Taught(Task):
    """A task with a teacher. Both models' logits are made a few positions at a time."""

    temperature: Temperature = 1.0
    teacher_dtype: Literal["float32", "bfloat16", "float16", "int8", "int4"] | None = None
    vocabulary: int | None = dataclasses.field(default=None, metadata=NO_SETTING)
    """The tokenizer's size. Either model may have rows of padding beyond it."""

    needs = ("teacher",)

    def prepared(self, datasets: Sequence[Dataset], shape: RowShape) -> Task:
        task = dataclasses.replace(self, vocabulary=shape.tokenizer.size) if datasets else self
        return super(_Taught, task).prepared(datasets, shape)

    def shared(self, model: Network) -> int:
        return self.vocabulary or min(model.config.vocab_size, model.frozen(TEACHER).config.vocab_size)


@dataclasses.dataclass(frozen=True)
class Distillation(_Taught):
    """Distillation on given text, which another task reads (Hinton et al. 2015)."""

    teacher_weight: Annotated[float, Field(gt=0, le=1)] = 0.5

    loss_keys, validation_keys = ("loss", "label_smoothing"), ()

    def loss(self, model: Network, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """α T² KL(teacher ‖ student) at the temperature T, plus (1 - α) times the cross-entropy.

        A temperature shrinks the gradient by T², which the factor restores. The logged loss is the
        cross-entropy alone, so that the run can be compared with one that has no teacher.
        """
        teacher, size = model.frozen(TEACHER), self.shared(model)
        alpha, t = self.teacher_weight, self.temperature

        def losses(ours: Array, theirs: Array, targets: Array) -> tuple[Array, dict[str, Array]]:
            logits, settings = model.logits(ours), model.settings
            hard, plain = position_losses(logits, targets, settings.label_smoothing, settings.token_loss)
            soft = divergence(teacher.logits(theirs)[..., :size] / t, logits[..., :size] / t)
            return alpha * t**2 * soft + (1 - alpha) * hard, {"loss": plain, "kl": soft}

        states, weights = model.states(batch), model.settings.counted(batch["weights"])
        return in_chunks(
            losses, model.chunk(states, 2), states, teacher.states(batch), batch["targets"], weights=weights
        )


@dataclasses.dataclass(frozen=True)
class OnPolicyDistillation(_Taught, Sampling):
    """Distillation on the student's own replies, which corrects its own mistakes (Agarwal et al. 2024)."""

    name = "on-policy distillation"

    def accepts(self, kind: kinds.Kind | None, model: Architecture) -> bool:
        return kind is kinds.PROMPTS

    def batch(self, batch: Arrays, step: Step) -> Arrays:
        replies, places = self.replies(batch, step)
        self.show(step, replies, [""] * len(replies))
        arrays = {name: array[places] for name, array in self.laid_out(replies).items()}
        written = arrays["segments"][:, -self.reply_length :] | (not step.has_weights)
        return arrays | {"weights": written * batch["weights"]}

    def loss(self, model: Network, batch: Batch) -> Array:
        """KL(student ‖ teacher) at each place of the reply.

        This way round, a student that cannot cover all the teacher might say keeps to part of it.
        """
        teacher, size = model.frozen(TEACHER), self.shared(model)

        def losses(ours: Array, theirs: Array) -> Array:
            return divergence(
                self.policy_logits(model, ours, size), self.policy_logits(teacher, theirs, size)
            )

        states, weights = self.reply_states(model, batch), model.settings.counted(batch["weights"])
        return in_chunks(
            losses, model.chunk(states, 2), states, self.reply_states(teacher, batch), weights=weights
        )
