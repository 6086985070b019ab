"""Quantized layers, and how they take the place of a model's float ones."""
