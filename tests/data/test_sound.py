import numpy as np
import pytest
import soundfile

import flaxformer_lite as fl
from flaxformer_lite.data.sound import sound_windows


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 8000), ("a.flac", 44_100), ("a.mp3", 48_000)])
def test_any_rate_and_channels_give_the_same_tone_in_windows_cut_at_its_pause(tmp_path, name, rate):
    def tone(times):
        return 0.4 * np.sin(2 * np.pi * 440 * times) * ((times < 1.5) | (times > 1.95))

    left = tone(np.arange(3 * rate) / rate)
    soundfile.write(tmp_path / name, np.stack([1.5 * left, 0.5 * left], axis=1), rate)
    first, second = sound_windows(tmp_path / name, 200)
    assert 1.5 < len(first) / 16_000 < 1.95
    assert np.abs(np.concatenate([first, second]) - tone(np.arange(48_000) / 16_000)).mean() < 0.005


def test_what_is_not_sound_is_named(text):
    with pytest.raises(fl.UserError, match="damaged, or is not sound"):
        list(sound_windows(text, 200))
