"""Any program gives the weights and statistics of a plain one. `--draws` chooses the programs."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._layer import weights
from keras_syncbn._layer.layer_search import normalizations
from tests.helpers import harness as h
from tests.helpers import programs, reference
from tests.helpers.harness import keras

# These draws always run. 275 reads the loss scale in the gradient of a branch.
FOUND_A_FAULT = (275,)


class Recording(keras.layers.BatchNormalization):
    """The stock layer, which notes its unmasked values. NumPy works out its statistics."""

    def call(self, inputs, training=None, mask=None):
        if not self.trainable:
            self.set_weights([*self.get_weights()[:2], *vars(self)["true"]["statistics"]])
        elif training and tf.executing_eagerly():
            given = None if mask is None else np.asarray(mask)
            vars(self)["true"]["values"].append(reference.rows(inputs, mask=given))
        return super().call(inputs, training=training, mask=mask)


class StockRun:
    """Trains stock layers eagerly, on each group of rows that is normalized together."""

    def __init__(self, program):
        self.program = program
        self.model = programs.build(program, Recording, programs.Untraced)
        for place, layer in enumerate(normalizations(self.model)):
            start, updates = (np.zeros(programs.WIDTH), np.ones(programs.WIDTH)), 0
            if program.pretrained and not place:
                start, updates = programs.TRAINED, None
            # `updates` counts those of a warm-up, and is None where there is none.
            vars(layer)["true"] = {"statistics": start, "values": [], "updates": updates}

    def update(self, micro_batches):
        options, trained = self.program.options, self.model.trainable_weights
        with tf.GradientTape() as tape:
            errors, added = [], []
            for x, y in micro_batches:
                groups = [
                    rows for each in programs.groups_of(self.program, len(y)) for rows in each
                ]
                for rows in groups:
                    own = x if len(groups) == 1 else x[rows]
                    predicted = self.model(tf.nest.map_structure(tf.constant, own), training=True)
                    counted = (
                        own.any(-1)
                        if self.program.inputs == "masked"
                        else np.ones((len(rows), 3), bool)
                    )
                    added += [sum(self.model.losses, tf.zeros(()))] * len(rows)
                    errors.append(tf.reduce_mean((predicted - y[rows]) ** 2, -1)[counted])
                if options.get("updates"):
                    self._move_statistics(len(groups))
            loss = tf.reduce_mean(tf.concat(errors, 0)) + tf.reduce_mean(added)
        for weight, gradient in zip(trained, tape.gradient(loss, trained)):
            weight.assign_sub(programs.RATE * gradient)
        self._move_statistics(None)

    def _move_statistics(self, groups):
        """Moves them once for each call that all `groups` made, or else once for all calls."""
        options = self.program.options
        for true in (vars(layer)["true"] for layer in normalizations(self.model)):
            momentum, updates = programs.MOMENTUM, true["updates"]
            if options["momentum_warmup"] and updates is not None:
                momentum, true["updates"] = min(momentum, updates / (updates + 9)), updates + 1
            values, true["values"] = true["values"], []
            calls = len(values) // groups if groups else min(len(values), 1)
            for call in range(calls):
                true["statistics"] = reference.moving(
                    values[call::calls], momentum, *true["statistics"], unbiased=options["unbiased"]
                )

    def happen(self, event):
        if event == "freeze":
            normalizations(self.model)[0].trainable = False
        if event in ("freeze", "restart", "revert"):
            for layer in normalizations(self.model):
                vars(layer)["true"]["updates"] = None

    def results(self):
        for layer in normalizations(self.model):
            layer.set_weights([*layer.get_weights()[:2], *vars(layer)["true"]["statistics"]])
        return by_layer(self.model)


class OurRun:
    """Does what the program says."""

    def __init__(self, program, directory):
        self.program, self.directory = program, directory
        with h.scope(program.replicas):
            self.model = programs.build(program)
        if program.pretrained:
            first = normalizations(self.model)[0]
            first.set_weights([*first.get_weights()[:2], *programs.TRAINED])
        self.prepare()

    def prepare(self):
        ksb.prepare(self.model, micro_batch_size=self.program.size, **self.program.options)
        self.compile()

    def compile(self, optimizer=None):
        program = self.program
        with h.scope(program.replicas):
            if optimizer is None:
                optimizer = h.SGD(programs.RATE, gradient_accumulation_steps=program.steps)
                if program.policy == "mixed_float16":
                    optimizer = keras.mixed_precision.LossScaleOptimizer(
                        optimizer, initial_scale=64.0
                    )
            ways = {"run_eagerly": program.run == "eager", "jit_compile": program.run == "xla"}
            self.model.compile(optimizer, "mse", **ways)
        self.loop = h.runner(program.replicas, self._own_loop)

    def _own_loop(self, given):
        x, y, counted, total, share = given
        with tf.GradientTape() as tape:
            errors = tf.reduce_mean((self.model(x, training=True) - y) ** 2, -1) * counted
            added = sum(self.model.losses, tf.zeros(())) * share
            loss = tf.reduce_sum(errors) / total + added
        optimizer, variables = self.model.optimizer, self.model.trainable_weights
        gradients = h.scaled_gradients(optimizer, tape, loss, variables)
        optimizer.apply_gradients(zip(gradients, variables), weight=total)

    def update(self, micro_batches):
        self.latest = micro_batches[0]
        if self.program.run != "loop":
            spec = tf.nest.map_structure(lambda a: tf.TensorSpec((None, *a.shape[1:])), self.latest)
            data = tf.data.Dataset.from_generator(lambda: micro_batches, output_signature=spec)
            options = tf.data.Options()
            options.autotune.enabled = False
            data = data.with_options(options)
            self.model.fit(data, steps_per_epoch=len(micro_batches), verbose=0, shuffle=False)
            return
        for x, y in micro_batches:
            counted = np.float32(x.any(-1) if self.program.inputs == "masked" else y[..., 0] < 2)
            shards = np.array_split(np.arange(len(y)), self.program.replicas or 1)
            own = [(x if len(shards) == 1 else x[r], y[r], counted[r]) for r in shards]
            self.loop([(*each, counted.sum(), np.float32(len(each[1]) / len(y))) for each in own])

    def happen(self, event):
        model, (x, y) = self.model, self.latest
        if isinstance(x, dict):
            x = {**x, "edges": np.ones((len(y), 2), "float32")}
        if event == "save":
            model.save(self.directory / "model.keras")
            with h.scope(self.program.replicas):
                self.model = keras.models.load_model(self.directory / "model.keras")
            self.loop = h.runner(self.program.replicas, self._own_loop)
        elif event == "weights":
            model.save_weights(path := str(self.directory / "model.weights.h5"))
            model.load_weights(path)
        elif event == "compile":
            self.compile(model.optimizer)
        elif event in ("restart", "freeze"):
            normalizations(model)[0].trainable &= event == "restart"
            self.compile()
        elif event == "evaluate":
            model.evaluate(x, y, verbose=0)
        elif event == "audit":
            assert len(ksb.audit(model, x, verbose=0)) == len(normalizations(model))
        elif event == "revert":
            ksb.revert(model)
            asked = self.program.options.get("synchronized", False)
            assert all(layer.synchronized == asked for layer in normalizations(model))
            self.prepare()
        elif event == "set":
            model.set_weights([weight.numpy() for weight in ksb.stock_weights(model)])
        elif event == "prepare":
            ksb.prepare(model, momentum=programs.MOMENTUM)
        elif event.startswith("failed"):
            change = ksb.revert if event == "failed revert" else _add_renorm
            failing = mock.patch.object(weights, "take_over", side_effect=KeyboardInterrupt)
            with failing, pytest.raises(KeyboardInterrupt):
                change(model)
        elif event == "copy":
            h.assert_close(by_layer(ksb.revert(model, copy=True)), by_layer(model), 0)
        elif event == "stock file":
            model.save_weights(path := str(self.directory / "for_stock.weights.h5"))
            (stock := programs.build(self.program)).load_weights(path)
            h.assert_close(by_layer(stock), by_layer(model), 0)

    def results(self):
        return by_layer(self.model)


class PlainestTwin(OurRun):
    """`accumulated=True` is not exact. So this has it too, eagerly, on one device, and unbroken."""

    def __init__(self, program):
        options = program.options | {"fuse": False, "recompute": False}
        super().__init__(
            dataclasses.replace(program, options=options, replicas=0, run="eager"), None
        )

    def happen(self, event):
        if event == "freeze":
            super().happen(event)
        elif event in ("restart", "revert"):
            self.compile()
        elif event == "set":
            for layer in normalizations(self.model):
                layer.held_memory.clear()


def _add_renorm(model):
    ksb.prepare(model, accumulated=False, renorm=True)


def by_layer(model):
    """Keras 2 lists a model's weights in another order once a layer is frozen."""
    dense = [layer.get_weights() for layer in model.layers if isinstance(layer, keras.layers.Dense)]
    return [
        w for each in dense + [n.get_weights()[:4] for n in normalizations(model)] for w in each
    ]


