"""Reading files, tokenizers, token stores and batches."""
