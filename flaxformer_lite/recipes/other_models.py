"""The models that a run starts from or learns from are known by their weights, and not by their names."""

import contextlib
import os

from flaxformer_lite.addresses import is_remote
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.inference.loading import open_model
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.recipes.spec import RunSpec
from flaxformer_lite.storage.checkpoints import folders
from flaxformer_lite.storage.directory import RunDirectory, Start
from flaxformer_lite.tasks.distillation import TEACHER


def checked_fingerprints(spec: RunSpec, run: RunDirectory) -> dict[str, str]:
    """Return the fingerprints for the run to store, and refuse a model that has changed since it began."""
    found = {f"frozen.{name}": model.fingerprint() for name, model in spec.frozen.items() if model}
    if spec.stored is None:
        return found | ({"init": spec.start_from.fingerprint()} if spec.start_from else {})
    start = spec.stored.start
    # Runs without fingerprints have only the teacher's step to go by.
    if start.teacher_step not in (None, spec.start.teacher_step):
        raise _changed(run, f"frozen.{TEACHER}")
    # A run that has a checkpoint does not need its starting model, so that is compared only if it is given.
    request = spec.request
    init = request.settings.get("init") if folders(run) else spec.recipe.init
    check_unchanged(run, start, found | fingerprints_by_name(init, None, request.parts))
    return start.fingerprints | found


def fingerprints_by_name(init: str | None, teacher: str | None, parts: Parts) -> dict[str, str]:
    """Fingerprint those of these two that still open. A model on the hub is not downloaded for this."""
    found = {}
    for key, name, own in (("init", init, parts), (f"frozen.{TEACHER}", teacher, None)):
        if name and (is_remote(name) or os.path.isdir(os.path.expanduser(name))):
            with contextlib.suppress(UserError):
                found[key] = open_model(name, parts=own).fingerprint()
    return found


def check_unchanged(run: RunDirectory, start: Start, found: dict[str, str]) -> None:
    for key, fingerprint in found.items():
        if start.fingerprints.get(key, fingerprint) != fingerprint:
            raise _changed(run, key)


def _changed(run: RunDirectory, key: str) -> UserError:
    if key == "init":
        return UserError(
            f"The model that {run.name} started from has changed since. To go on with the run as it is, "
            f"leave out {argument('init')}. To start from the new model, choose another {argument('out')}."
        )
    return UserError(
        f"The {key.removeprefix('frozen.')} of {run.name} has changed since the run began. Put the "
        f"original back, or choose another {argument('out')}, perhaps with this run as {argument('init')}."
    )
