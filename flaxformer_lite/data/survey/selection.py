"""Selecting the data files of a folder or a pattern, and giving each its split, mostly by its name."""

import re
from collections.abc import Callable, Collection, Sequence

from flaxformer_lite.data import pictures, sound
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.locations import Listed, Location
from flaxformer_lite.data.plan import DataFile, Split
from flaxformer_lite.data.readers import FORMATS, format_named_by
from flaxformer_lite.data.readers.in_memory import InMemory
from flaxformer_lite.data.streams.shard import Shard
from flaxformer_lite.data.survey.context import Context
from flaxformer_lite.errors import UserError, argument

SPLITS: dict[str, Split] = {
    "train": "train", "training": "train", "validation": "valid", "valid": "valid", "val": "valid",
    "dev": "valid", "eval": "valid", "test": "test", "testing": "test", "unsupervised": "unused",
    "testa": "valid", "testb": "test", "devel": "valid",
}  # fmt: skip
_JOINED = "(dataset|data|set|split|file)"
_BACKUP = re.compile(r".*(~|\.(bak|orig|sw[op]))|#.*#", re.IGNORECASE | re.DOTALL)
_ABOUT = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_SCRIPTS = (".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml")
_PLAIN = (".txt", ".text", ".raw", ".tokens", "")
_IDS = re.compile(r"(train|val)(?!ing_args)[^/]*\.bin$")
"""nanoGPT keeps train.bin beside its script and its text. A model's weights may end in .bin too."""

Parts = tuple[str, ...]
"""A path within a folder."""


def select(listed: Listed, context: Context, held: Collection[str] = ()) -> list[DataFile]:
    """Give each file that a path stands for its split. `held` names files that are known to validate."""
    every = listed.locations
    if listed.folder is None:
        return [_planned(every[0], "train")]
    if not (context.wanted.fields or context.wanted.media) and (found := _pictures(listed, context, held)):
        return found
    chosen = _data_files(listed, context)
    splits = dict(zip(chosen, _splits(listed.folder, chosen, context), strict=True))
    return [_planned(location, splits.get(location, "unused")) for location in every]


def _planned(location: Location, split: Split, label: str | None = None) -> DataFile:
    is_python = isinstance(location.origin, InMemory)
    form = "picture" if label is not None else "python" if is_python else format_named_by(location.suffix)
    return DataFile(key=location.key, name=location.name, split=split, format=form, label=label)


def _data_files(listed: Listed, context: Context) -> list[Location]:
    files = list(listed.locations)

    def skip(reason: str, is_skipped: Callable[[Location], object]) -> None:
        skipped = dict.fromkeys(filter(is_skipped, files))
        context.warn_of_skipped(listed.folder, [file.name for file in skipped], reason)
        files[:] = [file for file in files if file not in skipped]

    def is_about(file: Location) -> bool:
        return bool(_ABOUT.fullmatch(file.parts[-1])) or file.suffix in _SCRIPTS

    def weighs(share: float, is_chosen: Callable[[Location], object]) -> bool:
        """Say whether such files are there, and hold at least this share of the bytes."""
        data = [file for file in files if not is_about(file)]
        if len(chosen := list(filter(is_chosen, data))) in (0, len(data)):
            return bool(chosen)
        sizes = [sum(file.file.known_stamp().size or 0 for file in some) for some in (chosen, data)]
        return sizes[0] >= share * sizes[1]

    if not listed.is_mixed:
        return files
    skip("backups", lambda file: _BACKUP.fullmatch(file.parts[-1]))
    if any(map(_has_fields, files)):  # Its records may name these. Those that none does are reported later.
        files[:] = [file for file in files if file.suffix not in (*sound.SUFFIXES, *pictures.SUFFIXES)]
    if weighs(0.25, lambda file: _IDS.search(file.name)):
        skip("not token ids", lambda file: file.suffix != ".bin")
    elif weighs(0.1, lambda file: file.suffix == ".parquet"):  # It is compressed.
        skip("not Parquet shards", lambda file: file.suffix != ".parquet")
    else:
        skip("not text", lambda file: not _is_data(file, context.data.encoding))
        if (others := [file for file in files if not is_about(file)]) and all(map(_has_fields, others)):
            skip("describing the data", is_about)
    if not files:
        raise UserError(f"There are no text files in {listed.folder}.")
    return files


def _has_fields(file: Location) -> bool:
    return FORMATS[format_named_by(file.suffix)].has_fields


def _is_data(file: Location, encoding: str | None) -> bool:
    if _has_fields(file) or (file.is_remote and file.suffix == ".txt"):
        return True
    if not file.is_remote:
        return isinstance(file.content, TextFile) and file.content.is_text(encoding)
    with Shard(file.file, _planned(file, "train")) as shard:
        return shard.is_text(encoding)


