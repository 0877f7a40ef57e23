"""The transformer in float64 NumPy, written from the formulas with loops. It shares no code with ours."""

import math

import numpy as np

from tests import recurrences

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "squared_relu": lambda x: np.maximum(x, 0) ** 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def linear(p, x):
    return x @ p["kernel"] + p.get("bias", 0)


def norm(p, x, kind, epsilon=1e-5):
    if kind == "layer":
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) * p[
            "scale"
        ] + p.get("bias", 0)
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * p["scale"]


def feed_forward(p, x, activation):
    f = ACTIVATIONS[activation]
    return linear(
        p["down"], f(linear(p["gate"], x)) * linear(p["up"], x) if "gate" in p else f(linear(p["up"], x))
    )


def experts(p, x, c):
    out = np.zeros_like(x)
    for t, token in enumerate(x):
        chances = np.exp(log_softmax(linear(p["router"], token)))
        chosen = np.argsort(-chances)[: c.experts_per_token]
        for e in chosen:
            own = {name: {k: v[e] for k, v in p[name].items()} for name in p if name != "router"}
            share = chances[e] / (chances[chosen].sum() if len(chosen) > 1 else 1)
            out[t] += share * feed_forward(own, token, c.activation)
    return out


def sinusoids(length, width):
    wave = [math.sin, math.cos]
    return np.array(
        [[wave[i % 2](p / 10000 ** ((i - i % 2) / width)) for i in range(width)] for p in range(length)]
    )


def frequency(i, size, base, scaling=None, kind=None):
    """Of pair i of a head, in radians per position."""
    plain = base ** (-2 * i / size)
    if not scaling:
        return plain
    factor, low, high, context = scaling
    if kind == "linear":
        slowed = 1
    elif kind == "llama3":
        slowed = (high - context * plain / (2 * math.pi)) / (high - low)
    else:
        first, last = (
            size * math.log(context / (2 * math.pi * n)) / (2 * math.log(base)) for n in (high, low)
        )
        first, last = max(math.floor(first), 0), min(math.ceil(last), size - 1)
        slowed = (i - first) / (last - first)
    slowed = min(max(slowed, 0), 1)
    return (1 - slowed) * plain + slowed * plain / factor


def rotate(x, base=10000.0, fraction=1.0, scaling=None, kind=None, proportion=1.0):
    """x is [time, head_dim]; each pair is a complex number."""
    half = int(x.shape[-1] * fraction) // 2
    speeds = [
        frequency(i, 2 * half, base, scaling, kind) if i + 1 <= proportion * half else 0 for i in range(half)
    ]
    turned = (x[:, :half] + 1j * x[:, half : 2 * half]) * np.exp(1j * np.outer(range(len(x)), speeds))
    return np.hstack([turned.real, turned.imag, x[:, 2 * half :]])


def bucket(query, key, buckets, max_distance, causal):
    distance, offset = max(query - key, 0), 0
    if not causal:
        buckets //= 2
        distance, offset = abs(query - key), buckets * (key > query)
    exact = buckets // 2
    if distance < exact:
        return offset + distance
    return offset + min(
        buckets - 1, exact + int(math.log(distance / exact, max_distance / exact) * (buckets - exact) + 1e-9)
    )


def one_head(q, k, v, sees, scale=None, bias=None):
    out = np.zeros_like(q)
    for i in range(len(q)):
        if visible := [j for j in range(len(k)) if sees(i, j)]:
            scores = k[visible] @ q[i] * (scale or 1 / math.sqrt(q.shape[-1]))
            weights = np.exp(scores + ([bias(i, j) for j in visible] if bias else 0))
            out[i] = weights @ v[visible] / weights.sum()
    return out


