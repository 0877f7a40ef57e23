"""The encoders' losses and edited models, against the libraries that people know."""

import json

import jax
import numpy as np
import pytest
import sentence_transformers as st
import tokenizers
import torch
import transformers as hf
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import flaxformer_lite as fl
from flaxformer_lite.inference.encoding import encoder_ids
from flaxformer_lite.tokenizing.huggingface import HuggingFaceTokenizer
from tests.helpers import FAMILY_SHAPES, assert_close, random_params, story
from tests.tasks.test_encoders import BYTES, ENCODER, NEW, TEXT, TRIPLES, planned
from tests.verify.peers import assert_agrees, loaded, tensors

QUIET = {"model.dropout": 0, "train.batch_size": 3}


def exported(plan, folder):
    """A random model of the plan's shape, its first batch, and our loss on that."""
    config = plan.spec.recipe.model
    model = fl.Model(random_params(config), config, plan.spec.tokenizer)
    fl.export(model, out=folder)
    batch = plan.strategy.place(plan.batch(0, 0))
    sums = plan.eval_step(model.params, {}, batch)
    return model, {name: array[0] for name, array in batch.items()}, float(sums["loss"] / sums["count"])


@pytest.mark.parametrize("tokenizer", [{}, BYTES])
def test_a_new_masked_model_has_transformers_loss_and_fills_masks_there(tokenizer, tmp_path):
    model, batch, loss = exported(
        planned(tmp_path, ENCODER | QUIET | tokenizer, TEXT, task="masked"), tmp_path
    )
    labels = np.full_like(batch["tokens"], -100)
    for row, place in zip(*np.nonzero(batch["weights"]), strict=True):
        labels[row, batch["places"][row, place]] = batch["targets"][row, place]
    theirs = loaded(hf.AutoModelForMaskedLM, tmp_path)
    assert_close(loss, theirs(**tensors(input_ids=batch["tokens"], labels=labels)).loss.item())
    guesses = hf.pipeline("fill-mask", tmp_path)("A <mask> sees the moon.", top_k=1)
    assert_close(guesses[0]["score"], next(iter(model.unmask(["A <mask> sees the moon."])[0][0].values())))


def test_spans_have_t5s_loss(tmp_path):
    shape = {"model.positions": "relative", "model.attention_scale": 1, "model.qk_norm": False}
    shape |= {"model.scale_embeddings": False, "model.layers": 1}
    _, batch, loss = exported(planned(tmp_path, NEW | QUIET | shape, TEXT, task="spans"), tmp_path)
    theirs = loaded(hf.AutoModelForSeq2SeqLM, tmp_path)
    labels = np.where(batch["weights"] > 0, batch["targets"], -100)
    inputs = tensors(input_ids=batch["source"], attention_mask=batch["source_segments"], labels=labels)
    assert_close(loss, theirs(**inputs).loss.item())


def test_a_new_embedder_has_sentence_transformers_loss(tmp_path):
    triples = [each for each in TRIPLES if "negative" in each]
    plan = planned(tmp_path, ENCODER | QUIET, triples, task="contrastive")
    model, batch, loss = exported(plan, tmp_path)
    rows = ({name: array[row] for name, array in batch.items()} for row in range(3))
    examples = [example for row in rows for example in plan.spec.task.examples_in(row)]
    sides = ("anchor_tokens", "partner_tokens", "negative_tokens")
    texts = [[model.tokenizer.decode(example[side]) for example in examples] for side in sides]
    theirs = st.SentenceTransformer(str(tmp_path), device="cpu").eval()
    assert_agrees(model.embed(texts[0]), theirs.encode(texts[0]))
    assert_close(loss, MultipleNegativesRankingLoss(theirs)(list(map(theirs.preprocess, texts)), None).item())


