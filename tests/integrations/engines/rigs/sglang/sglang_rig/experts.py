"""SGLang's PyTorch experts fail on the -1 that stands for an expert of another rank."""

import functools


def allow_expert_parallelism():
    from sglang.srt.layers.moe import fused_moe_native

    original = fused_moe_native.moe_forward_native

    @functools.wraps(original)
    def forward(layer, x, chosen, config):
        shares, choices = chosen.topk_weights, chosen.topk_ids
        if (choices >= 0).all():
            return original(layer, x, chosen, config)
        # One choice at a time, because it counts each expert only once for a token.
        shares, choices = shares * (choices >= 0), choices.clamp_min(0)
        singles = (
            chosen._replace(topk_weights=share, topk_ids=choice)
            for share, choice in zip(shares.split(1, 1), choices.split(1, 1), strict=True)
        )
        return sum(original(layer, x, single, config) for single in singles)

    fused_moe_native.moe_forward_native = forward
