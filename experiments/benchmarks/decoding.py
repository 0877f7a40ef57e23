"""Generating and translating with real weights, beside transformers and CTranslate2. Text in, text out."""

import functools
import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import sacrebleu

import flaxformer_lite as fl
from experiments.benchmarks.contest import Result, Work, alone, contest, resident_bytes, table, tuned_jax
from experiments.benchmarks.inputs import Inputs
from flaxformer_lite.data.files import open_file

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
TOKENS, BEAM, SENTENCES_AT_ONCE = 64, 4, 16
PROMPTS = [
    f"The history of the {subject} begins with"
    for subject in ("city", "river", "church", "company", "game", "island", "school", "language")
]


def _ours(name: str, dtype: str) -> Work:
    tuned_jax()
    model = fl.load(name, dtype=dtype)
    if name == T5:
        return functools.partial(model.translate, beam=BEAM, max_tokens=TOKENS)
    return functools.partial(model.generate, max_tokens=TOKENS, temperature=0)


def _transformers(name: str) -> Work:
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = (hf.AutoModelForSeq2SeqLM if name == T5 else hf.AutoModelForCausalLM).from_pretrained(name)
    options = dict(
        max_new_tokens=TOKENS, num_beams=BEAM if name == T5 else 1, pad_token_id=tokenizer.pad_token_id
    )

    def run(texts: list[str]) -> list[str]:
        order, outputs = sorted(texts, key=lambda text: len(tokenizer(text).input_ids)), []
        for first in range(0, len(order), SENTENCES_AT_ONCE):
            batch = tokenizer(order[first : first + SENTENCES_AT_ONCE], return_tensors="pt", padding=True)
            ids = model.generate(**batch, do_sample=False, **options)
            outputs += tokenizer.batch_decode(
                ids if name == T5 else ids[:, -TOKENS:], skip_special_tokens=True
            )
        return [outputs[order.index(text)] for text in texts]

    return run


def _convert(name: str, folder: Path) -> None:
    import ctranslate2

    ctranslate2.converters.TransformersConverter(name).convert(str(folder))


def _ctranslate2(name: str, folder: Path, dtype: str) -> Work:
    import ctranslate2
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    kind = ctranslate2.Translator if name == T5 else ctranslate2.Generator
    # It is fastest when each core has a batch of its own. It sorts the texts by length itself.
    cores, load = os.cpu_count() or 1, functools.partial(kind, str(folder), compute_type=dtype)
    for_one, for_several = load(intra_threads=cores), load(inter_threads=cores, intra_threads=1)

    def run(texts: list[str]) -> list[str]:
        tokens = [tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) for text in texts]
        model = for_one if len(texts) == 1 else for_several
        size = min(SENTENCES_AT_ONCE, math.ceil(len(texts) / cores))
        if name == T5:
            found = model.translate_batch(
                tokens, beam_size=BEAM, max_batch_size=size, max_decoding_length=TOKENS
            )
            return [tokenizer.convert_tokens_to_string(each.hypotheses[0]) for each in found]
        found = model.generate_batch(
            tokens, max_batch_size=size, max_length=TOKENS, include_prompt_in_result=False
        )
        return [tokenizer.decode(each.sequences_ids[0]) for each in found]

    return run


def _compare(name: str, inputs: Inputs, rounds: int, cases: list[list[str]]) -> list[dict[str, Result]]:
    folder = inputs.scratch / Path(name).name
    alone(_convert, name, folder)
    dtypes = ("float32", "int8") if name == T5 else ("float32", "bfloat16", "int8")
    contenders: dict[str, Any] = {
        **{f"ours, {dtype}": functools.partial(_ours, name, dtype) for dtype in dtypes},
        "transformers, float32": functools.partial(_transformers, name),
        "CTranslate2, float32": functools.partial(_ctranslate2, name, folder, "float32"),
        "CTranslate2, int8": functools.partial(_ctranslate2, name, folder, "int8"),
    }
    return contest(contenders, rounds, cases)


