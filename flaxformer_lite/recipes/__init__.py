"""A run's settings: their schema, their defaults, and resolving what was asked for."""
