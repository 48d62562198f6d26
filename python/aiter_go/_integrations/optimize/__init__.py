"""Fast generation with a transformers model's own code. docs/generation.md describes the whole.

model.py       takes over `generate`'s decoding method, and decides which calls run the ordinary way
loop.py        that method: picks tokens while the next step runs
decoder.py     the prefill, and the steps of each batch size and cache length, as CUDA graphs
cache.py       keys and values in place;  attention.py: torch's attention over them
twin.py        a second tree of modules over the model's tensors, with these in place of the slow ones:
joined.py      q, k, v and gate, up as one product;  residual.py: an addition within the next norm
fused.py       norms, rotations, gates and routers, each as one kernel of kernels.py
"""


class Unsupported(Exception):
    """Why a model or a call has to run the ordinary way."""
