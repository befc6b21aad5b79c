"""The framework-independent parts of the mlx-lm and transformers integrations."""
