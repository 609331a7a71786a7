"""Imports the Keras that `tf.keras` stands for."""

import os

if os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"):
    import tf_keras as keras
else:
    import keras

KERAS_3 = hasattr(keras, "ops")

if keras.backend.backend() != "tensorflow":
    raise ValueError(
        f"keras_syncbn needs the TensorFlow backend, but Keras uses '{keras.backend.backend()}'. "
        "Set the environment variable KERAS_BACKEND=tensorflow before importing Keras."
    )
