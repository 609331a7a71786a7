"""Draws a user's program at random: a model, its options, a split and a way of running it."""

import dataclasses

import numpy as np
import tensorflow as tf

from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.models import register

layers = keras.layers
WIDTH, LENGTH, MOMENTUM, RATE = 4, 3, 0.5, 0.1
TRAINED = np.full(WIDTH, 0.5), np.full(WIDTH, 2.0)
BLOCKS = ("plain", "branch", "shared", "nested", "regularized", "dropout", "cond", "traced")
# These were added later, and come from a second stream of random numbers.
EXTRAS = ("none", "added loss", "activity", "kept", "maximum")
SIDE_EVENTS = ("none", "prepare", "failed prepare", "failed revert", "copy", "stock file")
EVENTS = ("save", "weights", "compile", "restart", "freeze", "evaluate", "audit", "revert", "set")


@dataclasses.dataclass
class Program:
    blocks: list
    activation: str
    inputs: str  # "plain", "masked" or "dict"
    policy: str
    options: dict
    replicas: int
    sizes: list  # for each update, the rows of its micro-batches
    run: str  # "fit", "own step", "eager", "xla" or "loop"
    events: list  # for each gap between two updates, what happens in it
    extra: str  # what comes before the first block
    pretrained: bool  # whether the first layer starts from trained statistics
    size: int | None = None  # its `micro_batch_size`

    @property
    def steps(self):
        return len(self.sizes[0])


def draw(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    replicas, steps = pick(0, 0, 2), pick(1, 2, 3)
    run = pick(*["eager"] * 6, "fit", "fit", "own step", "loop", "loop", "xla")
    mode = pick({}, {"synchronized": True}, {"updates": "call"}, {"accumulated": steps > 1})
    options = {**mode, "fuse": pick(False, True), "unbiased": pick(False, True)}
    options["momentum_warmup"] = "updates" not in mode and pick(False, True)
    options["recompute"] = pick(False, True)
    policy = pick(*["float32"] * 5, "mixed_float16")
    blocks = [pick(*BLOCKS) for _ in range(pick(1, 2))]
    events = [[pick(*EVENTS) for _ in range(pick(1, 2))] for _ in range(pick(1, 1, 1, 2))]

    # The rest leaves out what the manual names as a limit, and what has no one right answer.
    communicates = replicas and any(mode.values())
    if (communicates and run == "xla") or (replicas and run == "eager" and not h.KERAS_3):
        run = "fit"
    if replicas and not h.KERAS_3:
        # Keras 2 cannot load its own metrics from a weight file under a strategy.
        events = [["set" if event == "weights" else event for event in each] for each in events]
    repeatable = (
        h.KERAS_3 and not replicas and run != "xla" and not any("save" in e for e in events)
    )
    left_out = ["dropout"] * (not repeatable or policy != "float32") + ["cond", "traced"] * bool(
        communicates
    )
    # A user's own `tf.function` keeps the trace that it has.
    left_out += ["traced"] * any({"freeze", "revert"} & set(each) for each in events)
    blocks = ["plain" if block in left_out else block for block in blocks]
    # XLA compiles for each number of rows, which takes long.
    rows = (9,) if run == "xla" else (6, 9, 12)
    sizes = [[pick(*rows) for _ in range(steps)]] * (len(events) + 1)
    inputs = pick("plain", "masked", "plain" if replicas else "dict")
    activation = pick("swish", "gelu", "relu" if policy == "float32" else "tanh")
    program = blocks, activation, inputs, policy, options, replicas, sizes, run

    random = np.random.default_rng([seed, 1])
    events = [[*each, pick(*SIDE_EVENTS)] for each in events]
    extra = pick(*EXTRAS)
    # An added loss counts by rows, and so has no one right answer beside a masked loss.
    extra = "none" if inputs == "masked" and extra != "maximum" else extra
    program = Program(*program, events, extra, pretrained=pick(False, True))
    size = pick(None, None, 4) if run != "loop" and inputs != "dict" else None
    # The twin of a layer with a memory runs on one device, where the pieces would be others.
    size = None if replicas and options.get("accumulated") else size
    return dataclasses.replace(program, size=size)


def groups_of(program, rows):
    """Returns for each piece of a batch the groups of rows that are normalized together."""
    shards = np.array_split(np.arange(rows), program.replicas or 1)
    size = program.size or rows
    pieces = [
        [s[i : i + size] for s in shards if len(s) > i] for i in range(0, len(shards[0]), size)
    ]
    return (
        [[np.concatenate(each)] for each in pieces]
        if program.options.get("synchronized")
        else pieces
    )


def micro_batches(program, update):
    """Every row has another mean, so that each replica and micro-batch has one too."""
    random, found = np.random.default_rng(update), []
    for place, rows in enumerate(program.sizes[update]):
        x = (
            random.normal(size=(rows, LENGTH, WIDTH))
            + np.linspace(0, 2, rows)[:, None, None]
            - place
        )
        y = np.sin(x[..., :2]).astype("float32")
        if program.inputs == "masked":
            x[::2, 1 + place % 2 :] = 0
        x = x.astype("float32")
        if program.inputs == "dict":
            x = {"edges": np.ones((1 + 40 * place, 2), "float32"), "x": x}
        found.append((x, y))
    return found


@register
class Branching(layers.Layer):
    def __init__(self, norm=layers.BatchNormalization, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking, self.norm = True, norm(momentum=MOMENTUM)

    def get_config(self):
        return {"name": self.name, "dtype": self.dtype_policy.name}

    def build(self, input_shape):
        self.norm.build(input_shape)

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x, training=None, mask=None):
        usual = tf.reduce_all(tf.abs(x) < 1e4)
        return tf.cond(usual, lambda: self.norm(x, training=training, mask=mask), lambda: x)


@register
class Traced(Branching):
    @tf.function
    def call(self, x, training=None, mask=None):
        return self.norm(x, training=training, mask=mask)


class Untraced(Branching):
    def call(self, x, training=None, mask=None):
        return self.norm(x, training=training, mask=mask)


@register
class AddEdges(layers.Layer):
    def call(self, inputs):
        return inputs[0] + tf.reduce_mean(inputs[1])


@register
class Gate(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, x):
        return x * tf.sigmoid(tf.reduce_max(x, (1, 2), keepdims=True))


@register
class MeanSquare(layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_mean(tf.cast(x, tf.float32) ** 2) / 4)
        return x


@register
class Keeping(Branching):
    """Keeps a tensor on `self` while its normalization runs."""

    def call(self, x, training=None, mask=None):
        self.skip = tf.sin(x)
        return self.norm(x, training=training, mask=mask) + self.skip


@register
class OwnStep(keras.Model):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data, self(data[0], training=True))
        variables = self.trainable_weights
        gradients = h.scaled_gradients(self.optimizer, tape, loss, variables)
        self.optimizer.apply_gradients(zip(gradients, variables))
        return {"own": tf.constant(1.0)}