def attention(p, x, memory, heads, sees, *, turn=None, scale=None, bias=None, epsilon=1e-5, value_norm=False):
    size = p["query"]["kernel"].shape[1] // heads
    group = heads * size // p["key"]["kernel"].shape[1]
    outputs = []
    for head in range(heads):
        q = linear(p["query"], x)[:, head * size :][:, :size]
        k, v = (linear(p[name], memory)[:, head // group * size :][:, :size] for name in ("key", "value"))
        if "query_norm" in p:
            q, k = norm(p["query_norm"], q, "rms", epsilon), norm(p["key_norm"], k, "rms", epsilon)
        if value_norm:
            v = norm({"scale": 1}, v, "rms", epsilon)
        if turn:
            q, k = turn(q), turn(k)
        outputs.append(one_head(q, k, v, sees, scale, bias and (lambda i, j, head=head: bias(i, j)[head])))
    gate = 1 / (1 + np.exp(-linear(p["gate"], x))) if "gate" in p else 1
    return linear(p["output"], np.hstack(outputs) * gate)


def is_full(c, index):
    return not c.window or bool(
        c.full_every and index % c.full_every == (0 if c.full_first else c.full_every - 1)
    )


def layer(p, c, x, index, memory, causal, bias, latest):
    """`latest` has, for each kind of layer, the weights and the input of the last that made its own keys."""
    window = math.inf if is_full(c, index) else c.window

    unrotated = c.unrotated_every and index % c.unrotated_every == c.unrotated_every - 1

    def turn(h):
        if c.positions != "rotary" or unrotated:
            return h
        if window < math.inf and c.window_rotary_base:
            return rotate(h, c.window_rotary_base, c.rotary_fraction)
        return rotate(
            h, c.rotary_base, c.rotary_fraction, c.rotary_scaling, c.rotary_scaling_kind, c.rotary_proportion
        )

    def sees(i, j):
        return abs(i - j) < window and (j <= i or not causal)

    def normed(name, h):
        if index == 0 and name == "attention_norm" and not c.first_norm:
            return h
        return norm(p[name], h, c.norm, c.norm_epsilon)

    both = dict(scale=c.attention_scale, epsilon=c.qk_norm_epsilon)
    own = (
        both | dict(scale=None)
        if unrotated and c.rotary_scaling and c.rotary_scaling_kind == "yarn"
        else both
    )

    def attend(p, h):
        if "key" in p:
            latest[window, unrotated] = p, h
        lender, source = latest[window, unrotated]
        return attention(
            lender | p, h, source, c.heads, sees, turn=turn, bias=bias, value_norm=c.value_norm, **own
        )

    steps = {
        "attention": attend,
        "cross_attention": lambda p, h: attention(p, h, memory, c.heads, lambda i, j: True, **both),
        "feed_forward": lambda p, h: experts(p, h, c) if c.experts else feed_forward(p, h, c.activation),
    }
    if causal and c.mixer_of(index) != "attention":
        steps["attention"] = lambda p, h: getattr(recurrences, c.mixer_of(index))(p, c, h)
    entering = x
    for name, f in steps.items():
        if name not in p:
            continue
        if c.norm_position == "post":
            x = normed(name + "_norm", x + f(p[name], x))
            continue
        beside = c.parallel_residual and name == "feed_forward"
        update = f(p[name], normed(name + "_norm", entering if beside else x))
        x = x + (normed(name + "_output_norm", update) if c.norm_position == "both" else update)
    return x


def with_layer_input(p, c, x, index, first, tokens):
    size, shared, own = c.layer_embedding_width, p["layer_inputs"], p["blocks"][str(index)]
    projected = linear(shared["projection"], first)[:, index * size :][:, :size] / math.sqrt(c.width)
    e = norm(shared["norm"], projected, "rms", c.norm_epsilon) + shared["tables"][str(index)][
        tokens
    ] * math.sqrt(size)
    gate = ACTIVATIONS[c.activation](linear(own["layer_input"]["gate"], x))
    update = linear(own["layer_input"]["down"], gate * e / math.sqrt(2))
    return (x + norm(own["layer_input_norm"], update, c.norm, c.norm_epsilon)) * own["stream_scale"]


def stack(p, c, x, memory, causal, tokens=None):
    if c.positions == "learned":
        x = x + p["positions"][c.position_offset :][: len(x)]
    if c.positions == "sinusoidal":
        x = x + sinusoids(*x.shape)
    if c.positions == "sinusoidal_halves":
        x = x + sinusoids(*x.shape)[:, [*range(0, c.width, 2), *range(1, c.width, 2)]]
    if c.token_types:
        x = x + p["token_types"][0]
    if c.embedding_norm:
        x = norm(p["embedding_norm"], x, c.norm, c.norm_epsilon)

    def bias(i, j):
        return p["relative_bias"][bucket(i, j, c.relative_buckets, c.relative_max_distance, causal)]

    first, latest, relative = x, {}, bias if c.positions == "relative" else None
    for index in range(len(p["blocks"])):
        x = layer(p["blocks"][str(index)], c, x, index, memory, causal, relative, latest)
        if c.layer_embedding_width:
            x = with_layer_input(p, c, x, index, first, tokens)
    return x if c.norm_position == "post" else norm(p["norm"], x, c.norm, c.norm_epsilon)


def embed(table, c, tokens):
    return table[tokens] * (math.sqrt(c.width) if c.scale_embeddings else 1)


def patches(p, picture, size):
    corners = [(y, x) for y in range(0, len(picture), size) for x in range(0, len(picture), size)]
    squares = [np.moveaxis(picture[y : y + size, x : x + size], 2, 0).ravel() for y, x in corners]
    return np.vstack([p["class_token"], linear(p["patches"], np.array(squares))])


def convolve(p, frames, stride):
    taps = p["kernel"].reshape(frames.shape[1], 3, -1)
    out = [
        p["bias"] + sum(frames[t + k - 1] @ taps[:, k] for k in range(3) if 0 <= t + k - 1 < len(frames))
        for t in range(0, len(frames), stride)
    ]
    return ACTIVATIONS["gelu"](np.array(out))


def encode(p, c, source):
    if c.patch_size:
        x = patches(p["front_end"], source, c.patch_size)
    elif c.mel_bins:
        x = convolve(p["front_end"]["second"], convolve(p["front_end"]["first"], source, 1), 2)
    else:
        x = embed(p["embedding" if c.share_embeddings else "source_embedding"], c, source)
    return stack(p["encoder"], c, x, None, False)


def onto_vocabulary(p, c, x):
    x = x / (math.sqrt(c.width) if c.scale_output else 1)
    if c.masked_head:
        x = ACTIVATIONS[c.activation](linear(p["head"]["hidden"], x))
        x = norm(p["head"]["norm"], x, "layer", c.norm_epsilon)
    z = x @ p["embedding" if c.tie_output else "output"].T + (p["output_bias"] if c.output_bias else 0)
    return c.logit_cap * np.tanh(z / c.logit_cap) if c.logit_cap else z


def onto_labels(p, c, x):
    x = {"first": x[0], "mean": x.mean(0), "max": x.max(0), "none": x}[c.pooling]
    x = x / np.linalg.norm(x) if c.unit_embeddings else x
    if c.head == "normed":
        x = ACTIVATIONS[c.activation](linear(p["head"]["hidden"], x))
        x = norm(p["head"]["norm"], x, "layer", c.norm_epsilon)
    elif c.head != "linear":
        x = {"tanh": np.tanh, "relu": ACTIVATIONS["relu"]}[c.head](linear(p["head"]["hidden"], x))
    return linear(p["head"]["labels"], x)


def logits(p, c, tokens, source=None):
    """For one sequence. An encoder alone takes its input as `tokens`."""
    if not c.layers:
        return (onto_labels if c.labels else onto_vocabulary)(p, c, encode(p, c, tokens))
    memory = None if source is None else encode(p, c, source)
    return onto_vocabulary(
        p, c, stack(p["decoder"], c, embed(p["embedding"], c, tokens), memory, True, tokens)
    )


def log_softmax(x):
    x = np.asarray(x, np.float64)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))
