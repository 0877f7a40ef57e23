"""Picture files as arrays, and a folder of pictures for each class as labelled examples."""

import dataclasses
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from flaxformer_lite.data.files import TextFile, open_file
from flaxformer_lite.data.folders import walk
from flaxformer_lite.data.text import Examples, key_of
from flaxformer_lite.errors import UserError, import_extra

logger = logging.getLogger(__name__)

SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".tif", ".tiff")
MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF", "PPM")


def read_picture(
    path: str | Path, size: int, settings: Mapping[str, Any]
) -> UInt8[np.ndarray, "size size 3"]:
    """Upright, in colour, and stretched to a square. `settings` is the model's preprocessor_config.json."""
    image, operations = (import_extra(f"PIL.{name}", "pictures") for name in ("Image", "ImageOps"))
    too_large = UserError(f"{path} has more than {MAX_PIXELS:,} pixels. Make it smaller first.")
    with open_file(path).opened() as file, warnings.catch_warnings(action="ignore"):
        try:
            picture = image.open(file, formats=_FORMATS)
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            picture = operations.exif_transpose(picture)
            if picture.mode.startswith("I"):  # Converting would clip 16 bits to white.
                picture = image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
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


class Pictures(Examples):
    """Each example is a `Picture` and its label."""

    unit = "picture"

    def texts(self, example: tuple[Picture, str]) -> list[str]:
        return [example[1]]


def picture_folders(folders: list[Path]) -> Pictures | None:
    """The pictures in these folders, labelled by subfolder, or None if they hold other things."""
    found = [(folder, path) for folder in folders if folder.is_dir() for path in walk(folder)]
    pictures = [
        (path, path.relative_to(folder).parts) for folder, path in found if path.suffix.lower() in SUFFIXES
    ]
    texts = [path for folder, path in found if path.suffix.lower() not in SUFFIXES and path.parent != folder]
    labelled = [(Picture(TextFile(path)), parts[0]) for path, parts in pictures if len(parts) > 1]
    if len(labelled) <= 10 * len(texts) or len(labelled) <= len(found) / 2:
        return None
    if len(labelled) < len(found):
        logger.warning(
            f"Skipped {len(found) - len(labelled)} in {folders[0]} that are not pictures in a class's folder."
        )
    files = [picture.file for picture, _ in labelled]
    return Pictures(str(folders[0]), files, key_of(files, "pictures"), lambda: iter(labelled))
