"""The losses, the optimizers, LoRA, the step, and what they cost."""
