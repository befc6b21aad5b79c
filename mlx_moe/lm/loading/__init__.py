"""Turns a checkpoint into a patched model and its tokenizer."""
