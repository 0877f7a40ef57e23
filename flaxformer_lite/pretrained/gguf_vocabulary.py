"""A tokenizer in llama.cpp's terms, worked out from the tokenizer.json that we would export."""

import json
import re
from typing import Any

from flaxformer_lite.errors import UserError
from flaxformer_lite.pretrained.tokenizer_export import merges_by_score, tokenizer_files
from flaxformer_lite.tokenizing.chat import turn_ends
from flaxformer_lite.tokenizing.huggingface import HuggingFaceTokenizer
from flaxformer_lite.tokenizing.sentencepiece import SPACE_MARK, SentencePieceTokenizer
from flaxformer_lite.tokenizing.tokenizer import TEMPLATE_FILE, Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS_WITH_MARKS = _WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % r"\p{N}{1,3}", "ByteLevel"): "llama-bpe",
    (_WORDS % r"\p{N}", "ByteLevel"): "qwen2",
    (_WORDS_WITH_MARKS % r"\p{N}", "ByteLevel"): "qwen35",
}
"""llama.cpp knows each way of splitting text into words by a name."""


def add_vocabulary(writer: Any, tokenizer: Tokenizer, vocab_size: int) -> None:
    description = json.loads(tokenizer_files(tokenizer, for_encoder=False).get("tokenizer.json", b"{}"))
    if (model := description.get("model") or {}).get("type", "BPE") != "BPE" or "merges" not in model:
        raise UserError(
            "Only a BPE or byte tokenizer can be written for llama.cpp, and this model has neither."
        )
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    tokens = dict.fromkeys(range(vocab_size), ("", UNUSED)) | {
        i: (name, NORMAL) for name, i in model["vocab"].items()
    }
    if isinstance(tokenizer, SentencePieceTokenizer):
        tokens |= {token: (name, USER_DEFINED) for name, token in tokenizer.whole_pieces().items()}
    for added in description.get("added_tokens") or ():
        kind = (
            UNKNOWN
            if added["content"] == model.get("unk_token")
            else CONTROL
            if added["special"]
            else USER_DEFINED
        )
        tokens[added["id"]] = added["content"], NORMAL if added["content"] == SPACE_MARK else kind
    names, kinds = (
        [tokens[i][0] or f"[unused {i}]" for i in range(vocab_size)],
        [tokens[i][1] for i in range(vocab_size)],
    )

    if model.get("byte_fallback"):
        # llama.cpp finds and prints such a token as it stands, and Gemma's runs of marks stand for spaces.
        names = [
            name.replace(SPACE_MARK, " ") if kind == USER_DEFINED else name
            for name, kind in zip(names, kinds, strict=True)
        ]
        if SPACE_MARK not in names:  # llama.cpp writes every space as this mark.
            names[names.index("<0x20>")] = SPACE_MARK
        kinds = [
            BYTE if re.fullmatch("<0x[0-9A-F]{2}>", name) else kind
            for name, kind in zip(names, kinds, strict=True)
        ]
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(name, len(merges))) for name in names])
        writer.add_add_space_prefix(names[tokenizer.encode("a")[0]].startswith(SPACE_MARK))
    else:
        splitter = description.get("pre_tokenizer") or {}
        steps = tuple(
            step.get("pattern", {}).get("Regex", step.get("type"))
            for step in splitter.get("pretokenizers", [splitter])
        )
        if steps not in _SPLITTERS:
            raise UserError("This tokenizer splits text into words in a way that has no name in llama.cpp.")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_SPLITTERS[steps])
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(names)
    writer.add_token_types(kinds)

    ends = [*tokenizer.end_ids, *sorted(turn_ends(tokenizer) - set(tokenizer.end_ids))]
    writer.add_bos_token_id(tokenizer.start_id)
    writer.add_add_bos_token(bool(tokenizer.prefix))
    for add, token in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends, strict=False
    ):
        add(token)
    if template := tokenizer.chat_template():
        writer.add_chat_template(template)


def read_vocabulary(reader: Any) -> Tokenizer:
    """Make a tokenizer that follows llama.cpp's rules, from what a GGUF file holds and nothing else."""
    stored = {
        key.rpartition(".")[2]: field.contents()
        for key, field in reader.fields.items()
        if key.startswith("tokenizer.")
    }
    names, flags = stored["tokens"], dict(single_word=False, lstrip=False, rstrip=False, normalized=False)
    model = dict(type="BPE", vocab={name: token for token, name in enumerate(names)})
    description: dict[str, Any] = dict(version="1.0", model=model)
    description["added_tokens"] = [
        dict(id=token, content=names[token], special=kind != USER_DEFINED, **flags)
        for token, kind in enumerate(stored["token_type"])
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    if stored["model"] == "llama":
        merges = merges_by_score(dict(zip(names, stored["scores"], strict=True)))
        description["model"] |= dict(merges=merges, byte_fallback=True)
        description["model"]["vocab"].setdefault("<0x20>", len(names))  # The library wants every byte.
        steps = [dict(type="Prepend", prepend=" ")] * stored["add_space_prefix"]
        spaces = dict(type="Replace", pattern={"String": " "}, content=SPACE_MARK)
        description["normalizer"] = dict(type="Sequence", normalizers=[*steps, spaces])
    else:
        merges = [pair.split(" ") for pair in stored.get("merges", ())]
        description["model"] |= dict(merges=merges, ignore_merges=stored["pre"] == "llama-bpe")
        description["pre_tokenizer"] = _splitter(stored["pre"])
    ends = [stored[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in stored]
    special = dict(bos=stored["bos_token_id"], eos=ends, pad=None, decoder_start=None, vocab_size=len(names))
    files = {"tokenizer.json": json.dumps(description), "special_ids.json": json.dumps(special)}
    files |= {TEMPLATE_FILE: stored["chat_template"]} if "chat_template" in stored else {}
    tokenizer = HuggingFaceTokenizer({name: text.encode() for name, text in files.items()})
    tokenizer.prefix = (tokenizer.start_id,) * stored["add_bos_token"]
    return tokenizer


def _splitter(name: str) -> dict[str, Any]:
    *first, _ = next(steps for steps, known in _SPLITTERS.items() if known == name)
    steps: list[dict[str, Any]] = [
        dict(type=step, individual_digits=True)
        if step == "Digits"
        else dict(type="Split", pattern={"Regex": step}, behavior="Isolated", invert=False)
        for step in first
    ]
    is_gpt2s = name in ("gpt-2", "smollm")
    steps.append(dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=is_gpt2s))
    return dict(type="Sequence", pretokenizers=steps)
