"""Builds transformers models from checkpoints, in `load` and in `from_pretrained`."""
