import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import flaxformer_lite as fl
from flaxformer_lite.data import dataset
from flaxformer_lite.data.tokens import text_store
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.tokenizing.sentencepiece import SentencePieceTokenizer, train_sentencepiece, train_words
from flaxformer_lite.tokenizing.tokenizer import stream_text
from tests.helpers import TINY, foreign_tokenizer, read_text, story

PIECES = train_sentencepiece([story()], len(story()), 8000)
WORDS = train_words([story(), '<unk>\n</s>\n<pad>\n<0x41>\n\0 "a,b" x\u2581y ' + "z" * 9000], 8000)
ours = pytest.mark.parametrize(
    "tokenizer", [PIECES, WORDS, ByteTokenizer()], ids=["sentencepiece", "words", "bytes"]
)


@ours
@given(st.text())
@example("A:\n\n  b\t")
@example(" 👩‍🚀 \u2581 x\u2581\u2581<s></s><pad><unk><0x41>\0\r\n\ufeff\ufffd ")
def test_nothing_is_lost(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not {*tokenizer.end_ids, *tokenizer.unused_ids} & set(ids)


@ours
@given(st.lists(st.integers(0, 257), max_size=200), st.integers(1, 9))
def test_streamed_text_equals_the_whole(tokenizer, ids, burst):
    prompt = tokenizer.encode("Un café 日本語")
    bursts = [ids[start : start + burst] for start in range(0, len(ids), burst)]
    assert "Un café 日本語" + "".join(stream_text(tokenizer, prompt, bursts)) == tokenizer.decode(
        prompt + ids
    )


def test_the_vocabulary_fits_a_small_text_and_long_lines_are_learnt_from():
    assert PIECES.size < 600
    line = story().replace("\n", " ")
    assert len(train_sentencepiece([line], len(line), 8000).encode(" follows")) == 1


@pytest.mark.parametrize("size", [264, 300, 512])
def test_an_alphabet_larger_than_the_vocabulary_spills_into_bytes(size):
    text = "".join(chr(0x4E00 + n % 3000) + "的 " for n in range(9000))
    tokenizer = train_sentencepiece([text], len(text), size)
    assert tokenizer.size <= size and len(tokenizer.encode("的")) == 1
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_commonest_words_are_whole_and_the_rest_are_spelt():
    tokenizer = train_words([" b b b <unk> <unk> \n \n rare"], 263)
    pieces = map(tokenizer.piece, tokenizer.encode(" <unk> b rare \n"))
    assert list(pieces) == [" <unk>", " b", " ", *"rare", " \n"]


@pytest.mark.slow
def test_a_run_on_words_counts_a_token_for_each_word_and_line(tmp_path):
    text = "".join(f" {' '.join(line.split())} \n" for line in story().splitlines())
    (tmp_path / "a.txt").write_text(text)
    recipe = TINY | {"tokenizer.kind": "words"}
    for steps in (2, 3):
        fl.train(
            recipe | {"train.steps": steps}, data=tmp_path / "a.txt", out=tmp_path / "run", progress=False
        )
    scores = fl.evaluate(tmp_path / "run", data=tmp_path / "a.txt")
    assert scores["tokens"] == len(text.split()) + text.count("\n")


def test_somebody_elses_model():
    tokenizer = foreign_tokenizer()
    assert (tokenizer.start_id, tokenizer.end_ids) == (1, (2,))
    assert (
        "".join(
            stream_text(tokenizer, tokenizer.encode("A dog"), [[i] for i in tokenizer.encode("sees a river")])
        )
        == " sees a river"
    )
    for junk in (b"not a model", b""):
        with pytest.raises(fl.UserError, match="not a SentencePiece model"):
            SentencePieceTokenizer(junk)


def test_a_store_holds_the_tokens_of_the_whole_text_and_is_reused_unless_damaged(monkeypatch):
    monkeypatch.setattr(dataset, "PIECE", 100)
    text = read_text(("a.txt", story(7)), ("b.txt", "More.\n"))
    expected = [*PIECES.encode(story(7)), PIECES.end_ids[0], *PIECES.encode("More.\n")]
    store = text_store(text, PIECES)
    assert store.tolist() == expected
    written = store.filename.stat().st_mtime_ns
    assert text_store(text, PIECES).filename.stat().st_mtime_ns == written
    store.filename.write_bytes(store.filename.read_bytes()[:100])
    assert text_store(text, PIECES).tolist() == expected
    content = store.filename.read_bytes()
    for zeroed in (content[:40] + bytes(40) + content[80:], bytes(len(content))):
        store.filename.write_bytes(zeroed)
        assert text_store(text, PIECES).tolist() == expected
