"""Commands that size up a model, and try a machine."""

import json
from typing import Annotated, Any

from typer import Argument, Exit, Option

import flaxformer_lite as fl
from flaxformer_lite.cli.options import AsJson, PartNames, Sets, imported_parts, show


def describe(
    name: Annotated[
        str,
        Argument(
            metavar="MODEL|PRESET|RECIPE", help="Presets: original, gpt2, gpt3-175b, llama3-8b, llama3-405b."
        ),
    ],
    devices: Annotated[int, Option(help="Plan for this many devices.")] = 1,
    on: Annotated[
        str | None,
        Option(metavar="DEVICE", help="Compile the training step for v5e-8, v6e-1, h100, a100, t4, ..."),
    ] = None,
    as_json: AsJson = False,
    sets: Sets = None,
    parts: PartNames = None,
) -> None:
    """Count parameters, FLOPs and memory, or compile for hardware that you do not have."""
    from flaxformer_lite.training.costs import readable_bytes

    facts = fl.describe(name, devices=devices, overrides=sets, parts=imported_parts(parts), on=on)
    if as_json:
        return show(json.dumps(facts, indent=2))
    config, export, active = facts["config"], facts["export"], facts["active_parameters"]
    memory = {name: readable_bytes(count) for name, count in facts["memory"].items()}
    sizes = ("encoder_layers", "layers", "width", "heads", "experts", "context", "vocab_size")
    lines = {
        "shape": ", ".join(f"{key} {config[key]:,}" for key in sizes if config[key]),
        "parameters": f"{facts['parameters']:,}"
        + (f", of which {active:,} are active" if active != facts["parameters"] else ""),
        "FLOPs per token": f"{facts['flops_per_token']:,} in training",
        "training memory": f"about {memory['training']} on each of {facts['devices']} device(s), "
        f"with {facts['rows_per_device']} × {facts['sequence_length']} tokens each",
        **{f"  {part}": memory[part] for part in ("weights", "gradients", "optimizer", "activations")},
        "cache": f"{memory['cache']} for one sequence that fills the context",
        "export": f"no: {export['family']} needs {', '.join(export['needs'])}"
        if export["needs"]
        else f"as {export['family']}",
    }
    if compiled := facts.get("compiled"):
        lines["compiled"] = f"for {compiled['device']}: it {'fits' if compiled['fits'] else 'does not fit'}"
        lines |= {
            f"  {key}": compiled[key] for key in ("kernel", "dtype", "strategy", "microbatches", "remat")
        }
        needed, available = (readable_bytes(compiled[key]) for key in ("bytes_per_device", "bytes_available"))
        lines["  memory"] = f"{needed} of the {available} on each device, by the compiler's count"
        if "bytes_moved" in compiled:
            lines["  traffic"] = (
                f"each device moves about {readable_bytes(compiled['bytes_moved'])} in a step"
            )
            lines["  speed"] = f"at most {compiled['most_tokens_per_second']:,} tokens/s, by estimate"
    _show_lines(lines)


def doctor(
    as_json: AsJson = False,
    full: Annotated[
        bool,
        Option("--full", help="Also each mixer, precision, task and way of decoding, and GPT-2's speed."),
    ] = False,
) -> None:
    """Try this machine: its kernels, and a short run. Paste the report into a bug report."""
    fl.setup()
    report = fl.doctor(full=full)
    if as_json:
        show(json.dumps(report, indent=2))
    else:
        lines = report["versions"] | {"devices": _listed(report["devices"])}
        for check in report["checks"]:
            details = {key: value for key, value in check.items() if key not in ("name", "ok")}
            lines[check["name"]] = f"{'ok' if check['ok'] else 'FAILED'}: {_listed(details)}"
        _show_lines(lines | {"result": "all checks passed" if report["ok"] else "SOME CHECKS FAILED"})
    if not report["ok"]:
        raise Exit(1)


def _listed(values: dict[str, Any]) -> str:
    def readable(value: Any) -> str:
        return str(value) if isinstance(value, str) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    return ", ".join(
        f"{key.replace('_per_second', '/s').replace('_', ' ')} {readable(v)}" for key, v in values.items()
    )


def _show_lines(lines: dict[str, Any]) -> None:
    width = max(map(len, lines)) + 2
    show("\n".join(f"{label:<{width}}{text}" for label, text in lines.items()))
