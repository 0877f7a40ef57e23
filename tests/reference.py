"""The transformer in float64 NumPy, written from the formulas with loops. It shares no code with ours."""

import math

import numpy as np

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


def rotate(x, base=10000.0):
    """x is [time, head_dim]; each pair is a complex number."""
    half = x.shape[-1] // 2
    turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(
        1j * np.outer(range(len(x)), base ** (-np.arange(half) / half))
    )
    return np.hstack([turned.real, turned.imag])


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


def attention(p, x, memory, heads, sees, *, turn=None, scale=None, bias=None):
    size = p["query"]["kernel"].shape[1] // heads
    group = heads * size // p["key"]["kernel"].shape[1]
    outputs = []
    for head in range(heads):
        q = linear(p["query"], x)[:, head * size :][:, :size]
        k, v = (linear(p[name], memory)[:, head // group * size :][:, :size] for name in ("key", "value"))
        if "query_norm" in p:
            q, k = norm(p["query_norm"], q, "rms"), norm(p["key_norm"], k, "rms")
        if turn:
            q, k = turn(q), turn(k)
        outputs.append(one_head(q, k, v, sees, scale, bias and (lambda i, j, head=head: bias(i, j)[head])))
    return linear(p["output"], np.hstack(outputs))


def layer(p, c, x, index, memory, causal, bias):
    window = (
        math.inf if not c.window or (c.full_every and index % c.full_every == c.full_every - 1) else c.window
    )
    turn = (lambda h: rotate(h, c.rotary_base)) if c.positions == "rotary" else None

    def sees(i, j):
        return abs(i - j) < window and (j <= i or not causal)

    steps = {
        "attention": lambda p, h: attention(
            p, h, h, c.heads, sees, turn=turn, scale=c.attention_scale, bias=bias
        ),
        "cross_attention": lambda p, h: attention(
            p, h, memory, c.heads, lambda i, j: True, scale=c.attention_scale
        ),
        "feed_forward": lambda p, h: experts(p, h, c) if c.experts else feed_forward(p, h, c.activation),
    }
    for name, f in steps.items():
        if name in p and c.norm_position == "pre":
            x = x + f(p[name], norm(p[name + "_norm"], x, c.norm, c.norm_epsilon))
        elif name in p:
            x = norm(p[name + "_norm"], x + f(p[name], x), c.norm, c.norm_epsilon)
    return x


def stack(p, c, table, tokens, memory, causal):
    x = table[tokens] * (math.sqrt(c.width) if c.scale_embeddings else 1)
    if c.positions == "learned":
        x = x + p["positions"][: len(x)]
    if c.positions == "sinusoidal":
        x = x + sinusoids(*x.shape)

    def bias(i, j):
        return p["relative_bias"][bucket(i, j, c.relative_buckets, c.relative_max_distance, causal)]

    for index in range(len(p["blocks"])):
        x = layer(
            p["blocks"][str(index)], c, x, index, memory, causal, bias if c.positions == "relative" else None
        )
    return norm(p["norm"], x, c.norm, c.norm_epsilon) if c.norm_position == "pre" else x


def encode(p, c, source):
    return stack(
        p["encoder"], c, p["embedding" if c.share_embeddings else "source_embedding"], source, None, False
    )


def logits(p, c, tokens, source=None):
    """For one sequence."""
    x = stack(p["decoder"], c, p["embedding"], tokens, None if source is None else encode(p, c, source), True)
    return x @ p["embedding" if c.tie_output else "output"].T / (math.sqrt(c.width) if c.scale_output else 1)


def log_softmax(x):
    x = np.asarray(x, np.float64)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))
