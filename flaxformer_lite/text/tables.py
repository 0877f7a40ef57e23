"""Two columns of a CSV or TSV file, as spreadsheets and scripts write them."""

import collections
import itertools
import logging
import re
from collections.abc import Iterator, Sequence

from flaxformer_lite.errors import UserError
from flaxformer_lite.text.files import MAX_LINE, TextFile

logger = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", ".tab")
ROLES = (
    ("source", "target"),
    ("prompt", "completion"),
    ("src", "tgt"),
    ("src", "trg"),
    ("input", "output"),
    ("question", "answer"),
)
"""Column names that say which side is which."""

COLUMNS_HINT = (
    "Name the source and the target, or number them from 1, with --columns A,B (recipe key data.columns)."
)

_LANGUAGES = (
    "ar bg cs da de el en es et fa fi fr he hi hu it ja ko nl no pl pt ro ru sv tr uk vi zh deu eng fra spa "
    "arabic chinese czech dutch english french german hindi italian japanese korean polish portuguese "
    "russian spanish swedish turkish ukrainian anglais français francais deutsch englisch español "
    "text translation"
)
HEADINGS = {*_LANGUAGES.split(), *itertools.chain(*ROLES)}
_SAMPLE = 200

Row = tuple[int, list[str]]
"""A line number and its cells."""


class Table:
    """Works out a file's layout once, then yields its (source, target) cells on each pass."""

    def __init__(self, file: TextFile, columns: Sequence[str | int] | None) -> None:
        self.file, (self.delimiter, self.quoted) = file, _dialect(file, columns)
        sample = list(itertools.islice(_rows(file, self.delimiter, self.quoted), _SAMPLE))
        if not sample:
            raise UserError(f"{file.name} is empty.")
        first, headed, self.chosen = _layout(file, sample, columns)
        self.first_line, top = sample[first]
        self.header = _names(top) if headed else None
        self.names = [self.header[index] for index in self.chosen] if self.header else []
        usual = _usual_width(sample[first:])
        self.width = len(top) if headed else None if columns and usual > 2 else usual

    def __iter__(self) -> Iterator[tuple[str, str]]:
        for number, cells in _rows(self.file, self.delimiter, self.quoted):
            if number < self.first_line or _names(cells) == self.header:  # Joined files repeat their header.
                continue
            # An unquoted delimiter inside a sentence would move the rest of it into the next column.
            if self.width and any(cell.strip() for cell in cells[self.width :]):
                raise UserError(
                    f"Line {number} of {self.file.name} has {len(cells)} columns where {self.width} are "
                    f"expected. Put double quotes around a sentence that holds {self.delimiter!r}."
                )
            source, target = (cells[index] if index < len(cells) else "" for index in self.chosen)
            yield source, target


def _dialect(file: TextFile, columns: Sequence[str | int] | None) -> tuple[str, bool]:
    """The delimiter, and whether quotes wrap cells or are just characters."""
    lines = list(itertools.islice((line for line in file.lines() if line.strip()), _SAMPLE))
    if lines and columns and _names([lines[0].strip('"')]) == _names([str(columns[0])]):
        return "\0", True  # One column, so nothing splits a row.
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):
        delimiter = declared[1]
    else:
        unquoted = re.sub(r'(?<![^\n\t;,|])"(?:[^"]|"")*"(?![^\n\t;,|])', "x", "\n".join(lines)).split("\n")

        def agreement(delimiter: str) -> float:
            counts = collections.Counter(line.count(delimiter) for line in unquoted if delimiter in line)
            in_most = counts.total() > len(unquoted) / 2
            return len(unquoted) + 1 if delimiter == "\t" and in_most else max(counts.values(), default=0)

        delimiter = max("\t;,|", key=agreement)
    if delimiter != "\t":
        return delimiter, True
    # A spreadsheet's TSV quotes every cell that holds a quote. A script's leaves quotes as they stand.
    cell = re.compile(r'"(?:[^"]|"")*"|[^"]*')
    needs_quoting, pending = False, ""
    for line in file.lines():
        if '"' not in (line := pending + line):
            continue
        if line.count('"') % 2 and len(line) < 10_000:
            pending = line + "\n"
            continue
        cells, pending = re.findall(r'(?:"[^"]*"|[^\t])+', line), ""
        if not all(cell.fullmatch(text) and not ("\t" in text and "\n" in text) for text in cells):
            return delimiter, False
        wrapped = [text for text in cells if text.startswith('"')]
        needs_quoting |= len(wrapped) == len(cells) or any(
            re.search('["\t\n,]', text[1:-1]) for text in wrapped
        )
    return delimiter, needs_quoting and not pending


