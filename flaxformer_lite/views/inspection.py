"""One self-contained page that shows what a model does with a prompt."""

import base64
import dataclasses
import functools
import html
import json
import os
from importlib import resources
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from flaxformer_lite.decoding.selection import top_k
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.model import Model, prompt_ids
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.heads import to_logits
from flaxformer_lite.model.scope import normalize
from flaxformer_lite.model.taps import Taps
from flaxformer_lite.model.transformer import probe
from flaxformer_lite.storage.files import write_atomically

MAX_TOKENS = 256
GUESSES = 5


@dataclasses.dataclass(frozen=True, repr=False)
class Page:
    html: str

    def _repr_html_(self) -> str:
        """In a frame of its own, so that the page's script and styles touch nothing in the notebook."""
        size = "width:100%;height:760px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{size}" srcdoc="{html.escape(self.html)}"></iframe>'


def inspection_page(model: Model, prompt: str, out: str | os.PathLike | None) -> Page:
    config, tokenizer = model.config, model.tokenizer
    tokens, source = prompt_ids(model, [prompt])[0], None
    limit = min(MAX_TOKENS, config.context)
    if len(tokens) > limit:
        raise UserError(f"The prompt has {len(tokens)} tokens; a page for this model shows at most {limit}.")
    if config.encoder_layers:
        source, tokens = tokens, [tokenizer.start_id, *tokenizer.encode(model.translate([prompt])[0])][:limit]

    seen, guesses = jax.device_get(
        jax.jit(functools.partial(_look, model))(
            model.params, np.array([tokens]), source and np.array([source])
        )
    )
    labels, source_labels = ([tokenizer.piece(token) for token in ids] for ids in (tokens, source or []))
    views = [("Self-attention", "decoder.{}.attention.weights", config.layers, labels, labels)]
    if source:
        views.insert(
            0, ("Cross-attention", "decoder.{}.cross_attention.weights", config.layers, labels, source_labels)
        )
        views.append(
            ("Encoder", "encoder.{}.attention.weights", config.encoder_layers, source_labels, source_labels)
        )
    data = {
        "prompt": prompt,
        "tokens": labels,
        "heads": config.heads,
        "translator": source is not None,
        "views": [
            dict(
                name=name,
                layers=layers,
                queries=queries,
                keys=keys,
                weights=_packed([seen[tap.format(i)] for i in range(layers)]),
            )
            for name, tap, layers, queries, keys in views
        ],
        "guesses": [
            [
                [[tokenizer.piece(int(i)), round(float(p), 4)] for p, i in zip(*place, strict=True)]
                for place in zip(*layer, strict=True)
            ]
            for layer in guesses
        ],
    }
    template = resources.files(__package__).joinpath("inspection.html").read_text(encoding="utf-8")
    # Without "<", nothing in the data can close its script element.
    page = Page(template.replace("__DATA__", json.dumps(data).replace("<", "\\u003c")))
    if out is not None:
        path = Path(out).expanduser()
        if path.exists() and path.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"{out} exists and is not a page. Give --out a name that ends in .html.")
        write_atomically(path, page.html)
    return page


def _look(model: Model, params: Params, tokens: Array, source: Array | None) -> tuple[dict[str, Array], list]:
    """Attention weights, and the logit lens: each layer's output read as if it were the last layer's."""
    config = model.config
    _, seen = probe(
        params, config, tokens, source=source, capture=["*.weights", "decoder.*.residual"], parts=model.parts
    )
    guesses = []
    for layer in range(config.layers):
        x = seen[f"decoder.{layer}.residual"]
        if config.norm_position == "pre":
            x = normalize(params["decoder"], "norm", x, config, model.parts, Taps())
        guesses.append(top_k(jax.nn.softmax(to_logits(params, config, x)[0]), GUESSES))
    return seen, guesses


def _packed(weights: list[Float[Any, "1 heads queries keys"]]) -> str:
    """A byte for each weight: its square root, which keeps small weights apart."""
    roots = np.sqrt(np.clip(np.nan_to_num(np.stack(weights)), 0, 1))
    return base64.b64encode(np.round(255 * roots).astype(np.uint8).tobytes()).decode()
