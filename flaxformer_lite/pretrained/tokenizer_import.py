"""A Hugging Face model's tokenizer, with the settings that travel with it, such as its chat template."""

import json

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.family import Family, Json, require
from flaxformer_lite.pretrained.hub import Repository
from flaxformer_lite.pretrained.pooling import read_embedding
from flaxformer_lite.pretrained.processor import read_processor
from flaxformer_lite.tokenizing import marian
from flaxformer_lite.tokenizing.huggingface import HuggingFaceTokenizer
from flaxformer_lite.tokenizing.sentencepiece import SentencePieceTokenizer
from flaxformer_lite.tokenizing.tokenizer import (
    GENERATION_FILE,
    PREPROCESSING_FILE,
    TAGS_SENTENCES,
    TEMPLATE_FILE,
    Tokenizer,
)

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens")
_SEARCH = (
    "num_beams", "length_penalty", "early_stopping", "min_length", "max_length", "no_repeat_ngram_size",
    "forced_bos_token_id", "forced_eos_token_id", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens",
    "lang_to_id", "task_to_id", "no_timestamps_token_id", "is_multilingual", "prev_sot_token_id",
    "max_initial_timestamp_index", "renormalize_logits", "language", "task", "forced_decoder_ids",
    "no_speech_threshold", "logprob_threshold", "compression_ratio_threshold",
)  # fmt: skip


def read_tokenizer(repository: Repository, family: Family, settings: Json, config: ModelConfig) -> Tokenizer:
    generation = repository.json("generation_config.json") if config.layers else {}
    given = {name: value for name, value in generation.items() if value is not None}
    special = {
        name: (settings | given).get(f"{name}_token_id") for name in ("bos", "eos", "pad", "decoder_start")
    }
    for name, value in special.items():
        if not all(
            isinstance(token, int | None)
            for token in (value if name == "eos" and isinstance(value, list) else [value])
        ):
            raise UserError(f"{name}_token_id in {repository.name} is {value!r}, which is not a token's id.")
    special["vocab_size"] = config.vocab_size
    if settings["model_type"] != family.model_types[0] and not config.layers:
        special["model_type"] = settings["model_type"]
    if not (config.layers or config.patch_size):
        special |= read_embedding(repository, config)
    if family.vision:
        ids = {name: settings.get(name, default) for name, default in family.vision.tokens.items()}
        special["vision"] = dict(
            kind=config.vision_kind, side=config.vision_patch * config.vision_merge, ids=ids
        )

    files = {"special_ids.json": json.dumps(special).encode()}
    kept = (*_SAMPLING, *(_SEARCH if family.steers_search else ()))
    kept += ("prefix", "split_sentences") if given else ()  # Our own, which an export holds.
    kept += (TAGS_SENTENCES,) if config.tags_tokens else ()
    if config.mel_bins and given and not given.keys() & {"language", "task"}:
        given = {"forced_decoder_ids": settings.get("forced_decoder_ids")} | given  # As in transformers.
    if advice := {
        name: value for name, value in (given or settings).items() if name in kept and value is not None
    }:
        files[GENERATION_FILE] = json.dumps(advice).encode()
    if config.patch_size or config.mel_bins:
        files[PREPROCESSING_FILE] = json.dumps(_preprocessing(repository)).encode()
    if config.patch_size:
        return HuggingFaceTokenizer(files)
    options = repository.json("tokenizer_config.json")
    if family.vision:  # The processor's template is the one that knows pictures.
        files |= read_processor(repository, family.vision, config)
        options |= repository.json("chat_template.json")
    if family.name == "Marian" and all(paths := [repository.file(name) for name in marian.FILES]):
        require(options, separate_vocabs=False)
        return marian.MarianTokenizer(files | {path.name: path.read_bytes() for path in paths if path})
    if path := repository.file("tokenizer.json"):
        if template := repository.file(TEMPLATE_FILE):
            options["chat_template"] = template.read_text(encoding="utf-8")
        files |= {"tokenizer.json": path.read_bytes(), "tokenizer_config.json": json.dumps(options).encode()}
    elif not config.layers and (path := repository.file("vocab.txt")):
        words = path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
        files |= {
            "tokenizer.json": json.dumps(_word_pieces(words, options)).encode(),
            "tokenizer_config.json": json.dumps(options).encode(),
        }
    return HuggingFaceTokenizer(files)


