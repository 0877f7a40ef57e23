"""A picture as a model's processor prepares it: resized, perhaps cut into tiles, and spelt as tokens."""

import functools
import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt8

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.vision import PictureToken
from flaxformer_lite.tokenizing.tokenizer import PREPROCESSING_FILE, Tokenizer

Size = tuple[int, int]
"""Width and height, in pixels."""

MARKERS = r"<(image|global-img|fake_token_around_image|row_\d+_col_\d+|\|(image|video|vision)_\w+\|)>"
"""The special tokens that stand in and around pictures."""
_LONGEST = 4096
"""SmolVLM's processor never makes a side longer."""


class Shown:
    """One picture as one model reads it. Only `pixels` decodes the `source`."""

    def __init__(self, source: Any, tokenizer: Tokenizer) -> None:
        self.source, self._token = source, picture_token(tokenizer)
        self._settings, tower = tokenizer.preprocessing, tokenizer.origin["vision"]
        self._side, self._is_tiled = tower["side"], tower["kind"] == "tiles"
        self.key = hashlib.sha256(tokenizer.files[PREPROCESSING_FILE] + source.digest.encode()).hexdigest()
        # The sizes that it is given one after another, and those of what the tower reads at once.
        if self._is_tiled:
            self._sizes, self._piece = (
                _tiled_sizes(source.size, self._settings),
                (tile_of(self._settings),) * 2,
            )
        else:
            self._sizes = [_native_size(source, self._settings, self._side)]
            self._piece = self._sizes[0]
        self._across, self._down = (
            whole // piece for whole, piece in zip(self._sizes[-1], self._piece, strict=True)
        )
        self._columns, self._rows = (piece // self._side for piece in self._piece)
        self._pieces = self._across * self._down + (self._across * self._down > 1)  # Tiles, and an overview.
        self.count = self._pieces * self._rows * self._columns

    def text(self, marker: str) -> str:
        """Spell what takes the place of the template's `marker` for this picture."""
        places, around = marker * (self._rows * self._columns), "<fake_token_around_image>"
        if not self._is_tiled:
            return places
        lines = [
            "".join(f"{around}<row_{row + 1}_col_{column + 1}>{places}" for column in range(self._across))
            + "\n"
            for row in range(self._down)
        ]
        tiles = "".join(lines) + "\n" if self._pieces > 1 else ""
        return f"{tiles}{around}<global-img>{places}{around}"

    def tokens(self) -> list[PictureToken]:
        (token := PictureToken(self._token)).picture = self
        return [token] * self.count

    def cells(self) -> Int[np.ndarray, "count 4"]:
        grid = self._rows, self._columns
        places = np.indices(grid, np.int32).reshape(2, -1).T
        return np.tile(np.hstack([places, np.full_like(places, grid)]), (self._pieces, 1))

    def pixels(self) -> Float[np.ndarray, "count side side 3"]:
        """Return each token's square of the picture."""
        resample, side, (width, height) = self._settings["resample"], self._side, self._piece
        whole = functools.reduce(lambda x, size: x.resize(size, resample), self._sizes, self.source.upright())
        pieces = np.asarray(whole).reshape(self._down, height, self._across, width, 3).swapaxes(1, 2)
        pieces = pieces.reshape(-1, height, width, 3)
        if self._pieces > 1:
            pieces = np.concatenate([pieces, np.asarray(whole.resize(self._piece, resample))[None]])
        squares = pieces[:, : self._rows * side, : self._columns * side]
        squares = squares.reshape(-1, self._rows, side, self._columns, side, 3).swapaxes(2, 3)
        return normalized(squares.reshape(-1, side, side, 3), self._settings)


def _tiled_sizes(size: Size, settings: Mapping[str, Any]) -> list[Size]:
    """Follow SmolVLM's processor: scale the longer side to the limit, and then stretch to whole tiles."""
    tile, is_wide, sizes = tile_of(settings), size[0] >= size[1], []

    def scaled(size: Size, longer: int) -> Size:
        ratio = size[0] / size[1]  # It rounds as the processor's does.
        return (longer, int(longer / ratio)) if size[0] >= size[1] else (int(longer * ratio), longer)

    if settings["do_resize"]:
        width, height = scaled(size, settings["size"]["longest_edge"])
        size = (width, max(height + height % 2, 1)) if is_wide else (max(width + width % 2, 1), height)
        if max(size) > _LONGEST:
            width, height = scaled(size, _LONGEST)
            size = max(width, 1), max(height, 1)
        sizes.append(size)
    if not settings["do_image_splitting"]:
        return [*sizes, (tile, tile)]
    width, height = (
        tile * max(math.ceil(x / tile), 1) for x in scaled(size, tile * math.ceil(max(size) / tile))
    )
    return [*sizes, (width, height)]


def _native_size(source: Any, settings: Mapping[str, Any], side: int) -> Size:
    """Follow Qwen's processor: round to whole tokens, and keep the area between its limits."""
    size, least, most = source.size, settings["size"]["shortest_edge"], settings["size"]["longest_edge"]
    if max(size) / min(size) > 200:
        raise UserError(f"{source.name} is over 200 times as long as it is wide. Crop or pad it.")
    tokens = [round(x / side) for x in size]
    if (area := math.prod(tokens) * side**2) > most:
        tokens = [max(1, math.floor(x / math.sqrt(math.prod(size) / most) / side)) for x in size]
    elif area < least:
        tokens = [math.ceil(x * math.sqrt(least / math.prod(size)) / side) for x in size]
    return tokens[0] * side, tokens[1] * side


def tile_of(settings: Mapping[str, Any]) -> int:
    return settings["max_image_size"]["longest_edge"]


def normalized(
    pixels: UInt8[np.ndarray, "*shape"], settings: Mapping[str, Any]
) -> Float[np.ndarray, "*shape"]:
    values = pixels.astype(np.float32) * (
        settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    )
    if settings.get("do_normalize", True):
        values = (values - np.float32(settings.get("image_mean", 0.5))) / np.float32(
            settings.get("image_std", 0.5)
        )
    return values.astype(np.float32)


def takes_pictures(tokenizer: Tokenizer) -> bool:
    return "vision" in tokenizer.origin


def picture_token(tokenizer: Tokenizer) -> int:
    """Return the id that holds the places of a picture's vectors."""
    if not takes_pictures(tokenizer):
        raise UserError("This model takes no pictures. SmolVLM and Qwen3.5 do, with their vision towers.")
    if not tokenizer.preprocessing:
        raise UserError(f"This model came without {PREPROCESSING_FILE}, which says how to prepare pictures.")
    if (token := tokenizer.origin["vision"]["ids"]["image_token_id"]) not in tokenizer.markers.values():
        raise UserError(
            f"This model's image_token_id, {token}, is not one of its tokenizer's special tokens."
        )
    return token


def with_picture_side(tokenizer: Tokenizer, config: ModelConfig) -> Tokenizer:
    """Write `model.picture_side` into the processor's settings, which runs and exports keep."""
    if (side := config.picture_side) is None:
        return tokenizer
    if not (takes_pictures(tokenizer) and tokenizer.preprocessing):
        raise UserError("model.picture_side is for a model that takes pictures in conversations.")
    settings, tower = tokenizer.preprocessing, tokenizer.origin["vision"]
    least = tile_of(settings) if tower["kind"] == "tiles" else tower["side"]
    if side < least:
        raise UserError(f"model.picture_side must be at least {least}, the smallest that this model reads.")
    if tower["kind"] == "tiles":
        changes = dict(do_resize=True, size={"longest_edge": side})
    else:
        changes = dict(
            size={"shortest_edge": min(side**2, settings["size"]["shortest_edge"]), "longest_edge": side**2}
        )
    return tokenizer.with_files(
        {PREPROCESSING_FILE: json.dumps({**settings, **changes}, sort_keys=True).encode()}
    )
