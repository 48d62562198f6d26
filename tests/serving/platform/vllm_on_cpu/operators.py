"""The compiled operators that vLLM's CPU platform calls for the tests' models."""

import torch


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """Caches are [blocks, heads, tokens of a block, head size]. A negative slot is padding."""
    (tokens,) = torch.where(slots >= 0)
    blocks, places = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, places], value_cache[blocks, :, places] = key[tokens], value[tokens]


def attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **options):
    assert options["causal"] and options["alibi_slopes"] is None and not options["softcap"]
    window, sinks, heads = options["sliding_window"], options["s_aux"], query.shape[1]
    for request, length in enumerate(seq_lens.tolist()):
        start, stop = query_start_loc[request : request + 2].tolist()
        seen = torch.arange(length)
        distance = seen[length - (stop - start) :, None] - seen
        blocks, places = block_table[request, seen // key_cache.shape[2]].long(), seen % key_cache.shape[2]
        # Blocks that have left a sliding window may hold anything.
        keys, values = (
            cache[blocks, :, places].float().nan_to_num().repeat_interleave(heads // cache.shape[1], 1)
            for cache in (key_cache, value_cache)
        )
        scores = scale * torch.einsum("qhd,khd->hqk", query[start:stop].float(), keys)
        scores.masked_fill_((distance < 0) | (distance >= (window if window > 0 else length)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.float()[:, None, None])
        output[start:stop] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), values)


def slot_mapping(query_starts, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(query_starts.diff().long())
    positions = positions[: len(requests)]
    slots[: len(requests)] = block_table[requests, positions // block_size] * block_size + positions % block_size


def topk_softmax(weights, ids, _, logits, renormalize, bias=None, *__):
    assert bias is None
    best = logits.float().softmax(-1).topk(ids.shape[1])
    ids.copy_(best.indices)
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
