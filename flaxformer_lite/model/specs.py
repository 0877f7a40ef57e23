"""The parameters that a config implies."""

import dataclasses
from collections.abc import Mapping

from jaxtyping import PRNGKeyArray

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.experts import experts_specs
from flaxformer_lite.layers.feed_forward import feed_forward_specs
from flaxformer_lite.layers.norms import norm_specs
from flaxformer_lite.layers.parameters import (
    FineKernel,
    Kernel,
    Param,
    Params,
    Specs,
    flatten,
    initialize,
    unflatten,
)
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.front_ends import front_end_specs
from flaxformer_lite.model.heads import head_specs
from flaxformer_lite.model.layer_inputs import addition_specs, layer_inputs_specs
from flaxformer_lite.model.mixers import decoder_mixers, mixer_at
from flaxformer_lite.model.mixers.attention import part_specs, projection_specs
from flaxformer_lite.model.mixers.recurrent import Recurrent
from flaxformer_lite.model.parts import AttentionLayer, Parts, by_layer, checked_parts, part_at
from flaxformer_lite.model.vision import vision_specs

_BRANCHES = (
    "embedding",
    "source_embedding",
    "front_end",
    "encoder",
    "decoder",
    "output",
    "output_bias",
    "head",
    "vision",
)


def init(key: PRNGKeyArray, config: ModelConfig, *, parts: Parts | None = None) -> Params:
    """Random float32 parameters, as nested dicts of arrays."""
    return initialize(key, model_specs(config, parts))


def model_specs(config: ModelConfig, parts: Parts | None = None) -> Specs:
    _check_used(config, parts := checked_parts(parts))
    # Embeddings start at size 1, unless they are scaled up later or also make the logits.
    small = config.scale_embeddings or (config.tie_output and not config.scale_output)
    std = config.width**-0.5 if small else 1.0
    table = Param((config.vocab_size, config.width), ("vocab", "width"), std=std)

    specs: Specs = {"embedding": table} if config.vocab_size else {}
    if config.encoder_layers:
        specs["encoder"] = _stack_specs(config, parts, is_decoder=False, std=std)
    if config.layers:
        specs["decoder"] = _stack_specs(config, parts, is_decoder=True, std=std)
        if config.encoder_layers and not config.share_embeddings:
            specs["source_embedding"] = table
    if (config.layers or config.masked_head) and not config.tie_output:
        specs["output"] = dataclasses.replace(table, std=config.width**-0.5)
    if config.output_bias:
        specs["output_bias"] = Param((config.vocab_size,), ("vocab",))
    if config.vision_layers:
        tower = flatten(vision_specs(config) | {"encoder": model_specs(config.tower)["encoder"]})
        # In 4 bits, SmolVLM's picture vectors would be off by nearly a third.
        specs["vision"] = unflatten(
            {n: FineKernel(**vars(x)) if isinstance(x, Kernel) else x for n, x in tower.items()}
        )
    specs |= {"front_end": front_end_specs(config), "head": head_specs(config)}
    return unflatten({path: _with_init(config, path, spec) for path, spec in flatten(specs).items()})


def _check_used(config: ModelConfig, parts: Parts) -> None:
    """Refuse a part for which no layer has a place."""
    depth = max(config.layers, config.encoder_layers)
    attends = [n for n, mixer in enumerate(decoder_mixers(config, parts)) if not isinstance(mixer, Recurrent)]
    if len(attends) < config.layers and config.visibility != "causal":
        raise UserError(
            f"A mixer reads from left to right, so model.visibility cannot be {config.visibility}."
        )
    attends += range(config.encoder_layers)
    projects = [n for n in attends if not isinstance(part_at(parts, "attention", n), AttentionLayer)]
    for name, given in parts.items():
        if name == "mixer" and not config.layers:
            raise UserError(
                "A mixer reads from left to right, so it is for a decoder, and this model has none."
            )
        if len(by_layer(given)) > (most := config.layers if name == "mixer" else depth):
            raise UserError(f"The part {name!r} lists {len(given)} layers, and the model has only {most}.")
        if name in ("attention", "values") and not any(part_at(parts, name, n) for n in attends):
            raise UserError(
                f"The part {name!r} would never run: its layers have a mixer in place of attention."
            )
        if name == "values" and not any(
            part_at(parts, name, n) for n in projects if config.lender_of(n) is None
        ):
            raise UserError(
                "The part 'values' would never run: its layers use the values of an earlier one, or of an "
                "AttentionLayer."
            )


