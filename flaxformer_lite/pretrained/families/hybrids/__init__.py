"""Families whose layers do not all attend."""

from flaxformer_lite.pretrained.families.hybrids.lfm2 import LFM2
from flaxformer_lite.pretrained.families.hybrids.qwen3_5 import QWEN3_5
from flaxformer_lite.pretrained.families.hybrids.qwen3_5_vision import QWEN3_5_VISION

HYBRIDS = (QWEN3_5, LFM2, QWEN3_5_VISION)
