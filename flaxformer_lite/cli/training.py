"""Commands that plan, run and compare training."""

import json
import os
import shlex
from typing import Annotated, Any

from typer import Argument, Option

import flaxformer_lite as fl
from flaxformer_lite.cli.options import (
    AsJson,
    Columns,
    Data,
    Encoding,
    Reward,
    Sets,
    Source,
    Target,
    show,
)
from flaxformer_lite.errors import UserError
from flaxformer_lite.views.terminal import printable


def train(
    recipe: Annotated[
        str | None, Argument(metavar="[RECIPE]", help="A TOML file or a preset's name.")
    ] = None,
    data: Data = None,
    source: Source = None,
    target: Target = None,
    valid_data: Annotated[
        list[str] | None, Option(metavar="PATH", help="Validation text, in place of the last tenth.")
    ] = None,
    valid_source: Annotated[str | None, Option(metavar="FILE", help="Validation sources.")] = None,
    valid_target: Annotated[str | None, Option(metavar="FILE", help="Validation targets.")] = None,
    init: Annotated[str | None, Option(metavar="MODEL", help="Fine-tune this model.")] = None,
    task: Annotated[
        str | None, Option(metavar="NAME", help="What to learn, or module:Class; by default it is detected.")
    ] = None,
    reward: Reward = None,
    teacher: Annotated[str | None, Option(metavar="MODEL", help="Distil this model.")] = None,
    branch: Annotated[
        str | None, Option(metavar="RUN@STEP", help="Go on from this checkpoint, as a new run in --out.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="The run directory; by default one under runs/.")
    ] = None,
    sets: Sets = None,
    columns: Columns = None,
    encoding: Encoding = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Say what was understood, show two examples, and train nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model, or resume its run. With no arguments, a short demo."""
    import jax

    from flaxformer_lite.api import default_out
    from flaxformer_lite.runs.dry_run import dry_run_in_words
    from flaxformer_lite.storage.directory import RunDirectory
    from flaxformer_lite.tasks import TASKS

    if as_json and not dry_run:
        raise UserError("--json goes with --dry-run. A run's figures are in its metrics.jsonl.")
    fl.setup()
    out = out or (None if branch else default_out(recipe, data or source, init))
    overrides = [
        *(sets or ()),
        *(f"data.{key}={value}" for key, value in dict(columns=columns, encoding=encoding).items() if value),
    ]
    events: dict[str, Any] = {}
    arguments: dict[str, Any] = dict(
        data=data or None, source=source, target=target, valid_data=valid_data or None,
        valid_source=valid_source, valid_target=valid_target, init=init, task=task, out=out,
        reward=reward or None, teacher=teacher, branch=branch, overrides=overrides,
    )  # fmt: skip
    if dry_run:
        found = fl.train(recipe, dry_run=True, **arguments)
        show(json.dumps(found, ensure_ascii=False) if as_json else dry_run_in_words(found))
        return
    model = fl.train(recipe, callbacks=[lambda event: events.update(finish=event)], **arguments)
    if jax.process_index() or out is None:
        return
    stored, best = RunDirectory(out).read_config(), events["finish"].metrics
    reader = TASKS.get(stored.task or "", fl.Task())
    show(f"{reader.verdict(best)} at step {best['step']:,}. Curves: {os.path.join(out, 'loss.png')}")
    if not reader.next_command or (model.config.layers and not model.config.predicts_next_token):
        return
    needs_sample = jax.process_count() == 1 and not events["finish"].predictions
    if needs_sample and (sample := reader.closing_sample(model, events["finish"].samples)):
        show(f"\nSample:\n{printable(sample)}")
    parts = [
        word for part in model.parts for word in ("--part", f"{part}={stored.settings[f'parts.{part}']}")
    ]
    show(f"\nTry next: flaxformer-lite {reader.next_command.format(printable(shlex.join([out, *parts])))}")


def sweep(
    file: Annotated[str, Argument(metavar="FILE", help="A TOML file of variants or a grid.")],
    out: Annotated[str, Option(metavar="DIR", help="Where the runs, tables and plot go.")],
    data: Data = None,
    source: Source = None,
    target: Target = None,
    sets: Sets = None,
) -> None:
    """Train variants of a recipe over several seeds, and tabulate them."""
    from flaxformer_lite.runs.sweep_tables import markdown_table

    fl.setup()
    show(
        markdown_table(
            fl.sweep(file, out=out, data=data or None, source=source, target=target, overrides=sets)
        ),
        end="",
    )


def plot(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Run directories, or a sweep's folder.")],
    out: Annotated[str, Option(metavar="PICTURE", help="A .png, .svg, .pdf or .jpg file.")],
    metric: Annotated[
        str | None, Option(metavar="NAME", help="Any logged metric; * matches anything.")
    ] = None,
    x: Annotated[
        str, Option("--x", metavar="AXIS", help="steps, tokens or flops; for final losses, compute or size.")
    ] = "steps",
) -> None:
    """Draw the losses, or another metric, of runs or a sweep."""
    fl.plot(runs, out=out, metric=metric, x=x)
    show(out)
