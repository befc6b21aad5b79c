"""Presents a GGUF file as a transformers checkpoint: text files, and an index of its tensors."""