def tokenizer_alone(repository: Repository) -> Tokenizer:
    """Read a repository's tokenizer for a new model. The model beside it may be of any type, or absent."""
    if (path := repository.file("tokenizer.json")) is None:
        if (path := repository.file("tokenizer.model")) is None:
            raise UserError(f"{repository.name} has neither a tokenizer.json nor a tokenizer.model.")
        return SentencePieceTokenizer(path.read_bytes(), repository.name)
    options, settings = repository.json("tokenizer_config.json"), repository.json("config.json")
    if template := repository.file(TEMPLATE_FILE):
        options["chat_template"] = template.read_text(encoding="utf-8")
    files = {"tokenizer.json": path.read_bytes(), "tokenizer_config.json": json.dumps(options).encode()}

    def made(special: Json) -> Tokenizer:
        return HuggingFaceTokenizer(files | {"special_ids.json": json.dumps(special).encode()})

    special: Json = dict.fromkeys(("bos", "eos", "pad", "decoder_start")) | dict(vocab_size=2**31)
    bare, settings = made(special), (settings.get("text_config") or {}) | settings
    for kind in ("bos", "eos", "pad"):
        name, number = bare.template_variables.get(f"{kind}_token"), settings.get(f"{kind}_token_id")
        special[kind] = bare.token_named(name) if name else number if isinstance(number, int) else None
    return made(special | dict(vocab_size=bare.size))


def adapted_tokenizer(base: Tokenizer, adapter: Repository) -> Tokenizer:
    """Lay an adapter's tokenizer files over those of its base."""
    files, own = dict(base.files), adapter.json("tokenizer_config.json")
    if template := adapter.file(TEMPLATE_FILE):
        files[TEMPLATE_FILE] = template.read_bytes()
    if not own or not isinstance(base, HuggingFaceTokenizer):
        return base.with_files(files)
    options = json.loads(files.get("tokenizer_config.json", b"{}"))
    if path := adapter.file("tokenizer.json"):
        files["tokenizer.json"] = path.read_bytes()
        options.pop("added_tokens_decoder", None)  # It would hide the tokens that the adapter adds.
    if not own.get("chat_template"):
        own.pop("chat_template", None)
    files["tokenizer_config.json"] = json.dumps(options | own).encode()
    tokenizer = HuggingFaceTokenizer(files)
    end = tokenizer.template_variables.get("eos_token")
    if not end or end == base.template_variables.get("eos_token"):
        return tokenizer
    if (token := tokenizer.token_named(end)) is None:
        raise UserError(
            f"The adapter {adapter.name} ends its texts with {end}, a token that its model lacks."
        )
    # The adapter learnt to write its own end token, and may still write its model's.
    ends = {"eos": list(dict.fromkeys([token, *base.end_ids])), "decoder_start": base.start_id}
    return HuggingFaceTokenizer(files | {"special_ids.json": json.dumps(dict(base.origin) | ends).encode()})


def _preprocessing(repository: Repository) -> Json:
    settings = repository.json(PREPROCESSING_FILE)
    require(settings, do_center_crop=False, sampling_rate=16_000, n_fft=400, hop_length=160)
    return {name: value for name, value in settings.items() if name != "mel_filters" and value is not None}


def _word_pieces(words: list[str], options: Json) -> Json:
    """Older BERT models come with only their list of pieces.

    This is the tokenizer.json that goes with one.
    """
    vocab = {word: index for index, word in enumerate(words)}
    if missing := {"[UNK]", "[CLS]", "[SEP]"} - vocab.keys():
        raise UserError(f"vocab.txt lacks {min(missing)}.")
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
    special = [name for name in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if name in vocab]
    return dict(
        version="1.0",
        added_tokens=[dict(id=vocab[name], content=name, **flags) for name in special],
        normalizer=dict(
            type="BertNormalizer", clean_text=True,
            handle_chinese_chars=options.get("tokenize_chinese_chars", True),
            strip_accents=options.get("strip_accents"), lowercase=options.get("do_lower_case", True),
        ),
        pre_tokenizer=dict(type="BertPreTokenizer"),
        post_processor=dict(
            type="BertProcessing", sep=["[SEP]", vocab["[SEP]"]], cls=["[CLS]", vocab["[CLS]"]]
        ),
        decoder=dict(type="WordPiece", prefix="##", cleanup=True),
        model=dict(
            type="WordPiece", vocab=vocab, unk_token="[UNK]", continuing_subword_prefix="##",
            max_input_chars_per_word=100,
        ),
    )  # fmt: skip
