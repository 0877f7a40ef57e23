"""Gemma 4's text model, in the sizes E2B and E4B.

It is Gemma 3 with embeddings for each layer, keys and values that the last layers share, larger heads in the
layers that see everything, and a cap on the logits. Its norms multiply by their weight, without adding 1.
"""

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.families import gemma, llama
from flaxformer_lite.pretrained.family import Family, Json, Link, linear, norm, require

_DEFAULTS: Json = dict(
    vocab_size=262_144, hidden_size=2304, intermediate_size=9216, num_hidden_layers=30, num_attention_heads=8,
    num_key_value_heads=4, head_dim=256, global_head_dim=512, max_position_embeddings=131_072,
    rms_norm_eps=1e-6, tie_word_embeddings=True, hidden_activation="gelu_pytorch_tanh", sliding_window=512,
    vocab_size_per_layer_input=262_144, hidden_size_per_layer_input=256, num_kv_shared_layers=0,
)  # fmt: skip
_ROTARY: Json = dict(
    sliding_attention=dict(rope_type="default", rope_theta=1e4),
    full_attention=dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25),
)
# The published files hold keys and values even for the layers that share another's, and never use them.
_UNUSED = rf"{llama.BUFFERS}|model\.layers\.\d+\.self_attn\.(k_proj|v_proj|k_norm)\.weight"


def _read_config(theirs: Json) -> ModelConfig:
    theirs = _DEFAULTS | theirs
    if theirs.get("enable_moe_block"):
        raise UserError("Gemma 4's mixture of experts (enable_moe_block) is not implemented.")
    require(theirs, attention_k_eq_v=False, attention_bias=False, attn_logit_softcapping=None)
    require(theirs, use_bidirectional_attention="vision")  # That concerns only the tokens of pictures.
    require(theirs, vocab_size_per_layer_input=theirs["vocab_size"])
    if not theirs["hidden_size_per_layer_input"]:
        raise UserError(
            "Gemma 4 without embeddings for each layer (hidden_size_per_layer_input) is not implemented."
        )
    kinds = theirs.get("layer_types") or gemma.layer_kinds(theirs["num_hidden_layers"], 6)
    kinds = [*kinds[:-1], "full_attention"]  # transformers insists on it.
    shared, is_wide = theirs["num_kv_shared_layers"], theirs.get("use_double_wide_mlp")
    sizes = dict(head_dim=theirs["head_dim"], full_head_dim=_full_head_size(theirs, kinds))
    return llama.read_shape(
        theirs | dict(hidden_act=theirs["hidden_activation"], rope_parameters=None, rope_scaling=None),
        **gemma.style(theirs),
        **llama.read_windows(kinds, theirs["sliding_window"]),
        **_read_rotary(theirs),
        **sizes if "sliding_attention" in kinds else dict(head_dim=sizes["full_head_dim"]),
        attention_scale=1.0,
        value_norm=True,
        shared_kv_layers=shared,
        shared_ff_width=2 * theirs["intermediate_size"] if shared and is_wide else None,
        layer_embedding_width=theirs["hidden_size_per_layer_input"],
        logit_cap=theirs.get("final_logit_softcapping"),
    )


def _full_head_size(theirs: Json, kinds: list[str]) -> int:
    """Read the head size of the layers with full attention.

    The published files have global_head_dim. transformers saves what each layer changes in its place.
    """
    if "per_layer_config" not in theirs:
        return theirs["global_head_dim"]
    changes = {int(layer): own for layer, own in (theirs["per_layer_config"] or {}).items()}
    usual = {"head_dim": theirs["head_dim"]}
    full = {"head_dim": (usual | changes.get(len(kinds) - 1, {}))["head_dim"]}
    for layer, kind in enumerate(kinds):
        if usual | changes.get(layer, {}) != (full if kind == "full_attention" else usual):
            raise UserError(
                f"per_layer_config = {changes.get(layer)!r} for layer {layer} is not implemented."
            )
    return full["head_dim"]


def _read_rotary(theirs: Json) -> Json:
    require(theirs, rope_scaling=None)
    local, full = ((theirs.get("rope_parameters") or _ROTARY)[kind] for kind in _ROTARY)
    require(local, rope_type="default")
    fields = dict(rotary_base=float(full["rope_theta"]), window_rotary_base=float(local["rope_theta"]))
    if full.get("rope_type", "default") == "default":
        return fields
    require(full, rope_type="proportional")
    slowed = dict(rotary_scaling=(float(full.get("factor", 1)), 1.0, 2.0, 1), rotary_scaling_kind="linear")
    proportion = dict(rotary_proportion=full.get("partial_rotary_factor", 1.0))
    return fields | proportion | (slowed if full.get("factor", 1) != 1 else {})


def _write_config(config: ModelConfig) -> Json:
    theirs = llama.write_shape(config, "gemma4_text", "Gemma4") | llama.write_windows(config)
    full = dict(
        rope_type="proportional",
        rope_theta=config.rotary_base,
        partial_rotary_factor=config.rotary_proportion,
    )
    full |= dict(factor=config.rotary_scaling[0]) if config.rotary_scaling else {}
    local = dict(rope_type="default", rope_theta=config.window_rotary_base or config.rotary_base)
    theirs = {key: value for key, value in theirs.items() if not key.startswith(("rope_", "hidden_act"))}
    return theirs | dict(
        hidden_activation=gemma.write_activation(config),
        sliding_window=config.window or 512,
        rope_parameters=dict(full_attention=full, sliding_attention=local),
        global_head_dim=config.full_head_dim or config.head_size,
        num_kv_shared_layers=config.shared_kv_layers,
        use_double_wide_mlp=config.shared_ff_width not in (None, config.hidden_width),
        vocab_size_per_layer_input=config.vocab_size,
        hidden_size_per_layer_input=config.layer_embedding_width or 256,
        final_logit_softcapping=config.logit_cap,
    )


def _links(config: ModelConfig) -> list[Link]:
    borrowed = tuple(
        f"decoder.blocks.{layer}.attention.{name}"
        for layer in range(config.layers - config.shared_kv_layers, config.layers)
        for name in ("key", "value")
    )
    links = [link for link in gemma.links(config) if not link.ours[0].startswith(borrowed)]
    tables = tuple(f"decoder.layer_inputs.tables.{layer}" for layer in range(config.layers))
    links.append(Link("model.embed_tokens_per_layer.weight", tables))
    links += linear("model.per_layer_model_projection", "decoder.layer_inputs.projection")
    links += norm("model.per_layer_projection_norm", "decoder.layer_inputs.norm")
    for layer in range(config.layers):
        theirs, ours = f"model.layers.{layer}", f"decoder.blocks.{layer}"
        links += linear(f"{theirs}.per_layer_input_gate", f"{ours}.layer_input.gate")
        links += linear(f"{theirs}.per_layer_projection", f"{ours}.layer_input.down")
        links += norm(f"{theirs}.post_per_layer_input_norm", f"{ours}.layer_input_norm")
        links.append(Link(f"{theirs}.layer_scalar", (f"{ours}.stream_scale",)))
    return links


GEMMA4 = Family(
    "Gemma 4", ("gemma4_text",), _read_config, _write_config, _links, "model.", _UNUSED, keeps_wrapper=True
)
