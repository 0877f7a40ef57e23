"""Picture files as arrays."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from flaxformer_lite.data.files import TextFile, open_file
from flaxformer_lite.errors import UserError, import_extra

SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".tif", ".tiff")
MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF", "PPM")


def read_picture(
    source: str | Path | TextFile, size: int, settings: Mapping[str, Any]
) -> UInt8[np.ndarray, "size size 3"]:
    """Read a picture upright, in RGB and resized to a square. `settings` is preprocessor_config.json."""
    image, operations = (import_extra(f"PIL.{name}", "pictures") for name in ("Image", "ImageOps"))
    opened = source if isinstance(source, TextFile) else open_file(source)
    path = opened.name
    too_large = UserError(f"{path} has more than {MAX_PIXELS:,} pixels. Make it smaller first.")
    with opened.opened() as file, warnings.catch_warnings(action="ignore"):
        try:
            picture = image.open(file, formats=_FORMATS)
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            picture = operations.exif_transpose(picture)
            if picture.mode.startswith("I"):  # Converting would clip 16 bits to white.
                picture = image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            if picture.has_transparency_data:  # What lies under it is arbitrary, and often black.
                picture = image.alpha_composite(
                    image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
                )
            return np.asarray(picture.convert("RGB").resize((size, size), settings.get("resample", 2)))
        except image.DecompressionBombError as error:
            raise too_large from error
        except UserError:
            raise
        except (OSError, ValueError, SyntaxError) as error:
            raise UserError(
                f"{path} is damaged, or is not a picture. This model reads {', '.join(_FORMATS)}."
            ) from error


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


@dataclasses.dataclass(frozen=True)
class Picture:
    file: TextFile

    def __str__(self) -> str:
        return self.file.digest  # A fingerprint goes by the content, and not by the path.
