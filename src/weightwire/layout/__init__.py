"""Boxes, manifests and plans. Everything here is pure: no I/O and no torch."""
