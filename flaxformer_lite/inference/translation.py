"""Translating many sentences: grouped by length into a few shapes, and put back in order."""

import dataclasses
import itertools
import logging
import math
import re
from collections.abc import Sequence

import numpy as np

from flaxformer_lite.decoding.beam import beam_search
from flaxformer_lite.decoding.decoder import Decoder, bucket, pad_rows
from flaxformer_lite.decoding.rules import Rules
from flaxformer_lite.errors import UserError, argument, check_number, check_whole
from flaxformer_lite.inference.abilities import require
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, warn_of_loss

logger = logging.getLogger(__name__)

MAX_BEAM = 4096
Found = list[tuple[str, float]]
"""Translations with their scores, best first."""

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
    split_sentences: bool = False
    exact: bool = False
    quiet: bool = False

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
        if self.split_sentences and self.n_best > 1:
            raise UserError(f"{argument('split_sentences')} gives only the best translation of each line.")

    def __call__(self, lines: Sequence[str], first_line: int = 1) -> list[Found]:
        for number, line in enumerate(lines, first_line):
            if not isinstance(line, str):
                raise UserError(f"Sentence {number} is {line!r}, which is not text.")
        parts = [sentences(line) for line in lines]
        if not self.quiet:
            warn_of_loss(self.tokenizer, [line.strip() for line in lines])
        if not self.split_sentences:
            crowded = [number for number, part in enumerate(parts, first_line) if len(part) > 2]
            if crowded and not self.tokenizer.generation.get("min_length"):  # Unless it writes summaries.
                self._warn(
                    f"{len(crowded):,} line(s) hold several sentences (the first is line "
                    f"{crowded[0]}), and a "
                    "translator tends to drop some. Pass --split-sentences, or split_sentences=True."
                )
            parts = [[line.strip()] if line.strip() else [] for line in lines]
        numbered = [(number, text) for number, part in enumerate(parts, first_line) for text in part]
        found = iter(self._search(numbered))
        return [_joined(list(itertools.islice(found, len(part)))) for part in parts]

    def _search(self, numbered: list[tuple[int, str]]) -> list[Found]:
        return [
            [(_one_line(self.tokenizer.decode(ids)), score) for ids, score in outputs] or [("", -math.inf)]
            for outputs in self.written(numbered)
        ]

    def written(self, numbered: list[tuple[int, str]]) -> list[list[tuple[np.ndarray, float]]]:
        """For each text, which comes with its line's number, the best hypotheses' tokens and scores."""
        context, tokenizer, sources = self.decoder.config.context, self.tokenizer, []
        prefix = self.prefix or tokenizer.generation.get("prefix", "")
        for number, text in numbered:
            if len(ids := tokenizer.source_ids(with_prefix(prefix, text))) > context:
                self._warn(f"Line {number} has {len(ids)} tokens; only the first {context} are translated.")
                ids = ids[: context - 1] + ids[-1:]
            sources.append(ids)

        found: list[list[tuple[np.ndarray, float]]] = [[] for _ in sources]
        decoder, rules = self._steered()
        widths = [bucket(len(ids), context, least=32) for ids in sources]
        for width in sorted(set(widths)):
            chosen = [index for index in range(len(sources)) if widths[index] == width]
            # Longest first: at the end, a long one would keep an idle batch going.
            chosen.sort(key=lambda index: -len(sources[index]))
            rows = [sources[index] for index in chosen]
            limits = np.array([self._limit(len(row)) for row in rows], np.int32)
            result = beam_search(
                decoder, pad_rows(rows, width), tokenizer.start_id, limits, self._penalty,
                length=self._limit(width), beam=int(self._beam), n_best=self.n_best, rules=rules,
            )  # fmt: skip
            for index, tokens, scores in sorted(
                zip(chosen, result.tokens, result.scores.tolist(), strict=True)
            ):
                outputs = [(ids[ids >= 0], s) for ids, s in zip(tokens, scores, strict=True) if s > -math.inf]
                found[index] = outputs
                if outputs and (
                    (best := outputs[0][0])[-1] not in tokenizer.end_ids
                    or (rules.forces_end and len(best) == self._limit(len(sources[index])))
                ):
                    self._warn(
                        f"Line {numbered[index][0]}'s translation was cut at its limit of {len(best)} tokens."
                    )
        return found

    def _limit(self, source_length: int) -> int:
        usual, theirs = 2 * source_length + 16, self.tokenizer.generation.get("max_length")
        return min(
            self.decoder.config.context,
            self.max_tokens or (min(theirs - 1, max(usual, 256)) if theirs else usual),
        )

    def _steered(self) -> tuple[Decoder, Rules]:
        """What the model's generation settings force and forbid."""
        settings, vocabulary = self.tokenizer.generation, np.arange(self.decoder.config.vocab_size)
        banned = [words[0] for words in settings.get("bad_words_ids", ()) if len(words) == 1] + settings.get(
            "suppress_tokens", []
        )
        if any(len(words) > 1 for words in settings.get("bad_words_ids", ())):
            self._warn("This model's bad_words_ids forbid runs of several tokens, which is not implemented.")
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


def sentences(line: str) -> list[str]:
    """Cut after a full stop, unless an abbreviation precedes it or a small letter follows."""
    found, start = [], 0
    for end in _SENTENCE_END.finditer(line):
        shortened = end[0][0] == "." and _ABBREVIATION.search(
            line[max(start, end.start() - 20) : end.start()]
        )
        if not (shortened or line[end.end() : end.end() + 1].islower()):
            found.append(line[start : end.end()])
            start = end.end()
    return [text.strip() for text in (*found, line[start:]) if text.strip()]


def _joined(parts: list[Found]) -> Found:
    if len(parts) < 2:
        return parts[0] if parts else [("", 0.0)]
    texts, scores = zip(*(part[0] for part in parts), strict=True)
    return [(" ".join(texts), sum(scores) / len(scores))]


def _one_line(text: str) -> str:
    return re.sub(r"[\r\n]+", " ", text).strip()
