"""From users' files to records, tokens and batches."""
