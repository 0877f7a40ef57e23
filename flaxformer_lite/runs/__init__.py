"""Recipes, the run directory, checkpoints, the loop, evaluation and sweeps."""
