"""Layers with 4-bit weights, and the checkpoints that hold them.

`import aiter_go` imports this package, so the optional libraries are imported only by `hooks` and inside functions.
"""
