"""The names that people give to columns and fields."""

import itertools
from collections.abc import Collection

from flaxformer_lite.data import conversations

ROLES = (
    ("source", "target"),
    ("prompt", "completion"),
    ("src", "tgt"),
    ("src", "trg"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
    ("question", "answer"),
    ("article", "summary"),
    ("article", "highlights"),
    ("document", "summary"),
    ("dialogue", "summary"),
)
"""Names that say which side is which."""
REQUESTS = (("prompt", "response"), ("prompt", "output"))
"""Other names for an instruction and its reply."""
CONVERSATIONS = conversations.MESSAGES
PREFERENCES = ("chosen", "rejected")
REPLIES = {second for _, second in (*ROLES, *REQUESTS)} | set(PREFERENCES)
ANSWERS = REPLIES | {"translation", "paraphrase", "correction"}
"""Beside `text`, these may be what is to be written from it."""
TRIPLETS = (
    ("anchor", "query", "question", "sentence1", "sent0"),
    ("positive", "pos", "passage", "document", "answer", "context", "sentence2", "sent1"),
    ("negative", "neg", "hard_negative", "hard_neg"),
)
LABELS = ("label", "labels", "class", "category", "sentiment")
TEXTS = (
    ("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"),
    ("text1", "text2"), ("text_a", "text_b"), ("sentence_a", "sentence_b"), ("question", "sentence"),
    ("query", "passage"), ("query", "document"), ("text",), ("sentence",),
)  # fmt: skip
RECORDINGS = (
    "audio",
    "file_name",
    "path",
    "audio_filepath",
    "audio_path",
    "wav_filename",
    "filename",
    "file",
)
TRANSCRIPTS = ("transcription", "transcript", "sentence", "text", "normalized_text", "raw_transcription")
SCORES = ("score", "similarity", "similarity_score", "relatedness_score")
WORDS = ("tokens", "words", "token", "word", "form", "text", "sentence")
TAGS = (
    "ner_tags", "tags", "ner", "ner_tag", "ner_labels", "labels", "tag", "label", "pos_tags", "upos", "pos",
)  # fmt: skip
"""Where a file has several of these, the earliest is read."""

_LANGUAGES = (
    "ar arabic, bg, cs czech, da, de deu german deutsch, el, en eng english anglais englisch, es spa spanish "
    "español, et, fa, fi, fr fra french français francais, he, hi hindi, hu, it italian, ja japanese, "
    "ko korean, nl dutch, no, pl polish, pt portuguese, ro, ru russian, sv swedish, tr turkish, "
    "uk ukrainian, "
    "vi, zh chinese"
)
_CODES = {name: names.split()[0] for names in _LANGUAGES.split(", ") for name in names.split()}
ALSO_WORDS = {"da", "de", "el", "es", "et", "he", "hi", "it", "ja", "no"}
"""Language codes that a list of words may well hold."""
LANGUAGES = set(_CODES)
HEADINGS = {*LANGUAGES, *itertools.chain(*ROLES), "text", "translation"}


def meaning(name: str) -> str:
    """Reduce a heading to its meaning, which is one for `fr`, `french` and `translation.fr`."""
    last = name.rpartition(".")[2]
    return _CODES.get(last, last)


def roles_in(names: Collection[str]) -> tuple[str, str] | None:
    return next((pair for pair in ROLES if all(name in names for name in pair)), None)


def says_what_it_holds(names: Collection[str]) -> bool:
    """Say whether these names alone settle what kind of data this is."""
    labelled = any(set(texts) <= set(names) for texts in TEXTS) and any(
        x in names for x in (*LABELS, *SCORES)
    )
    talks = any(name in names for name in CONVERSATIONS)
    tagged = any(x in names for x in WORDS[:2]) and any(x in names for x in TAGS)
    spoken = any(x in names for x in RECORDINGS) and any(x in names for x in TRANSCRIPTS)
    return (
        labelled
        or spoken
        or tagged
        or talks
        or any(set(pair) <= set(names) for pair in (*ROLES, *REQUESTS, PREFERENCES))
    )
