"""The protocol of NVIDIA's ModelExpress 0.7.0, on our own store and data path.

`server` answers stock clients, `reading` pulls from stock peers, and `offering` serves them.
"""
