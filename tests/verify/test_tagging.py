"""Taggers beside transformers and PEFT, and entity scores beside seqeval."""

import random

import datasets
import numpy as np
import pytest
import transformers as hf
from seqeval import metrics

import flaxformer_lite as fl
from flaxformer_lite.data.tags import Entity, entities
from flaxformer_lite.tokenizing.words import WordEncoder
from tests.data.inputs import examples
from tests.data.test_tagged import EXPECTED, NAMES, NUMBERED, RECORDS
from tests.verify.peers import assert_agrees, loaded, perturbed, tensors

TEXTS = [
    "My name is Wolfgang and I live in Berlin.",
    "  Jean-Luc O'Neill  (of the U.N.)\tflew from São Paulo to St. Petersburg,\nwith Air France's Zoë Li.",
    "Владимир met 李明 and 😀 Angela Merkel in 東京, then Nguyễn Văn An in Hà Nội.",
    "Tickets cost $5 at Walmart™ in New\xa0York; see https://example.com/Paris?q=1 or @Microsoft #London",
    "nothing here",
]
SIZES = dict(vocab_size=120, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24)
CONFIGS = {
    "bert": hf.BertConfig(**SIZES),
    "roberta": hf.RobertaConfig(**SIZES),
    "distilbert": hf.DistilBertConfig(vocab_size=120, dim=16, n_layers=1, n_heads=2, hidden_dim=24),
    "modernbert": hf.ModernBertConfig(
        **SIZES, **{f"{x}_token_id": 0 for x in ("pad", "bos", "eos", "cls", "sep")}
    ),
}


def saved(kind, name, folder, **more):
    perturbed(kind, type(CONFIGS[name])(**CONFIGS[name].to_dict() | more)).save_pretrained(folder)
    letters = "abcdefghijklmnopqrstuvwxyz1"
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters), *".,'-()"]
    hf.BertTokenizer(vocab={word: n for n, word in enumerate(vocab)}).save_pretrained(folder)
    return folder


def assert_same_spans(ours, theirs, texts):
    found = hf.pipeline("token-classification", str(theirs), aggregation_strategy="first")(texts)
    assert sum(map(len, found)) > len(texts)
    for spans, expected in zip(ours.tag(texts), found, strict=True):
        assert [(x["label"], x["start"], x["end"]) for x in spans] == [
            (x["entity_group"], x["start"], x["end"]) for x in expected
        ]
        assert [x["score"] for x in spans] == pytest.approx([x["score"] for x in expected], abs=1e-4)


@pytest.mark.large
def test_a_published_tagger_gives_transformers_spans():
    assert_same_spans(fl.load("dslim/bert-base-NER"), "dslim/bert-base-NER", TEXTS)


@pytest.mark.parametrize("name", CONFIGS)
def test_token_classifiers_load_and_export(tmp_path, name):
    kind, ids = hf.AutoModelForTokenClassification, np.array([[2, 7, 40, 9, 3]])
    ours = fl.load(saved(kind, name, tmp_path / "theirs", id2label=dict(enumerate(NAMES))))
    fl.export(ours, out=tmp_path / "ours")
    for folder in ("theirs", "ours"):
        theirs = loaded(kind, tmp_path / folder)
        assert_agrees(fl.forward(ours.params, ours.config, ids), theirs(**tensors(input_ids=ids)).logits)
    if name == "bert":
        assert_same_spans(ours, tmp_path / "ours", TEXTS)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("bert", hf.AutoModel),
        ("modernbert", hf.AutoModelForMaskedLM),
        ("bert", hf.AutoModelForTokenClassification),
    ],
)
def test_peft_opens_a_taggers_adapter_and_we_open_its(tmp_path, monkeypatch, name, kind):
    base, ids = (
        saved(kind, name, tmp_path / "base", id2label=dict(enumerate(NAMES))),
        np.array([[2, 7, 40, 3]]),
    )
    settings = {"lora.rank": 2, "train.steps": 3, "data.max_left_out": 1, "parallel.strategy": "single"}
    ours = fl.train(settings, init=base, data=RECORDS, out=tmp_path / "run", progress=False)
    fl.export(tmp_path / "run", out=tmp_path / "ours", format="peft")
    monkeypatch.chdir(tmp_path)
    exec((tmp_path / "ours/README.md").read_text().split("```")[-2].removeprefix("python"), made := {})
    theirs = made["model"].eval()
    assert tuple(theirs.config.id2label.values()) == ours.config.labels
    theirs.peft_config["default"].base_model_name_or_path = str(base)
    theirs.save_pretrained(tmp_path / "theirs")
    for model in (ours, fl.load(tmp_path / "theirs")):
        assert_agrees(fl.forward(model.params, model.config, ids), theirs(**tensors(input_ids=ids)).logits)


def test_entities_are_seqevals_in_any_sequence_of_tags():
    chance, every = (
        random.Random(0),
        ["O", *(f"{prefix}-{name}" for prefix in "BIES" for name in ("a", "b-c"))],
    )
    for tags in (chance.choices(every, k=8) for _ in range(2000)):
        expected = metrics.sequence_labeling.get_entities(tags)
        assert entities(tags) == [Entity(label, start, last + 1) for label, start, last in expected]


def test_scores_are_seqevals_of_what_transformers_predicts(tmp_path):
    folder = saved(hf.AutoModelForTokenClassification, "bert", tmp_path, id2label=dict(enumerate(NAMES)))
    theirs, tokenizer = (
        loaded(hf.AutoModelForTokenClassification, folder),
        hf.AutoTokenizer.from_pretrained(folder),
    )
    chance, data, given = random.Random(0), [], []
    for _ in range(60):
        words = chance.choices(["ada", "u.s.", "'s", "in", "jean-luc", ",", "x"], k=chance.randint(1, 9))
        found = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best = theirs(**found).logits[0].argmax(-1)
        given.append([NAMES[best[found.word_to_tokens(n).start]] for n in range(len(words))])
        data.append(dict(tokens=words, tags=[chance.choice([x, x, chance.choice(NAMES)]) for x in given[-1]]))
    scores = fl.evaluate(folder, data=data)
    report = metrics.classification_report([each["tags"] for each in data], given, output_dict=True)
    ours = scores["labels"] | {
        "micro avg": scores | dict(f1=scores["entity_f1"], examples=scores["entities"])
    }
    assert 0.2 < scores["entity_f1"] < 0.9
    for name in ("PER", "LOC", "micro avg"):
        found = [ours[name][key] for key in ("precision", "recall", "f1", "examples")]
        assert found == pytest.approx(list(report[name].values()))


def test_a_datasets_ids_have_their_names_in_memory_and_in_parquet(tmp_path):
    data = datasets.Dataset.from_list(NUMBERED)
    data = data.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=NAMES)))
    data.to_parquet(tmp_path / "a.parquet")
    data.to_csv(tmp_path / "a.csv")
    names = [f"{n}={name}" for n, name in enumerate(NAMES)]
    assert examples(data) == examples(tmp_path / "a.parquet") == EXPECTED
    assert examples(tmp_path / "a.csv", labels=names) == EXPECTED


def test_words_begin_at_the_offsets_of_a_byte_level_tokenizer():
    name, text = "distilbert/distilgpt2", "Jean-Luc's (U.N.) naïve 東京 plan, 😀 too."
    ids, words = WordEncoder(fl.load(name).tokenizer)(text)
    found = hf.AutoTokenizer.from_pretrained(name)(text)
    assert ids == found.input_ids and len(words) > 12
    for word in words:
        start = found.token_to_chars(word.token).start
        assert start + text[start:].startswith(" ") == word.start
