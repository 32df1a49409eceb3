"""Adapters for engines and trainers. Each is imported by name, and needs its own library."""
