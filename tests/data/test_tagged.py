"""Tagged words: CoNLL's columns as people have them, and records of tokens and tags."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import flaxformer_lite as fl
from flaxformer_lite.data import kinds
from tests.data.inputs import examples, halves, save, whole

SENTENCES = [
    ('Ada Byron said " hi , Oslo " .', "B-PER I-PER O O O O B-LOC O O"),
    ("#tbt Bo Zoë met in New York", "O B-PER B-PER O O B-LOC I-LOC"),
    ("# 1 is Ada 's", "O O O B-PER O"),
]
EXPECTED = [(tuple(words.split()), tuple(tags.split())) for words, tags in SENTENCES]
RECORDS = [dict(id=n, tokens=list(words), ner_tags=list(tags)) for n, (words, tags) in enumerate(EXPECTED)]
NAMES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
NUMBERED = [record | dict(ner_tags=list(map(NAMES.index, record["ner_tags"]))) for record in RECORDS]
IOB1 = ["I-PER I-PER O O O O I-LOC O O", "O I-PER B-PER O O I-LOC I-LOC", "O O O I-PER O"]
BILOU = ["B-PER L-PER O O O O U-LOC O O", "O U-PER U-PER O O B-LOC L-LOC", "O O O U-PER O"]


def conll(line="{word}\t{tag}", gap="", before="", tags=tuple(tags for _, tags in SENTENCES)):
    text = ""
    for number, ((words, _), each) in enumerate(zip(EXPECTED, tags, strict=True), 1):
        text += before
        for n, (word, tag) in enumerate(zip(words, each.split(), strict=True), 1):
            quoted = {'"': '""""', ",": '","'}.get(word, word)
            first = f"Sentence: {number}" * (n == 1)
            text += line.format(word=word, tag=tag, n=n, quoted=quoted, number=number, first=first) + "\n"
        text += "" if gap is None else gap + "\n"
    return text


FORMS = {
    "plain.conll": conll(),
    "spaces.txt": conll("{word} {tag}"),
    "aligned": conll("  {word:8} {tag} "),
    "windows.tsv": "\ufeff" + conll(gap="\t").replace("\n", "\r\n"),
    "2003.train": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN I-NP {tag}", tags=IOB1),
    "comments.txt": conll("{word} X _ {tag}", before="# sent_id = 1\n# text = so\n"),
    "tab_in_comments.conll": conll("{word} _ _ {tag}", before="# id abc0\tdomain=en\n"),
    "tab_in_comments.tsv": conll(before="# id abc0\tdomain=en\n"),
    "short_comments.txt": conll("{word} {tag}", before="# newdoc\n", gap="\n\n"),
    "germeval.tsv": conll("{n}\t{word}\t{tag}\tO", before="#\thttp://a.example\t[2010]\n"),
    "tag_first.bio": conll("{tag}\t{word}"),
    "bilou.txt": conll(tags=BILOU),
    "header.tsv": "text\tlabel\n" + conll(),
    "spreadsheet.tsv": "Word\tTag\n" + conll("{quoted}\t{tag}", gap="\t"),
    "spreadsheet.csv": "Names,2024\n\nword,label,\n" + conll("{quoted},{tag},", gap=",,"),
    "by_a_script.csv": conll("{word},{tag}"),
    "documents.conll": conll("doc{number} {n} {word} {tag}"),
    "kaggle.csv": "Sentence #,Word,POS,Tag\n" + conll("{first},{quoted},NN,{tag}", gap=None),
    "ids.csv": "sentence_id;words;labels\n" + conll("{number};{quoted};{tag}", gap=None),
    "mixed.conll": conll().replace("Oslo\t", "Oslo "),
}


@pytest.mark.parametrize("name", FORMS)
def test_columns_give_the_same_sentences_and_never_a_table_of_labels(tmp_path, name):
    (path := tmp_path / name).write_bytes(FORMS[name].encode())
    assert examples(path) == examples(path, needs_labels=True) == EXPECTED


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv", "tsv"])
def test_records_give_the_same_sentences(tmp_path, suffix):
    assert examples(save(tmp_path / f"a.{suffix}", RECORDS), needs_labels=True) == EXPECTED
    spaced = [dict(text=words, labels=tags) for words, tags in SENTENCES]
    assert examples(save(tmp_path / f"b.{suffix}", spaced), needs_labels=True) == EXPECTED


