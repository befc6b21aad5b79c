"""Implementations of the ops: CUDA kernels, and the NumPy reference for CPU tensors."""
