"""Tensors as regions of host or device memory, and their digests.

torch is imported only by `tensors` and `device`, and only once the caller has passed a tensor.
"""
