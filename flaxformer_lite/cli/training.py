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
    PartNames,
    Sets,
    Source,
    Target,
    imported_parts,
    show,
)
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
    out: Annotated[
        str | None, Option(metavar="DIR", help="The run directory; by default one under runs/.")
    ] = None,
    sets: Sets = None,
    columns: Columns = None,
    encoding: Encoding = None,
) -> None:
    """Train a model, or resume its run. With no arguments, a short demo."""
    import jax

    from flaxformer_lite.api import default_out

    fl.setup()
    out = out or default_out(recipe, data or source, init)
    overrides = [
        *(sets or ()),
        *(f"data.{key}={value}" for key, value in dict(columns=columns, encoding=encoding).items() if value),
    ]
    results: dict[str, Any] = {}

    def keep(event: "fl.Event") -> None:
        if event.kind == "finish":
            results.update(event.metrics)

    model = fl.train(
        recipe, data=data or None, source=source, target=target, valid_data=valid_data or None,
        valid_source=valid_source, valid_target=valid_target, init=init, out=out, overrides=overrides,
        callbacks=[keep],
    )  # fmt: skip
    if jax.process_index():
        return
    show(
        f"Validation loss {results['valid_loss']:.4f} nats per token ({results['bits_per_byte']:.3f} bits "
        f"per byte) at step {results['step']:,}. Curves: {os.path.join(out, 'loss.png')}"
    )
    name = shlex.join(
        [out, *(word for part in model.parts for word in ("--part", f"{part}=MODULE:FUNCTION"))]
    )
    if model.config.encoder_layers:
        show(f"\nTry next: flaxformer-lite translate {name} --input FILE")
        return
    if jax.process_count() == 1:
        sample = model.generate([""], max_tokens=min(model.config.context, 128), seed=0)[0]
        show(f"\nSample:\n{printable(sample.strip())}")
    show(f'\nTry next: flaxformer-lite generate {name} --prompt "The"')


def sweep(
    file: Annotated[str, Argument(metavar="FILE", help="A TOML file of variants or a grid.")],
    out: Annotated[str, Option(metavar="DIR", help="Where the runs, tables and plot go.")],
    data: Data = None,
    source: Source = None,
    target: Target = None,
    sets: Sets = None,
) -> None:
    """Train variants of a recipe over several seeds, and tabulate them."""
    from flaxformer_lite.runs.sweeps import markdown_table

    fl.setup()
    show(
        markdown_table(
            fl.sweep(file, out=out, data=data or None, source=source, target=target, overrides=sets)
        ),
        end="",
    )


def plot(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Run directories.")],
    out: Annotated[str, Option(metavar="PICTURE", help="A .png, .svg, .pdf or .jpg file.")],
) -> None:
    """Compare the loss curves of runs."""
    fl.plot(runs, out=out)
    show(out)


def describe(
    name: Annotated[
        str, Argument(metavar="MODEL|PRESET|RECIPE", help="Presets: original, gpt2, gpt3-175b, llama3-405b.")
    ],
    devices: Annotated[int, Option(help="Plan for this many devices.")] = 1,
    as_json: AsJson = False,
    sets: Sets = None,
    parts: PartNames = None,
) -> None:
    """Count parameters, FLOPs and memory, without allocating anything."""
    from flaxformer_lite.runs.costs import readable_bytes

    facts = fl.describe(name, devices=devices, overrides=sets, parts=imported_parts(parts))
    if as_json:
        return show(json.dumps(facts, indent=2))
    config, export = facts["config"], facts["export"]
    memory = {name: readable_bytes(count) for name, count in facts["memory"].items()}
    lines = {
        "shape": ", ".join(
            f"{key} {config[key]:,}"
            for key in ("encoder_layers", "layers", "width", "heads", "context", "vocab_size")
            if config[key]
        ),
        "parameters": f"{facts['parameters']:,}",
        "FLOPs per token": f"{facts['flops_per_token']:,} in training, a third of that to generate",
        "training memory": f"{memory['training']} on each of {devices} device(s), "
        f"with {facts['rows_per_device']} × {facts['sequence_length']} tokens each",
        **{f"  {part}": memory[part] for part in ("weights", "gradients", "optimizer", "activations")},
        "cache": f"{memory['cache']} for one sequence that fills the context",
        "export": f"no: {export['family']} needs {', '.join(export['needs'])}"
        if export["needs"]
        else f"as {export['family']}",
    }
    show("\n".join(f"{label:<17}{text}" for label, text in lines.items()))
