"""The CUDA backend.

`moe`, `routing`, `hyper` and `delta` have one function per op. It takes a `Launcher`, the outputs
to fill and the op's arguments, and its launches must depend only on the launch cache's key.
`heuristics` and the modules that it imports do not need the CUDA bindings.
"""
