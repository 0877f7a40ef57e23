"""Model cards in the hub's form: reading a base's licence from its card, and writing an export's."""

import codecs
import contextlib
import dataclasses
import hashlib
import json
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flaxformer_lite.addresses import is_remote, is_web, shown
from flaxformer_lite.data import kinds
from flaxformer_lite.errors import UserError, import_extra
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.hub import Repository
from flaxformer_lite.storage.lineage import Lineage
from flaxformer_lite.storage.scores import HeldOutScore
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

_ABOUT_A_PICTURE = (
    'picture = ImageOps.exif_transpose(Image.open("picture.png"))  # A path would lose transparency.',
    'content = [{"type": "image", "image": picture}, {"type": "text", "text": "Your text"}]',
    "inputs = processor.apply_chat_template(",
    '    [{"role": "user", "content": content}],',
    '    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",',
    ")",
    "ids = model.generate(**inputs, max_new_tokens=100)",
    'print(processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
)
README, _HUB = "README.md", "https://huggingface.co"


def last_name(path: str) -> str:
    """Return the last part of a path or an address, which is all of it that may be published."""
    place = shown(path).partition("#")[0] if is_remote(path) else path
    return re.split(r"[/\\]", place.rstrip("/\\"))[-1]


def lineage_of(repository: Repository) -> Lineage:
    """Name a Hugging Face model, and read its licence. A card that is absent or malformed gives none."""
    yaml, header = import_extra("yaml", "pretrained"), None
    with contextlib.suppress(UserError, OSError, yaml.YAMLError, ValueError, RecursionError):
        path = repository.file(README)
        content = path.read_bytes() if path else b""
        encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        text = "\n".join(content.decode(encoding, errors="replace").splitlines())
        found = re.match(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", text, re.DOTALL | re.MULTILINE)
        header = found and yaml.safe_load(found[1])
    terms = {}
    for key in ("license", "license_name", "license_link") if isinstance(header, dict) else ():
        value = header.get(key)  # type: ignore[union-attr]
        if named := [
            each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)
        ]:
            terms[key] = ", ".join(named)
    is_on_hub, link = repository.folder is None, terms.pop("license_link", "")
    if link and (is_web(link) or is_on_hub):  # Any other is a file beside that card.
        terms["license_link"] = (
            shown(link) if is_web(link) else f"{_HUB}/{repository.hub_name}/blob/main/{link}"
        )
    if repository.folder:
        name = repository.name if is_remote(repository.name) else str(repository.folder.resolve())
        return Lineage(base=last_name(name), license=terms)
    revision = repository.name.partition("@")[2] or None
    return Lineage(base=repository.hub_name, is_on_hub=True, revision=revision, license=terms)


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    """The last name of the export's folder or file."""
    format: str
    config: ModelConfig
    tokenizer: Tokenizer
    lineage: Lineage
    scores: Mapping[str, HeldOutScore]
    rounding: str | None = None
    """What the weights were rounded to after they were scored, if that may matter."""
    has_tokenizer: bool = True
    """Whether the export holds a tokenizer. An adapter may leave that to its base."""

    def text(self) -> str:
        sections = [
            f"---\n{self._header()}\n---",
            f"# {_code(self.name)}",
            *self._origin(),
            *self._training(),
            *self._scores(),
            "## Use",
            _block("sh", self._command()) if self.format == "gguf" else _block("python", self._program()),
        ]
        return _signed("\n\n".join(sections) + "\n\n")

    def gguf_metadata(self) -> dict[str, str]:
        """Return what travels inside a GGUF file, which is often passed on alone."""
        terms = {key.replace("_", "."): value for key, value in self.lineage.license.items()}
        return {"name": _line(self.name.removesuffix(".gguf")), **terms, "description": self.text()}

    @property
    def _purpose(self) -> tuple[str, str]:
        """Return the hub's name for what the model does, and the class that opens it."""
        config = self.config
        if config.mel_bins:
            return "automatic-speech-recognition", "AutoModelForSpeechSeq2Seq"
        if config.layers and config.encoder_layers:
            return "translation", "AutoModelForSeq2SeqLM"
        if config.vision_layers:
            return "image-text-to-text", "AutoModelForImageTextToText"
        if config.layers:
            return "text-generation", "AutoModelForCausalLM"
        if config.patch_size and config.labels:
            return "image-classification", "AutoModelForImageClassification"
        if config.patch_size:
            return "image-feature-extraction", "AutoModel"
        if config.tags_tokens:
            return "token-classification", "AutoModelForTokenClassification"
        if config.labels:
            return "text-classification", "AutoModelForSequenceClassification"
        if config.masked_head:
            return "fill-mask", "AutoModelForMaskedLM"
        return "sentence-similarity", "SentenceTransformer"

    @property
    def _finite_scores(self) -> dict[str, HeldOutScore]:
        return {name: score for name, score in self.scores.items() if math.isfinite(score.after)}

    def _header(self) -> str:
        hub, made = import_extra("huggingface_hub", "pretrained"), self.lineage
        task, library = self._purpose[0], self.format
        if self._purpose[1] == "SentenceTransformer":
            library = "sentence-transformers"
        fields: dict[str, Any] = dict(library_name=library, pipeline_tag=task, tags=["flaxformer-lite"])
        fields |= {
            key: x.split(", ") if key == "license" and ", " in x else x for key, x in made.license.items()
        }
        if made.is_on_hub:
            is_changed = made.stages or made.adapter
            relation = "finetune" if is_changed else "quantized" if self.format == "gguf" else None
            relation = "adapter" if self.format == "peft" else relation
            fields |= dict(base_model=made.base, base_model_relation=relation)
        on_hub = [data.name for stage in made.stages for data in stage.data if data.is_on_hub]
        fields["datasets"] = list(dict.fromkeys(on_hub)) or None
        held_out = [data.name for stage in made.stages[-1:] for data in stage.data if data.validation]
        if held_out and self._finite_scores and not self.rounding:
            data = _line(", ".join(dict.fromkeys(held_out)))
            fields["model_name"] = _line(self.name)
            fields["eval_results"] = [
                hub.EvalResult(
                    task, data, data, _line(name), round(score.after, 4), dataset_split="validation",
                    metric_name=f"{_line(name)} on {score.examples:,} examples" if score.examples else None,
                    metric_args={"examples": score.examples} if score.examples else None,
                )
                for name, score in self._finite_scores.items()
            ]  # fmt: skip
        return hub.ModelCardData(**fields).to_yaml()

    def _origin(self) -> Iterable[str]:
        made, terms = self.lineage, self.lineage.license
        if not made.base:
            began = (
                "It was trained from random weights." if made.base is None else "Its base is not recorded."
            )
            yield f"This model was exported by flaxformer-lite. {began}"
            return
        base = f"[{_code(made.base)}]({_HUB}/{made.base})" if made.is_on_hub else _code(made.base)
        base += f" at revision {_code(made.revision)}" if made.revision else ""
        base += f", with the adapter {_code(made.adapter)}" if made.adapter else ""
        what = "adapter" if self.format == "peft" else "model"
        yield f"This {what} was made by flaxformer-lite from {base}."
        if terms:
            yield f"The base's licence: {', '.join(map(_code, terms.values()))}."
        else:
            yield "The base's licence is unknown: no card of the base was found that names one."

    def _training(self) -> Iterable[str]:
        stages = self.lineage.stages
        for number, stage in enumerate(stages, 1):
            yield "## Training" + f", stage {number}" * (len(stages) > 1)
            method = f", with {_code(stage.method)}" if stage.method else ""
            yield f"The task was {_code(stage.task) if stage.task else 'not recorded'}{method}."
            if stage.data:
                rows = [(_code(x.name), x.kind, x.training, x.validation) for x in stage.data]
                yield _table(("Data", "Kind", "Training", "Held out"), rows)

    def _scores(self) -> Iterable[str]:
        if not self._finite_scores:
            return
        yield "## Held-out scores"
        has_samples = any(x.examples for x in self._finite_scores.values())
        rows = [
            (
                _code(name),
                "" if x.before is None else f"{x.before:.4f}",
                f"{x.after:.4f}",
                "{:+.4f} to {:+.4f}".format(*x.interval) if x.interval else "",
                f"{x.examples:,}" if x.examples else "validation" * has_samples,
            )
            for name, x in self._finite_scores.items()
        ]
        yield _table(("Score", "Before", "After", "95% interval of the change", "Examples"), rows)
        note = "These were measured on the run's validation data, which also chooses its best checkpoint."
        if any(stage.may_overlap for stage in self.lineage.stages[-1:]):
            note += " That data was allowed to overlap the training data."
        yield note + (f" The weights were rounded to {self.rounding} afterwards." if self.rounding else "")

    def _command(self) -> list[str]:
        return [f"llama-server -m {shlex.quote(self.name)}"]

    def _program(self) -> list[str]:
        config, kind, made, is_adapter = self.config, self._purpose[1], self.lineage, self.format == "peft"
        lines, model = [f"name = {_literal(self.name)}  # This folder, or its name on the hub."], "name"
        if is_adapter:
            where = "" if made.is_on_hub else "  # The folder of the base."
            lines.append(f"base = {_literal(str(made.base) if made.is_on_hub else f'./{made.base}')}{where}")
            model = f"base, revision={_literal(made.revision)}" if made.revision else "base"
        if kind == "SentenceTransformer":
            lines += [f"model = {kind}({model})", *(["model.load_adapter(name)"] if is_adapter else [])]
            return [f"from sentence_transformers import {kind}", "", *lines]
        reader, variable = "AutoTokenizer" if self.has_tokenizer or is_adapter else "", "tokenizer"
        if config.patch_size or config.mel_bins:
            reader, variable = "AutoProcessor" if config.mel_bins else "AutoImageProcessor", "processor"
        if sees := config.vision_layers and self.tokenizer.preprocessing and self.tokenizer.chat_template():
            reader, variable = "AutoProcessor", "processor"
        imports = [f"from transformers import {', '.join(filter(None, (kind, reader)))}"]
        options = ""
        if is_adapter and config.tags_tokens:  # The adapter brings a head, but not its labels' names.
            lines.append(f"labels = dict(enumerate([{', '.join(map(_literal, config.labels))}]))")
            options = ", id2label=labels, ignore_mismatched_sizes=True"
        lines.append(f"model = {kind}.from_pretrained({model}{options})")
        if sees:
            imports.insert(0, "from PIL import Image, ImageOps")
        if is_adapter and config.mel_bins:
            imports[-1] += ", GenerationConfig"
            lines.append("model.generation_config = GenerationConfig.from_pretrained(name)  # The language.")
        if is_adapter:
            imports.insert(0, "from peft import PeftModel")
            lines.append("model = PeftModel.from_pretrained(model, name)")
        if reader:
            lines.append(f"{variable} = {reader}.from_pretrained({'name' if self.has_tokenizer else model})")
        return [
            *imports,
            "",
            *lines,
            *(self._generation() if config.layers and reader == "AutoTokenizer" else []),
            *(_ABOUT_A_PICTURE if sees else []),
        ]

    def _generation(self) -> list[str]:
        """Return lines that give the model its input in the form that it was trained on."""
        stage = self.lineage.stages[-1] if self.lineage.stages else None
        is_plain = stage and stage.task in ("completion", "language modelling")
        if self.tokenizer.chat_template() and not is_plain:
            lines = [
                'messages = [{"role": "user", "content": "Your text"}]',
                "inputs = tokenizer.apply_chat_template(",
                '    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"',
                ")",
            ]
        else:
            as_given = (kinds.COMPLETIONS.name, kinds.TEXT.name)
            ends_line = (
                stage and stage.task == "completion" and any(x.kind not in as_given for x in stage.data)
            )
            prefix = self.tokenizer.generation.get("prefix", "").rstrip()
            text = f"{prefix} Your text".lstrip() + "\n" * bool(ends_line)
            lines = [
                f'inputs = tokenizer({_literal(text)}, return_tensors="pt", return_token_type_ids=False)'
            ]
        written = "0" if self.config.encoder_layers else '0, inputs["input_ids"].shape[1] :'
        options = f"max_new_tokens={min(100, max(1, self.config.context // 2))}"
        if self.format == "peft" and self.tokenizer.origin.get("added_ends"):  # The base does not know them.
            options += f", eos_token_id={list(self.tokenizer.end_ids)}"
        if self.config.positions == "relative" and self.config.layers > self.config.encoder_layers:
            options += ", use_cache=False"  # transformers sizes T5's KV cache by its encoder.
        return [
            *lines,
            f"ids = model.generate(**inputs, {options})",
            f"print(tokenizer.decode(ids[{written}], skip_special_tokens=True))",
        ]


def is_unedited_card(content: bytes) -> bool:
    """Say whether this is a card as it was written, so that nothing is lost by replacing it."""
    text = content.decode(errors="replace")
    return text == _signed(text.rpartition("<!--")[0])


def _signed(text: str) -> str:
    return f"{text}<!-- flaxformer-lite {hashlib.sha256(text.encode()).hexdigest()[:12]} -->\n"


def _line(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.strip().isprintable() else ascii(text)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """Quote a name, so that nothing in it is read as Markdown or HTML."""
    fence, space = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{space}{_line(text) or ' '}{space}{fence}"


def _block(language: str, lines: Sequence[str]) -> str:
    fence = _fence(text := "\n".join(map(_line, lines)), 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Lay out a table, without its empty columns."""
    used = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    lines = [[row[i].replace("|", r"\|") for i in used] for row in (headings, ["---"] * len(headings), *rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
