"""One file for each family of Hugging Face models: its config, and the names of its weights."""
