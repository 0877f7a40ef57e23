"""One file for each kind of training. Nothing outside this package asks which kind it has."""

from flaxformer_lite.data.text import Text
from flaxformer_lite.tasks.chat import Chat
from flaxformer_lite.tasks.classification import Classification
from flaxformer_lite.tasks.completion import Completion
from flaxformer_lite.tasks.language_modelling import LanguageModelling
from flaxformer_lite.tasks.own_batches import OwnBatches
from flaxformer_lite.tasks.preference import Preference
from flaxformer_lite.tasks.task import Settings, Task
from flaxformer_lite.tasks.translation import Translation

TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        OwnBatches(),
        Classification(),
        Preference(),
        Translation(),
        Chat(),
        Completion(),
        LanguageModelling(),
    )
}
"""The first that accepts the data gets it."""


def task_for(text: Text | None, shape: Settings) -> Task:
    return next(task for task in TASKS.values() if task.accepts(text, shape))
