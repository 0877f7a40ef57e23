"""Translating lines of text, whole or sentence by sentence, by beam search."""

import dataclasses
import functools
import heapq
import itertools
import logging
import math
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from flaxformer_lite.decoding.beam import beam_search
from flaxformer_lite.decoding.decoder import Decoder, bucket, group_by_length, pad_rows
from flaxformer_lite.decoding.rules import Rules
from flaxformer_lite.errors import UserError, argument, check_number, check_whole
from flaxformer_lite.inference.abilities import require
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, warn_of_loss

logger = logging.getLogger(__name__)

MAX_BEAM = 4096
Found = list[tuple[str, float]]
"""Translations with their scores, best first."""
Written = list[tuple[np.ndarray, float]]
"""Each hypothesis has its tokens and its score."""
Numbered = list[tuple[int, str]]
"""Texts, each after the number of its line."""

_SENTENCE_END = re.compile(r"""[.!?…]+(?:\s?[»”]|["'’)\]])*\s+|[。！？]+[」』”）]*\s*""")
_ABBREVIATION = re.compile(r"(?:\b(?:[^\W\d]|Mrs?|Ms|Dr|Prof|St|Sra?|Jr|Mme|Mlle|Nr|No|vs|ca|bzw)|^\W*\d+)$")


@dataclasses.dataclass
class Translator:
    decoder: Decoder
    tokenizer: Tokenizer
    n_best: int = 1
    beam: int | None = None
    length_penalty: float | None = None
    """Where these two are None, the model's generation settings hold, or else 4 and 1."""
    max_tokens: int | None = None
    prefix: str = ""
    split_sentences: bool | None = None
    """By default, a line is split if the model is one that reads single sentences."""
    exact: bool = False
    truncate: bool = False
    quiet: bool = False
    """If set, nothing is said, and a translation that reaches its limit is not searched for again."""

    def __post_init__(self) -> None:
        require(self.decoder.config, "translate")
        settings = self.tokenizer.generation
        beam = settings.get("num_beams", 4) if self.beam is None else self.beam
        penalty = settings.get("length_penalty", 1.0) if self.length_penalty is None else self.length_penalty
        self._beam = check_whole("beam", beam, 1, MAX_BEAM)
        if not 1 <= check_whole("n", self.n_best, -(2**31)) <= beam:
            raise UserError(f"A beam of {beam} gives from 1 to {beam} translations, not {self.n_best}.")
        self._penalty = check_number("length_penalty", penalty, lambda x: abs(x) <= 10, "from -10 to 10")
        if self.max_tokens is not None:
            check_whole("max_tokens", self.max_tokens, 1)
        self._prefix = self.prefix or settings.get("prefix", "")
        given = self.split_sentences
        self._splits = reads_sentences(self.tokenizer, self._prefix) if given is None else given
        # The model's own max_length counts its start token.
        most = self.max_tokens or (settings.get("max_length") or 2**31) - 1
        self._most = min(most, self.decoder.config.context)

    def __call__(self, lines: Sequence[str], first_line: int = 1) -> list[Found]:
        parts = [self._pieces(number, line) for number, line in enumerate(lines, first_line)]
        if not self.quiet:
            warn_of_loss(self.tokenizer, [line.strip() for line in lines])
        found = iter(self._search([(n, text) for n, part in enumerate(parts, first_line) for text in part]))
        return [self._joined(list(itertools.islice(found, len(part)))) for part in parts]

    def _pieces(self, number: int, line: str) -> list[str]:
        """Cut a line into the texts that are translated one by one."""
        if not isinstance(line, str):
            raise UserError(f"Sentence {number} is {line!r}, which is not text.")
        if self._splits is None and len(sentences(line)) > 1:
            raise UserError(
                f"Line {number} has several sentences, and this model may be a translator, which would drop "
                "some, or a summarizer, which needs them together. Pass --split-sentences or "
                "--no-split-sentences (in Python, split_sentences=)."
            )
        whole = sentences(line) if self._splits else [line.strip()] if line.strip() else []
        return [piece for text in whole for piece in self._fitted(number, text)]

    def _fitted(self, number: int, text: str) -> list[str]:
        length, context = len(self._source(text)), self.decoder.config.context
        if length <= context:
            return [text]
        if self._splits and (halves := _halves(text)):
            return [piece for half in halves for piece in self._fitted(number, half)]
        if not self.truncate:
            raise UserError(
                f"Line {number} has {length:,} tokens, and the model's context holds {context:,}. "
                f"Shorten it, or set {argument('truncate')} to read only its beginning."
            )
        self._warn(f"Line {number} has {length:,} tokens; only the first {context:,} are read.")
        return [text]

    def _source(self, text: str) -> list[int]:
        return self.tokenizer.source_ids(with_prefix(self._prefix, text))

    def _search(self, numbered: Numbered) -> list[Found]:
        found, context = [], self.decoder.config.context
        for (number, text), outputs in zip(numbered, self.written(numbered), strict=True):
            if self._is_cut(outputs, self._most):
                # If a short source fills the context, the model loops, and its halves would too.
                is_long = self._splits and self._most == context < 2 * len(self._source(text))
                if is_long and (halves := _halves(text)):
                    found.append(self._joined(self._search([(number, half) for half in halves])))
                    continue
                self._warn(
                    f"Line {number}'s translation did not end within {self._most:,} tokens, and was cut at "
                    f"{len(outputs[0][0]):,}."
                )
            self._check_allowed(number, outputs)
            texts = [(_one_line(self.tokenizer.decode(ids)), score) for ids, score in outputs]
            found.append(texts or [("", -math.inf)])
        return found

    def written(self, numbered: Numbered) -> list[Written]:
        """Search with room for the usual length, and again with all the room where that was too little."""
        context, sources = self.decoder.config.context, [self._source(text) for _, text in numbered]
        sources = [ids if len(ids) <= context else ids[: context - 1] + ids[-1:] for ids in sources]
        found = self._beams(sources, self._usual_limit)
        limits = {} if self.quiet else dict(enumerate(self._usual_limit(len(ids)) for ids in sources))
        cut = [n for n, limit in limits.items() if limit < self._most and self._is_cut(found[n], limit)]
        again = self._beams([sources[n] for n in cut], lambda _: self._most)
        for index, outputs in zip(cut, again, strict=True):
            if outputs and outputs[0][0][-1] in self.tokenizer.end_ids:  # Of two loops, keep the shorter.
                found[index] = outputs
        return found

    def _beams(self, sources: list[list[int]], limit: Callable[[int], int]) -> list[Written]:
        found: list[Written] = [[] for _ in sources]
        (decoder, rules), context = self._steered, self.decoder.config.context
        for width, chosen in group_by_length(sources, lambda least: bucket(least, context, least=32)):
            # Longest first: at the end, a long one would keep an idle batch going.
            chosen.sort(key=lambda index: -len(sources[index]))
            rows = [sources[index] for index in chosen]
            limits = np.array([limit(len(row)) for row in rows], np.int32)
            result = decoder.finite(
                beam_search, pad_rows(rows, width), self.tokenizer.start_id, limits, self._penalty,
                length=limit(width), beam=int(self._beam), n_best=self.n_best, rules=rules,
                checked=lambda found: found.scores[:, 0],
            )  # fmt: skip
            for index, *beam in zip(chosen, result.tokens, result.scores.tolist(), strict=True):
                found[index] = [(ids[ids >= 0], s) for ids, s in zip(*beam, strict=True) if s > -math.inf]
        return found

    def _check_allowed(self, number: int, outputs: Written) -> None:
        """Refuse an output with a forbidden run of tokens. The search can ban only single ones."""
        runs = [run for run in self.tokenizer.generation.get("bad_words_ids", ()) if len(run) > 1]
        for run, (ids, _) in itertools.product(() if self.quiet else runs, outputs):
            if any(ids[start : start + len(run)].tolist() == run for start in range(len(ids))):
                raise UserError(
                    f"Line {number}'s translation holds {self.tokenizer.decode(run)!r}. Forbidding several "
                    "tokens is not implemented: take them out of bad_words_ids in generation_config.json."
                )

    def _usual_limit(self, source_length: int) -> int:
        least = 256 if self.tokenizer.generation.get("max_length") else 0
        return self._most if self.max_tokens else min(self._most, max(2 * source_length + 16, least))

    def _is_cut(self, outputs: Written, limit: int) -> bool:
        if not outputs:
            return False
        best = outputs[0][0]
        return best[-1] not in self.tokenizer.end_ids or (self._steered[1].forces_end and len(best) == limit)

    def _joined(self, parts: list[Found]) -> Found:
        """Join the translations of a line's pieces. The score of each way is the mean of its pieces'."""
        ways = parts[0] if parts else [("", 0.0)]
        for part in parts[1:]:
            longer = ((f"{text} {more}".strip(), score + gain) for text, score in ways for more, gain in part)
            ways = heapq.nlargest(self.n_best, longer, key=lambda way: way[1])
        return [(text, score / max(1, len(parts))) for text, score in ways]

    @functools.cached_property
    def _steered(self) -> tuple[Decoder, Rules]:
        """Apply what the model's generation settings force and forbid."""
        settings, vocabulary = self.tokenizer.generation, np.arange(self.decoder.config.vocab_size)
        banned = [words[0] for words in settings.get("bad_words_ids", ()) if len(words) == 1] + settings.get(
            "suppress_tokens", []
        )
        rules = Rules(
            (vocabulary == settings["forced_bos_token_id"])[None]
            if "forced_bos_token_id" in settings
            else None,
            min_tokens=max(settings.get("min_length", 0) - 1, 0),
            no_repeat=settings.get("no_repeat_ngram_size", 0),
            forces_end="forced_eos_token_id" in settings,
            renormalizes=bool(settings.get("renormalize_logits")),
            exact=self.exact,
        )
        return self.decoder.replace(
            allowed=np.asarray(self.decoder.allowed) & ~np.isin(vocabulary, banned)
        ), rules

    def _warn(self, message: str) -> None:
        if not self.quiet:
            logger.warning(message)


