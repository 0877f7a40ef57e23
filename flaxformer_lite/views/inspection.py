"""One self-contained page that shows what a model does with an input. The page itself is in `page/`."""

import base64
import dataclasses
import html
import json
import os
import re
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from flaxformer_lite.data.pictures import read_picture
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.inference.encoding import encoded_texts, picture_array
from flaxformer_lite.inference.model import Model, decoder_of, prompt_ids, provenance_of
from flaxformer_lite.inference.translation import Translator
from flaxformer_lite.model.mixers.built_in import delta_sizes
from flaxformer_lite.model.parts import AttentionLayer, by_layer, part_at
from flaxformer_lite.model.specs import count_parameters, model_specs
from flaxformer_lite.storage.files import write_atomically
from flaxformer_lite.views.activations import activations, head_roles

MAX_TOKENS = 256
MAX_EXACT = 600_000
"""Beyond so many attention weights, each is kept in one byte, and only one token keeps its raw scores."""


@dataclasses.dataclass(frozen=True, repr=False)
class Page:
    html: str

    def _repr_html_(self) -> str:
        """Show the page in an iframe, so that its script and styles touch nothing in the notebook."""
        marks = "html[theme=dark], body[data-jp-theme-light=false]"  # Of Colab's and Jupyter's dark themes.
        dark = f"<style>:is({marks}) .flaxformer-lite {{ color-scheme: dark }}</style>"
        frame = 'class="flaxformer-lite" title="Inside the model" sandbox="allow-scripts"'
        frame += ' style="width:100%;height:860px;border:0"'
        return f'{dark}<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'


def inspection_page(model: Model, prompt: Any, out: str | os.PathLike | None) -> Page:
    path = None if out is None else Path(out).expanduser()
    if path and path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{out} exists and is not a page. Give {argument('out')} a name that ends in .html.")
    folder = resources.files(__package__) / "page"
    # Without "<", nothing in the data can close its script element.
    parts = {"data": json.dumps(_data(model, prompt)).replace("<", "\\u003c")}
    names = (
        "page.css",
        "data.js",
        "heads.js",
        "map.js",
        "symbols.js",
        "walk.js",
        "recurrences.js",
        "state.js",
    )
    parts |= {name: (folder / name).read_text(encoding="utf-8") for name in names}
    page = Page(
        re.sub(
            r"\{\{([\w.]+)\}\}",
            lambda found: parts[found[1]],
            (folder / "page.html").read_text(encoding="utf-8"),
        )
    )
    if path:
        write_atomically(path, page.html)
    return page


def _data(model: Model, prompt: Any) -> dict[str, Any]:
    config, decoder = model.config, decoder_of(model)
    own = by_layer(model.parts.get("attention"))
    if "stack" in model.parts or any(isinstance(part, AttentionLayer) for part in own):
        raise UserError("The page cannot draw a stack or an AttentionLayer of your own. Use fl.probe.")
    if config.visibility != "causal":
        raise UserError(
            f"The page draws a causal decoder, and not model.visibility={config.visibility}. Use fl.probe."
        )
    inputs, source, labels = _inputs(model, prompt)
    seen = activations(decoder, inputs, source)
    counts = {stack: len(names) for stack, names in labels.items()}
    followed = 0 if not config.layers else counts["decoder"] - 1
    trimmed = {name: _trimmed(name, array, counts) for name, array in seen.items()}
    is_exact = sum(array.size for name, array in trimmed.items() if name.endswith(".weights")) <= MAX_EXACT
    arrays = {}
    for name, array in trimmed.items():
        if name.endswith(".scores") and not is_exact:
            array = array[:, [min(followed, array.shape[1] - 1)]]
        arrays[name] = _packed(array, coarse=name.endswith(".weights") and not is_exact)
    name_of = (lambda index: config.labels[index]) if config.labels else model.tokenizer.piece
    has_roles = not config.encoder_layers and any(name.endswith(".weights") for name in seen)
    roles = head_roles(decoder, model.tokenizer.start_id) if has_roles else {}
    depths = dict(encoder=config.encoder_layers, decoder=config.layers)
    return {
        "model": provenance_of(model).name,
        "parameters": count_parameters(model_specs(config, model.parts)),
        "prompt": os.path.basename(prompt) if config.patch_size else str(prompt),
        "config": dataclasses.asdict(config.resolved()),
        "layers": {stack: [_layer(model, stack, n) for n in range(depths[stack])] for stack in depths},
        "labels": labels,
        "arrays": arrays,
        "followed": followed,
        "answers": {int(index): name_of(int(index)) for index in np.unique(trimmed.get("answers", []))},
        "roles": {name: np.nan_to_num(scores).round(3).tolist() for name, scores in roles.items()},
        "picture": _packed(read_picture(prompt, config.picture_size, {}) / 255, coarse=True)
        if config.patch_size
        else None,
    }


