"""Every formula on the inspection page is read as text and worked out in NumPy, as a student would do it.

Its inputs are the numbers on the page and the model's weights, and its result must be the page's next number.
The models are so narrow that the page shows every channel.
"""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

import flaxformer_lite as fl
from flaxformer_lite.inference.encoding import encoded_texts, picture_array
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.tokenizing.plain import ByteTokenizer, IdTokenizer
from tests import reference
from tests.helpers import FAMILY_SHAPES, assert_close, random_params
from tests.verify.peers import picture
from tests.verify.test_browser import browser, show  # noqa: F401

TEXT = "abcd"
READ = """([view, layer]) => {
    showView(views[view]);
    const all = (node, selector, read) => [...node.querySelectorAll(selector)].map(read);
    return range(headsOf(layer)).map(head => range(state.view.queries.length).map(query => {
        choose({layer, head, query, mean: false});
        return all($("walk"), "li", item => ({
            title: item.dataset.step,
            formulas: all(item, "code", code => code.textContent),
            vectors: all(item, ".vector", line => ({...line.dataset, shown: all(line, "i", i => i.title)})),
            table: all(item, "tr", line => [...line.cells].map(cell => cell.textContent)),
        }));
    }));
}"""
AS_PYTHON = [
    (r"layer (\d+)'s (k|v)\w+", r"lent[\1]['\2']"),
    (r"\[head₀ … head.*?\]", "joined(head)"),
    (r"Σ (\w+) · (.*)", r"weighted(\1, \2)"),
    (r"Σ p", "p.sum(-1, keepdims=True)"),
    (r"q · k", "q kᵀ"),
    (r"(?<=[\w)]) (?=[\w(])", " @ "),
    *{"ᵀ": ".swapaxes(-1, -2)", "[⊙×]": "*", "−": "-", "²": "**2", "√": "sqrt"}.items(),
]
PER_HEAD = ("query", "key", "value", "strength", "decay")
OWN = dict(
    your_norm=lambda x: x / (1 + abs(x)),
    your_residual=lambda x, update: 0.5 * x + update,
    your_values=lambda v: v * abs(v),
    your_part=lambda h: h * h,
    your_mixer=lambda h, state: h.cumsum(axis=1),
)


def work_out(expression, names):
    for pattern, python in AS_PYTHON:
        expression = re.sub(pattern, python, expression)
    return eval(expression, {}, names)


def figure(text):
    text = text.split()[-1].replace("−", "-").replace("∞", "inf")
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