def test_ids_take_their_names_from_the_dataset_or_the_user_and_are_otherwise_refused(tmp_path):
    features = dict(ner_tags=dict(feature=dict(names=NAMES, _type="ClassLabel"), _type="List"))
    metadata = {"huggingface": json.dumps(dict(info=dict(features=features)))}
    pq.write_table(pa.Table.from_pylist(NUMBERED, metadata=metadata), named := tmp_path / "a.parquet")
    assert examples(named) == EXPECTED
    assert examples(named, labels="PER=name,LOC=O")[1].tags == ("O", "B-name", "B-name", *"OOOO")
    assert examples(NUMBERED, labels=[f"{n}={name}" for n, name in enumerate(NAMES)]) == EXPECTED
    with pytest.raises(fl.UserError, match=r"numbers its tags.*data\.labels=0=O"):
        examples(NUMBERED)


def test_parts_of_speech_are_read_from_conllu_and_from_any_column_that_is_named(tmp_path):
    rows = ["1-2 au _ _", "1 à à ADP", "2 le le DET", "3 lit lit NOUN", "3.1 x x X"]
    lines = ("\t".join([*row.split(), *"______"]) for row in rows)
    (path := tmp_path / "a.conllu").write_text("# text = au lit\n" + "\n".join(lines), encoding="utf-8")
    assert examples(path) == [(("à", "le", "lit"), ("ADP", "DET", "NOUN"))]
    (path := tmp_path / "b.txt").write_text("a DT O\ncat NN O\nsat VB O\n\nno DT O\nEU NN B-ORG\n")
    assert examples(path, columns="1,2")[1] == (("no", "EU"), ("DT", "NN"))
    (path := tmp_path / "c.tsv").write_text("".join(f"a\tDT\ncat{n}\tNN\nsat\tVB\n\n" for n in range(4)))
    assert whole(path, needs_labels=True).kind is kinds.TAGGED


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        (
            "names.tsv",
            "name\tlabel\n" + "".join(f"Ada{n}\t{'MFOM'[n % 4]}\n" for n in range(40)),
            kinds.LABELS,
        ),
        (
            "blood.csv",
            "text,label\n" + "".join(f"Donor {n} gave blood,{'OOB'[n % 3]}\n" for n in range(40)),
            kinds.LABELS,
        ),
        (
            "verse.txt",
            "".join(f"the cat{n} sat\na dog{n} ran\nmy fox{n} sat\n\n" for n in range(9)),
            kinds.TEXT,
        ),
    ],
)
def test_what_only_resembles_them_is_read_as_it_was(tmp_path, name, text, kind):
    (path := tmp_path / name).write_text(text)
    assert whole(path).kind is kind


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (conll().replace("Oslo\tB-LOC", "Oslo"), "Line 7 of .*'Oslo', has 1 column"),
        (conll().replace("met\tO", "met\t0"), r"the tag '0' among .* at line 11\..* data\.labels=0=O"),
        (conll().replace("Oslo\tB-LOC", "Oslo\tB-loc"), "the types 'LOC' and 'loc'"),
        (conll(gap=None) * 60, "does not show where sentences end"),
        (conll().replace("\n", "\n\n"), "does not show where sentences end"),
    ],
    ids=["no tag", "zero", "case", "no gaps", "all gaps"],
)
def test_slips_are_refused_with_their_mend(tmp_path, text, message):
    (path := tmp_path / "a.txt").write_text(text, encoding="utf-8")
    with pytest.raises(fl.UserError, match=message):
        examples(path)


def test_tags_in_a_table_that_is_not_recognized_are_refused_as_labels():
    rows = [
        dict(text=word, label=tag) for words, tags in EXPECTED for word, tag in zip(words, tags, strict=True)
    ]
    with pytest.raises(fl.UserError, match="which tag words"):
        examples(rows)
    assert len(examples(rows, labels="O=O")) == len(rows)


def test_a_text_with_a_label_of_its_own_is_tagged_only_on_request():
    rows = [record | dict(text=" ".join(record["tokens"]), label=record["id"] % 2) for record in RECORDS]
    assert whole(rows).kind is kinds.LABELS
    assert examples(rows, columns="tokens,ner_tags") == EXPECTED


def test_a_record_with_too_few_tags_is_refused():
    with pytest.raises(fl.UserError, match=r"Record 4 .* 2 word\(s\) in 'tokens', and 1 tag"):
        examples([*RECORDS, dict(tokens=["a", "b"], ner_tags=["O"])])


def test_conll_2003s_test_files_are_not_trained_on(tmp_path):
    for name, sentence in zip(("train", "testa", "testb"), conll().split("\n\n"), strict=False):
        (tmp_path / f"eng.{name}").write_text(sentence, encoding="utf-8")
    assert [list(half) for half in halves(tmp_path)] == [EXPECTED[:1], EXPECTED[1:2]]
