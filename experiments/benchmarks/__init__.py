"""Speed and memory beside PyTorch, transformers and CTranslate2. docs/benchmarks.md gives the method."""
