import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Windows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.examples import Tokenized, next_tokens
from flaxformer_lite.data.packing import Packed
from flaxformer_lite.tokenizing.plain import ByteTokenizer

START = 60_000


@given(st.integers(1, 90), st.integers(1, 12), st.integers(1, 5))
def test_evaluation_sees_every_token_once_after_its_predecessor(count, length, batch_size):
    batches = list(
        Windows(np.arange(count), length, START).all_batches(batch_size, np.arange(batch_size + 2))
    )
    tokens, targets = (
        np.concatenate([b[name][b["weights"] > 0] for b in batches]) for name in ("tokens", "targets")
    )
    assert targets.tolist() == list(range(count)) and tokens.tolist() == [START, *range(count - 1)]


@given(st.integers(0, 99), st.integers(0, 10**6))
def test_a_training_row_depends_on_seed_step_and_row_alone(seed, step):
    windows = Windows(np.arange(500), 8, START)
    whole = windows.training_batch(seed, step, 6, np.arange(6))
    part = windows.training_batch(seed, step, 6, np.array([[4, 5], [6, 7]]))
    assert (part["tokens"][0] == whole["tokens"][4:]).all() and not part["weights"][1].any()
    assert whole["weights"].all() and (whole["targets"][:, 1:] == whole["tokens"][:, 1:] + 1).all()
    assert (whole["targets"] != windows.training_batch(seed + 1, step, 6, np.arange(6))["targets"]).any()


def packed(pairs, context, joined=False):
    def example(pair):
        source, target = pair
        opening = source if joined else [START]
        columns = next_tokens(opening + target, [False] * len(opening) + [True] * len(target))
        return columns | ({} if joined else {"source": source})

    dataset = Dataset("pairs", kinds.PAIRS, "", lambda: iter(pairs))
    return Packed(Tokenized(dataset, ByteTokenizer(), example, None), context, "model.context")


side = st.lists(st.integers(0, 99), min_size=1, max_size=10)


@pytest.mark.parametrize("joined", [False, True])
@given(st.lists(st.tuples(side, side), min_size=1, max_size=40), st.integers(0, 3))
def test_an_epoch_of_packed_rows_holds_every_pair_once(joined, pairs, epoch):
    rows, found = packed(pairs, 24, joined), []
    batch = rows.training_batch(0, epoch, rows.count, np.arange(rows.count))
    for row in range(rows.count):
        for segment in range(1, batch["segments"][row].max() + 1):
            tokens, targets, weights = (
                batch[n][row][batch["segments"][row] == segment] for n in ("tokens", "targets", "weights")
            )
            assert (tokens[1:] == targets[:-1]).all() and (joined or tokens[0] == START)
            source = (
                tokens[: (weights == 0).sum() + 1]
                if joined
                else batch["source"][row][batch["source_segments"][row] == segment]
            )
            found.append((source.tolist(), targets[weights > 0].tolist()))
    assert sorted(found) == sorted(pairs) and batch["weights"].sum() == rows.tokens


def test_padding_is_small_and_long_pairs_are_reported():
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(2.7, 0.35, 5000)
    pairs = [([1] * int(n), [1] * int(n * generator.uniform(0.6, 1.0) + 1)) for n in lengths]
    rows = packed([*pairs, ([1] * 300, [1])], 256)
    batch = rows.take(np.arange(rows.count))
    assert np.mean(np.hstack([batch["segments"], batch["source_segments"]]) == 0) < 0.15
    assert "left out 1 longer" in rows.notes[0] and "pair 5001" in rows.notes[0]
