"""The transformer: one config, one block, and the stacks made of it."""