class Student:
    """Follows one layer's walk for every head and token at once. Arrays are [heads, tokens, channels]."""

    def __init__(self, model, stack, layer, inputs, given):
        self.config, self.stack, self.layer, self.inputs = model.config, stack, layer, inputs
        self.params = jax.tree.map(lambda x: np.asarray(x, float), model.params)
        self.block = self.params[stack]["blocks"][str(layer)]
        self.values, self.sublayer, self.checked = dict(given), "attention", 0

    def follow(self, walks):
        self.heads, self.count = len(walks), len(walks[0])
        for index, step in enumerate(walks[0][0]):
            steps, title = [[walk[index] for walk in row] for row in walks], step["title"]
            shown, columns = self.vectors(steps), self.columns(steps)
            entering = shown.pop(f"x after layer {self.layer - 1}", None)
            if "x after the last layer" in shown:
                self.values["x"] = shown.pop("x after the last layer")
            if "e" in shown:
                self.values["e"] = shown.pop("e")
            self.values |= {name: columns.pop(name) for name in ("mask", "bias") if name in columns}
            if title.startswith("Embedding"):  # A picture's class token has a formula of its own.
                each = [work_out(s["formulas"][0][4:], self.names(title, "x")) for s in steps[0]]
                self.values["x"] = np.stack([x[:, token] for token, x in enumerate(each)], axis=1)
            elif title.startswith("Forget"):
                self.recur(step["formulas"])
            elif step["formulas"] != ["x"]:
                for name, expression in (formula.split(" = ") for formula in step["formulas"]):
                    self.values[name] = work_out(expression, self.names(title, name))
                    if name == "p":  # Only the listed experts are run.
                        self.values[name] = np.where(np.isnan(columns["p"][:1]), 0, self.values[name])
            for name, array in shown.items():
                self.compare(title, name, array, 2e-3)
            for name, array in columns.items():
                self.compare(title, name, array, 0.0052)
            if title.startswith("Embedding"):
                self.values["x"] = self.values["x_in"] = self.values["x"] if entering is None else entering
            if title.startswith("Query and keys") or title == "Weighted values":
                self.values["lent"].setdefault(self.layer, {}).update(self.values)
            if title.startswith("Residual"):
                crosses = self.stack == "decoder" and self.config.encoder_layers and "cross" not in title
                self.sublayer = "cross_attention" if crosses else "feed_forward"

    def compare(self, title, name, shown, tolerance):
        """The next formula starts from the page's number, wherever it shows one."""
        if name == "scaled":
            return
        value = work_out(name, self.names(title, name))
        value = -np.sort(-value)[..., : shown.shape[-1]] if name == "chances" else value
        value = np.broadcast_to(value, shown.shape)
        shown = np.where(np.isnan(shown), value, shown)
        np.testing.assert_allclose(shown, value, tolerance, tolerance, False, f"{title}: {name}")
        self.checked += 1
        if name in self.values and tolerance < 0.005:
            self.values[name] = shown if name in ("q", "k", "v", "head") else shown[:1]

    def vectors(self, steps):
        found = {}
        for head, query in np.ndindex(self.heads, self.count):
            for line in steps[head][query]["vectors"]:
                name = re.sub(r"^(.*% × )?([kv]) of .*", r"\2", line["name"])
                values = np.array(line["values"].split(","), float)
                assert_close(np.array([*map(figure, line["shown"])]), values, 0.0051)
                count = self.count
                if name in ("k", "v") and self.sublayer == "cross_attention":
                    count = self.values["source"].shape[1]
                found.setdefault(name, np.full((self.heads, count, len(values)), np.nan))
                found[name][head, int(line["key"])] = values
        return {name: x[:1] if name.startswith(("x", "e")) else x for name, x in found.items()}

    def columns(self, steps):
        """Return each column of the step's table, as [heads, tokens, the table's rows]."""
        if not (table := steps[0][0]["table"]) or table[0][:1] == ["head"]:
            return {}

        def gathered(read):
            return np.array([[read(step["table"]) for step in row] for row in steps])

        def by_expert(table, column):
            listed = {int(row[0]): figure(row[column]) for row in table[1:]}
            return [listed.get(expert, np.nan) for expert in range(self.config.experts)]

        if not table[0]:
            return {"chances": gathered(lambda table: [*map(figure, table[-1][1:-1])])}
        read = {
            "key": lambda table, column: [figure(row[column]) for row in table[1:]],
            "token": lambda table, column: [figure(table[-1][column])],
            "expert": by_expert,
        }[table[0][0]]
        return {name: gathered(functools.partial(read, column=i)) for i, name in enumerate(table[0]) if i}

    def recur(self, formulas):
        values, heads = self.values, []
        names = {"S": np.zeros((self.heads, values["k"].shape[-1], values["v"].shape[-1]))}
        for token in range(self.count):
            names |= {name: values[name][:, [token]] for name in "qkvαβ"}
            for name, expression in (formula.split(" = ") for formula in formulas):
                names[name] = work_out(expression, names)
            heads.append(names["head"])
        values["head"] = np.concatenate(heads, axis=1)

    def names(self, title, target):
        """Say what each symbol stands for in the formula for `target`, as the page's legend does."""
        config, params, stack, block = self.config, self.params, self.params[self.stack], self.block
        own, names, epsilon = block.get(self.sublayer, {}), {}, config.norm_epsilon
        gain = block.get(f"{self.sublayer}_{'output_' if target == 'update' else ''}norm")
        if title.startswith("Embedding"):
            own, gain, names = params.get("front_end", {}), stack.get("embedding_norm"), self.embeddings()
        elif title == "The final norm":
            gain = stack["norm"]
        elif target in ("pooled", "chances"):
            own = params.get("head", {})
            gain, names = own.get("norm"), dict(U=params.get("output", params.get("embedding")))
        elif target == "own":
            own, gain = block["layer_input"], block.get("layer_input_norm")
        elif target in ("q", "k", "v", "head"):
            name = dict(q="query", k="key", v="value", head="head")[target]
            gain, epsilon = own.get(f"{name}_norm"), epsilon if target == "head" else config.qk_norm_epsilon
            if f"{name}_filter" in own:
                names["convolution"] = functools.partial(
                    convolved, self.in_heads(own[f"{name}_filter"], name)
                )
        elif "filter" in own:
            names["convolution"] = functools.partial(convolved, own["filter"])
        for name, layer in own.items():
            if isinstance(layer, dict) and "kernel" in layer:
                names[f"W_{name}"] = self.in_heads(layer["kernel"], name)
                names[f"b_{name}"] = self.in_heads(layer["bias"][None], name) if "bias" in layer else None
        if "decay_bias" in own:
            names["rate"] = np.exp(own["decay_log_rate"])[:, None, None]
            names["offset"] = own["decay_bias"][:, None, None]
        gain = gain or {}
        return FUNCTIONS | self.values | names | dict(
            ε=epsilon, g=gain.get("scale"), rotate=self.rotate,
            b=params.get("output_bias") if target == "chances" else gain.get("bias"),
            rms_norm=lambda x: reference.norm(gain, x, "rms", epsilon),
            layer_norm=lambda x: reference.norm(gain, x, "layer", epsilon),
            plain_norm=lambda x: reference.norm({"scale": 1}, x, "rms", epsilon),
            expert=lambda h: np.stack([
                reference.feed_forward(jax.tree.map(lambda x, e=e: x[e], own), h[0], config.activation)
                for e in range(config.experts)
            ], axis=1)[None],
        )  # fmt: skip

    def embeddings(self):
        config, params, stack, places = self.config, self.params, self.params[self.stack], range(self.count)
        table = reference.sinusoids(self.count, config.width)
        if config.positions == "sinusoidal_halves":
            table = np.hstack([table[:, ::2], table[:, 1::2]])
        if config.positions == "learned":
            table = stack["positions"][config.position_offset :]
        names = dict(P=table, position=np.array([places]), T=stack.get("token_types", [None])[0])
        if not config.patch_size:
            return names | dict(E=params["embedding"], token=np.array([self.inputs]))
        size, pixels = config.patch_size, np.asarray(self.inputs[0])
        corners = [(y, x) for y in range(0, len(pixels), size) for x in range(0, len(pixels), size)]
        patches = [np.moveaxis(pixels[y : y + size, x : x + size], 2, 0).ravel() for y, x in corners]
        return names | dict(C=params["front_end"]["class_token"], patch=np.array([[patches[0], *patches]]))

    def in_heads(self, matrix, name):
        """Give each head its own columns. Neighbours may share theirs."""
        config, is_own = self.config, self.stack == "decoder" and self.sublayer == "attention"
        mixer = config.mixer_of(self.layer) if is_own else "attention"
        if name not in PER_HEAD or mixer == "convolution":
            return matrix
        sharing = dict(key=config.key_heads, value=config.key_heads)
        if mixer == "delta":
            sharing = dict(query=config.delta_key_heads, key=config.delta_key_heads)
        parts = np.split(matrix, sharing.get(name) or self.heads, axis=-1)
        return np.repeat(parts, self.heads // len(parts), axis=0)

    def rotate(self, heads):
        c = self.config
        options = (c.rotary_base, c.rotary_fraction, c.rotary_scaling, c.rotary_scaling_kind)
        options += (c.rotary_proportion,)
        if c.window_rotary_base and not reference.is_full(c, self.layer):
            options = (c.window_rotary_base, c.rotary_fraction)
        return np.stack([reference.rotate(head, *options) for head in heads])


def convolved(weights, x):
    size, time = weights.shape[-2], x.shape[1]
    padded = np.pad(x, ((0, 0), (size - 1, 0), (0, 0)))
    return sum(weights[..., [i], :] * padded[:, i : i + time] for i in range(size))


FUNCTIONS = reference.ACTIVATIONS | OWN | dict(
    sqrt=np.sqrt, exp=np.exp, tanh=np.tanh, sigmoid=expit, state=None,
    softplus=lambda x: np.logaddexp(x, 0), softmax=lambda x: softmax(x, axis=-1),
    mean=lambda x: x.mean(-1, keepdims=True), var=lambda x: x.var(-1, keepdims=True),
    unit=lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
    joined=lambda heads: np.hstack(heads)[None],
    weighted=lambda w, v: w @ v if v.ndim == 3 else (w[..., None] * v).sum(-2),
    first_token=lambda x: x[:, :1], mean_token=lambda x: x.mean(1, keepdims=True),
    max_token=lambda x: x.max(1, keepdims=True),
)  # fmt: skip

PARTS = {
    "norm": [lambda params, x, **_: OWN["your_norm"](x), None],
    "residual": [None, OWN["your_residual"]],
    "values": [None, OWN["your_values"]],
    "feed_forward": [lambda params, x, **_: OWN["your_part"](x), None],
    "mixer": [fl.Mixer(lambda c: {}, lambda c: np.zeros(c.width), lambda p, x, s: (s + x, s + x)), None],
}
KINDS = {
    "gpt-neox": dict(qkv_bias=True, bias=False, layers=2, heads=4),
    "qwen3.5 with vision": dict(layers=1),
    "qwen3.5": dict(bias=True, norm_position="both"),
    "lfm2": dict(bias=True, layers=3, unrotated_every=2, mixers=("convolution", "attention", "attention")),
    "gemma4": dict(full_head_dim=4, shared_ff_width=24),
    "mixtral": dict(experts=4),
    "mixtral, one expert": dict(experts_per_token=1, bias=True, norm_position="post"),
    "mixtral, own parts": dict(layers=2, embedding_norm=True),
    "t5": dict(layers=1, qk_norm=True),
    "marian": dict(),
    "bert": dict(bias=False, scale_output=True),
    "bert, tags": dict(head="tanh"),
    "modernbert, labels": dict(encoder_layers=2, pooling="mean", unit_embeddings=True),
    "vit": dict(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_formula_gives_the_next_number(show, tmp_path, kind):  # noqa: F811
    family = kind if kind in FAMILY_SHAPES else kind.partition(",")[0]
    changes = dict(ff_width=20, norm_epsilon=0.03, context=5 if kind == "vit" else 6) | KINDS[kind]
    config = dataclasses.replace(FAMILY_SHAPES[family], **changes)
    parts, tokenizer = (
        PARTS if "own" in kind else {},
        ByteTokenizer() if config.vocab_size else IdTokenizer(0),
    )
    model = fl.Model(random_params(model_specs(config, parts)), config, tokenizer, parts)
    prompt = picture(tmp_path / "a.png") if config.patch_size else TEXT
    page, given = show(fl.inspect(model, prompt).html), {"lent": {}}
    if config.patch_size:
        inputs = {"encoder": picture_array(config, tokenizer, [prompt])}
    elif not config.layers:
        inputs = {"encoder": encoded_texts(config, tokenizer, [TEXT])[0].ids}
    else:
        known = {tokenizer.piece(token): token for token in range(config.vocab_size)}
        known["⟨start⟩"], labels = tokenizer.start_id, page.evaluate("labels")
        inputs = {
            stack: [known[x] for x in labels[stack]] for stack in ("encoder", "decoder") if stack in labels
        }
    for stack, tokens in inputs.items():
        view = page.evaluate("stack => views.findIndex(view => view.stack === stack)", stack)
        for layer in range(len(model.params[stack]["blocks"])):
            student = Student(model, stack, layer, tokens, given)
            student.follow(page.evaluate(READ, [view, layer]))
            assert student.checked >= 7
        given["source"] = student.values["x"]
    assert "chances" in student.values