def _norm_specs(config: ModelConfig, parts: Parts, layer: int) -> Specs:
    built_in = norm_specs(config.width, bias=config.bias and config.norm == "layer")
    return part_specs(config, parts, "norm", layer, built_in)


def _block_specs(config: ModelConfig, parts: Parts, layer: int, *, is_decoder: bool) -> Specs:
    width, hidden, style = (
        config.width,
        config.hidden_width_of(layer),
        dict(gated=config.gated, bias=config.bias),
    )
    network = feed_forward_specs(width, hidden, **style)
    if config.experts:
        network = experts_specs(width, hidden, config.experts, **style)
    sublayers = {
        "attention": mixer_at(config, parts, layer, is_decoder=is_decoder).specs(config, parts, layer),
        "feed_forward": part_specs(config, parts, "feed_forward", layer, network),
    }
    if is_decoder and config.encoder_layers:
        own = part_specs(config, parts, "cross_attention", layer)
        sublayers["cross_attention"] = projection_specs(config) | {"part": own}
    norm, residual = _norm_specs(config, parts, layer), part_specs(config, parts, "residual", layer)
    block: Specs = {}
    for name, specs in sublayers.items():
        block |= {name: specs, f"{name}_norm": norm, f"{name}_residual": residual}
        block |= {f"{name}_output_norm": norm} if config.norm_position == "both" else {}
    block |= addition_specs(config, norm) if config.layer_embedding_width else {}
    return {name: specs for name, specs in block.items() if config.has_norm(layer, name)}


def _stack_specs(config: ModelConfig, parts: Parts, *, is_decoder: bool, std: float) -> Specs:
    width = config.width
    layers, context = (
        (config.layers, config.context) if is_decoder else (config.encoder_layers, config.encoder_context)
    )
    stack: Specs = {
        "blocks": {str(n): _block_specs(config, parts, n, is_decoder=is_decoder) for n in range(layers)}
    }
    stack["stack"] = part_specs(config, parts, "stack", 0)
    if config.norm_position != "post":
        stack["norm"] = _norm_specs(config, parts, layers - 1)
    if config.embedding_norm:
        stack["embedding_norm"] = _norm_specs(config, parts, 0)
    if config.layer_embedding_width:
        stack["layer_inputs"] = layer_inputs_specs(config)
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
    if config.init == "gpt2" and spec.initial_std:
        depth = 2 * max(config.layers, config.encoder_layers) if writes_to_stream else 1
        return dataclasses.replace(spec, std=0.02 / depth**0.5)
    return spec


def count_parameters(specs: Specs) -> int:
    return sum(spec.size for spec in flatten(specs).values())


def active_size(config: ModelConfig, spec: Param) -> int:
    """Count how many of an array's values one token meets: of the experts', only its own."""
    routed = config.experts and spec.axes[:1] == ("experts",)
    return spec.size * config.experts_per_token // config.experts if routed else spec.size


def check_shapes(params: Params, specs: Specs, origin: str) -> None:
    """Refuse parameters that are not exactly the declared ones."""
    found = {path: tuple(array.shape) for path, array in flatten(params).items()}
    declared = {path: spec.shape for path, spec in flatten(specs).items()}
    for path in sorted(found.keys() | declared.keys()):
        if found.get(path) != declared.get(path):
            raise UserError(
                f"The weights in {origin} do not fit its config and parts: {path} is "
                f"{found.get(path, 'missing')} and should be {declared.get(path, 'absent')}."
            )


def check_params(
    params: Params, config: ModelConfig, parts: Parts | None, *, only_encoder: bool = False
) -> None:
    """Refuse parameters that would run as another model than the config's.

    LoRA's adapters, more learned positions than the context, and branches of the caller's own may be there.
    """
    branches = ("encoder", "front_end") if only_encoder else _BRANCHES
    specs = {name: own for name, own in model_specs(config, parts).items() if name in branches}
    if not isinstance(params, Mapping):
        raise UserError(
            f"params must be nested dicts of arrays, as init makes them, not {type(params).__name__}."
        )
    found, declared = flatten({name: params[name] for name in branches if name in params}), flatten(specs)
    for path in found.keys() & declared.keys() & {"encoder.positions", "decoder.positions"}:
        if len(found[path]) > declared[path].shape[0]:
            found[path] = declared[path]
    check_shapes({path: x for path, x in found.items() if ".adapter." not in path}, specs, "params")
