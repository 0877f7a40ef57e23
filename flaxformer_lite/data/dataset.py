"""From a recipe's `data` section to training and validation text."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from flaxformer_lite.addresses import has_unescaped_password, is_remote, shown
from flaxformer_lite.data import earlier
from flaxformer_lite.data.corpus import Corpus
from flaxformer_lite.data.fields import read_sources
from flaxformer_lite.data.files import TextFile, open_file
from flaxformer_lite.data.folders import data_files_in, warn_of_skipped
from flaxformer_lite.data.idle_settings import idle_setting
from flaxformer_lite.data.labels import label_name, warn_of_doubtful_labels
from flaxformer_lite.data.listing import Listing, is_pattern, is_pinned, listing
from flaxformer_lite.data.pairs import parallel_files
from flaxformer_lite.data.pictures import labelled_pictures, pictures_in
from flaxformer_lite.data.prompts import PromptReader
from flaxformer_lite.data.readers import PLAIN, Source, format_of
from flaxformer_lite.data.readers.in_memory import InMemory
from flaxformer_lite.data.records import read_records
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.splits import file_splits, picture_splits
from flaxformer_lite.data.streams.choosing import Streaming, read_whole
from flaxformer_lite.data.streams.shard import Shard
from flaxformer_lite.data.text import Examples, Text
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.storage.cache import Notices
from flaxformer_lite.storage.directory import FORMAT
from flaxformer_lite.storage.downloads import check_room, local_copy, pinned_copy
from flaxformer_lite.storage.remote import RemoteFile, without_copies

logger = Notices(__name__)

RECORDS = "<records"
"""Begins the name that a recipe gives to records that came from Python."""


class Reader(Protocol):
    """A task's own way to read records. `like` is the training text, while the validation text is read."""

    def takes(self, sources: Sequence[Source], data: Data, like: Text | None) -> bool: ...

    def read(self, sources: Sequence[Source], data: Data) -> Text: ...


@dataclasses.dataclass(frozen=True)
class _File:
    source: Source
    split: str | None = "train"
    """As its name says. All that is not in a folder of splits is `train`."""
    folder: Path | None = None
    label: str | None = None
    """A picture's."""


