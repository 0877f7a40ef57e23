"""A model with its tokenizer, and what it does with text."""
