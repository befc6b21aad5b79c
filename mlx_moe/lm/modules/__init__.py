"""Replacements for the modules of mlx-lm."""