def _report(
    title: str, unit: str, count: int, results: dict[str, Result], references: Sequence[str] = ()
) -> None:
    ours, expected = results["ours, float32"], results["transformers, float32"].output
    rows = [
        (
            name,
            f"{count / result.seconds:.1f}",
            f"{result.seconds / ours.seconds:.2f}×",
            f"{sum(a == b for a, b in zip(result.output, expected, strict=True))} of {len(expected)}",
            f"{max(result.first - result.seconds, 0):.1f}",
            *([f"{sacrebleu.corpus_bleu(result.output, [references]).score:.2f}"] if references else []),
        )
        for name, result in results.items()
    ]
    header = ("", unit, "time against ours, float32", "same as transformers", "compiling, s")
    table(title, (*header, "BLEU") if references else header, rows)


def gpt2(inputs: Inputs) -> None:
    batches = (1, 8)
    for batch, results in zip(
        batches, _compare(GPT2, inputs, inputs.rounds, [PROMPTS[:n] for n in batches]), strict=True
    ):
        _report(f"GPT-2, greedy, {TOKENS} tokens, batch {batch}", "tokens/s", batch * TOKENS, results)


def t5(inputs: Inputs) -> None:
    english, german = (
        list(open_file(inputs.captions(f"val.{code}.gz")).lines())[:200] for code in ("en", "de")
    )
    prompts = [f"translate English to German: {sentence}" for sentence in english]
    (results,) = _compare(T5, inputs, inputs.rounds, [prompts])
    _report(f"t5-small, beam {BEAM}, {len(prompts)} sentences", "sentences/s", len(prompts), results, german)


def _writer(tokens: int) -> Work:
    tuned_jax()
    model = fl.load(GPT2)
    return lambda _: len(
        model.tokenizer.encode(model.generate(PROMPTS[:1], max_tokens=tokens, temperature=0)[0])
    )


def output_lengths(inputs: Inputs) -> None:
    lengths = {str(tokens): functools.partial(_writer, tokens) for tokens in (56, 248, 1000)}
    (results,) = contest(lengths, inputs.rounds, [None])
    config = fl.preset("gpt2")
    per_key, weights = 2 * config.layers * config.width, fl.describe("gpt2")["parameters"]
    rows = [
        (result.output, f"{result.seconds / result.output * 1e3:.1f}", f"{per_key * int(name) / weights:.0%}")
        for name, result in results.items()
    ]
    table("GPT-2, time for each token", ("tokens written", "ms", "cache, as a share of the weights"), rows)


def _batcher(apart: bool) -> Work:
    tuned_jax()
    write = functools.partial(fl.load(GPT2).generate, max_tokens=32, temperature=0)
    return lambda prompts: write(prompts[:1]) + write(prompts[1:]) if apart else write(prompts)


def mixed_prompts(inputs: Inputs) -> None:
    contenders = {
        "one call": functools.partial(_batcher, False),
        "two calls": functools.partial(_batcher, True),
    }
    (results,) = contest(
        contenders, inputs.rounds, [[Path(inputs.text).read_text()[:3000], *(PROMPTS * 2)[:15]]]
    )
    rows = [
        (name, f"{r.seconds:.1f}", f"{r.seconds / results['two calls'].seconds:.2f}×")
        for name, r in results.items()
    ]
    table("GPT-2, one prompt of 3,000 characters with 15 short ones", ("", "s", "against two calls"), rows)


def _loaded(name: str, dtype: str, sample: Path) -> tuple[int, int, float]:
    """The bytes of the weights, the most that loading them added to the process, and the perplexity."""
    tuned_jax()
    fl.describe(name)  # Everything is imported before the baseline is read.
    before, model = resident_bytes(peak=False), fl.load(name, dtype=dtype)
    weights, peak = sum(array.nbytes for array in jax.tree.leaves(model.params)), resident_bytes(peak=True)
    return weights, peak - before, fl.evaluate(model, data=sample, window=512)["perplexity"]


def precisions(inputs: Inputs) -> None:
    (sample := inputs.scratch / "sample.txt").write_bytes(Path(inputs.text).read_bytes()[-6000:])
    rows = []
    for name, dtype in itertools.product(
        (GPT2, "HuggingFaceTB/SmolLM2-135M"), ("float32", "bfloat16", "int8")
    ):
        weights, peak, perplexity = alone(_loaded, name, dtype, sample)
        rows.append((name, dtype, f"{weights / 1e6:.0f}", f"{peak / 1e6:.0f}", f"{perplexity:.2f}"))
    table("Loading", ("", "", "weights, MB", "peak, MB", "perplexity on 6 kB of Shakespeare"), rows)
