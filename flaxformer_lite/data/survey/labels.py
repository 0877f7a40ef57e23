"""Labelled texts: which fields hold them, and which spellings are one label."""

import collections
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.data.survey import headings
from flaxformer_lite.data.survey.context import Context
from flaxformer_lite.errors import UserError

_ALWAYS_MISSING = ("#n/a", "<na>", "#value!", "#div/0!", "#ref!", "#name?", "#num!", "#null!")
MISSING = ("na", "n/a", "nan", "null", "none", "?", "-", *_ALWAYS_MISSING)
_HINT = (
    "Name the text, or two texts, and then the label with the option columns "
    "(--columns TEXT,LABEL, or data.columns in a recipe)."
)


def labelled_fields(sample: Sequence[Record], *, needed: bool, is_table: bool) -> tuple[str, ...] | None:
    """Name one or two fields of text and then the label's, or return None if the records are something else.

    `needed` says that a classifier will read them.
    """
    top, names = sample[0], list(sample[0].fields)
    label = next((name for name in (*headings.LABELS, *["target"] * needed) if name in names), None)
    texts = next((texts for texts in headings.TEXTS if all(name in names for name in texts)), None)
    if not label and texts and (needed or len(texts) == 2):
        label = next((name for name in headings.SCORES if name in names), None)
    if label and texts:
        return (*texts, label) if needed or not _say_something_else(names) else None
    filled = [name for name in names if any(record.has(name) for record in sample)]
    if label and (needed or not _say_something_else(names)):
        worded = [name for name in filled if name != label and _holds(sample, name, r"[^\W\d]")]
        prose = [name for name in worded if _holds(sample, name, r"\w\W* +\w")]
        # Names, or text without spaces, differ from row to row. A code such as a language's does not.
        if len(worded) == 1 and (
            len(names) == 2 or 2 * len({str(r.fields.get(worded[0])) for r in sample}) > len(sample)
        ):
            prose = worded
        if needed and len(names) == 2:  # Its texts may have no letters.
            prose = [name for name in names if name != label]
        if len(prose) != 1:
            raise UserError(
                f"{top.place} has the label {label!r}, but it is not clear which of {', '.join(names)[:200]} "
                f"is its text. {_HINT}"
            )
        return (*prose, label)
    if not (needed and is_table and len(names) > 2):
        return None
    first = [record.fields[filled[0]].strip() for record in sample]
    is_index = all(map(str.isdecimal, first)) and len(set(first)) == len(first)
    if len(filled) - is_index != 2:
        raise UserError(f"{top.place} has {', '.join(names)[:200]}, and none is called label. {_HINT}")
    return tuple(filled[is_index:])


def holds_labels(sample: Sequence[Record], name: str, text: str) -> bool:
    """Say whether a field with no telling name holds a few short labels, for the field `text`."""
    values = [str(record.fields[name]).strip() for record in sample if record.has(name)]
    texts = {str(record.fields.get(text)) for record in sample}
    if len(values) < 10 or 2 * len(texts) <= len(sample) or not _holds(sample, text, r"[^\W\d]"):
        return False
    return 5 * len(set(values)) <= len(values) and all(len(value.split()) <= 3 for value in values)


def _say_something_else(names: Collection[str]) -> bool:
    sides = [name for name in names if name.rpartition(".")[2] in headings.HEADINGS]
    others = (*headings.ROLES, *headings.REQUESTS, headings.PREFERENCES, *zip(headings.CONVERSATIONS))
    return len(sides) > 1 or any(all(name in names for name in other) for other in others)


def _holds(sample: Sequence[Record], name: str, pattern: str) -> bool:
    values = (record.fields.get(name) for record in sample)
    return any(isinstance(value, str) and re.search(pattern, value) for value in values)


def is_number(text: str) -> bool:
    return re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d?\d)?", text) is not None


