"""Pickles of release 0.2.0 look for the recipes of their classes under these module names."""

import sys

from keras_syncbn._conversion import fused_activations, serialization

sys.modules[f"{__name__}.fused_activations"] = fused_activations
sys.modules[f"{__name__}.serialization"] = serialization
