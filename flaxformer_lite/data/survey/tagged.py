"""Tagged words: recognizing CoNLL's columns and records of tokens, and finding the words and their tags."""

import collections
import contextlib
import csv
import itertools
import json
import numbers
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from flaxformer_lite.data import kinds
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.locations import Content
from flaxformer_lite.data.plan import DataFile, Table
from flaxformer_lite.data.readers import conll, parquet
from flaxformer_lite.data.readers.record import COLUMNS_HINT, Record, normalized
from flaxformer_lite.data.readers.tables import Row
from flaxformer_lite.data.survey.context import Context
from flaxformer_lite.data.survey.headings import LABELS, TAGS, WORDS
from flaxformer_lite.data.survey.labels import is_number
from flaxformer_lite.data.tags import OUTSIDE, split_tag
from flaxformer_lite.errors import UserError

LINES = 2000

Column = Sequence[str]


def as_conll(file: DataFile, content: Content, context: Context) -> DataFile | None:
    """Lay out a file that has a word on each line, or return None if it is something else."""
    data = context.data
    if file.format not in ("conll", "text", "table") or data.verbatim:
        return None
    if file.format == "table" and data.label_names.get(OUTSIDE) == OUTSIDE:  # It is a label like any other.
        return None
    assert isinstance(content, TextFile)
    head = next(content.chunks()).split("\n", LINES)
    head = head[:-1] if len(head) > LINES else head
    is_certain = file.format == "conll" or (file.format == "text" and kinds.TAGGED in context.wanted.kinds)
    delimiters = data.delimiter or ("\t,; " if file.format == "table" else "\t ")
    for delimiter in delimiters:
        with contextlib.suppress(csv.Error):
            if table := _layout(head, delimiter, context, is_certain=is_certain):
                break
    else:
        if file.format == "conll" and "".join(head).strip():
            raise UserError(
                f"{file.name} is not in CoNLL's columns: each line needs a word and its tag, with a tab or a "
                "space between them. To read it as running text, set data.verbatim=true."
            )
        return None
    if table.delimiter in " \t":  # A spreadsheet quotes every cell that holds a quote, and a script none.
        cells = (x for line in content.lines() if '"' in line for x in conll.cells_of(line, table))
        is_quoted = all(conll.QUOTED.fullmatch(cell) for cell in cells if '"' in cell)
        table = table.replace(quote='"' if (is_quoted if data.quoted is None else data.quoted) else None)
    file = file.replace(format="conll", table=table)
    sizes = [len(rows) for rows in itertools.islice(conll.sentences(content.lines(), table), 100)]
    if sizes and ((sizes[0] > LINES / 2 and len(sizes) == 1) or (len(sizes) > 20 and max(sizes) == 1)):
        raise UserError(
            f"{file.name} has a word and its tag on each line, and does not show where sentences end. Put a "
            "blank line after each sentence, and nowhere else."
        )
    return file