def _rows(file: TextFile, delimiter: str, quoted: bool) -> Iterator[Row]:
    """Rows that hold something. A quote that is never closed properly is taken as a character."""
    wrapped = r' *"((?:[^"]|"")*+)" *'
    plain = f"([^{re.escape(delimiter)}\n]*)"
    cell = re.compile(f"(?:{wrapped}|{plain})({re.escape(delimiter)}|\\Z)")
    unclosed = re.compile(r' *"(?:[^"]|"")*+\Z')
    lines, ahead = enumerate(file.lines(), 1), collections.deque[tuple[int, str]]()

    def continued(text: str) -> str:
        """The further lines of a quoted cell that `text` opens, or nothing if its quote is a stray one."""
        more = ""
        for count in range(1, 1000):
            ahead.extend(itertools.islice(lines, max(0, count - len(ahead))))
            if count > len(ahead) or len(more) > MAX_LINE:
                break
            more += "\n" + ahead[count - 1][1]
            if not unclosed.match(text + more):
                closed = cell.match(text + more)
                if not closed or closed[1] is None or "\t" in closed[1]:
                    break
                for _ in range(count):
                    ahead.popleft()
                return more
        return ""

    while item := (ahead.popleft() if ahead else next(lines, None)):
        number, line = item
        cells, start = ([], 0) if quoted and '"' in line else (line.split(delimiter), None)
        while start is not None:
            if unclosed.match(line, start):
                line += continued(line[start:])
            match = cell.match(line, start)
            assert match is not None
            cells.append(match[2] if match[1] is None else match[1].replace('""', '"'))
            start = match.end() if match[3] else None
        if any(text.strip(" \t\x1a") for text in cells) and not (number == 1 and cells[0].startswith("sep=")):
            yield number, cells


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip(" \t\ufeff\xa0").lower() for cell in cells]


def _usual_width(rows: Sequence[Row]) -> int:
    return collections.Counter(len(cells) for _, cells in rows).most_common(1)[0][0]


def _layout(
    file: TextFile, sample: list[Row], columns: Sequence[str | int] | None
) -> tuple[int, bool, list[int]]:
    """The index of the first row below any title, whether it is a header, and the two columns to read."""
    wanted = [_names([str(column) for column in columns])] if columns else ROLES
    for index, (_, cells) in enumerate(sample[:20]):
        names = _names(cells)
        for pair in wanted:
            if all(name in names for name in pair) and not pair[0].isdigit():
                return index, True, [names.index(name) for name in pair]
    if columns and not all(str(column).isdigit() and int(column) > 0 for column in columns):
        missing = " and ".join(dict.fromkeys(map(str, columns)))
        raise UserError(f"{file.name} has no header with {missing}. {COLUMNS_HINT}")

    full = [index for index, (_, cells) in enumerate(sample) if sum(map(bool, _names(cells))) > 1]
    if not full:
        raise UserError(
            f"{file.name} has only one column. Pairs need two, separated by a tab, comma or semicolon. "
            "To read it as running text, name its header with --columns."
        )
    headers = [index for index in full[:5] if len(HEADINGS.intersection(_names(sample[index][1]))) > 1]
    first = (headers or full)[0]
    number, top = sample[first]
    if first and not headers:
        logger.warning(f"{file.name}: the pairs are read from line {number}; what is above has one column.")
    if columns:
        chosen = [int(column) - 1 for column in columns]
    elif (width := _usual_width(sample[first:])) == 2:
        chosen = [0, 1]
    else:  # Leave out columns of numbers, and empty ones.
        body = [cells for _, cells in sample[first + 1 :]]
        chosen = [
            i for i in range(width) if any(re.search(r"[^\W\d]", "".join(row[i : i + 1])) for row in body)
        ]
    if len(chosen) != 2 or max(chosen) >= len(top):
        raise UserError(
            f"Line {number} of {file.name} has {len(top)} columns: {str(top)[:200]}. {COLUMNS_HINT}"
        )
    if not columns and not headers and _looks_like_header(sample[first:], chosen):
        raise UserError(f"Line {number} of {file.name}, {top}, may be a header or a pair. {COLUMNS_HINT}")
    if not columns and headers:
        logger.info(f"{file.name}: the source is {top[chosen[0]]!r} and the target is {top[chosen[1]]!r}.")
    return first, bool(headers), chosen


def _looks_like_header(sample: Sequence[Row], chosen: Sequence[int]) -> bool:
    """The first row holds names like "Source text", or bare words where nearly no other row does."""
    words = [re.split(r"[\W_]+", _names(sample[0][1])[index]) for index in chosen]
    if all(len(cell) <= 3 and any(word in HEADINGS and len(word) > 2 for word in cell) for cell in words):
        return True
    bare = [
        all(re.fullmatch(r"\s*[\w-]+\s*", "".join(cells[i : i + 1])) for i in chosen) for _, cells in sample
    ]
    return bare[0] and len(bare) > 1 and sum(bare[1:]) < len(bare) / 50