@dataclasses.dataclass(frozen=True)
class Dataset:
    data: Data
    records: Mapping[str, InMemory] = dataclasses.field(default_factory=dict)
    labels: bool = False
    """Whether a classifier will read it."""
    fields: tuple[str, ...] = ()
    """The fields that a task asks for by name. Without them, the records say what they hold."""
    began_in_format: int = FORMAT
    """A run that resumes reads and splits its files by the rules that it began with."""
    reader: Reader | None = None
    streamed: Sequence[bool] | None = None
    """Whether each source is streamed, in a run that resumes."""
    is_counted: bool = False
    """Whether the run lasts for so many passes."""
    _listings: dict[str, Listing] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if path := next(filter(has_unescaped_password, self.data.paths), None):
            raise UserError(
                f"The password in {shown(path)} holds /, ? or #. Write those as %2F, %3F and %23."
            )

    def text(self) -> Text | None:
        """Read all that was named for training, or return None if nothing was."""
        if (named := self.data.train) and all(shown(path).lower().endswith(".bin") for path in named):
            with Shard((shards := self._listed(named).train)[0], self.data) as first:
                if first.ids:
                    return read_whole(shards, self.data, None, "", are_ids=True)
        files, unused = self._find(self.data.train, "")
        chosen = [file for file in files if file.split == "train"]
        if text := self._read(chosen, self.data.source, self.data.target, ""):
            text = dataclasses.replace(text, unused_files=unused + _left(files, chosen))
            if problem := idle_setting(self.data, [text]):
                logger.warning(problem)
            _report(text)
        return text

    def splits(self) -> list[tuple[Text, Text]]:
        """Training and validation text: of each source if they have weights, and otherwise of all as one."""
        splits = [
            self._stream(index, *group) or self._split(*group) for index, group in enumerate(self._groups())
        ]
        if not self._is_earlier and (
            problem := idle_setting(self.data, [text for two in splits for text in two])
        ):
            raise UserError(problem)
        return splits

    @property
    def _needs_prompts(self) -> bool:
        return isinstance(self.reader, PromptReader) and not self.reader.is_optional

    @property
    def _is_earlier(self) -> bool:
        return self.began_in_format <= earlier.LAST_FORMAT

    def _groups(self) -> list[tuple[Sequence[str], Sequence[str]]]:
        data = self.data
        if not data.weights:
            return [(data.train, data.valid)]
        if len(data.weights) != len(data.train) or len(data.valid) not in (0, len(data.train)):
            raise UserError(
                f"data.weights has {len(data.weights)} numbers, for {len(data.train)} training and "
                f"{len(data.valid)} validation paths. Give one weight for each source, and one validation "
                "path for each or none."
            )
        return [([path], data.valid[index : index + 1]) for index, path in enumerate(data.train)]

    def _stream(
        self, index: int, paths: Sequence[str], valid_paths: Sequence[str]
    ) -> tuple[Text, Text] | None:
        data, wanted = self.data, self.data.stream
        if self.streamed is not None and index < len(self.streamed):
            if wanted not in (None, self.streamed[index]):
                raise UserError(
                    f"This run began {'without' if wanted else 'with'} a stream, and that cannot change."
                )
            if not (wanted := self.streamed[index]):
                return None
        streaming = Streaming(data, self.records, self.labels, wanted, self.is_counted)
        is_open = not (
            self.fields or data.source or (self.reader and not getattr(self.reader, "is_optional", False))
        )
        if not (is_open and streaming.may_stream(paths)):
            if wanted:
                raise UserError("data.stream is for running text in files or records, without #sha256.")
            return None
        if any(path.startswith(RECORDS) and path not in self.records for path in (*paths, *valid_paths)):
            return None
        found, offered = self._listed(paths), self._listed(valid_paths)
        held = (offered.valid or offered.train) if valid_paths else found.valid
        chosen = without_copies(found.train, held + self._named_for_validation)
        if found.train and not chosen:
            logger.warning(
                "The validation text is the training text, so its loss says nothing about new text."
            )
        unused = found.unused + offered.unused + [file.name for file in found.valid if file not in held]
        if (train := streaming.stream(paths, Listing(chosen or found.train, held, unused))) is None:
            return None
        if not (held or valid_paths):
            return train, streaming.held_out(train.source)
        if held and (beginning := streaming.beginning(held, train.source)):
            return train, beginning
        files = self._fetched(held, "valid") if held else self._find(valid_paths, "valid_")[0]
        if train.source.holds_ids or not isinstance(valid := self._read(files, None, None, "valid_"), Corpus):
            raise UserError(
                "The training and validation files must be of one kind, such as both text or both ids."
            )
        _report(valid)
        return train, valid

    @functools.cached_property
    def _named_for_validation(self) -> list[RemoteFile]:
        """List the validation files of every source, since no source may train on any of them."""
        files = []
        for path in self.data.valid:
            if is_pinned(path):
                files.append(RemoteFile(self._local(path, "valid_data")))
            elif not (path.startswith(RECORDS) or Path(path).expanduser().is_dir()):
                found = self._listed([path])
                files += found.valid or found.train
        return files

    def _listed(self, paths: Sequence[str]) -> Listing:
        """Each path is listed once, and so reported once."""
        files = [path for path in paths if not (path.startswith(RECORDS) or is_pinned(path))]
        for path in files:
            self._listings[path] = self._listings.get(path) or listing(path, self.data.encoding)
        parts: Any = ([item for path in files for item in self._listings[path][part]] for part in range(3))
        return Listing(*parts)

    def _fetched(self, files: Sequence[RemoteFile], split: str) -> list[_File]:
        check_room(files)
        return [_File(TextFile(local_copy(f), self.data.encoding, name=f.name), split) for f in files]

    def _split(self, paths: Sequence[str], valid_paths: Sequence[str]) -> tuple[Text, Text]:
        data = self.data
        (files, unused), (offered, unused_too) = (
            self._find(paths, "", valid_paths),
            self._find(valid_paths, "valid_"),
        )
        named = valid_paths or data.valid_source or data.valid_target
        held = [file for file in (offered if named else files) if file.split == "valid"]
        held = held or [file for file in offered if file.split == "train"]
        # A validation file may lie in the training folder; it must not be trained on.
        chosen, taken = (
            [file for file in files if file.split == "train"],
            {file.source.identity for file in held},
        )
        if not (self._is_earlier and chosen and chosen[0].label):
            chosen = [file for file in chosen if file.source.identity not in taken] or chosen
        if not (self._is_earlier or any(file.label for file in chosen)):
            on_disk = [(file, _on_disk(file)) for file in chosen]
            others = [*filter(None, map(_on_disk, held)), *self._named_for_validation]
            kept = set(without_copies([each for _, each in on_disk if each], others))
            chosen = [file for file, each in on_disk if each is None or each in kept] or chosen
        if chosen and chosen[0].label and any(not file.label for file in held):
            raise UserError(
                f"{valid_paths[0]} must hold a folder of pictures for each class, as {paths[0]} does."
            )
        unused = list(dict.fromkeys(unused + unused_too)) + _left(files + offered, chosen + held)

        train = self._read(chosen, data.source, data.target, "")
        if train is None and self._needs_prompts:
            raise UserError(f"This task needs prompts. Give them with {argument('data')}.")
        train = train or _language_reference()
        train = self._usable(dataclasses.replace(train, unused_files=unused))
        valid = self._read(
            held, data.valid_source, data.valid_target, "valid_", like=train if chosen else None
        )
        if valid is None:
            halves = earlier.split(train) if self._is_earlier else train.split()
            _report(train)
            return halves
        if type(valid) is not type(train):
            raise UserError(
                "The training and validation files must be of one kind, such as both text or both pairs."
            )
        if train.fingerprint == (valid := self._usable(valid)).fingerprint:
            logger.warning(
                "The validation text is the training text, so its loss says nothing about new text."
            )
        _report(train)
        _report(valid)
        return train, valid

    def _usable(self, text: Text) -> Text:
        return earlier.usable(text) if self._is_earlier else text.usable()

    def _read(
        self,
        files: list[_File],
        source: str | None,
        target: str | None,
        prefix: str,
        like: Text | None = None,
    ) -> Text | None:
        if (source is None) != (target is None) or (files and source):
            names = [argument(prefix + name) for name in ("source", "target", "data")]
            raise UserError(f"Give {names[0]} and {names[1]} together, or {names[2]} alone.")
        labels = self.labels or (isinstance(like, Examples) and like.is_labelled and not self._is_earlier)
        if source and target:
            if self._needs_prompts:
                raise UserError(f"This task reads prompts. Give them with {argument(prefix + 'data')}.")
            if self.fields:
                raise UserError(
                    f"This task reads the fields {', '.join(self.fields)}. "
                    f"Give records with {argument(prefix + 'data')}."
                )
            sides = [self._local(source, f"{prefix}source"), self._local(target, f"{prefix}target")]
            left, right = (open_file(path, self.data.encoding) for path in sides)
            pairs = parallel_files(left, right, f"{self.data.reading} {self._is_earlier}")
            return pairs.labelled(str if self._is_earlier else label_name) if labels else pairs
        if not (sources := [file.source for file in files]):
            return None
        if pictures := [(f.source, f.label) for f in files if f.label and isinstance(f.source, TextFile)]:
            return labelled_pictures(str(files[0].folder), pictures, on_white=not self._is_earlier)
        if self.reader and self.reader.takes(sources, self.data, like):
            return self.reader.read(sources, self.data)
        if self.fields:
            return read_records(sources, self.data, self.fields)
        read = earlier.read if self._is_earlier else read_sources
        return read(sources, self.data, labels=labels, like=like)

    def _find(
        self, paths: Sequence[str], prefix: str, valid_paths: Sequence[str] = ()
    ) -> tuple[list[_File], list[str]]:
        """The files that these paths name or hold, and the names of those that cannot be data."""
        if not self.fields and (found := pictures_in([Path(path).expanduser() for path in paths])):
            return self._pictures(found[0], valid_paths), found[1]
        files, unused = list[_File](), list[str]()
        for path in paths:
            if path in self.records:
                files.append(_File(self.records[path].whole()))
            elif path.startswith(RECORDS):
                raise UserError(
                    f"This run's data came from Python. Pass the same records as {prefix}data= again."
                )
            elif not is_pinned(path) and (
                is_remote(path) or is_pattern(path) or self._is_listed_folder(path)
            ):
                listed = self._listed([path])
                files += self._fetched(listed.train, "train") + self._fetched(listed.valid, "valid")
                unused += listed.unused
            elif (folder := Path(local := self._local(path, f"{prefix}data")).expanduser()).is_dir():
                sources, skipped = data_files_in(folder, self.data.encoding)
                within = [Path(source.name).relative_to(folder).parts for source in sources]
                has_records = all(format_of(source, self.data) is not PLAIN for source in sources)
                splits = (
                    earlier.file_splits(within)
                    if self._is_earlier
                    else file_splits(folder, within, has_records=has_records)
                )
                files += [_File(*each, folder) for each in zip(sources, splits, strict=True)]
                unused += skipped
            else:
                files.append(_File(open_file(local, self.data.encoding)))
        return files, unused

    def _is_listed_folder(self, path: str) -> bool:
        return path in self._listings and Path(path).expanduser().is_dir()

    def _pictures(self, found: list[tuple[Path, Path]], valid_paths: Sequence[str]) -> list[_File]:
        if self._is_earlier:
            return [_File(TextFile(path), "train", top, earlier.label(top, path)) for top, path in found]
        # A validation folder within the training folder is neither a class nor a split of it.
        held = [Path(path).expanduser().resolve() for path in valid_paths]
        kept = [
            each for each in found if not any(map(each[1].parent.resolve().is_relative_to, held))
        ] or found
        files = []
        for folder in dict.fromkeys(folder for folder, _ in kept):
            paths = [path for parent, path in kept if parent == folder]
            placed = picture_splits(folder, [path.parent.relative_to(folder).parts for path in paths])
            files += [
                _File(TextFile(path), split, folder, label)
                for path, (split, label) in zip(paths, placed, strict=True)
            ]
        return files

    def _local(self, location: str, name: str) -> str:
        if not is_pinned(location):
            return str(local_copy(RemoteFile(location))) if is_remote(location) else location
        try:
            return str(pinned_copy(location))
        except UserError as error:
            advice = (
                f"Get that file and pass it with {argument(name)}.{_other_downloads(self.data, location)}"
            )
            raise UserError(f"{error.wording} {advice}") from error


