"""Sound files as windows of log-mel frames, read as a stream."""

import functools
import io
import logging
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import scipy.io.wavfile
import scipy.ndimage
from jaxtyping import Float

from flaxformer_lite.data.files import TextFile, open_file
from flaxformer_lite.errors import UserError, import_extra

logger = logging.getLogger(__name__)

SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".m4a")
RATE, FRAME, HOP = 16_000, 400, 160
"""Samples in a second, in a frame of 25 ms, and from one frame to the next."""

Samples = Float[np.ndarray, " samples"]


def sound_windows(source: Any, frames: int) -> Iterator[Samples]:
    """Read a path or a `TextFile` as mono at 16 kHz, in pieces of at most so many frames.

    Each ends at a quiet moment, so that no word is cut.
    """
    size, held = frames * HOP, np.zeros(0, np.float32)
    for block in _blocks(source if isinstance(source, TextFile) else open_file(source)):
        held = np.concatenate([held, block])
        while len(held) > size:
            step = min(RATE // 5, size // 8)
            loudness = np.square(held[size - size // 3 // step * step : size]).reshape(-1, step).sum(axis=1)
            cut = size - int(loudness[::-1].argmin()) * step - step // 2
            yield held[:cut]
            held = held[cut:]
    if len(held):
        yield held


def whole_recording(file: TextFile) -> Samples:
    return np.concatenate(list(_blocks(file)))


def recorded_samples(file: TextFile) -> int:
    """Decode a recording that has a transcript, and count its samples. It must hold all that was said."""
    with file.opened() as raw:
        head, size = raw.read(4096), raw.seek(0, io.SEEK_END)
    # A writer that cannot seek leaves a huge length, which means "to the end".
    if (found := re.match(rb"RIFF....WAVE.*?data(....)", head, re.DOTALL)) and (
        size - found.end() + 1024 < int.from_bytes(found[1], "little") < 2**30
    ):
        raise UserError(f"{file.name} is cut short: it holds less sound than its header says. Copy it again.")
    if not (count := sum(map(len, _blocks(file)))):
        raise UserError(f"{file.name} holds no sound. Leave out its row.")
    return count


def as_wav(samples: Any, rate: Any) -> bytes:
    """Encode samples that were decoded already, as those of a `datasets.Dataset` are."""
    array, file = np.asarray(samples), io.BytesIO()
    if array.dtype.kind != "f" or array.ndim != 1 or not isinstance(rate, int | np.integer) or rate < 1:
        raise UserError("decoded sound must be an array of floats with one axis, beside its sampling_rate.")
    scipy.io.wavfile.write(file, rate, array.astype(np.float32))
    return file.getvalue()


def _blocks(file: TextFile) -> Iterator[Samples]:
    soundfile, soxr = import_extra("soundfile", "sound"), import_extra("soxr", "sound")
    path = file.name
    with file.opened() as raw:
        try:
            with soundfile.SoundFile(_with_true_length(raw, path)) as sound:
                if not sound.frames:
                    logger.warning(f"{path} holds no sound.")
                resampler = (
                    soxr.ResampleStream(sound.samplerate, RATE, 1) if sound.samplerate != RATE else None
                )
                while True:
                    channels = sound.read(2**18, "float32", always_2d=True)
                    if not np.isfinite(channels).all():
                        raise UserError(f"{path} holds samples that are not finite.")
                    mono = _mixed(channels)
                    yield resampler.resample_chunk(mono, last=not len(mono)) if resampler else mono
                    if not len(mono):
                        return
        except soundfile.SoundFileError as error:
            raise UserError(
                f"{path} is damaged, or is not sound. This model transcribes WAV, FLAC, OGG and MP3."
            ) from error


def _mixed(channels: Float[np.ndarray, "samples channels"]) -> Samples:
    """Return the mean of the channels. One in opposite phase would cancel the rest, so it is turned over."""
    products = channels.T.astype(np.float64) @ channels
    loudest, sizes = products.diagonal().argmax(), np.sqrt(products.diagonal())
    opposed = products[loudest] < -0.5 * sizes[loudest] * sizes
    return np.where(opposed != opposed[0], -channels, channels).mean(axis=1)


def _with_true_length(raw: IO[bytes], path: str) -> IO[bytes]:
    """Correct the length in a WAV's header.

    A recorder that is cut off, or that writes to a pipe, leaves too short a length in a WAV's header.
    """
    is_wav, total = re.fullmatch(rb"RIFF....WAVE", raw.read(12), re.DOTALL), raw.seek(0, io.SEEK_END)

    def chunk_at(place: int) -> tuple[bytes, int]:
        """Return a RIFF chunk's name, and where it says that it ends."""
        raw.seek(place)
        return raw.read(4), place + 8 + int.from_bytes(raw.read(4), "little")

    def is_metadata(place: int) -> bool:
        name, end = chunk_at(place)
        return name.startswith((b"ID3", b"TAG")) or (end <= total and bool(re.fullmatch(rb"[\w ]{4}", name)))

    start = 12
    while is_wav and is_metadata(start):
        name, end = chunk_at(start)
        if name == b"data" and total - end > 8 and not (is_metadata(end) or is_metadata(end + end % 2)):
            logger.warning(f"{path} holds more sound than its header says. All of it is read.")
            raw.seek(0)
            mended = io.BytesIO(raw.read())
            mended.getbuffer()[start + 4 : start + 8] = b"\xff" * 4  # This length means "to the end".
            return mended
        start = total if name == b"data" else end + end % 2
    raw.seek(0)
    return raw


def is_steady(mel: Float[np.ndarray, "frames bins"]) -> bool:
    """Say whether this is hiss or hum: for a second or more, no band rises and falls as syllables do."""
    if len(mel) < RATE // HOP:
        return False
    moments = mel[: len(mel) // 20 * 20].reshape(-1, 20, mel.shape[1]).mean(axis=1)  # Of 0.2 seconds.
    bands = np.stack([band.mean(axis=1) for band in np.array_split(moments, min(8, mel.shape[1]), axis=1)])
    rises = bands - scipy.ndimage.median_filter(bands, (1, 11), mode="mirror")  # Over the seconds around.
    return bool(40 * rises.max() < 4)  # In decibels.


def log_mel(samples: Samples, frames: int, bins: int) -> Float[np.ndarray, "frames bins"]:
    """Whisper's input: the log of the power in bands of pitch, spaced as the ear hears them."""
    padded = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), FRAME // 2, mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[::HOP][:frames]
    power = np.abs(np.fft.rfft(windows * np.hanning(FRAME + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(power @ _mel_filters(bins), 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4).astype(np.float32)


@functools.cache
def _mel_filters(bins: int) -> Float[np.ndarray, "frequencies bins"]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    triangles = [
        np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(bins)
    ]
    return np.stack(triangles, axis=1)
