"""Layers inside a model: which are quantized, and how they take a float layer's place."""
