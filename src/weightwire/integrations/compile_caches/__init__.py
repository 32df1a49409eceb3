"""Compile caches, shared between replicas. Opt-in, because they are code."""

from weightwire.integrations.compile_caches.caches import CompileCaches

__all__ = ["CompileCaches"]
