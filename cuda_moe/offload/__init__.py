"""Expert offloading: a GPU cache above pinned host memory, above the checkpoint."""
