"""Counts the Apple GPU instructions of Metal kernels, with Mesa's compiler for the M1."""
