"""Experts read from a checkpoint on demand, into a pool of fixed-size slots."""
