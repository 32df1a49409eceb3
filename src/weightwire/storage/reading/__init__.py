"""From a place to shards.

An `origin` pins a place as a version. Its `listing` and `safetensors` headers give the `stored`
shards, whose slices are cut from `cells` where a request is costly.
"""
