"""Tensors in and tensors out: the passes, their sums, and how they are launched. No Keras."""
