"""Our tokenizers, written as the tokenizer.json that transformers reads."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

from flaxformer_lite.pretrained.family import Json
from flaxformer_lite.tokenizing import marian
from flaxformer_lite.tokenizing.huggingface import HuggingFaceTokenizer
from flaxformer_lite.tokenizing.sentencepiece import SPACE_MARK, SentencePieceTokenizer
from flaxformer_lite.tokenizing.tokenizer import TEMPLATE_FILE, Tokenizer

_QWENS_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def tokenizer_files(
    tokenizer: Tokenizer, *, for_encoder: bool, token_types: bool = False
) -> dict[str, bytes]:
    template = {name: content for name, content in tokenizer.files.items() if name == TEMPLATE_FILE}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        files = {name: content for name, content in tokenizer.files.items() if name.startswith("tokenizer")}
        if "tokenizer_config.json" in files:
            options = without_paths(json.loads(files["tokenizer_config.json"]))
            if template:  # transformers fills in the template's markers from this file.
                options |= tokenizer.template_variables
            files["tokenizer_config.json"] = json.dumps(options, indent=2).encode()
        return files | template
    if isinstance(tokenizer, marian.MarianTokenizer):
        files = {name: tokenizer.files[name] for name in marian.FILES}
        return files | {"tokenizer_config.json": b'{"tokenizer_class": "MarianTokenizer"}'}
    if tokenizer.kind == "ids":
        return {}
    if isinstance(tokenizer, SentencePieceTokenizer):
        names, description = _sentencepiece(tokenizer)
    else:
        names = [
            *(f"<0x{byte:02X}>" for byte in range(256)),
            "</s>",
            "<pad>",
            *getattr(tokenizer, "added", ()),
        ]
        description = {"model": _bpe(names, [], byte_fallback=True), "decoder": _decoder([])}

    start, end = tokenizer.start_id, tokenizer.end_ids[0]
    added = end if for_encoder else start
    text, mark = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": names[added], "type_id": 0}}
    order = [text, mark] if for_encoder else [mark, text]
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
    marked = dict.fromkeys({start, end, *tokenizer.unused_ids}, flags)
    marked |= dict.fromkeys(getattr(tokenizer, "added", {}).values(), flags | dict(special=False))
    if (mask := tokenizer.mask_id) is not None:  # It stands for a whole piece, with its space.
        marked[mask] = flags | dict(lstrip=tokenizer.kind != "bytes")
    second = [{"Sequence": {"id": "B", "type_id": int(for_encoder)}}]
    second += [{"SpecialToken": {"id": names[added], "type_id": 1}}] * for_encoder
    description |= {
        "version": "1.0",
        "added_tokens": [dict(id=token, content=names[token], **marked[token]) for token in sorted(marked)],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": order,
            "pair": [*order, *second],
            "special_tokens": {names[added]: {"id": names[added], "ids": [added], "tokens": [names[added]]}},
        },
    }
    content = json.dumps(description)
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": names[start],
        "eos_token": names[end],
        "pad_token": "<pad>" if "<pad>" in names else names[end],
        # A literal </s> stays text, unless a template must write it, or a mask must be found.
        "split_special_tokens": not template and mask is None,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", *["token_type_ids"] * token_types, "attention_mask"],
    } | ({} if mask is None else {"mask_token": names[mask]})
    return template | {
        "tokenizer.json": content.encode(),
        "tokenizer_config.json": json.dumps(options, indent=2).encode(),
    }


def has_qwens_rules(files: Mapping[str, bytes]) -> bool:
    """Return whether tokenizer.json normalizes and splits text as transformers' Qwen2Tokenizer does."""
    description = json.loads(files["tokenizer.json"])
    steps = (description.get("pre_tokenizer") or {}).get("pretokenizers", ())
    rules = [step.get("pattern", step["type"]) for step in steps]
    return description.get("normalizer") == {"type": "NFC"} and rules == [
        {"Regex": _QWENS_WORDS},
        "ByteLevel",
    ]


def without_paths(options: Mapping[str, Any]) -> Json:
    """Leave out the keys in which transformers notes where a model's files lay when it was saved."""
    return {name: value for name, value in options.items() if not name.endswith(("name_or_path", "_file"))}


def _sentencepiece(tokenizer: SentencePieceTokenizer) -> tuple[list[str], Json]:
    proto = tokenizer.proto()
    names = [piece.piece for piece in proto.pieces] + ["</s>"] * (tokenizer.size - len(proto.pieces))
    trainer, rules = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type == trainer.BPE:
        scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
        merges = merges_by_score(scores)
        model = _bpe(
            names, merges, byte_fallback=trainer.byte_fallback, unk_token=names[trainer.unk_id], fuse_unk=True
        )
    else:
        vocab = [[piece.piece, piece.score] for piece in proto.pieces]
        model = dict(type="Unigram", unk_id=trainer.unk_id, vocab=vocab, byte_fallback=trainer.byte_fallback)

    steps: list[Json] = []
    if rules.precompiled_charsmap:
        steps.append(
            dict(
                type="Precompiled", precompiled_charsmap=base64.b64encode(rules.precompiled_charsmap).decode()
            )
        )
    if rules.remove_extra_whitespaces:
        steps.append(dict(type="Replace", pattern={"Regex": r"\A +| +\z| (?= )"}, content=""))
    if rules.add_dummy_prefix:
        steps.append(dict(type="Prepend", prepend=" "))
    steps.append(dict(type="Replace", pattern={"String": " "}, content=SPACE_MARK))
    strip = [dict(type="Strip", content=" ", start=1, stop=0)] if rules.add_dummy_prefix else []
    whole = sorted(tokenizer.whole_pieces(), key=len, reverse=True)
    pattern = {"Regex": "|".join(map(re.escape, whole))}
    cut = dict(type="Split", pattern=pattern, behavior="Isolated", invert=False) if whole else None
    return names, {
        "pre_tokenizer": cut,
        "model": model | ({"ignore_merges": True} if whole and model["type"] == "BPE" else {}),
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "decoder": _decoder(strip),
    }


def merges_by_score(scores: Mapping[str, float]) -> list[list[str]]:
    """SentencePiece joins whichever neighbours make the best-scoring piece, however that piece splits."""
    ranked = sorted(scores, key=lambda name: -scores[name])
    return [[n[:i], n[i:]] for n in ranked for i in range(1, len(n)) if n[:i] in scores and n[i:] in scores]


def _bpe(names: list[str], merges: list[list[str]], **options: Any) -> Json:
    return dict(type="BPE", vocab={name: index for index, name in enumerate(names)}, merges=merges, **options)


def _decoder(last: list[Json]) -> Json:
    spaces = dict(type="Replace", pattern={"String": SPACE_MARK}, content=" ")
    return {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, *last]}