def _on_disk(file: _File) -> RemoteFile | None:
    place = file.source.identity
    return RemoteFile(str(place), {"size": place.stat().st_size}) if isinstance(place, Path) else None


def _left(files: list[_File], chosen: list[_File]) -> list[str]:
    """The names of the files that were not chosen, with a warning for each folder."""
    taken = {file.source.identity for file in chosen}
    left = {file.source.name: file.folder for file in files if file.source.identity not in taken}
    for folder in dict.fromkeys(left.values()):
        names = [name for name, within in left.items() if within == folder]
        warn_of_skipped(folder or Path(), names, "not the training split")
    return list(left)


def _report(text: Text) -> None:
    if isinstance(text, Examples) and text.is_labelled:
        warn_of_doubtful_labels(text.name, text.label_counts)
    if text.reading:
        text.reading.warn_of_unused(text.name)


def _other_downloads(data: Data, failed: str) -> str:
    """Files that are passed replace all of a recipe's, so someone who is offline needs the whole list."""
    named: dict[str, Sequence[str | None]] = {"data": data.train, "valid_data": data.valid}
    named |= {name: [getattr(data, name)] for name in ("source", "target", "valid_source", "valid_target")}
    others = [
        f"\n  {argument(name)} {location.partition('#')[0]}"
        for name, locations in named.items()
        for location in locations
        if location and location != failed and is_pinned(location)
    ]
    return f" With it, pass your copies of:{''.join(others)}" if others else ""


def _language_reference() -> Text:
    from pydoc_data.topics import topics

    logger.info("No data was given, so this is the demo: it learns from Python's language reference.")
    # Many topics repeat each other, which would put the validation text into training.
    paragraphs = (paragraph for name in sorted(topics) for paragraph in re.split(r"\n\n+", topics[name]))
    content = "\n\n".join(dict.fromkeys(paragraphs)).encode()
    return read_sources([TextFile(content, "utf-8", name="Python's language reference")], Data())
