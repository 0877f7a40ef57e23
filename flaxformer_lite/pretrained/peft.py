"""LoRA adapters as PEFT stores them."""

import dataclasses
import json
import logging
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
from jaxtyping import Float

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.pretrained.adapter_base import FrozenBase, difference, find_base, naming
from flaxformer_lite.pretrained.cards import lineage_of
from flaxformer_lite.pretrained.hub import Repository
from flaxformer_lite.pretrained.processor import processor_files, read_processor
from flaxformer_lite.pretrained.reading import Pretrained, read_tensor, tensor_metadata, tensor_names
from flaxformer_lite.pretrained.tokenizer_export import tokenizer_files
from flaxformer_lite.pretrained.tokenizer_import import adapted_tokenizer
from flaxformer_lite.pretrained.wrapping import is_in_tower, unwrapped, wrapped
from flaxformer_lite.pretrained.writing import Reopened, in_family_terms, reopening, write_folder
from flaxformer_lite.storage.cache import file_digest
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.storage.lineage import Lineage
from flaxformer_lite.tokenizing.tokenizer import GENERATION_FILE, TEMPLATE_FILE, Tokenizer

logger = logging.getLogger(__name__)

CONFIG, WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_UNDERSTOOD = (
    "peft_type task_type base_model_name_or_path r lora_alpha use_rslora target_modules exclude_modules "
    "layers_pattern layers_to_transform fan_in_fan_out lora_dropout inference_mode auto_mapping peft_version "
    "megatron_core qalora_group_size revision modules_to_save trainable_token_indices ensure_weight_tying"
)
_WRAPPERS = re.compile(r"\b(token_adapter|base_layer|modules_to_save)\.")
_LINEAR, _EMBEDDING = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
_ROWS = "trainable_tokens_delta"
"""Despite their name, these rows replace those of the table."""
_HEAD_EDIT = r"\S+ parameters \(((head\.\w+|output|output_bias)(, )?)+\) are .*"

Factors = tuple[Float[np.ndarray, "rank inputs"], Float[np.ndarray, "outputs rank"]]
"""PEFT's A and B. A weight changes by a multiple of BA."""


@dataclasses.dataclass(frozen=True)
class Adapter:
    """What a LoRA run learnt, before it was merged into its base."""

    arrays: dict[str, Any]
    alpha: float
    base: str
    edits: tuple[str, ...] = ()
    """What else was changed in the base, in words."""
    frozen: FrozenBase | None = None


def open_pretrained(name: str, *, with_tower: bool = True) -> Pretrained:
    """Open a model, or an adapter on the model that it names."""
    repository = Repository(name)
    is_adapter = (repository.folder or not repository.file("config.json")) and repository.file(CONFIG)
    kind = _Adapted if is_adapter and not repository.file("config.json") else Pretrained
    return kind(repository, with_tower=with_tower)