def _layer(model: Model, stack: str, layer: int) -> dict[str, Any]:
    """Return what may differ from one layer to the next."""
    config, attention = model.config, model.config.attention_of(layer)
    own = [name for name in model.parts if part_at(model.parts, name, layer) is not None]
    mixer = "attention" if stack == "encoder" else "own" if "mixer" in own else config.mixer_of(layer)
    heads, key_heads, scale = config.heads, config.key_heads, attention.attention_scale
    scale = scale or attention.head_size**-0.5
    if mixer == "delta":
        heads, key_heads, size, _ = delta_sizes(config)
        scale = size**-0.5
    block = model.params[stack]["blocks"][str(layer)]
    return dict(
        mixer=mixer, parts=own, heads=heads, key_heads=key_heads, window=config.window_of(layer),
        scale=scale, rotates=attention.positions == "rotary",
        lender=config.lender_of(layer), hidden=config.hidden_width_of(layer),
        has_norm=config.has_norm(layer, "attention_norm"),
        stream_scale=float(block["stream_scale"][0]) if config.layer_embedding_width else None,
    )  # fmt: skip


def _inputs(model: Model, prompt: Any) -> tuple[Any, list[int] | None, dict[str, list[str]]]:
    """Return what the model reads, a translator's source, and a label for each place of each stack."""
    config, tokenizer = model.config, model.tokenizer
    if config.mel_bins:
        raise UserError(
            "This model turns speech into text, and the page shows text and pictures. Use probe for its taps."
        )
    if config.patch_size:
        side = config.picture_size // config.patch_size
        patches = [f"{row},{column}" for row in range(side) for column in range(side)]
        return picture_array(config, tokenizer, [prompt]), None, {"encoder": ["⟨class⟩", *patches]}
    ids = (
        prompt_ids(model, [prompt])[0]
        if config.layers
        else encoded_texts(config, tokenizer, [str(prompt)])[0].ids
    )
    if len(ids) > (limit := min(MAX_TOKENS, config.context)):
        raise UserError(f"The prompt has {len(ids)} tokens; a page for this model shows at most {limit}.")
    pieces = list(map(tokenizer.piece, ids))
    if pieces[0] == "⟨end⟩" and not config.encoder_layers:  # One token may serve as both.
        pieces[0] = "⟨start⟩"
    if not (config.layers and config.encoder_layers):
        return ids, None, {"decoder" if config.layers else "encoder": pieces}
    (best,) = Translator(decoder_of(model), tokenizer).written([(1, str(prompt))])
    written = best[0][0][:limit].tolist() if best else list(tokenizer.end_ids[:1])
    read = [tokenizer.start_id, *written[:-1]]
    names = list(map(tokenizer.piece, written))
    return read, ids, {"encoder": pieces, "decoder": ["⟨start⟩", *names[:-1]], "written": names}


def _trimmed(name: str, array: np.ndarray, counts: dict[str, int]) -> np.ndarray:
    """Cut the padding off an activation."""
    if name in ("chances", "answers"):
        return array[:, : counts.get("decoder") or counts["encoder"]]
    queries = counts[name.partition(".")[0]]
    keys = counts["encoder"] if "cross_attention" in name else queries
    if name.endswith((".weights", ".scores", ".bias")):
        return array[:, :queries, :keys]
    return array[..., : keys if name.endswith((".keys", ".values")) else queries, :]


def _packed(array: np.ndarray, *, coarse: bool) -> dict[str, Any]:
    """Pack an array as float32. Values from 0 to 1 get one byte, on a square-root scale."""
    values = (
        np.round(255 * np.sqrt(np.clip(np.nan_to_num(array), 0, 1))).astype(np.uint8)
        if coarse
        else array.astype("<f4")
    )
    return {"shape": array.shape, "coarse": coarse, "bytes": base64.b64encode(values.tobytes()).decode()}
