"""Running text that is read and tokenized while the model trains. docs/streams.md has the rules.

The sizes of blocks and chunks, and the number of lanes, decide the order of the rows. Stored runs depend on
them.
"""
