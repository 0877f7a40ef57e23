"""Labelled texts: which fields hold them, and how their labels are spelt."""

import collections
import numbers
import re
import unicodedata
from collections.abc import Collection, Sequence

from flaxformer_lite.data.readers import headings
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices

logger = Notices(__name__)

_MISSING = ("-1", "-100", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-")
_HINT = (
    "Name the text, or two texts, and then the label with the option columns "
    "(--columns TEXT,LABEL, or data.columns in a recipe)."
)


def labelled_fields(sample: Sequence[Record], *, needed: bool, ordered: bool) -> tuple[str, ...] | None:
    """One or two fields of text and then the label's, or None if the records seem to be something else.

    `needed` says that a classifier will read them, and `ordered` that they are a table's rows.
    """
    top, names = sample[0], list(sample[0].fields)
    label = next((name for name in (*headings.LABELS, *["target"] * needed) if name in names), None)
    texts = next((texts for texts in headings.TEXTS if all(name in names for name in texts)), None)
    if not label and texts and (needed or len(texts) == 2):
        label = next((name for name in headings.SCORES if name in names), None)
    if label and texts:
        # Corpora in JSON or Parquet often have a label that nobody means to learn.
        is_meant = needed or ordered or not ("text" in names or _say_something_else(names))
        return (*texts, label) if is_meant else None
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
    if not (needed and ordered and len(names) > 2):
        return None
    first = [record.fields[filled[0]].strip() for record in sample]
    is_index = all(map(str.isdecimal, first)) and len(set(first)) == len(first)
    if len(filled) - is_index != 2:
        raise UserError(f"{top.place} has {', '.join(names)[:200]}, and none is called label. {_HINT}")
    return tuple(filled[is_index:])


def _say_something_else(names: Collection[str]) -> bool:
    sides = [name for name in names if name.rpartition(".")[2] in headings.HEADINGS]
    others = (*headings.ROLES, *headings.REQUESTS, headings.PREFERENCES, *zip(headings.CONVERSATIONS))
    return len(sides) > 1 or any(all(name in names for name in other) for other in others)


def _holds(sample: Sequence[Record], name: str, pattern: str) -> bool:
    values = (record.fields.get(name) for record in sample)
    return any(isinstance(value, str) and re.search(pattern, value) for value in values)


def read_label(record: Record, field: str) -> str:
    """Empty if there is none."""
    value = record.get(field)
    if isinstance(value, list | tuple):
        raise UserError(f"{record.place}: the field {field!r} is a list. A text has one label here.")
    if not record.has(field):
        return ""
    return label_name(str(value) if isinstance(value, numbers.Real) else record.text(field))


def label_name(text: str) -> str:
    """Spreadsheets and pandas write 1 as 1.0 in a column that has an empty cell."""
    whole = re.fullmatch(r"(-?\d+)\.0+", text := text.strip())
    return whole[1] if whole else text


def are_numbers(names: Collection[str]) -> bool:
    return all(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d?\d)?", name) for name in names)


def are_scores(names: Collection[str]) -> bool:
    """Whole numbers may just as well name classes."""
    return are_numbers(names) and not all(float(name).is_integer() for name in names)


def warn_of_doubtful_labels(origin: str, names: Collection[str]) -> None:
    """They may all be meant, as `A` beside `a` or `NA` for North America, so they stay as they are."""
    if are_scores(names):
        return
    spellings = collections.defaultdict(list)
    for name in names:
        spellings[re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).rstrip(".")].append(
            repr(name)
        )
    if alike := [" and ".join(each) for each in spellings.values() if len(each) > 1]:
        logger.warning(
            f"{origin}: these count as different labels: {'; '.join(alike[:5])}. "
            "If they are one, spell it one way."
        )
    if set(names) != {"-1", "1"} and (missing := [repr(name) for name in names if name.lower() in _MISSING]):
        logger.warning(
            f"{origin}: {', '.join(missing)} counts as a label like any other. "
            "If it means that there is none, leave the label empty, and the example is left out."
        )
