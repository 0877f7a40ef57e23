"""Hugging Face weights in and out: each family is a config and a mapping of names onto the one block."""