class _Adapted(Pretrained):
    """A model with a PEFT adapter, which is merged into each tensor as that is read.

    Besides LoRA's factors, an adapter may hold whole tensors, and rows of the tables of tokens.
    """

    def __init__(self, own: Repository, on: Repository | None = None, *, with_tower: bool = True) -> None:
        self.own, self.options = own, (options := own.json(CONFIG))
        self.names: dict[str, str] = {}
        self._is_untied = False
        usual: dict[str, Any] = dict(peft_type=["LORA"], bias=["none"], init_lora_weights=[True, "gaussian"])
        for name, value in options.items():
            if value and (value not in usual[name] if name in usual else name not in _UNDERSTOOD.split()):
                raise UserError(f"The adapter {own.name} has {name} = {value!r}, which is not implemented.")
        if not isinstance(base := options.get("base_model_name_or_path"), str) or not base:
            raise UserError(f"{CONFIG} in {own.name} does not name its model in base_model_name_or_path.")
        if (path := own.file(WEIGHTS)) is None:
            raise UserError(
                f"{own.name} has no {WEIGHTS}. Pickled weights can run code, so they are never opened."
            )
        self.path, stored = path, tensor_names(path)
        try:
            self.scale = options.get("lora_alpha", 8) / options.get("r", 8) ** (
                0.5 if options.get("use_rslora") else 1
            )
        except (TypeError, ZeroDivisionError) as error:
            raise UserError(f"r and lora_alpha in {own.name}'s {CONFIG} must be positive numbers.") from error
        if options.get("revision") and not Path(base).expanduser().is_dir():  # A folder has no revisions.
            base = f"{base}@{options['revision']}"
        try:
            super().__init__(on or find_base(base, own, tensor_metadata(path)), with_tower=with_tower)
        except UserError as error:
            raise UserError(f"The adapter {own.name} is for {base}, as its {CONFIG} says. {error}") from error
        kept = [name for name in stored if not self._is_left_out(name.removeprefix(_PREFIX))]
        if len(kept) < len(stored):
            logger.warning(f"What the adapter {own.name} changes in the towers of {base} is left out too.")
        self.names = {
            unwrapped(_WRAPPERS.sub("", name.removeprefix(_PREFIX))): name
            for name in kept
            if ".original_module." not in name
        }
        self._fit_tables()
        if options.get("task_type") == "TOKEN_CLS":
            self._fit_tags()
        links = self.family.all_links(self.config)
        linear = [link for link in links if link.ours[0].endswith((".kernel", "output"))]
        self.targets = [name for link in linear for name in link.names(self.config) if self._halves(name)]
        whole = [name for link in links for name in link.names(self.config)]
        places = {self._key(name, leaf) for name in self.targets for leaf in _LINEAR}
        self.holds_more = self.names.keys() != places
        places |= set(map(self._key, whole)) | set(self._table_keys())
        if strays := sorted(self.names[key] for key in self.names.keys() - places):
            raise UserError(f"The adapter {own.name} has {strays[0]}, for which {base} has no place.")

    @property
    def _table(self) -> str:
        return str(self.family.links(self.config)[0].theirs)

    def _table_keys(self) -> list[str]:
        leaves = {self._table: _EMBEDDING, self.family.head: _LINEAR}
        keys = (self._key(name, leaf) for name in leaves for leaf in ("weight", _ROWS, *leaves[name]))
        return list(filter(None, keys))

    def _fit_tables(self) -> None:
        """Take the size of the vocabulary from the adapter, and untie tables that it makes differ."""
        if not self._table_keys():
            return
        if self.config.layers and self.config.encoder_layers and self._is_copied(self._table):
            raise UserError(
                f"The adapter {self.own.name} has the shared embeddings in modules_to_save, which is not "
                "implemented. Merge it in PEFT, with merge_and_unload."
            )
        table, config = self.tensor(self._table), self.config
        head = self.tensor(self.family.head) if config.layers or config.masked_head else table
        if len(head) != len(table):
            raise UserError(
                f"The adapter {self.own.name} has embeddings for {len(table):,} tokens and outputs for "
                f"{len(head):,}. Train it in PEFT with both tables in modules_to_save."
            )
        self._is_untied = config.tie_output and not np.array_equal(table, head)
        self.config = dataclasses.replace(
            config, vocab_size=len(table), tie_output=config.tie_output and not self._is_untied
        )

    def _fit_tags(self) -> None:
        """Put the adapter's token classifier in place of any head that its base has."""
        if self.config.layers or not (key := self._key("classifier.bias")):
            raise UserError(
                f"The adapter {self.own.name} tags tokens, so it needs an encoder and a classifier."
            )
        count, old = len(self._own(key)), self.family.all_links(self.config)
        # PEFT has no place for the labels' names.
        labels = json.loads(tensor_metadata(self.path).get("labels", "[]")) or self.config.labels
        names = dict(enumerate(labels)) if len(labels) == count else {}
        head = dict(architectures=["ForTokenClassification"], num_labels=count, problem_type=None)
        head["id2label"] = {str(number): name for number, name in names.items()}
        self.config = self.family.read_config(self.settings | head | {"vocab_size": self.config.vocab_size})
        ignored = "|".join([self.family.ignored, *(re.escape(str(link.theirs)) for link in old)])
        self.family = dataclasses.replace(self.family, ignored=ignored)

    def _is_copied(self, name: str) -> bool:
        """PEFT trains a copy of each of `modules_to_save`, which no other module shares."""
        return name.removesuffix(".weight").endswith(tuple(self.options.get("modules_to_save") or ()))

    def _key(self, name: str, leaf: str = "weight") -> str | None:
        """Find the adapter's own version of a tensor, or another `leaf` of the same module."""
        name = re.sub("weight$", leaf, name) if name.endswith("weight") or leaf == "weight" else ""
        return next(filter(self.names.get, (name, name.removeprefix(self.family.optional_prefix))), None)

    def _own(self, key: str) -> np.ndarray:
        return read_tensor(self.path, self.names.get(key, _PREFIX + key)).astype(np.float32)

    def _place(self, name: str) -> str | None:
        is_own = self._key(name) or (self._is_untied and name == self.family.head)
        return super()._place(name) or (name if is_own else None)

    def _halves(self, name: str) -> list[str]:
        for a, b in (_LINEAR, _EMBEDDING):
            if key := self._key(name, a):
                return [key, key.removesuffix(a) + b]
        return []

    def factors(self, name: str) -> Factors:
        a, b = (x.reshape(len(x), -1) for x in map(self._own, self._halves(name)))  # A convolution's too.
        return a, b

    def tensor(self, name: str) -> np.ndarray:
        if not self.names:  # The base is being opened.
            return super().tensor(name)
        is_tied = name == self.family.head and (self.config.tie_output or self._is_untied)
        shared = [self._table] if is_tied and not self._is_copied(self._table) else []
        key = next(filter(None, map(self._key, [name, *shared])), None)
        weight = self._own(key) if key else super().tensor(self._table if is_tied else name)
        if has_rows := next((each for each in (name, *shared) if self._key(each, _ROWS)), None):
            weight = self._with_rows(weight, has_rows)
        if not self._halves(name):
            return weight
        a, b = self.factors(name)
        # An embedding is [inputs, outputs], and so are GPT-2's other weights.
        flipped = name != self.family.head and (self.family.name == "GPT-2" or name == self._table)
        if len(a) != b.shape[1] or (len(b), a.shape[1])[:: -1 if flipped else 1] != (
            len(weight),
            weight[0].size,
        ):
            raise UserError(f"The adapter {self.own.name} does not fit {name} in {self.name}.")
        return weight.astype(np.float32) + self.scale * ((b @ a).T if flipped else b @ a).reshape(
            weight.shape
        )

    def _with_rows(self, table: np.ndarray, name: str) -> np.ndarray:
        """Put in the rows of `trainable_token_indices`, which may lie past the end of the table."""
        rows, ids = self._own(str(self._key(name, _ROWS))), self.options.get("trainable_token_indices") or []
        if isinstance(ids, dict):  # A tied head follows the embeddings, unless it has an entry.
            names = [each.removesuffix(".weight") for each in (name, self._table)]
            ids = next((ids[module] for each in names for module in ids if each.endswith(module)), [])
        size = len(table) + len({token for token in ids if token >= len(table)})
        if rows.shape != (len(ids), table.shape[1]) or not all(0 <= token < size for token in ids):
            raise UserError(
                f"trainable_token_indices of the adapter {self.own.name} do not fit {name} in {self.name}. "
                "Save it in PEFT with save_embedding_layers=True."
            )
        table = np.pad(table.astype(np.float32), ((0, size - len(table)), (0, 0)))
        table[ids] = rows
        return table

    def fingerprint(self) -> str:
        return f"{super().fingerprint()} + {self.scale:g} {file_digest(self.path)}"

    def lineage(self) -> Lineage:
        base, own = super().lineage(), lineage_of(self.own)
        return base.replace(adapter=own.base, license=own.license or base.license)

    def read_tokenizer(self) -> Tokenizer:
        tokenizer = adapted_tokenizer(super().read_tokenizer(), self.own)
        if self.family.vision:
            tokenizer = tokenizer.with_files(read_processor(self.own, self.family.vision, self.config))
        settings = tensor_metadata(self.path).get(GENERATION_FILE)
        return tokenizer.with_files({GENERATION_FILE: settings.encode()}) if settings else tokenizer


