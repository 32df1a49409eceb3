import random

from weightwire.layout.layers import layer_order


def test_embeddings_come_first_then_layers_by_number_then_the_rest():
    layers = [f"model.layers.{n}.mlp.experts.{e}.w1" for n in (0, 2, 10) for e in (9, 11)]
    names = ["model.embed_tokens.weight", *layers, "lm_head.weight", "model.norm.weight"]
    assert sorted(random.Random(0).sample(names, len(names)), key=layer_order) == names
