"""Calls the user's `build`, and checks what it returns."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from keras_syncbn import _compat, _replicas
from keras_syncbn._compat import Model, experiments, keras
from keras_syncbn._conversion import serialization
from keras_syncbn._fit import holdings
from keras_syncbn._fit.upkeep import is_optimizer, our_layers
from keras_syncbn._layer import layer_search

Build = Callable[[], Model]
_SEED = 20_240_229


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Within this, random numbers and layers' names start alike each time, and move nobody's on."""
    with _compat.process_state.own_random_numbers(_SEED), experiments.own_seeds_and_names(_SEED):
        yield


def check_function(caller: str, build: Build) -> None:
    if isinstance(build, keras.layers.Layer) or not callable(build):
        raise TypeError(
            f"`{caller}` takes a function that makes and compiles a new stock model, such as "
            f"`build` in `prepare(build())`. Received: {build!r}"
        )


def made_by(caller: str, build: Build, strategy: tf.distribute.Strategy) -> Model:
    """Returns a new, compiled stock model under this strategy."""
    with leaving_no_trace(), _compat.scope_of(strategy):
        model = build()
    if not isinstance(model, keras.Model):
        raise TypeError(f"`build` must return a `{keras.__name__}.Model`. It returned: {model!r}")
    if our_layers(model) or any(map(serialization.is_wrapped, layer_search.all_layers(model))):
        raise ValueError(
            f"`build` must return a stock model, but '{model.name}' is prepared, or holds a layer "
            f"or a model that is. Take `prepare` out of `build`: `{caller}` calls it for you."
        )
    if not experiments.is_compiled(model):
        raise ValueError(
            f"`build` must return a compiled model, but '{model.name}' is not compiled. Call "
            "`compile` in `build`, as you do for training."
        )
    layer_search.check_built(caller, model)
    if _replicas.is_default(strategy) and model.distribute_strategy is not strategy:
        raise ValueError(
            f"`build` has made its model under a strategy, but `{caller}` also needs one without. "
            "Take `strategy.scope()` out of `build`."
        )
    return model


def check_apart(first: Model, second: Model) -> None:
    """Raises if two models share anything that training or `prepare` would change."""
    if first is second:
        raise ValueError(
            "`build` has returned the same model twice. It must make a new one in each call."
        )
    theirs = {id(part) for _, part in holdings.parts_of(second)}
    trained = set(map(id, first.trainable_weights))
    for name, part in holdings.parts_of(first):
        changes = is_optimizer(part) or isinstance(part, _compat.layers.Normalization)
        if id(part) in theirs and (id(part) in trained or changes):
            raise ValueError(
                f"The models that `build` returns share '{name}', which would be changed. Make it "
                "inside `build`. For a trained part, load it there, or use `clone_model` and "
                "`set_weights`."
            )
