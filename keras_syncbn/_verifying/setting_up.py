"""Makes a stock model and a prepared one from the user's `build`, and gives them the same rows."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from keras_syncbn import _compat, _rows, _warnings
from keras_syncbn._compat import Config, Model, Nest, experiments
from keras_syncbn._conversion import conversion
from keras_syncbn._fit import holdings
from keras_syncbn._kernels import dispatch
from keras_syncbn._measuring import probes
from keras_syncbn._verifying import builds
from keras_syncbn._verifying.experiment import Experiment, check_alike
from keras_syncbn._verifying.runs import Run


@contextlib.contextmanager
def apart_from_the_process() -> Iterator[list[str]]:
    """Surrounds trials on models from a `build`. Yields a list that their warnings fill."""
    with builds.leaving_no_trace(), dispatch.keeping_room(), _warnings.collected() as warned:
        yield warned


def two_models(
    caller: str, build: builds.Build, strategy: tf.distribute.Strategy
) -> tuple[Model, Model]:
    """Returns one stock model without a strategy, and one under this."""
    stock = builds.made_by(caller, build, tf.distribute.get_strategy())
    ours = builds.made_by(caller, build, strategy)
    builds.check_apart(stock, ours)
    return stock, ours


@contextlib.contextmanager
def experiment(
    stock: Model, ours: Model, rows: Nest, size: int, count: int, is_fixed: bool, options: Config
) -> Iterator[Experiment]:
    """Prepares our model, which takes the rows in `count` batches of `size`, and stock's in one."""
    runs = (
        Run(stock, _as_dataset(rows, 1, size * count, is_fixed)),
        Run(ours, _as_dataset(rows, count, size, is_fixed)),
    )
    check_alike(*runs)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_compat.process_state.without_tensor_float_32())
        stack.callback(probes.snapshot(_shared(*runs)))
        stack.callback(stock.reset_metrics)  # The user may have made one outside `build`.
        conversion.prepare(ours, **options)
        yield Experiment(*runs)


def stop_accumulating(stock: Model) -> int:
    """Returns the number of batches in the update, which the stock model will take as one."""
    inner = holdings.inner_optimizers_in(stock)
    used = {id(each): each for each in inner}.values()
    steps = set(map(experiments.stop_accumulating, used))
    # A trainer's own `compile` may leave it with a default optimizer that it never uses.
    if len(steps - {1}) > 1:
        raise ValueError(
            f"The model's optimizers accumulate different numbers of batches, {sorted(steps)}, so "
            "no one batch stands for their update. Give them the same "
            "`gradient_accumulation_steps`."
        )
    return max(steps, default=1)


def _as_dataset(rows: Nest, count: int, size: int, is_fixed: bool) -> tf.data.Dataset:
    """Returns `count` batches of `size` rows. With `is_fixed`, a step knows that while tracing."""

    def batch(number: tf.Tensor) -> Nest:
        if count == 1 and len(sizes) > 1:
            return rows
        cut = _rows.between(rows, number * size, (number + 1) * size)
        for part in tf.nest.flatten(cut) if is_fixed else ():
            if isinstance(part, tf.Tensor) and part.shape.rank:
                part.set_shape([size, *part.shape[1:]])
        return cut

    sizes, options = _rows.known_counts(rows), tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    options.autotune.enabled = False
    numbers = tf.data.Dataset.range(count, output_type=tf.int32)
    return numbers.map(tf.autograph.experimental.do_not_convert(batch)).with_options(options)


def _shared(first: Run, second: Run) -> list[tf.Variable]:
    """Returns the variables that the user has made outside `build`, such as an adapted layer's."""
    return [one for one, other in zip(first.variables, second.variables) if one is other]
