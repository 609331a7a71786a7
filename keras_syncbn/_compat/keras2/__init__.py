"""Keras 2, as `tf-keras` or in TensorFlow 2.15."""
