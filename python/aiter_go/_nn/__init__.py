"""Layers with 4-bit weights."""
