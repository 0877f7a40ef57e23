"""Atomic files, the cache, the run directory and its checkpoints."""
