"""Runs the modules of a transformers model with the ops of `cuda_moe`."""
