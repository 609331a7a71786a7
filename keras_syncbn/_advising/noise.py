"""Runs the pieces of some batches one by one, and compares their moments with the whole batch's."""

import contextlib

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat, _rows
from keras_syncbn._advising.advice import HARMFUL_NOISE, LayerNoise, Split
from keras_syncbn._compat import Layer, Model, Nest
from keras_syncbn._fit import driver
from keras_syncbn._layer import layer_search
from keras_syncbn._measuring import probes
from keras_syncbn._statistics.moments import Moments


class PieceRunner:
    """Runs pieces through the model, and keeps only their outputs and moments.

    With `by_step`, it runs the model's own `train_step` without any update, and keeps no outputs.

    Attributes:
        adds_losses: Whether any layer has called `add_loss`.
    """

    def __init__(self, model: Model, split: Split, by_step: bool) -> None:
        layers = layer_search.normalizations(model)
        self.probes = [probes.Probe(layer, pools=False) for layer in layers if layer.built]
        self.adds_losses = False
        self._model, self._split, self._by_step = model, split, by_step
        # For each batch and layer, these have the axes (replica, micro-batch, moment, channel).
        self._moments: list[list[np.ndarray]] = []
        self._traced = driver.traced(model, self._forward)

    def _forward(self, piece: Nest) -> Nest:
        outputs = None
        if self._by_step:
            with contextlib.ExitStack() as stack:
                stack.enter_context(_compat.experiments.without_updates())
                stack.enter_context(_compat.graphs.separate_traces())
                stack.enter_context(_compat.models.autograph_as_in_fit())
                _compat.models.as_keras_calls(self._model.train_step)(piece)
        else:
            outputs = probes.forward(self._model, piece)
        layers = layer_search.all_layers(self._model)
        self.adds_losses |= any(map(_compat.models.added_losses, layers))
        masks = tf.nest.map_structure(_compat.tensors.mask_of, outputs)
        return outputs, masks, [tf.stack(probe.take()[True]) for probe in self.probes]

    def run(self, batch: Nest, progress: _compat.keras.utils.Progbar) -> list[tuple[Nest, ...]]:
        """Returns each of the batch's pieces, with its outputs and their masks."""
        shape = self._split.replicas, self._split.micro_batches, 3
        moments = [
            np.zeros((*shape, p.layer.moving_mean.shape.num_elements())) for p in self.probes
        ]
        found = []
        for place, (start, end) in self._split.bounds().items():
            piece = batch if self._split.pieces == 1 else _rows.between(batch, start, end)
            outputs, masks, of_layers = self._traced(piece)
            for held, own in zip(moments, of_layers):
                held[place] = own
            found.append((piece, outputs, masks))
            progress.add(1)
        self._moments.append(moments)
        return found

    def judged(self) -> tuple[list[LayerNoise], dict[str, bool]]:
        """Returns the noise of the layers that train, worst first, and the option against it."""
        stacked = zip(self.probes, map(np.stack, zip(*self._moments)))
        by_layer = {probe.layer: found for probe, found in stacked if found[:, :, :, 0].any()}
        rows = [LayerNoise(layer.name, _noise(layer, found)) for layer, found in by_layer.items()]
        rows.sort(key=lambda row: -row.noise)
        return rows, _options(rows, by_layer)


def _noise(layer: Layer, pieces: np.ndarray) -> float:
    """Compares the pieces' normalized values with those that the whole batch's moments give."""
    if not np.isfinite(pieces).all():
        raise ValueError(
            f"The input of layer '{layer.name}' is not finite. "
            "Look for NaN or infinity in `data` and in the weights."
        )
    count, mean, squares = np.moveaxis(pieces, 3, 0)
    whole_count, whole_mean, whole_squares = np.moveaxis(_pooled(pieces, (1, 2)), 3, 0)
    variance = squares / np.maximum(count, 1)
    epsilon = max(layer.epsilon, 1e-30)
    own_scale = (variance + epsilon) ** -0.5
    whole_scale = (whole_squares / np.maximum(whole_count, 1) + epsilon) ** -0.5
    errors = variance * (own_scale - whole_scale) ** 2 + ((mean - whole_mean) * whole_scale) ** 2
    return float(np.sqrt(np.average(errors, weights=count)))


def _pooled(pieces: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Merges the pieces' moments along these axes, which are kept with a length of 1."""
    for axis in axes:
        parts = np.moveaxis(pieces, (3, axis), (0, 1))
        merged = np.stack(Moments(*tf.unstack(parts)).merged(), 2)
        pieces = np.expand_dims(merged, axis)
    return pieces


def _options(rows: list[LayerNoise], by_layer: dict[Layer, np.ndarray]) -> dict[str, bool]:
    if not rows or rows[0].noise <= HARMFUL_NOISE:
        return {}
    # Synchronizing joins the replicas' micro-batches, and is exact if that is enough.
    left = max(_noise(layer, _pooled(pieces, (1,))) for layer, pieces in by_layer.items())
    return {"accumulated" if left > HARMFUL_NOISE else "synchronized": True}
