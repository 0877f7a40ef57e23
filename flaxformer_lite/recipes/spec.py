"""What resolving a request gives: first a draft, and then, for some number of devices, the whole run."""

import dataclasses
from collections.abc import Mapping, Sequence

from flaxformer_lite.data.batches import Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.inference.stored import StoredModel
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.recipes.run_data import RunData
from flaxformer_lite.recipes.schema import Recipe
from flaxformer_lite.storage.directory import RunConfig, RunDirectory, Start
from flaxformer_lite.tasks.pictures import FrozenTower
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.tokenizing.tokenizer import Tokenizer
from flaxformer_lite.training.costs import Workload
from flaxformer_lite.training.tuning import Tuning


@dataclasses.dataclass(frozen=True)
class Draft:
    """All that is known before anything is tokenized.

    The vocabulary, batch size and length are still open.
    """

    request: Request
    run: RunDirectory | None
    """None if the recipe is only being sized up, so that it need not be one that could train."""
    stored: RunConfig | None
    """What the run's directory held, if it resumes."""
    changes: Mapping[str, str]
    """A notice for each key that differs from the stored run's."""
    recipe: Recipe
    given: frozenset[str]
    """The keys that the user or the user's task has set."""
    data: RunData
    task: Task
    frozen: Mapping[str, StoredModel | None]
    """The task's other models. None is the one that the run started from."""
    start_from: StoredModel | None
    """The starting model, with its edits."""
    start: Start
    tuning: Tuning
    workload: Workload


@dataclasses.dataclass(frozen=True)
class RunSpec(Draft):
    """All that a run needs. If the data was not read, the rows are blank and nothing validates."""

    tokenizer: Tokenizer | None
    train_rows: Rows
    validation: Sequence[tuple[Dataset, Rows]]
    """There is one for each source."""
    tower: FrozenTower | None = None
    """If the rows use one, the trainer lends it the weights."""
