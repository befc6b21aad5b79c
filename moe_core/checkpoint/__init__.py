"""Checkpoint directories: indexes, tensor names, model config and atomic saving."""
