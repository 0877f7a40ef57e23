"""Learning a teacher's whole distribution over the next token, and not only the one token that came."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import Field

from flaxformer_lite.data.batches import Arrays
from flaxformer_lite.data.prompts import PromptReader, Prompts
from flaxformer_lite.data.text import Text
from flaxformer_lite.tasks.data_task import BuiltIn, Settings, Temperature
from flaxformer_lite.tasks.sampling import Sampling, SamplingSettings
from flaxformer_lite.tasks.task import Step
from flaxformer_lite.training.loss import Batch, in_chunks, position_losses
from flaxformer_lite.training.network import Network

TEACHER = "teacher"


class _TeacherSettings(Temperature, frozen=True):
    teacher_dtype: Literal["float32", "int8"] | None = None


class DistillationSettings(_TeacherSettings, frozen=True):
    teacher_weight: Annotated[float, Field(gt=0, le=1)] = 0.5


class _OnPolicySettings(_TeacherSettings, SamplingSettings, frozen=True):
    pass


def divergence(
    first: Float[Array, "*batch vocab"], second: Float[Array, "*batch vocab"]
) -> Float[Array, "*batch"]:
    """KL(p ‖ q) = Σ p (log p - log q), for the softmaxes p and q of two logits."""
    log_p, log_q = jax.nn.log_softmax(first), jax.nn.log_softmax(second)
    return (jnp.exp(log_p) * (log_p - log_q)).sum(axis=-1)


class Taught:
    """This mixin is for tasks with a teacher. Both models' logits are made a few positions at a time."""

    tokens: int | None = None
    """The size of the vocabulary. Either model may have rows of padding beyond it."""

    def shared(self, model: Network) -> int:
        return self.tokens or min(model.config.vocab_size, model.frozen(TEACHER).config.vocab_size)


class Distillation(Taught, BuiltIn):
    """On given text, which another task reads (Hinton et al. 2015)."""

    settings, loss_keys, scoring_keys = DistillationSettings(), ("loss", "label_smoothing"), ()

    def loss(self, model: Network, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """α T² KL(teacher ‖ student) at the temperature T, plus (1 - α) times the cross-entropy.

        A temperature shrinks the gradient by T², which the factor restores. The logged loss is the
        cross-entropy alone, so that the run can be compared with one that has no teacher.
        """
        teacher, size = model.frozen(TEACHER), self.shared(model)
        alpha, t = self.settings.teacher_weight, self.settings.temperature

        def losses(ours: Array, theirs: Array, targets: Array) -> tuple[Array, dict[str, Array]]:
            logits, settings = model.logits(ours), model.settings
            hard, plain = position_losses(logits, targets, settings.label_smoothing, settings.token_loss)
            soft = divergence(teacher.logits(theirs)[..., :size] / t, logits[..., :size] / t)
            return alpha * t**2 * soft + (1 - alpha) * hard, {"loss": plain, "kl": soft}

        states = model.states(batch)
        return in_chunks(losses, model.chunk(states, 2), states, teacher.states(batch), batch["targets"])


class OnPolicyDistillation(Taught, Sampling):
    """On the student's own replies, so that it is corrected where it goes itself (Agarwal et al. 2024)."""

    name, settings = "on-policy distillation", _OnPolicySettings()
    data_reader = PromptReader()

    def accepts(self, text: Text | None, shape: Settings) -> bool:
        return isinstance(text, Prompts)

    def batch(self, batch: Arrays, step: Step) -> Arrays:
        replies, places = self.replies(batch, step)
        self.show(step, replies, [""] * len(replies))
        arrays = {name: array[places] for name, array in self.laid_out(replies).items()}
        written = arrays["segments"][:, -self.max_tokens :] | (not step.has_weights)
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

        states = self.reply_states(model, batch)
        return in_chunks(losses, model.chunk(states, 2), states, self.reply_states(teacher, batch))