def _layout(head: Sequence[str], delimiter: str, context: Context, *, is_certain: bool) -> Table | None:
    filled = [line for line in head if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    if 2 * sum(delimiter in line for line in filled) <= len(filled):
        return None
    table = Table(delimiter=delimiter)
    widths = collections.Counter(n for line in filled[:200] if (n := len(conll.cells_of(line, table))))
    width, count = (widths.most_common(1) or [(0, 0)])[0]
    if width < 2 or count < (0.5 if is_certain else 0.75) * widths.total():
        return None
    table = table.replace(names=tuple(map(str, range(1, width + 1))))
    groups = [[row for row in rows if len(row.cells) == width] for rows in conll.sentences(head, table)]
    if not (rows := [row for group in groups for row in group]):
        return None
    headers = [row for row in rows[:5] if set(row.names) & set(WORDS) and set(row.names) & set(TAGS)]
    if headers if context.data.header is None else context.data.header:
        top = (headers or rows)[0]
        table = table.replace(header=top.names, first_line=top.line)
        groups = [[x for x in group if x.line > top.line and x.names != top.names] for group in groups]
    groups = list(filter(None, groups))
    columns = list(zip(*(row.cells for group in groups for row in group), strict=True))
    if width > 2 and (group := _sentence_column(columns)) is not None:
        table = table.replace(group=group)
        groups = [[row for row in rows if len(row.cells) == width] for rows in conll.sentences(head, table)]
    if not columns or (found := _words_and_tags(columns, table, groups, is_certain=is_certain)) is None:
        return None
    given = table.header or [""] * width
    names = [name if name and name not in given[:n] else str(n + 1) for n, name in enumerate(given)]
    if not (names[found[0]] in WORDS and names[found[1]] in TAGS):
        names[found[0]], names[found[1]] = "tokens", "tags"
    quote = None if delimiter in " \t" else context.data.quote or '"'
    return table.replace(names=tuple(names), quote=quote)


def _sentence_column(columns: Sequence[Column]) -> int | None:
    """Find a column that names each word's sentence, or that does so at its first word alone."""
    for index, column in enumerate(columns):
        runs = [value for value, _ in itertools.groupby(filter(None, column))]
        if column[0] and 1 < len(runs) == len(set(runs)) <= len(column) / 2 and re.search(r"\d", runs[-1]):
            return index
    return None


def _words_and_tags(
    columns: Sequence[Column], table: Table, groups: Sequence[Sequence[Row]], *, is_certain: bool
) -> tuple[int, int] | None:
    """Find the column of the words and that of their tags, if there are such."""
    marked = [n for n, column in enumerate(columns) if _has_entity_tags(column)]
    # CoNLL-2003 has phrases before its entities, and GermEval has nested entities after them.
    marked = [n for n in marked if "B-NP" not in columns[n] and "I-NP" not in columns[n]] or marked
    worded = [n for n, column in enumerate(columns) if n not in (*marked, table.group) and _has_words(column)]
    named = [n for n in worded if table.header and table.header[n] in WORDS]
    if (words := next(iter(named or worded), None)) is None:
        return None
    if marked and (is_certain or len(groups) > 1 or any(split_tag(tag)[0] for tag in columns[marked[0]])):
        return words, marked[0]
    size = len(columns[words])
    classes = [
        n
        for n, column in enumerate(columns)
        if n > words and (1 < len(set(column)) <= min(size / 2, len(set(columns[words])) - 1))
    ]
    if len(columns) == conll.CONLLU_WIDTH and words == 1:
        return words, 3
    if is_certain:
        return (words, next(iter(classes), len(columns) - 1)) if words < len(columns) - 1 else None
    # Without entities' tags, only the sentences tell it from a table of labels, or from verse.
    if not classes or not 3 <= len(groups) <= size / 3:
        return None
    tags = classes[0]
    is_verse = table.delimiter == " " and "".join(columns[tags]) != "".join(columns[tags]).upper()
    varied = sum(len({row.cells[tags] for row in group}) > 1 for group in groups)
    is_rare = len(groups) < size / 100
    return None if is_verse or is_rare or 3 * varied < len(groups) else (words, tags)


def _has_entity_tags(column: Column) -> bool:
    prefixes = collections.Counter(OUTSIDE if tag == OUTSIDE else split_tag(tag)[0] for tag in column)
    is_scheme = prefixes[OUTSIDE] or (prefixes["B"] and prefixes.keys() & {"I", "E"})
    return bool(is_scheme) and (prefixes[""] < len(column) / 10 or prefixes[OUTSIDE] > len(column) / 2)


def _has_words(column: Column) -> bool:
    """Say whether most cells are single words. Vietnamese has spaces in some."""
    single = sum(bool(re.search(r"[^\W\d]", x)) and " " not in x and len(x) < 25 for x in column)
    return single >= 0.4 * len(column) and sum(x.count(" ") for x in column) < len(column) / 2


def tagged_fields(
    records: Sequence[Record], named: Sequence[str], *, is_needed: bool
) -> tuple[str, str] | None:
    """Name the field of the words and that of the tags, or return None if the records are something else."""
    names = list(records[0].fields)
    labels = [name for name in LABELS if name in names and "text" in names]
    has_label = any(
        all(len(kinds.items_of(x.fields.get(name)) or ()) < 2 for x in records) for name in labels
    )
    if has_label and not (named or is_needed):
        return None  # The whole text has a label too, so only the task can ask for the tags.
    choices = [named] if named else itertools.product(WORDS, TAGS)
    for words, tags in (pair for pair in choices if len(pair) == 2 and set(pair) <= set(names)):
        if _are_tagged(records, words, tags, is_certain=is_needed):
            return words, tags
    if is_needed:
        raise UserError(
            f"{records[0].place} has {', '.join(names)[:200]}. Tagging needs a list of words and a list of "
            f"their tags, such as tokens and ner_tags. {COLUMNS_HINT}"
        )
    return None


def _are_tagged(records: Sequence[Record], words: str, tags: str, *, is_certain: bool) -> bool:
    """Say whether most records have a tag for each word. Two texts of one length are no evidence."""
    pairs = [(kinds.items_of(x.fields.get(words)), kinds.items_of(x.fields.get(tags))) for x in records]
    if not (pairs := [(a, b) for a, b in pairs if a and b and isinstance(a[0], str)]):
        return False
    if all(isinstance(records[0].fields[name], list | tuple) for name in (words, tags)):
        return is_certain or any(len(a) == len(b) and isinstance(b[0], str | numbers.Real) for a, b in pairs)
    is_even = 2 * sum(len(a) == len(b) and len(a) > 1 for a, b in pairs) > len(pairs)
    has_tags = is_certain or _has_entity_tags([str(tag) for _, each in pairs for tag in each])
    return is_even and (has_tags or (words in WORDS[:2] and tags in TAGS))


def class_names(file: DataFile, content: Content) -> dict[str, str]:
    """Read the names that a Hugging Face dataset keeps for the ids of its tags."""
    features: dict[str, Any] = {}
    if not isinstance(content, TextFile):
        features = getattr(getattr(content.records, "features", None), "to_dict", dict)()
    elif file.format == "parquet":
        with content.opened() as raw, contextlib.suppress(KeyError, TypeError, ValueError):
            metadata = parquet.reader_of(raw, file.name).schema_arrow.metadata
            features = json.loads(metadata[b"huggingface"])["info"]["features"]
    feature = {normalized(name): each for name, each in features.items()}.get(file.columns["tags"])
    feature = feature[0] if isinstance(feature, list) else (feature or {}).get("feature", {})
    return {str(number): name for number, name in enumerate(feature.get("names") or ())}


def refuse_tags_as_labels(counts: Mapping[str, int], origin: str, settled: Collection[str]) -> None:
    """Refuse a table of labels that are entities' tags. A classifier of single words would look perfect."""
    begins = [label for label in counts if re.match("[BI]-", label)]
    if begins and OUTSIDE in counts and OUTSIDE not in settled:
        raise UserError(
            f"{origin} has the labels O and {begins[0][:40]!r}, which tag words. Give it one word and its "
            "tag on each line, and a blank line after each sentence. If they label whole texts, set "
            "data.labels=O=O."
        )


def check_tags(
    counts: Mapping[str, int], origin: str, settled: Collection[str], where: Callable[[str], str]
) -> None:
    """Refuse ids that have no names, and the slips that would each become a class of their own."""
    plain = [tag for tag in counts if tag != OUTSIDE and not split_tag(tag)[0] and tag not in settled]
    if plain and all(map(is_number, plain)) and not any(split_tag(tag)[0] for tag in counts):
        raise UserError(
            f"{origin} numbers its tags, and does not name them. Say what each number stands for, as in "
            "data.labels=0=O,1=B-PER,2=I-PER."
        )
    marked = sum(count for tag, count in counts.items() if tag == OUTSIDE or split_tag(tag)[0])
    prefixed = [tag for tag in counts if split_tag(tag)[0]]
    if (
        plain
        and prefixed
        and (OUTSIDE in counts or {"0", "o"} & set(plain) or 2 * marked > sum(counts.values()))
    ):
        raise UserError(
            f"{origin} has the tag {plain[0][:40]!r} among tags such as {prefixed[0][:40]!r}"
            f"{where(plain[0])}. Correct it, or say what it stands for, as in data.labels={plain[0][:40]}=O."
        )
    types = {split_tag(tag)[1] for tag in prefixed}
    for one, other in itertools.pairwise(sorted(types, key=lambda name: (name.lower(), name))):
        if one.lower() == other.lower() and other not in settled:
            raise UserError(
                f"{origin} has the types {one[:40]!r} and {other[:40]!r}. If they are one, set "
                f"data.labels={other[:40]}={one[:40]}, and otherwise data.labels={other[:40]}={other[:40]}."
            )
