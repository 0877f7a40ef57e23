"""One file for each kind of training. Nothing outside this package asks which kind it has."""

from flaxformer_lite.tasks.chat import Chat
from flaxformer_lite.tasks.classification import Classification
from flaxformer_lite.tasks.completion import Completion
from flaxformer_lite.tasks.contrastive import Contrastive
from flaxformer_lite.tasks.distillation import Distillation, OnPolicyDistillation
from flaxformer_lite.tasks.language_modelling import LanguageModelling
from flaxformer_lite.tasks.masked import Masked
from flaxformer_lite.tasks.own_batches import OwnBatches
from flaxformer_lite.tasks.policy_gradient import PolicyGradient
from flaxformer_lite.tasks.preference import Preference
from flaxformer_lite.tasks.settings import setting_types, settings_of
from flaxformer_lite.tasks.spans import Spans
from flaxformer_lite.tasks.tagging import Tagging
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.tasks.transcription import Transcription
from flaxformer_lite.tasks.translation import Translation

TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        OwnBatches(),
        Transcription(),
        PolicyGradient(),
        OnPolicyDistillation(),
        Masked(),
        Spans(),
        Contrastive(),
        Tagging(),
        Classification(),
        Preference(),
        Translation(),
        Chat(),
        Completion(),
        LanguageModelling(),
    )
}
"""Unless one is named, the first that accepts the data gets it."""

_ALL = (*TASKS.values(), Distillation())
SETTING_TYPES = {name: kind for task in _ALL for name, kind in setting_types(task).items()}
SETTING_DEFAULTS = {name: value for task in _ALL for name, value in settings_of(task).items()}
"""The keys of a recipe's `train` section that belong to built-in tasks."""
