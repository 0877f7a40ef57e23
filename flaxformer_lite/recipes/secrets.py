"""A run stores its addresses without their passwords and queries, so it needs them again to resume."""

import logging
from typing import Any

from flaxformer_lite.addresses import HIDDEN, redacted
from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.recipes.request import TRAINING_FILES, VALIDATION_FILES, override
from flaxformer_lite.recipes.schema import section
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tasks.facts import Settings

logger = logging.getLogger(__name__)

_FILE_KEYS = (*TRAINING_FILES, *VALIDATION_FILES)


def with_addresses_given(stored: Settings, given: Settings, run: RunDirectory) -> Settings:
    """Apply the given settings to the stored ones, and refuse if an address still lacks its secret."""
    # An address that is given again is no new data, so it does not displace the run's other files.
    again = {
        key: given[key]
        for key in given.keys() & set(_FILE_KEYS)
        if given[key] != redacted(given[key]) == redacted(stored.get(key))
    }
    settings = override(stored, {key: x for key, x in given.items() if key not in again}) | again
    for key in _FILE_KEYS:
        if address := _first_redacted(settings.get(key)):
            name = {"data.train": "data", "data.valid": "valid_data"}.get(key, key.removeprefix("data."))
            raise UserError(
                f"{run.name} reads {address} and does not store a password or a query. "
                f"Give the whole address again, as {argument(name)}."
            )
    return settings


def _first_redacted(paths: Any) -> str | None:
    return next((p for p in (paths if isinstance(paths, list) else [paths]) if p and HIDDEN in p), None)


def remove_stored_secrets(run: RunDirectory) -> None:
    """Redact what an earlier release stored: whole addresses, and metrics that were named after them."""
    if not run.is_run:
        return
    settings = run.read_config().settings
    if _first_redacted(redacted(settings.get("data.train"))):
        names = [f"valid_loss.{name}" for name in section(Data, settings).source_names]
        if (rows := [_renamed(row, names) for row in run.read_metrics()]) != run.read_metrics():
            run.write_metrics(rows)
    if redacted(settings) != settings:
        run.redact_config()
        logger.info(f"{run.name} no longer stores the password or query of any address. Give them to resume.")


def _renamed(row: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Rename the sources in a row of metrics.

    A row lists the sources' validation losses in the order of the sources.
    """
    old = [name for name in row if name.startswith("valid_loss.")]
    new = dict(zip(old, names, strict=True)) if len(old) == len(names) > 1 else {}
    return {new.get(name, name): value for name, value in row.items()}