def with_prefix(prefix: str, text: str) -> str:
    return prefix + text if not prefix or prefix[-1].isspace() else f"{prefix} {text}"


def reads_sentences(tokenizer: Tokenizer, prefix: str = "") -> bool | None:
    """Tell a translator of single sentences from a model of whole texts, or return None if nothing shows."""
    settings = tokenizer.generation
    if "summar" in prefix.lower() or settings.get("min_length"):
        return False
    if "split_sentences" in settings or tokenizer.kind != "huggingface":
        return settings.get("split_sentences", True)
    return "translat" in prefix.lower() if prefix else None


def are_sentences(sources: Iterable[str]) -> bool:
    """Return whether three quarters of the first sources are single sentences."""
    are = [len(text) < 500 and len(sentences(text)) < 2 for text in itertools.islice(sources, 500)]
    return sum(are) >= 0.75 * len(are)


def sentences(line: str) -> list[str]:
    """Cut after a full stop, unless an abbreviation precedes it or a small letter follows."""
    (tag, line), found, start = _without_tag(line), [], 0
    for end in _SENTENCE_END.finditer(line):
        shortened = end[0][0] == "." and _ABBREVIATION.search(
            line[max(start, end.start() - 20) : end.start()]
        )
        if not (shortened or line[end.end() : end.end() + 1].islower()):
            found.append(line[start : end.end()])
            start = end.end()
    return [tag + text.strip() for text in (*found, line[start:]) if text.strip()]


def _halves(text: str) -> list[str]:
    """Cut a sentence in two near its middle, at a full stop, a comma or a space. One word has no halves."""
    tag, text = _without_tag(text)
    for pattern in (_SENTENCE_END, r"[,;:]\s+|[，、；]", r"\s+"):
        if cuts := [found.end() for found in re.finditer(pattern, text) if found.end() < len(text)]:
            cut = min(cuts, key=lambda cut: abs(2 * cut - len(text)))
            return [tag + text[:cut].strip(), tag + text[cut:].strip()]
    return []


def _without_tag(line: str) -> tuple[str, str]:
    """Split off Marian's mark of the target language, which each piece of the line needs."""
    tag = re.match(r">>\S+<<\s*", line := line.strip())
    return (tag[0], line[tag.end() :]) if tag else ("", line)


def _one_line(text: str) -> str:
    return re.sub(r"[\r\n]+", " ", text).strip()
