"""`ExpertStore` for MLX, and the ops on its layers."""
