"""Sound files as windows of log-mel frames, read as a stream."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float

from flaxformer_lite.data.files import open_file
from flaxformer_lite.errors import UserError, import_extra

RATE, FRAME, HOP = 16_000, 400, 160
"""Samples in a second, in a frame of 25 ms, and from one frame to the next."""

Samples = Float[np.ndarray, " samples"]


def sound_windows(path: str | Path, frames: int) -> Iterator[Samples]:
    """Mono at 16 kHz, in pieces of at most so many frames.

    Each ends at a quiet moment, so that no word is cut.
    """
    size, held = frames * HOP, np.zeros(0, np.float32)
    for block in _blocks(path):
        held = np.concatenate([held, block])
        while len(held) > size:
            step = min(RATE // 5, size // 8)
            loudness = np.square(held[size - size // 3 // step * step : size]).reshape(-1, step).sum(axis=1)
            cut = size - int(loudness[::-1].argmin()) * step - step // 2
            yield held[:cut]
            held = held[cut:]
    if len(held):
        yield held


def _blocks(path: str | Path) -> Iterator[Samples]:
    soundfile, soxr = import_extra("soundfile", "sound"), import_extra("soxr", "sound")
    with open_file(path).opened() as raw:
        try:
            with soundfile.SoundFile(raw) as sound:
                resampler = (
                    soxr.ResampleStream(sound.samplerate, RATE, 1) if sound.samplerate != RATE else None
                )
                while True:
                    mono = sound.read(2**18, "float32", always_2d=True).mean(axis=1)
                    if not np.isfinite(mono).all():
                        raise UserError(f"{path} holds samples that are not finite.")
                    yield resampler.resample_chunk(mono, last=not len(mono)) if resampler else mono
                    if not len(mono):
                        return
        except soundfile.SoundFileError as error:
            raise UserError(
                f"{path} is damaged, or is not sound. This model transcribes WAV, FLAC, OGG and MP3."
            ) from error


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