def pytest_generate_tests(metafunc):
    if metafunc.function is test_verify_gives_the_right_verdict:
        seeds = range(*map(int, metafunc.config.option.verified_draws.split(":")))
    else:
        seeds = sorted({*range(*map(int, metafunc.config.option.draws.split(":"))), *FOUND_A_FAULT})
    metafunc.parametrize("draw", seeds, ids=lambda seed: f"{seed}-{programs.draw(seed).run}")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has its own `train_step`")
@pytest.mark.filterwarnings("ignore:.*`recompute=True`, but saves no memory")
def test_it_trains_as_a_plain_one(draw, tmp_path):
    program = programs.draw(draw)
    remembers = program.options.get("accumulated")
    if remembers and program.run == "loop":
        # A loop's backward pass must guess the weight, which is right only if rows weigh alike.
        program = dataclasses.replace(program, inputs=program.inputs.replace("masked", "plain"))
    print(program)
    keras.mixed_precision.set_global_policy(program.policy)
    ours = OurRun(program, tmp_path)
    if not remembers:
        keras.mixed_precision.set_global_policy("float32")
    plain = PlainestTwin(program) if remembers else StockRun(program)
    keras.mixed_precision.set_global_policy(program.policy)
    for run in (ours, plain):
        for update, events in enumerate([*program.events, []]):
            run.update(programs.micro_batches(program, update))
            for event in events:
                run.happen(event)
    h.assert_close(ours.results(), plain.results(), 1e-5 if program.policy == "float32" else 5e-3)


@pytest.mark.slow
def test_verify_gives_the_right_verdict(draw):
    """A program is exact if its layers see the whole update, and else its normalization differs."""
    program = programs.draw(draw)
    if program.inputs == "dict":  # Its tensors have other numbers of rows, so it cannot be cut.
        program = dataclasses.replace(program, inputs="plain")
    options, steps = program.options | {"micro_batch_size": program.size}, program.steps
    print(program)
    keras.mixed_precision.set_global_policy(program.policy)

    def build():
        ways = {"run_eagerly": program.run == "eager", "jit_compile": program.run == "xla"}
        model = programs.build(program)
        model.compile(h.SGD(programs.RATE, gradient_accumulation_steps=steps), "mse", **ways)
        return model

    x, y = map(np.concatenate, zip(*programs.micro_batches(program, 0)))
    strategy, rows = h.strategy(program.replicas), min(program.sizes[0])
    found = ksb.verify(build, (x, y), batch_size=rows, strategy=strategy, verbose=0, **options)
    is_exact = (
        steps == 1 and not program.size and (options.get("synchronized") or not program.replicas)
    )
    assert (found.equal, found.cause) == ((True, None) if is_exact else (False, "normalization"))