@pytest.mark.parametrize("values", [["a", "b", "c"], [0.5, 2, -1]])
def test_a_classifier_of_pairs_has_transformers_loss(values, tmp_path):
    start = fl.Model(
        random_params(FAMILY_SHAPES["bert"]), FAMILY_SHAPES["bert"], fl.train_tokenizer(TEXT, vocab_size=320)
    )
    lines = story(lines=13).splitlines()
    data = [
        dict(premise=lines[n], hypothesis=lines[n + 1][:9].strip(), label=values[n % 3]) for n in range(12)
    ]
    plan = planned(tmp_path, {"parallel.strategy": "single", "train.batch_size": 12}, data * 2, init=start)
    model, *_ = exported(plan, tmp_path)
    pairs = [[each[side] for each in data] for side in ("premise", "hypothesis")]
    inputs = hf.AutoTokenizer.from_pretrained(tmp_path)(*pairs, padding=True, return_tensors="pt")
    labels = torch.tensor(
        [n % 3 for n in range(12)] if values[0] == "a" else [each["label"] for each in data]
    )
    theirs = loaded(hf.AutoModelForSequenceClassification, tmp_path)(**inputs, labels=labels)
    assert inputs["token_type_ids"].any()
    assert_close(fl.evaluate(model, data=data)["loss"], theirs.loss.item())


@pytest.mark.parametrize(
    "form", ["[CLS] $A [SEP] $B [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]", "Bert", "Roberta"]
)
def test_a_pair_is_marked_and_cut_as_its_tokenizer_does(form):
    theirs = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[CLS]": 0, "[SEP]": 1, "a": 2, "b": 3}))
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    marks, kinds = [("[SEP]", 1), ("[CLS]", 0)], tokenizers.processors
    named = getattr(kinds, f"{form}Processing", None)
    theirs.post_processor = (
        named(*marks) if named else kinds.TemplateProcessing("[CLS] $A [SEP]", form, marks)
    )
    special = json.dumps(dict(vocab_size=4, eos=None, bos=None, pad=None, decoder_start=None))
    ours = HuggingFaceTokenizer(
        {"tokenizer.json": theirs.to_str().encode(), "special_ids.json": special.encode()}
    )
    theirs.enable_truncation(12)
    for first, second in ((1, 2), (20, 2), (2, 20), (11, 10), (10, 11)):
        pair = "a " * first, "b " * second
        assert encoder_ids(ours, pair, 12)[0] == theirs.encode(*pair).ids


def test_added_tokens_and_a_longer_context_reach_transformers(model, tmp_path):
    config = FAMILY_SHAPES["llama"]
    fl.Model(random_params(config), config, model.tokenizer).save(tmp_path / "start")
    edits = {
        "tokenizer.add": [f"<tag {n}>" for n in range(30)],
        "model.context": 99,
        "model.rotary_base": 700,
    }
    fl.export(edited := fl.load(tmp_path / "start", overrides=edits), out=tmp_path / "out")
    text = "The<tag 1> cat <tag 29><tag 2>" * 4
    ids, tokenizer = edited.tokenizer.encode(text), hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.encode(text, add_special_tokens=False) == ids and tokenizer.decode(ids) == text
    ours = jax.jit(lambda params: fl.forward(params, edited.config, np.array([ids])))(edited.params)
    assert_agrees(ours, loaded(hf.AutoModelForCausalLM, tmp_path / "out")(torch.tensor([ids])).logits)


@pytest.mark.large
def test_the_reranker(tmp_path):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [
        ("How many people live in Berlin?", text) for text in ("Berlin has 3.5 million.", story(), "No.")
    ]
    expected = st.CrossEncoder(name, device="cpu").predict(pairs)
    assert_agrees([each["score"] for each in fl.load(name).classify(pairs)], expected)
    fl.export(name, out=tmp_path)
    assert_agrees(st.CrossEncoder(str(tmp_path), device="cpu").predict(pairs), expected)


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "task", "most"),
    [
        ("answerdotai/ModernBERT-base", "masked", 4.0),
        ("FacebookAI/roberta-base", "masked", 4.0),
        ("google-t5/t5-small", "spans", 5.0),
    ],
)
def test_published_models_know_their_own_pretraining_task(name, task, most):
    assert fl.evaluate(name, data=[{"text": story(lines=40)}], task=task, window=64)["loss"] < most