def write_adapter(adapter: Adapter, config: ModelConfig, tokenizer: Tokenizer, out: Path) -> Reopened:
    """Write the adapter's files into an empty folder, and open it again on its base."""
    # A longer context alone changes no weight and no formula, and nor does a tower that was left out.
    held = r"model\.context .*|model\.vision_layers .* to 0|\S+ parameters \(vision\..* left out"
    held += f"|{_HEAD_EDIT}" if config.tags_tokens else ""
    if edits := [edit for edit in adapter.edits if not re.fullmatch(held, edit)]:
        raise UserError(f"An adapter cannot hold all of this model: {edits[0]}. Export the whole model.")
    trained_config = config
    family, config, arrays = in_family_terms(
        config, {path: np.asarray(x) for path, x in adapter.arrays.items()}
    )
    specs = flatten(model_specs(config))
    links = [link for link in family.all_links(config) if any(f"{path}.a" in arrays for path in link.ours)]
    whole = [path for path in arrays if not re.search(r"\.[ab]$", path)]
    if config.experts or any(not (config.tags_tokens and path.startswith("head.")) for path in whole):
        raise UserError(
            "Adapters on experts, or with a head of their own, cannot be written for PEFT. "
            "Export the whole model."
        )
    scale = adapter.alpha / next(array.shape[1] for path, array in arrays.items() if path.endswith(".a"))
    # Adapters that meet in one of their matrices become one of a higher rank. That happens where several
    # of our matrices are one of theirs, and where the run began from an adapter.
    factors: dict[str, list[Factors]] = {}
    windows: dict[str, tuple[int, ...]] = {}
    for link in links:
        a = np.concatenate([arrays[f"{path}.a"] for path in link.ours if f"{path}.a" in arrays], axis=1)
        b = scipy.linalg.block_diag(
            *(arrays.get(f"{path}.b", np.zeros((0, specs[path].shape[1]))) for path in link.ours)
        )
        if link.ours == ("vision.patches.kernel",):  # Theirs is a convolution, and so are its factors.
            windows[str(link.theirs)] = link.to_theirs(a).shape[1:]
        is_plain = family.name == "GPT-2" or link.theirs in windows
        factors[str(link.theirs)] = [(a.T, b.T if is_plain else link.to_theirs(b))]
    if isinstance(base := _open_base(adapter, trained_config, tokenizer), _Adapted):
        if base.holds_more:
            raise UserError(
                f"This run began from {adapter.base}, which holds tokens or whole layers beside its LoRA "
                "factors. Export the whole model."
            )
        for name in base.targets:
            a, b = base.factors(name)
            factors.setdefault(name, []).append((a, b * (base.scale / scale)))
    targets = None
    if family.vision:
        alone, factors = factors, {wrapped(name, family.vision.text_model): x for name, x in factors.items()}
        if not (family.keeps_wrapper or any(map(is_in_tower, alone))):
            # AutoModelForCausalLM builds the text model alone. With both names, the adapter fits either.
            targets, factors = [name.removeprefix("model.") for name in alone], factors | alone
    elif base.is_wrapped and family.keeps_wrapper:
        factors = {wrapped(name): pairs for name, pairs in factors.items()}
    # PEFT's wrapper for translators would hand Whisper token ids.
    task = None if config.mel_bins else "SEQ_2_SEQ_LM" if config.encoder_layers else "CAUSAL_LM"
    if not (
        config.layers or config.tags_tokens
    ):  # An embedder is opened without the wrapper that holds a head.
        task = "FEATURE_EXTRACTION"
        factors = {name.removeprefix(family.optional_prefix): pairs for name, pairs in factors.items()}
    rank, tensors = max(sum(len(a) for a, _ in pairs) for pairs in factors.values()), {}
    for name, pairs in factors.items():
        a, b = np.vstack([a for a, _ in pairs]), np.hstack([b for _, b in pairs])
        stem, spare = _PREFIX + name.removesuffix("weight"), (0, rank - len(a))
        a, b = np.pad(a, (spare, (0, 0))).astype(np.float32), np.pad(b, ((0, 0), spare)).astype(np.float32)
        window = windows.get(name, a.shape[1:])
        tensors[f"{stem}lora_A.weight"] = a.reshape(rank, *window)
        tensors[f"{stem}lora_B.weight"] = b.reshape(*b.shape, *[1] * (len(window) - 1))

    alpha, (names, metadata) = scale * rank, naming(base.repository)
    options = dict(
        peft_type="LORA", task_type=task, **names,
        r=rank, lora_alpha=round(alpha) if math.isclose(alpha, round(alpha)) else alpha,
        target_modules=sorted(name.removesuffix(".weight") for name in targets or factors),
        fan_in_fan_out=family.name == "GPT-2", inference_mode=True,
    )  # fmt: skip
    if config.tags_tokens:
        heads = [
            x for x in family.links(config) if x.ours[0] in whole or x.ours[0].startswith("head.labels.")
        ]
        for link in heads:  # PEFT always looks for the classifier, even one that was frozen.
            name, (path,) = str(link.theirs), link.ours
            tensor = link.to_theirs(arrays[path]) if path in arrays else base.tensor(name)
            tensors[_PREFIX + name] = tensor.astype(np.float32)
        saved = sorted({str(link.theirs).rpartition(".")[0] for link in heads})
        options |= dict(task_type="TOKEN_CLS", modules_to_save=saved)
        metadata |= {"labels": json.dumps(config.labels), GENERATION_FILE: json.dumps(tokenizer.generation)}
    differs = TEMPLATE_FILE in tokenizer.files or isinstance(base, _Adapted) or config.vision_layers
    files = tokenizer_files(tokenizer, for_encoder=config.tags_tokens) if differs else {}
    files |= processor_files(tokenizer, config)
    if config.mel_bins:  # These settings hold the run's language.
        metadata |= {GENERATION_FILE: json.dumps(tokenizer.generation)}
        files |= {GENERATION_FILE: metadata[GENERATION_FILE].encode()}
    write_folder(out, WEIGHTS, tensors, files | {CONFIG: json.dumps(options, indent=2).encode()}, **metadata)
    with reopening():
        return Reopened.of(
            _Adapted(Repository(str(out)), base.repository, with_tower=config.vision_layers > 0)
        )


def _open_base(adapter: Adapter, config: ModelConfig, tokenizer: Tokenizer) -> Pretrained:
    """Open what the run began from, and refuse it unless the adapter, put on it, gives the trained model."""
    name, instead = adapter.base, "Export the whole model instead."
    if name.startswith("<") or RunDirectory(name).is_run:
        raise UserError(
            f"This run began from {name}, which PEFT cannot open: an adapter needs a Hugging Face model as "
            f"its base. {instead}"
        )
    if adapter.frozen and str(adapter.frozen.dtype) == "int4":
        raise UserError(f"This adapter was learnt on a base in int4, and PEFT would use another. {instead}")
    try:
        base = open_pretrained(name, with_tower=config.vision_layers > 0)
        changed = adapter.frozen and difference(base, adapter.frozen, config, tokenizer)
    except UserError as error:
        raise UserError(
            f"This run began from {name}, which an adapter needs. {error.wording} Or export the whole model."
        ) from error
    if changed:
        raise UserError(f"{name} has changed since this run began from it: its {changed} differs. {instead}")
    return base
