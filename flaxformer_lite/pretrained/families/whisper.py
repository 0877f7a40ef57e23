"""Whisper: BART's blocks with the norm first, behind two convolutions over log-mel frames."""

from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.pretrained.families import bart
from flaxformer_lite.pretrained.family import Family, Json, Link, convolution, norm, read_sizes, write_sizes

_SIZES = dict(context="max_target_positions", source_context="max_source_positions", mel_bins="num_mel_bins")


def _read_config(theirs: Json) -> ModelConfig:
    return ModelConfig(**bart.read_shape(theirs), **read_sizes(theirs, _SIZES), positions="learned")


def _write_config(config: ModelConfig) -> Json:
    sizes = write_sizes(config, _SIZES) | dict(
        num_mel_bins=config.mel_bins or 80, max_source_positions=config.encoder_context
    )
    kind = dict(
        model_type="whisper", architectures=["WhisperForConditionalGeneration"], begin_suppress_tokens=None
    )
    return bart.write_shape(config) | sizes | kind


def _links(config: ModelConfig) -> list[Link]:
    links = [Link("model.decoder.embed_tokens.weight", ("embedding",))]
    # A bias on the keys adds the same to all of a query's scores, so Whisper has none.
    links += [
        Link(None, link.ours) if link.ours[0].endswith("key.bias") else link
        for link in bart.block_links(config)
    ]
    for stack in ("encoder", "decoder"):
        links.append(Link(f"model.{stack}.embed_positions.weight", (f"{stack}.positions",)))
        links += norm(f"model.{stack}.layer_norm", f"{stack}.norm", bias=True)
    for theirs, ours in (("conv1", "first"), ("conv2", "second")):
        links += convolution(f"model.encoder.{theirs}", f"front_end.{ours}", (3,))
    return links


WHISPER = Family(
    "Whisper",
    ("whisper",),
    _read_config,
    _write_config,
    _links,
    "model.",
    "",
    "proj_out.weight",
    steers_search=True,
)
