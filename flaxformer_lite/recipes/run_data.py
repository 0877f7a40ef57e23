"""A run's data: surveyed when the run begins, and read by the stored plan when it resumes."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping, Sequence

from flaxformer_lite.addresses import redacted
from flaxformer_lite.data import kinds
from flaxformer_lite.data.dataset import Corpus, Dataset
from flaxformer_lite.data.generated import UNSEEN_STEP, Batches
from flaxformer_lite.data.locations import Location, by_key, list_files
from flaxformer_lite.data.opening import STREAMED, open_splits
from flaxformer_lite.data.plan import DataPlan
from flaxformer_lite.data.readers.in_memory import InMemory
from flaxformer_lite.data.settings import PATH_ARGUMENTS, Data
from flaxformer_lite.data.survey.context import Wanted
from flaxformer_lite.data.survey.planning import idle_setting, survey, survey_whole
from flaxformer_lite.data.survey.resuming import recovered_plan, stored_plan
from flaxformer_lite.data.survey.validation import count_repeats
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.recipes.request import Request
from flaxformer_lite.recipes.resuming import another_run
from flaxformer_lite.recipes.schema import section
from flaxformer_lite.storage.directory import RunConfig, RunDirectory
from flaxformer_lite.storage.remote import RemoteFile

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunData:
    splits: Sequence[tuple[Dataset, Dataset]] = ()
    """The training and validation dataset of each source. There are none if the data was not read."""
    plan: DataPlan | None = None
    """A function's batches have none."""
    locations: Mapping[str, Location] = dataclasses.field(default_factory=dict)
    has_changed: bool = False
    """Whether the same files give other examples than when the run was last saved."""

    @property
    def training(self) -> list[Dataset]:
        return [train for train, _ in self.splits]

    @property
    def columns(self) -> list[str]:
        """Name the fields of the first file of pairs, labels or tags, for scoring to read too."""
        chosen = (kinds.PAIRS, kinds.LABELS, kinds.TAGGED)
        parts = (part for each in self.training if each.kind in chosen for part in each.parts)
        return next((list(part.file.columns.values()) for part in parts if part.file.fields), [])

    @property
    def fingerprints(self) -> dict[str, str]:
        sides = enumerate(("training", "validation"))
        return {name: " ".join(split[side].fingerprint for split in self.splits) for side, name in sides}


def new_data(request: Request, settings: Data, wanted: Wanted) -> RunData:
    if settings.function or settings.valid_function:
        return _batch_functions(request, settings)
    plan = survey(settings, listing := list_files(settings, request.records), wanted)
    if problem := idle_setting(settings, plan):
        raise UserError(problem)
    return _opened(plan, by_key(listing))


def resumed_data(
    request: Request, settings: Data, wanted: Wanted, run: RunDirectory, stored: RunConfig
) -> RunData:
    """Open the data as the run did. Other data is refused; the same files, read in a new way, are not."""
    trained, validated = (stored.text[side].split() for side in ("training", "validation"))
    is_new = settings.stream not in (None, stored.settings.get("data.stream"))
    if is_new and any(settings.stream != each.startswith(STREAMED) for each in trained):
        raise UserError(
            f"This run began {'without' if settings.stream else 'with'} a stream, and that cannot change."
        )
    if settings.function or settings.valid_function:
        data, has_same_files = _batch_functions(request, settings), False
    else:
        listing, text = list_files(settings, request.records), run.read_data_plan()
        plan = text and stored_plan(_parsed(text, run), settings, listing, wanted)
        has_same_files = bool(plan and not any(source.streaming for source in plan.sources))
        if not plan and stored.holds_out == "by input":
            plan = survey(settings, listing, wanted)
        fingerprints = list(zip(trained, validated, strict=True))
        is_even = stored.holds_out == "at even steps"
        plan = plan or recovered_plan(settings, listing, wanted, fingerprints, at_even_steps=is_even)
        data = _opened(plan, by_key(listing))
        if text is None and stored.holds_out != "by input":
            has_same_files = _seems_unchanged(data, settings, run, stored)
        if stored.holds_out != "by input" and not settings.overlap:
            _warn_of_repeats(data)
    for side, (name, fingerprint) in enumerate(data.fingerprints.items()):
        if fingerprint != stored.text[name] and not has_same_files:
            dataset = data.splits[0][side]
            also = ", or a picture or recording that it names has changed" if dataset.has_media else ""
            raise another_run(run, f"its {name} text is not the text in {dataset.name}{also}")
    return dataclasses.replace(data, has_changed=data.fingerprints != stored.text)


def read_dataset(request: Request, wanted: Wanted, splits: Sequence[str] = ("train",)) -> Dataset:
    """Read data for something other than a run, with nothing held out."""
    settings = section(Data, request.settings)
    if not (settings.train or settings.source or settings.target):
        raise UserError(
            f"Give paths or records as {argument('data')}, or {argument('source')} and {argument('target')}."
        )
    dataset, plan = survey_whole(settings, list_files(settings, request.records), wanted, splits)
    _log(plan)
    if problem := idle_setting(settings, plan):
        logger.warning(problem)
    return dataset


def _opened(plan: DataPlan, locations: Mapping[str, Location]) -> RunData:
    _log(plan)
    return RunData(open_splits(plan, locations), plan, locations)


def _log(plan: DataPlan) -> None:
    for note in plan.notes:
        logger.log(logging.WARNING if note.is_warning else logging.INFO, note.text)


def _parsed(text: bytes, run: RunDirectory) -> DataPlan:
    try:
        return DataPlan(**json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(
            f"data.json in {run.name} is damaged. Delete it, and the files are surveyed again."
        ) from error


def _warn_of_repeats(data: RunData) -> None:
    """Say if an earlier release's split has inputs on both sides. The model has seen them already."""
    for train, valid in data.splits:
        if not isinstance(train, Corpus) and (count := count_repeats(train, valid)):
            logger.warning(
                f"This run keeps the split that it began with, in which {count:,} of {valid.count:,} "
                "validation inputs are also trained on, so its scores look too good. A new run parts them."
            )


def _seems_unchanged(data: RunData, settings: Data, run: RunDirectory, stored: RunConfig) -> bool:
    """Judge whether a run that stored no plan, and so no checksums, is given the files that it had.

    They must be named and read as they were. Those that were written since the run was saved count as
    changed, unless the survey has something to say about them.
    """
    before, assumed = section(Data, stored.settings), ("reading", *PATH_ARGUMENTS)
    if any(redacted(getattr(before, key)) != redacted(getattr(settings, key)) for key in assumed):
        return False
    saved = run.metrics.stat().st_mtime if run.metrics.exists() else 0.0
    is_newer = any(_is_newer(location, saved) for location in data.locations.values())
    return not is_newer or bool(data.plan and any(note.is_warning for note in data.plan.notes))


def _is_newer(location: Location, time: float) -> bool:
    if isinstance(location.origin, RemoteFile):
        return not location.is_remote and os.path.getmtime(location.file.address) > time + 1
    return isinstance(location.origin, InMemory)


def _batch_functions(request: Request, data: Data) -> RunData:
    if data.paths or not data.function:
        raise UserError(
            "Batches from a function cannot be combined with files. "
            "Use functions for training and validation."
        )
    train = Batches.of(data.function, request.functions["data.function"])
    if data.valid_function:
        return RunData([(train, Batches.of(data.valid_function, request.functions["data.valid_function"]))])
    return RunData([(train, dataclasses.replace(train, first_step=UNSEEN_STEP))])