def build(program, norm=layers.BatchNormalization, traced=Traced):
    """Returns the stock model, with the same weights each time."""
    seeds = iter(range(1, 100))

    def dense(width=WIDTH, **options):
        start = keras.initializers.GlorotUniform(next(seeds))
        return layers.Dense(width, kernel_initializer=start, **options)

    def activated(x):
        return layers.Activation(program.activation)(x)

    x = inputs = keras.Input((LENGTH, WIDTH), name="x")
    if program.inputs == "dict":
        inputs = {"edges": keras.Input((2,), name="edges"), "x": x}
        x = AddEdges()([x, inputs["edges"]])
    x = layers.Masking()(x) if program.inputs == "masked" else x
    if program.extra == "activity":
        x = dense(activity_regularizer=keras.regularizers.L2(0.02), dtype="float32")(x)
    elif program.extra != "none":
        made = {"added loss": MeanSquare, "maximum": Gate, "kept": lambda: Keeping(norm)}
        x = made[program.extra]()(activated(dense()(x)))
    for block in program.blocks:
        y = dense(kernel_regularizer="l2" if block == "regularized" else None)(x)
        if block in ("cond", "traced"):
            x = activated((traced if block == "traced" else Branching)(norm)(y))
        elif block == "nested":
            inner = keras.Input((LENGTH, WIDTH))
            x = keras.Model(inner, activated(norm(momentum=MOMENTUM)(inner)))(y)
        else:
            layer = norm(momentum=MOMENTUM)
            y = layer(dense()(activated(layer(y)))) if block == "shared" else layer(y)
            x = activated(layers.Add()([x, y]) if block == "branch" else y)
            x = layers.Dropout(0.3, seed=next(seeds))(x) if block == "dropout" else x
    cls = OwnStep if program.run == "own step" else keras.Model
    return cls(inputs=inputs, outputs=dense(2, dtype="float32")(x))
