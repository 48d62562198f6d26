"""Finds out which rows of the checkpoint a layer of vLLM holds.

Each of vLLM's models has its own code to rename, split, join, permute and shard weights, which it does for float
weights but seldom for every maker's tensors. So it gets a stand-in for each packed layer: a weight of the float one's
name and shape, whose elements are the ids of their rows. What arrives in a layer says which rows to read.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from aiter_go._integrations.vllm.sources import Source

MISSING, PADDING = -1, 0  # vLLM pads the vocabulary with zeros
DTYPE = torch.int32


class StandIns:
    def __init__(self, layers: dict[str, Source]) -> None:
        self._sources = list(layers.values())
        self._firsts = list(itertools.accumulate((source.n for source in self._sources), initial=PADDING + 1))
        self._places = {name: place for place, name in enumerate(layers)}

    def source(self, name: str) -> Source:
        return self._sources[self._places[name]]

    def __getitem__(self, name: str) -> Tensor:
        """It takes the memory of one column."""
        place = self._places[name]
        source, ids = self._sources[place], torch.arange(*self._firsts[place : place + 2], dtype=DTYPE, device="cpu")
        return ids[:, None].expand(-1, source.k)

    def runs(self, ids: Tensor) -> Iterator[tuple[Source, Tensor]]:
        """Cuts `ids` where their source changes, and gives the rows of each. Padding becomes -1."""
        places = torch.bucketize(ids, torch.tensor(self._firsts, dtype=DTYPE, device="cpu"), right=True) - 1
        real = ids != PADDING
        if not real.any():
            return
        nearest = torch.where(real, torch.arange(len(ids)), real.int().argmax()).cummax(0).values
        found, lengths = places[nearest].unique_consecutive(return_counts=True)
        for place, run in zip(found.tolist(), ids.split(lengths.tolist()), strict=True):
            yield self._sources[place], (run - self._firsts[place]).clamp(min=-1).long()


def column(stand_in: Tensor) -> Tensor:
    """The ids [N, 1] of a stand-in that has come through a model's code, which transposes GPT-2's."""
    return stand_in[:, :1] if stand_in[0, 0] == stand_in[0, -1] else stand_in[:1].T
