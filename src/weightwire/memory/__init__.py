"""Tensors as regions of host or device memory, and their digests.

torch is imported only by `tensors`, `modules`, `streams` and the `device` modules, and only once
the caller has passed a tensor.
"""
