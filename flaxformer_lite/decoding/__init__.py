"""Sampling and beam search, on token ids."""
