"""Tiny random models in transformers, and ways to compare with them."""

import shutil
import subprocess

import numpy as np
import torch
import transformers as hf
from PIL import Image

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def perturbed(kind, config):
    """No weight is left at zero or one, where a mistake could hide."""
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not (config.model_type == "marian" and "positions" in name):
            tensor += 0.1 * torch.randn_like(tensor)
    return model


def loaded(kind, name):
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


def assert_agrees(ours, theirs):
    """Within 1e-4 of the largest output."""
    theirs = theirs.detach().numpy() if isinstance(theirs, torch.Tensor) else np.asarray(theirs)
    assert np.shape(ours) == theirs.shape
    difference = np.abs(np.asarray(ours) - theirs).max() / np.abs(theirs).max()
    print(f"largest difference, as a share of the largest output: {difference:.1e}")
    assert difference < 1e-4


def tensors(**arrays):
    return {
        name: torch.tensor(array).long() if array.dtype.kind in "ib" else torch.tensor(array)
        for name, array in arrays.items()
    }


def picture(path, seed=0, size=(50, 37)):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 5, 3), np.uint8)).resize(
        size, Image.BICUBIC
    ).save(path)
    return path


def speech(path, text, voice="en"):
    subprocess.run(
        [shutil.which("espeak-ng") or "espeak-ng", "-v", voice, "-s", "140", "-w", path, text], check=True
    )
    return path


def their_pixels(name, paths):
    return hf.ViTImageProcessorPil.from_pretrained(name)(
        [Image.open(path).convert("RGB") for path in paths], return_tensors="pt"
    )
