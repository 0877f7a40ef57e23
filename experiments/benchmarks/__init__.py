"""Speed and memory beside PyTorch, transformers and CTranslate2. docs/results.md gives the method."""