def _splits(folder: str, files: Sequence[Location], context: Context) -> list[Split]:
    paths = [file.parts for file in files]
    places = [_place(parts) for parts in paths]
    named = [None if at is None else split_in(parts[at]) for parts, at in zip(paths, places, strict=True)]
    if "train" in named and 2 * named.count(None) <= len(named):
        found = zip(paths, places, named, strict=True)
        _refuse_configurations(folder, {parts[:at] for parts, at, name in found if name == "train"})
        if set(named) - {"train", None}:
            unnamed = [file.name for file, name in zip(files, named, strict=True) if name in (None, "unused")]
            context.warn_of_skipped(folder, unnamed, "not the training split")
            return [name or "unused" for name in named]
    if len(set(named)) == 1:
        return ["train"] * len(files)
    # Among many books or source files, a few will have such words in their names.
    stems = {file.parts[-1].partition(".")[0].lower() for file in files}
    splits: list[Split] = []
    for file, at, name in zip(files, places, named, strict=True):
        is_data = _has_fields(file) or file.suffix == ".bin"
        is_meant = at is not None and (
            is_data or (file.suffix in _PLAIN and _only_says_split(file.parts[at], stems))
        )
        splits.append(name if name and is_meant else "train")
    if doubtful := [f.name for f, a, b in zip(files, named, splits, strict=True) if a not in (None, b)]:
        context.tell(
            f"{doubtful[0]} is named like held-out data, and is read like the other files of {folder}."
        )
    return splits


def _only_says_split(name: str, stems: Collection[str]) -> bool:
    """Say whether a name is like `test.txt`, `wiki.test.raw`, or `corpus_test.txt` beside `corpus.txt`."""
    split = f"({'|'.join(SPLITS)}){_JOINED}?"
    rest = re.sub(rf"[\W_]*{split}(?![^\W\d_])[\W_]*", "", name.partition(".")[0].lower())
    return not re.search(r"[^\W\d_]", rest.replace("-of-", "")) or rest in stems


def _pictures(listed: Listed, context: Context, held: Collection[str]) -> list[DataFile] | None:
    """Label pictures by their folders, or return None if the files are mostly something else."""
    within = [file for file in listed.locations if len(file.parts) > 1]
    found = [file for file in within if file.suffix in pictures.SUFFIXES]
    if len(found) <= 10 * (len(within) - len(found)) or len(found) <= len(listed.locations) / 2:
        return None
    others = set(listed.locations).difference(found)
    skipped = [file for file in listed.locations if file in others]
    context.warn_of_skipped(
        listed.folder, [file.name for file in skipped], "not pictures in a class's folder"
    )
    # A validation folder within the training folder is neither a class nor a split of it.
    found = [file for file in found if file.identity not in held] or found
    placed = dict(zip(found, _picture_splits(str(listed.folder), [f.parts[:-1] for f in found]), strict=True))
    return [_planned(file, *placed.get(file, ("unused", None))) for file in listed.locations]


def _picture_splits(folder: str, paths: Sequence[Parts]) -> list[tuple[Split, str]]:
    """Give each picture's split and label. `train` may be a class too, beside `car`."""
    for depth in range(min(3, max(map(len, paths)))):
        named = [split_in(parts[depth]) if len(parts) > depth else None for parts in paths]
        trained = [parts for parts, name in zip(paths, named, strict=True) if name == "train"]
        has_classes = any(len(parts) > depth + 1 for parts in trained)
        if trained and (all(named) or (has_classes and {"valid", "test"} & set(named))):
            _refuse_configurations(folder, {parts[:depth] for parts in trained if has_classes})
            if bare := [
                p for p, name in zip(paths, named, strict=True) if name in ("train", "valid") and len(p) == 1
            ]:
                raise UserError(
                    f"{folder}/{bare[0][0]} holds pictures. It must hold a folder of them for each class."
                )
            return [
                (name, _label(parts, depth)) if name and len(parts) > 1 else ("unused", "")
                for parts, name in zip(paths, named, strict=True)
            ]
    return [("train", parts[0]) for parts in paths]


def _label(parts: Parts, depth: int) -> str:
    """Name the folder below the split's, which an archive may have doubled, or else the one above it."""
    below = parts[depth + 1 :]
    if len(below) > 1 and below[0] == parts[depth]:
        return below[1]
    return below[0] if below else parts[depth - 1]


def _place(parts: Parts) -> int | None:
    """Find the part of a path that names its split: a folder so named, or else the last to hold it."""
    exact = [i for i, part in enumerate(parts[:-1]) if part.lower() in SPLITS]
    return next(iter(exact or [i for i, part in enumerate(parts) if split_in(part)][::-1]), None)


def split_in(name: str) -> Split | None:
    """Find the split that a name such as `a_dev.csv`, `devset.csv` or `myTestData.csv` says."""
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [re.sub(f"{_JOINED}$", "", word) for word in words]
    return next((SPLITS[word] for word in reversed(words) if word in SPLITS), None)


def _refuse_configurations(folder: str, found: set[Parts]) -> None:
    if len(found) > 1:
        names = sorted("/".join(parts) or "." for parts in found)
        raise UserError(
            f"{folder} holds {len(names)} data sets or configurations, each with its own training split: "
            f"{', '.join(names[:10])}{', ...' if len(names) > 10 else ''}. Name each one that you want with "
            f"{argument('data')}, such as {folder}/{names[-1]}."
        )
