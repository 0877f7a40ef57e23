"""The parameters that a config implies."""

import dataclasses

from jaxtyping import PRNGKeyArray

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.attention import attention_specs
from flaxformer_lite.layers.experts import experts_specs
from flaxformer_lite.layers.feed_forward import feed_forward_specs
from flaxformer_lite.layers.norms import norm_specs
from flaxformer_lite.layers.parameters import Param, Params, Specs, flatten, initialize, unflatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.front_ends import front_end_specs
from flaxformer_lite.model.heads import head_specs
from flaxformer_lite.model.parts import Part, Parts, checked_parts


def init(key: PRNGKeyArray, config: ModelConfig, *, parts: Parts | None = None) -> Params:
    """Random float32 parameters, as nested dicts of arrays."""
    return initialize(key, model_specs(config, parts))


def model_specs(config: ModelConfig, parts: Parts | None = None) -> Specs:
    parts = checked_parts(parts)
    # Embeddings start at size 1, unless they are scaled up later or also make the logits.
    small = config.scale_embeddings or (config.tie_output and not config.scale_output)
    std = config.width**-0.5 if small else 1.0
    table = Param((config.vocab_size, config.width), ("vocab", "width"), std=std)

    specs: Specs = {"embedding": table} if config.vocab_size else {}
    if config.encoder_layers:
        specs["encoder"] = _stack_specs(
            config, parts, config.encoder_layers, config.encoder_context, cross=False, std=std
        )
    if config.layers:
        specs["decoder"] = _stack_specs(
            config, parts, config.layers, config.context, cross=config.encoder_layers > 0, std=std
        )
        if config.encoder_layers and not config.share_embeddings:
            specs["source_embedding"] = table
    if (config.layers or config.masked_head) and not config.tie_output:
        specs["output"] = dataclasses.replace(table, std=config.width**-0.5)
    if config.output_bias:
        specs["output_bias"] = Param((config.vocab_size,), ("vocab",))
    specs |= {"front_end": front_end_specs(config), "head": head_specs(config)}
    return unflatten({path: _with_init(config, path, spec) for path, spec in flatten(specs).items()})


def _stack_specs(
    config: ModelConfig, parts: Parts, layers: int, context: int, *, cross: bool, std: float
) -> Specs:
    def declared(name: str, built_in: Specs) -> Specs:
        part = parts.get(name)
        return part.specs(config.resolved()) if isinstance(part, Part) else built_in

    width, bias = config.width, config.bias
    norm = declared("norm", norm_specs(width, bias=bias and config.norm == "layer"))
    network = feed_forward_specs(width, config.hidden_width, gated=config.gated, bias=bias)
    if config.experts:
        network = experts_specs(width, config.hidden_width, config.experts, gated=config.gated, bias=bias)
    attention = attention_specs(
        width,
        config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        qk_norm=config.qk_norm,
        bias=bias,
    )
    if config.qkv_bias:
        for name in ("query", "key", "value"):
            attention[name] = attention[name] | {
                "bias": Param(attention[name]["kernel"].shape[1:], ("heads",))
            }
    sublayers = {"attention": attention | {"part": declared("attention", {})}}
    sublayers["feed_forward"] = declared("feed_forward", network)
    if cross:
        sublayers["cross_attention"] = attention | {"part": declared("cross_attention", {})}
    block: Specs = {}
    for name, specs in sublayers.items():
        block |= {name: specs, f"{name}_norm": norm, f"{name}_residual": declared("residual", {})}
        block |= {f"{name}_output_norm": norm} if config.norm_position == "both" else {}

    stack: Specs = {"blocks": {str(layer): block for layer in range(layers)}}
    if config.norm_position != "post":
        stack["norm"] = norm
    if config.embedding_norm:
        stack["embedding_norm"] = norm
    if config.token_types:
        stack["token_types"] = Param((config.token_types, width), ("position", "width"), std=0.02)
    if config.positions == "learned":
        size = 1.0 if config.scale_embeddings else std
        stack["positions"] = Param((context + config.position_offset, width), ("position", "width"), std=size)
    if config.positions == "relative":
        stack["relative_bias"] = Param(
            (config.relative_buckets, config.heads), ("position", "heads"), std=0.1
        )
    return stack


def _with_init(config: ModelConfig, path: str, spec: Param) -> Param:
    writes_to_stream = path.endswith(("attention.output.kernel", "feed_forward.down.kernel"))
    if config.init == "zero_output" and (writes_to_stream or path == "output"):
        return dataclasses.replace(spec, std=0.0)  # Every block starts as the identity.
    if config.init == "gpt2" and spec.std:
        depth = 2 * max(config.layers, config.encoder_layers) if writes_to_stream else 1
        return dataclasses.replace(spec, std=0.02 / depth**0.5)
    return spec


def count_parameters(specs: Specs) -> int:
    return sum(spec.size for spec in flatten(specs).values())


def active_size(config: ModelConfig, spec: Param) -> int:
    """How many of an array's values one token meets: of the experts', only its own."""
    routed = config.experts and spec.axes[:1] == ("experts",)
    return spec.size * config.experts_per_token // config.experts if routed else spec.size


def check_shapes(params: Params, specs: Specs, origin: str) -> None:
    """Refuse parameters that are not exactly the declared ones."""
    found = {path: tuple(array.shape) for path, array in flatten(params).items()}
    declared = {path: spec.shape for path, spec in flatten(specs).items()}
    for path in sorted(found.keys() | declared.keys()):
        if found.get(path) != declared.get(path):
            raise UserError(
                f"The weights in {origin} do not fit its config: {path} is "
                f"{found.get(path, 'missing')} and should be {declared.get(path, 'absent')}."
            )
