"""The 2017 encoder and decoder against torch.nn.Transformer, with the same weights."""

import jax
import numpy as np
import pytest
import torch

import flaxformer_lite as fl
from tests import reference
from tests.helpers import assert_close, ids, random_params


def torch_weights(params):
    weights = {}

    def put(name, layer):
        weights[f"{name}.weight"] = layer["kernel"].T if "kernel" in layer else layer["scale"]
        weights[f"{name}.bias"] = layer["bias"]

    for stack in ("encoder", "decoder"):
        for index, block in params[stack]["blocks"].items():
            prefix = f"{stack}.layers.{index}"
            sublayers = [name for name in ("attention", "cross_attention", "feed_forward") if name in block]
            for number, name in enumerate(sublayers, 1):
                put(f"{prefix}.norm{number}", block[f"{name}_norm"])
            for ours, theirs in zip(sublayers[:-1], ("self_attn", "multihead_attn"), strict=False):
                maps = [block[ours][name] for name in ("query", "key", "value")]
                weights[f"{prefix}.{theirs}.in_proj_weight"] = np.concatenate([m["kernel"].T for m in maps])
                weights[f"{prefix}.{theirs}.in_proj_bias"] = np.concatenate([m["bias"] for m in maps])
                put(f"{prefix}.{theirs}.out_proj", block[ours]["output"])
            put(f"{prefix}.linear1", block["feed_forward"]["up"])
            put(f"{prefix}.linear2", block["feed_forward"]["down"])
        if "norm" in params[stack]:
            put(f"{stack}.norm", params[stack]["norm"])
    return {name: torch.tensor(array) for name, array in weights.items()}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("position", ["pre", "post"])
def test_same_outputs(position):
    config = fl.preset(
        "original",
        vocab_size=23,
        width=16,
        heads=4,
        layers=2,
        encoder_layers=2,
        ff_width=24,
        norm_position=position,
    )
    params = jax.device_get(random_params(config))
    theirs = torch.nn.Transformer(
        16, 4, 2, 2, 24, dropout=0.0, batch_first=True, norm_first=position == "pre"
    )
    if position == "post":
        theirs.encoder.norm = theirs.decoder.norm = None  # The paper has no last norm.
    theirs.load_state_dict(torch_weights(params))

    source, tokens, real = ids(2, 7), ids(2, 5, seed=1), np.arange(7) < np.array([[7], [3]])
    vectors = [
        torch.tensor(4 * params["embedding"][x] + reference.sinusoids(x.shape[1], 16)).float()
        for x in (source, tokens)
    ]
    padding = torch.tensor(~real)
    memory = theirs.encoder(vectors[0], src_key_padding_mask=padding)
    hidden = theirs.decoder(
        vectors[1], memory, theirs.generate_square_subsequent_mask(5), memory_key_padding_mask=padding
    )
    assert_close(fl.encode(params, config, source, mask=real)[real], memory.detach().numpy()[real])
    assert_close(
        fl.forward(params, config, tokens, source=source, source_mask=real),
        hidden.detach().numpy() @ params["embedding"].T,
    )
