"""PyTorch stand-ins for vLLM's C++ CPU kernels. `worker` says which replaces which.

They cover decoder-only models with full attention, without speculative decoding. vLLM fixes the
order of the arguments, and the names of those that are keyword-only here.

The tokens of a batch lie end to end, and `starts` says where each request's begin. What vLLM
keeps between steps lies in tables with one row per request, and `rows` gives each request's row.
A cache has the shape (block, head, position in the block, head size).
"""

import math

import torch
from torch.nn import functional


def requests_in(rows, starts):
    """Yield each request's index in the batch, its row, and the start and end of its tokens."""
    bounds = starts.tolist()
    for index, row in enumerate(rows.tolist()):
        yield index, row, bounds[index], bounds[index + 1]


def do_nothing(*args, **kwargs):
    """Replace NUMA set-up, and the scheduling of attention over threads."""


def gather_block_tables(tables, out, rows, block_counts, _padded_size):
    """Copy each request's list of cache blocks into batch order."""
    for index, row in enumerate(rows.tolist()):
        count = int(block_counts[row])
        out[index, :count] = tables[row, :count]


def map_cache_slots(tables, slots, rows, starts, positions, block_size, enabled, no_slot):
    """Give each token its place in the cache."""
    slots.fill_(no_slot)
    if not enabled:
        return
    for _, row, start, end in requests_in(rows, starts):
        blocks = tables[row, positions[start:end] // block_size]
        slots[start:end] = blocks * block_size + positions[start:end] % block_size


def fill_prompt_tokens(inputs, next_tokens, rows, starts, history, prompt_lengths, computed):
    """Put the next part of each unfinished prompt into the batch."""
    for _, row, start, end in requests_in(rows, starts):
        first = int(computed[row])
        stop = first + end - start
        if first < prompt_lengths[row]:
            inputs[start:end] = history[row, first:stop]
        if stop < prompt_lengths[row]:
            next_tokens[..., row] = history[row, stop]


def fill_positions(rows, starts, computed, positions, lengths):
    """Write each token's position, and each request's length after this step."""
    lengths.zero_()
    for index, row, start, end in requests_in(rows, starts):
        first = int(computed[row])
        stop = first + end - start
        positions[start:end] = torch.arange(first, stop)
        lengths[index] = stop


def fill_sampled_tokens(
    inputs, rows, last_tokens, starts, lengths, prompt_lengths, _drafts, _bounds, count, _new
):
    """Feed back each decoding request's last token. Return the tokens that need logits."""
    need_logits = torch.empty(count, dtype=torch.int64)
    for index, row, _, end in requests_in(rows, starts):
        need_logits[index] = end - 1
        if lengths[index] > prompt_lengths[row]:
            inputs[end - 1] = int(last_tokens[row])
    return need_logits


def record_step(
    rows, computed, last_tokens, tally, sampled, sampled_counts, rejected, starts, history, totals
):
    """Append the sampled tokens to each request's history, and advance its counters."""
    for index, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled[index, : int(sampled_counts[index])].tolist():
            last_tokens[row] = token
            history[row, int(totals[row])] = token
            totals[row] += 1
            if tally is not None:
                tally[row, token] += 1
        scheduled = 0 if starts is None else starts[index + 1] - starts[index]
        computed[row] += scheduled - rejected[index]


def sample(logits, rows, temperatures, _seeds, _positions, apply_temperature, _drafting, _fp64):
    """Pick a token for each request: the likeliest at temperature 0. Seeds are ignored."""
    temperature = temperatures[rows].unsqueeze(1)
    is_random = temperature > 0
    scores = logits.float()
    if apply_temperature:
        scores = scores / torch.where(is_random, temperature, 1.0)
    gumbel_noise = -torch.empty_like(scores).exponential_().clamp_min(1e-20).log()
    return (scores + is_random * gumbel_noise).argmax(dim=-1)


def write_cache(keys, values, key_cache, value_cache, slots, _isa, **_unused):
    """Store the key and value of each token that has a slot."""
    tokens = (slots >= 0).nonzero().squeeze(1)
    block_size = key_cache.shape[2]
    blocks = slots[tokens] // block_size
    offsets = slots[tokens] % block_size
    key_cache[blocks, :, offsets] = keys[tokens]
    value_cache[blocks, :, offsets] = values[tokens]


def read_cache(cache, blocks, length):
    """Return the first `length` entries of a request's blocks, as (head, token, head size)."""
    used = blocks[: math.ceil(length / cache.shape[2])]
    return cache[used].transpose(0, 1).flatten(1, 2)[:, :length]


def attend(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **more
):
    """Compute causal attention over the cache. Refuse every other kind."""
    is_full = more["causal"] and more["sliding_window"] == -1
    is_plain = not more["softcap"] and more["alibi_slopes"] is None and more["s_aux"] is None
    if not (is_full and is_plain):
        raise NotImplementedError("the rig runs only plain, full, causal attention")
    for index in range(len(query_start_loc) - 1):
        start, end = query_start_loc[index : index + 2].tolist()
        length = int(seq_lens[index])
        cached = length - (end - start)
        attended = functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1),
            read_cache(key_cache, block_table[index], length),
            read_cache(value_cache, block_table[index], length),
            attn_mask=torch.ones(end - start, length, dtype=torch.bool).tril(cached),
            scale=scale,
            enable_gqa=True,
        )
        output[start:end] = attended.transpose(0, 1)


def pack_experts(weight, out, _isa):
    """Keep the experts' weights as they are. The real kernel changes their layout."""
    out.copy_(weight)


def run_experts(
    out, hidden, gate_up, down, gate_up_bias, down_bias, shares, choices, unweighted, act, _isa
):
    """Send each token through its chosen experts, and add up their weighted answers."""
    if act != "silu" or gate_up_bias is not None or down_bias is not None or unweighted:
        raise NotImplementedError("the rig runs only weighted SiLU experts without biases")
    total = torch.zeros_like(hidden)
    for expert in choices[choices >= 0].unique().tolist():
        tokens, picks = (choices == expert).nonzero(as_tuple=True)
        gate, up = functional.linear(hidden[tokens], gate_up[expert]).chunk(2, dim=-1)
        answer = functional.linear(functional.silu(gate) * up, down[expert])
        share = shares[tokens, picks].unsqueeze(1).to(answer.dtype)
        total.index_add_(0, tokens, answer * share)
    out.copy_(total)


def with_local_experts(apply):
    """Adds expert parallelism: an expert gets its number on this rank, or -1 if another has it."""

    def apply_locally(experts, *, topk_ids, expert_map, **more):
        local = topk_ids if expert_map is None else expert_map[topk_ids]
        return apply(experts, topk_ids=local, expert_map=None, **more)

    return apply_locally
