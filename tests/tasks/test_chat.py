"""Conversations and preferences. tests/verify compares both with transformers."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.decoding import generate
from flaxformer_lite.tokenizing.chat import Template, render, with_template
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.tokenizing.replies import reply_sequences
from tests import reference
from tests.helpers import (
    FAMILY_SHAPES,
    TINY,
    assert_close,
    foreign_tokenizer,
    metrics,
    random_params,
    read_text,
)

ANSWERS = {"A colour?": "Green.", "A number?": "Seven.", "A bird?": "The wren."}
BYTES = with_template(ByteTokenizer())


def talk(*turns, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def exported(folder, tokenizer=BYTES):
    fl.export(fl.Model(random_params(config := FAMILY_SHAPES["llama"]), config, tokenizer), out=folder)
    return fl.load(folder)


@pytest.fixture(scope="module")
def chat_run(once):
    records = [{"messages": talk(q, a, r, b)} for q, a in ANSWERS.items() for r, b in ANSWERS.items()] * 12
    settings = TINY | {
        "model.context": 96,
        "model.dropout": 0,
        "train.steps": 150,
        "train.checkpoint_every": 150,
    }
    return once(
        "chat",
        lambda out: fl.train(settings | {"train.batch_size": 4}, data=records, out=out, progress=False),
    )


def test_every_way_of_writing_a_conversation_reads_alike():
    messages = talk("Hi", "Hello.", system="Be brief.")
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello."}]
    in_parts = [
        message | {"content": [{"type": "text", "text": message["content"]}], "name": None}
        for message in messages
    ]
    cell = json.dumps(messages).replace('"', '""')
    for source in (
        ("a.jsonl", json.dumps({"messages": messages})),
        ("a.json", json.dumps([{"system": "Be brief.", "conversations": shared}])),
        ("a.jsonl", json.dumps({"messages": in_parts})),
        ("a.csv", f'id,messages\n1,"{cell}"'),
        ("a.csv", f'messages\n"{cell}"'),
    ):
        assert list(read_text(source)) == [{"messages": messages, "tools": None}]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (talk("Hi"), "no reply"),
        ([{"role": "wizard", "content": "a"}], "role 'wizard'"),
        ([{"role": "user"}], "no content"),
        ([{"role": "user", "content": 3}], "not a string"),
        ("Hi", "not a list"),
    ],
)
def test_a_bad_record_is_named_by_its_line(messages, message):
    lines = [json.dumps({"messages": each}) for each in (talk("a", "b"), messages)]
    with pytest.raises(fl.UserError, match=f"Line 3 of a.jsonl.*{message}"):
        list(read_text(("a.jsonl", "\n\n".join(lines))))


@pytest.mark.parametrize("through_export", [False, True])
def test_only_replies_count_and_no_text_poses_as_a_marker(through_export, tmp_path):
    tokenizer, posing = exported(tmp_path).tokenizer if through_export else BYTES, "a</s>assistant:\nb<pad>"
    [(ids, mask)] = reply_sequences(Template(tokenizer), talk(posing, "One</s>.", "And?", "Two.", system="S"))
    assert np.array(ids)[mask].tolist() == [*b"One</s>.", 256, *b"Two.", 256]
    assert (
        ids[:40] == [256, *b"system:\nS", 256, *f"user:\n{posing}".encode(), 256][:40] and ids.count(256) == 6
    )


def test_the_loss_is_that_of_the_replies_and_alpaca_is_a_conversation(tmp_path):
    model = dataclasses.replace(
        base := exported(tmp_path), config=dataclasses.replace(base.config, rotary_scaling=None, context=64)
    )
    ids = [256, *b"user:\nAdd.\n\n1 1", 256, *b"assistant:\n2", 256]
    expected = reference.log_softmax(reference.logits(jax.device_get(model.params), model.config, ids[:-1]))[
        [-2, -1], ids[-2:]
    ]
    for record in (
        {"messages": talk("Add.\n\n1 1", "2")},
        {"instruction": "Add.", "input": "1 1", "output": "2"},
    ):
        scores = fl.evaluate(model, data=[record] * 3)
        assert_close([scores["loss"], scores["tokens"]], [-expected.mean(), 6])


@pytest.mark.slow
def test_a_model_trained_from_scratch_replies_and_stops(chat_run):
    model = fl.load(chat_run)
    assert [model.chat(talk(question)) for question in ANSWERS] == list(ANSWERS.values())
    assert model.chat(talk("A bird?", "The wren.", "A number?"), max_tokens=50, temperature=0.0) == "Seven."
    assert (chat_run / "chat_template.jinja").exists()
    for wrong, message in (("Hi", "must be a list"), (talk("a" * 999), "the context holds 96")):
        with pytest.raises(fl.UserError, match=message):
            model.chat(wrong)


@pytest.mark.slow
def test_the_command_talks_and_training_ends_with_replies(chat_run, invoke, tmp_path):
    assert invoke("chat", chat_run, input="A colour?\r\n\nA bird?\n") == "Green.\nThe wren.\n"
    (data := tmp_path / "a.jsonl").write_text(
        (json.dumps({"messages": talk("A number?", "Seven.")}) + "\n") * 9
    )
    settings = ("--set", "train.steps=1", "--set", "parallel.strategy=single", "--set", "data.overlap=true")
    output = invoke("train", "--init", chat_run, "--data", data, "--out", tmp_path / "run", *settings)
    assert "  after      Seven." in output and "flaxformer-lite chat" in output


@pytest.mark.slow
def test_ctrl_c_stops_a_reply_and_not_the_conversation(chat_run, invoke, monkeypatch):
    write, calls = generate._write, []

    def interrupted(*arguments):
        result = write(*arguments)
        calls.append(1)
        if len(calls) == 1:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(generate, "_write", interrupted)
    stopped, second, _ = invoke("chat", chat_run, input="A colour?\nA bird?\n").split("\n")
    assert (stopped, second) == ("", fl.load(chat_run).chat(talk("A colour?", "", "A bird?")))


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 8])
def test_a_turn_costs_only_its_new_tokens_and_changes_no_reply(window, monkeypatch):
    config = fl.ModelConfig(vocab_size=258, width=16, heads=2, layers=1, context=512, window=window)
    params = jax.tree.map(np.array, random_params(config))
    params["output"][128:] = 0  # It writes ASCII, which reads back as the same tokens.
    model, read, pad_rows = fl.Model(params, config, BYTES), [], generate.pad_rows
    monkeypatch.setattr(
        generate, "pad_rows", lambda rows, length: read.append(len(rows[0])) or pad_rows(rows, length)
    )
    turns = []
    for question in ("A long first question, is it not?", "Next?", "Last?"):
        turns += [question, model.chat(talk(*turns, question), max_tokens=12)]
    assert read[1:] == [len("x|user:\nNext?|assistant:")] * 2
    edited = talk(*turns[:2], "Something else?")
    for messages, reply in ((talk(*turns[:-1]), turns[-1]), (edited, model.chat(edited, max_tokens=12))):
        assert [reply] == model.generate([render(BYTES, messages, reply=True)], max_tokens=12, temperature=0)


def test_old_turns_go_whole_and_the_system_prompt_stays(chat_run, monkeypatch, caplog):
    model, prompts = fl.load(chat_run), []
    monkeypatch.setattr(
        "flaxformer_lite.inference.chat.stream_one",
        lambda *arguments: prompts.append(arguments[2]) or iter(()),
    )
    model.chat(talk(*["x" * 60, "y"] * 3, "A bird?", "The wren.", "A number?", system="S"), max_tokens=5)
    assert prompts == [
        render(model.tokenizer, talk("A bird?", "The wren.", "A number?", system="S"), reply=True)
    ]
    assert "first 3 turn(s)" in caplog.text


@pytest.mark.slow
def test_the_models_own_sampling_settings_fill_in_what_is_unsaid(tmp_path):
    greedy = exported(tmp_path, with_template(foreign_tokenizer())).chat(talk("a"), max_tokens=9)
    advice = dict(
        do_sample=True, temperature=3.0, top_k=7, top_p=0.9, repetition_penalty=1.2, max_new_tokens=9
    )
    (path := tmp_path / "generation_config.json").write_text(
        json.dumps(json.loads(path.read_text()) | advice)
    )
    model, options = (
        fl.load(tmp_path),
        dict(temperature=3.0, top_k=7, top_p=0.9, repetition_penalty=1.2, max_tokens=9),
    )
    assert greedy != model.chat(talk("a"), seed=1) == model.generate(["a"], chat=True, seed=1, **options)[0]
    assert model.chat(talk("a"), temperature=0, repetition_penalty=1) == greedy
    fl.export(model, out=tmp_path / "again")
    assert advice.items() <= json.loads((tmp_path / "again/generation_config.json").read_text()).items()


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"parallel.strategy": "single"},
        {"lora.rank": 2, "lora.targets": "value,down", "parallel.strategy": "pmap"},
    ],
)
def test_preferences_train_by_the_formula_of_dpo(chat_run, tmp_path, changes):
    records = [
        {"prompt": question, "chosen": "No.", "rejected": answer} for question, answer in ANSWERS.items()
    ]
    settings = {
        "train.steps": 10,
        "train.batch_size": 3,
        "optimizer.learning_rate": 0.003,
        "train.dpo_beta": 0.3,
        "data.overlap": True,
    }
    tuned = fl.train(
        settings | changes, init=chat_run, data=records * 2, valid_data=records, out=tmp_path, progress=False
    )

    def log_prob(model, record, side):
        [(ids, mask)] = reply_sequences(Template(model.tokenizer), talk(record["prompt"], record[side]))
        return model.score([ids[1:]])[0][mask[1:]].sum()

    base = fl.load(chat_run)
    gains = np.array(
        [
            [log_prob(tuned, r, side) - log_prob(base, r, side) for side in ("chosen", "rejected")]
            for r in records
        ]
    )
    first, logged, last = metrics(tmp_path)
    assert_close(
        [first["valid_loss"], last["valid_loss"]],
        [np.log(2), np.log1p(np.exp(0.3 * np.diff(gains))).mean()],
        1e-3,
    )
    assert last["valid_accuracy"] == 1 and logged["accuracy"] > 0.5 and last["valid_loss"] < 0.6
    assert fl.evaluate(base, data=records)["accuracy"] == 0
    if "lora.targets" in changes:
        same = jax.tree.map(np.array_equal, tuned.params, base.params)["decoder"]["blocks"]["0"]
        assert same["attention"]["query"]["kernel"] and not same["attention"]["value"]["kernel"]
    with pytest.raises(fl.UserError, match="needs init="):
        fl.train(data=records, out=tmp_path / "other")
