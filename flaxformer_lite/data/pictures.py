"""Picture files as arrays, and the pictures in a conversation's messages."""

import base64
import contextlib
import dataclasses
import functools
import io
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

from flaxformer_lite.addresses import redacted
from flaxformer_lite.data.files import TextFile, open_file, with_newlines
from flaxformer_lite.errors import UserError, import_extra

SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".tif", ".tiff")
MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF", "PPM")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
_SOURCES = ("bytes", "image", "path", "url", "image_url", "base64")
"""The keys under which a part of a message may give its picture."""
_PICTURE_TYPES, _USERS = ("image", "image_url", "input_image"), ("user", "human")

Locate = Callable[[str], TextFile]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Picture:
    """A picture file, which is decoded only on request. Its identity is its content, and not its path."""

    file: TextFile

    def __repr__(self) -> str:
        return self.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picture) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def digest(self) -> str:
        return self.file.digest

    @property
    def name(self) -> str:
        return self.file.name

    @functools.cached_property
    def size(self) -> tuple[int, int]:
        """Return the upright picture's width and height."""
        with self._opened() as picture:
            # Pillow has turned a TIFF's size already.
            is_sideways = picture.format != "TIFF" and picture.getexif().get(_ORIENTATION) in _SIDEWAYS
            return picture.size[::-1] if is_sideways else picture.size

    def upright(self) -> Any:
        """Decode it as an upright Pillow image in RGB."""
        with self._opened() as picture:
            return _upright(picture)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        image = import_extra("PIL.Image", "pictures")
        too_large = UserError(f"{self.name} has more than {MAX_PIXELS:,} pixels. Make it smaller first.")
        with self.file.opened() as file, warnings.catch_warnings(action="ignore"):
            try:
                picture = image.open(file, formats=_FORMATS)
                if picture.width * picture.height > MAX_PIXELS:
                    raise too_large
                yield picture
            except image.DecompressionBombError as error:
                raise too_large from error
            except UserError:
                raise
            except (OSError, ValueError, SyntaxError) as error:
                raise UserError(
                    f"{self.name} is damaged, or is not a picture. This model reads {', '.join(_FORMATS)}."
                ) from error


def _upright(picture: Any) -> Any:
    image, operations = (import_extra(f"PIL.{name}", "pictures") for name in ("Image", "ImageOps"))
    picture = operations.exif_transpose(picture)
    if picture.mode.startswith("I"):  # Converting would clip 16 bits to white.
        picture = image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:  # What lies under it is arbitrary, and often black.
        picture = image.alpha_composite(image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def read_picture(
    source: str | Path | TextFile, size: int, settings: Mapping[str, Any]
) -> UInt8[np.ndarray, "size size 3"]:
    """Read a picture upright, in RGB and resized to a square. `settings` is preprocessor_config.json."""
    picture = Picture(source if isinstance(source, TextFile) else open_file(source))
    return np.asarray(picture.upright().resize((size, size), settings.get("resample", 2)))


def with_pictures(messages: Any, images: Any = None, *, locate: Locate = open_file) -> Any:
    """Make each message's parts one text, with `pictures` that pair an offset in that text with a `Picture`.

    `images` is TRL's field. They go to the parts that name no picture or, if there is none, before the first
    user's message. `locate` opens a path. Anything that is not a list of messages comes back as it is.
    """
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) for m in messages):
        return messages
    spare = [] if images is None else list(images) if isinstance(images, list | tuple) else [images]
    given, messages = len(spare), [dict(message) for message in messages]
    if spare and not any(_is_picture(part) for message in messages for part in _parts(message)):
        asking: dict = next(
            (m for m in messages if str(m.get("role") or m.get("from")).lower() in _USERS), {}
        )
        asking[_content_key(asking)] = [*[{"type": "image"}] * given, *_parts(asking)]
    for number, message in enumerate(messages, 1):
        if all(map(_is_text, parts := _parts(message))):
            continue
        text, pictures = "", list[tuple[int, Picture]]()
        for part in parts:
            if _is_text(part):
                text = with_newlines(text + part["text"], False)  # Done later, it would move the offsets.
                continue
            if not _is_picture(part):
                kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
                raise UserError(
                    f"Message {number} has a part of type {kind!r}. Only text and image are read."
                )
            if (source := _source_in(part)) is None and not spare:
                raise UserError(
                    f'Message {number} has an image part without a picture. Give it a "path", or list one '
                    f"for each such part in `images`, which has {given}."
                )
            if source is None and part.get("index") not in (None, turn := given - len(spare)):
                raise UserError(
                    f"Message {number} has an image part with the index {part['index']!r}, where it would "
                    f"get picture {turn}. List `images` in the order of their parts."
                )
            name = f"Picture {len(pictures) + 1} of message {number}"
            pictures.append((len(text), _picture(spare.pop(0) if source is None else source, name, locate)))
        message |= {_content_key(message): text, "pictures": tuple(pictures)}
    if spare:
        raise UserError(
            f"`images` has {given} picture(s), and the messages have places for {given - len(spare)}. "
            'Give a user\'s message one {"type": "image"} for each.'
        )
    return messages


def _content_key(message: Mapping[str, Any]) -> str:
    return "value" if message.get("content") is None and "value" in message else "content"


def _parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get(_content_key(message))
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(content) if isinstance(content, list | tuple) else []


def _is_picture(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return (part.get("type") or ("image" if part.get("image") is not None else None)) in _PICTURE_TYPES


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str) and not _is_picture(part)


def _source_in(part: Mapping[str, Any]) -> Any:
    """Find what a part gives as its picture. `datasets` gives its bytes beside a path that may be gone."""
    for key in _SOURCES:
        if (source := part.get(key)) is not None:
            if key == "base64" and isinstance(source, str) and not source.startswith("data:"):
                return f"data:;base64,{source}"
            return _source_in(source) if isinstance(source, Mapping) else source
    return None


def _picture(source: Any, name: str, locate: Locate) -> Picture:
    source = _source_in(source) if isinstance(source, Mapping) else source
    if isinstance(source, str) and source.startswith("data:"):
        try:
            source = base64.b64decode(source.partition(",")[2])
        except ValueError as error:
            raise UserError(f"{name} is not valid base64.") from error
    if isinstance(source, str | os.PathLike):
        if re.match(r"[A-Za-z][\w+.-]+://", path := os.fspath(source).removeprefix("file://")):
            raise UserError(f"{name} is at {redacted(path)}. Download it, and give its path or its bytes.")
        return Picture(locate(path))
    if isinstance(source, import_extra("PIL.Image", "pictures").Image):
        try:
            _upright(source).save(file := io.BytesIO(), "PPM")
        except (OSError, ValueError) as error:
            raise UserError(f"{name} cannot be read: {error}") from error
        source = file.getvalue()
    if not isinstance(source, bytes | bytearray):
        raise UserError(f"{name} must be a path, bytes or a Pillow image, not {type(source).__name__}.")
    return Picture(TextFile(bytes(source), name=name))
