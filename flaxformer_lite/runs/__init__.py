"""Carrying a recipe out: the plan, the loop, evaluation and sweeps."""