def are_scores(names: Collection[str]) -> bool:
    """Say whether these labels are scores. Whole numbers may just as well name classes."""
    return all(map(is_number, names)) and not all(float(name).is_integer() for name in names)


def respellings(
    counts: Mapping[str, int], origin: str, context: Context, *, decimal_commas: bool
) -> dict[str, str]:
    """Say what each label that is not read as it stands is read as. An empty one is missing."""
    said, known = {**context.wanted.label_names, **context.data.label_names}, set(context.wanted.labels)
    if absent := [label for label in context.data.label_names if label not in counts and label not in known]:
        context.warn(f"data.labels names {absent[0]!r}, and {origin} has no such label.")
    labels = [label for label in counts if label not in said]
    rest = [label for label in labels if label.lower() not in MISSING]
    new = {}
    if decimal_commas and _have_decimal_commas(rest):
        new = {label: re.sub(r"\.0+$", "", label.replace(",", ".")) for label in rest if "," in label}
    are_numbers = bool(rest) and all(is_number(new.get(label, label)) for label in rest)
    missing = [x for x in labels if x.lower() in (MISSING if are_numbers else _ALWAYS_MISSING)]
    if not are_numbers:
        new |= _one_spelling(rest, counts)
        _refuse_lists(rest, known, origin)
    new = {old: name for old, name in new.items() if old not in known}
    missing = [label for label in missing if label not in known]
    _refuse_doubtful(labels, {new.get(label, label) for label in rest}, {*missing, *known}, origin)
    if merged := [f"{old!r} as {name!r}" for old, name in new.items() if not are_numbers]:
        context.warn(
            f"{origin}: read {', '.join(merged[:5])}. To keep such labels apart, name them in data.labels."
        )
    return new | dict.fromkeys(missing, "") | {old: name for old, name in said.items() if old != name}


def _have_decimal_commas(labels: Collection[str]) -> bool:
    return all(re.fullmatch(r"[+-]?\d+(,\d+)?", label) for label in labels)


def _one_spelling(labels: Sequence[str], counts: Mapping[str, int]) -> dict[str, str]:
    """Read labels that differ only in case, spacing or a full stop as the commonest. `A` is not `a`."""
    spellings = collections.defaultdict(list)
    for label in labels:
        plain = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", label).casefold()).rstrip(".")
        spellings[plain if len(plain) > 1 else label].append(label)
    commonest = {
        label: max(sorted(each), key=counts.__getitem__) for each in spellings.values() for label in each
    }
    return {label: name for label, name in commonest.items() if label != name}


def _refuse_lists(labels: Sequence[str], settled: set[str], origin: str) -> None:
    known = set(labels)
    for label in (label for label in labels if label not in settled):
        items = [item.strip(" '\"") for item in re.split(r"[,;|]", label.strip("[]"))]
        is_bracketed = label.startswith("[") and label.endswith("]")
        if len(items) > 1 and (is_bracketed or all(map(str.isdecimal, items)) or known.issuperset(items)):
            raise UserError(
                f"{origin} has the label {label[:40]!r}, which is a list. A text has one label here. If it "
                f'is one label, or a number, say what it is read as: data.labels=["{label[:40]}=NAME"].'
            )


def _refuse_doubtful(labels: Sequence[str], classes: set[str], settled: set[str], origin: str) -> None:
    doubtful = [x for x in labels if x.lower() in ("na", "n/a", "nan", "null", "?")]
    if all(re.fullmatch(r"-?\d+", name) for name in classes) and "0" in classes:
        negative = [name for name in classes if name.startswith("-")]
        doubtful += negative if negative in (["-1"], ["-100"]) else []
    if doubtful := [label for label in doubtful if label not in settled]:
        label = doubtful[0]
        raise UserError(
            f"{origin} has the label {label!r}, which often marks an example that has none. To leave such "
            f"examples out, set data.labels={label}= with nothing after it. If it is a class, set "
            f"data.labels={label}={label}."
        )
