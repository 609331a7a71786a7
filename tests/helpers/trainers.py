"""Training programs of many kinds, as users write them. Each returns its `build` and its data."""

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._compat import KERAS_3, keras

layers, Norm, ROWS = keras.layers, keras.layers.BatchNormalization, 24


def values(*shape, seed=0):
    """Each row has another mean, and so has each replica and piece."""
    drift = np.linspace(-1, 1, ROWS).reshape(-1, *[1] * len(shape))
    return np.float32(np.random.default_rng(seed).normal(size=(ROWS, *shape)) + 3 * drift + 2)


def labels(classes, *shape):
    return np.random.default_rng(1).integers(classes, size=(ROWS, *shape))


def mlp(inputs, outputs):
    stack = [layers.Dense(6), Norm(), layers.ReLU(), layers.Dense(outputs, dtype="float32")]
    return keras.Sequential([keras.Input((inputs,)), *stack])


def convolved(x, filters=4, stride=1):
    return layers.ReLU()(Norm()(layers.Conv2D(filters, 3, stride, "same")(x)))


def compiled(model, loss=None, optimizer="adam", **options):
    model.compile(optimizer=optimizer, loss=loss, **options)
    return model


def descend(optimizer, tape, loss, variables):
    with tape:
        scale = (
            optimizer.scale_loss if KERAS_3 else getattr(optimizer, "get_scaled_loss", tf.identity)
        )
        loss = scale(loss)
    gradients = getattr(optimizer, "get_unscaled_gradients", list)(tape.gradient(loss, variables))
    optimizer.apply_gradients(zip(gradients, variables))


def contrastive(first, second):
    first, second = (tf.math.l2_normalize(each, 1) for each in (first, second))
    logits = tf.matmul(first, second, transpose_b=True) / 0.2
    return tf.reduce_logsumexp(logits, 1) - tf.linalg.diag_part(logits)


def dice(y_true, y_pred):
    return 1 - 2 * tf.reduce_sum(y_true * y_pred) / tf.reduce_sum(y_true + y_pred)


def detector():
    """It has two heads, and divides the loss of its boxes by the number of objects."""

    def box_loss(y_true, y_pred):
        is_object = y_true[..., 4:]
        errors = tf.abs(y_true[..., :4] - y_pred) * is_object
        return tf.reduce_sum(errors) / tf.maximum(tf.reduce_sum(is_object), 1)

    def build():
        x = convolved(convolved(image := keras.Input((8, 8, 3))), stride=2)
        heads = {
            "boxes": layers.Conv2D(4, 1, name="boxes", dtype="float32")(x),
            "classes": layers.Conv2D(3, 1, name="classes", dtype="float32")(x),
        }
        focal = keras.losses.BinaryFocalCrossentropy(from_logits=True)
        return compiled(keras.Model(image, heads), {"boxes": box_loss, "classes": focal})

    boxes = np.concatenate([values(4, 4, 4), np.float32(labels(4, 4, 4, 1) == 0)], -1)
    return build, (values(8, 8, 3), {"boxes": boxes, "classes": np.float32(labels(2, 4, 4, 3))})


def unet():
    def build():
        skip = convolved(image := keras.Input((8, 8, 3)))
        up = layers.Conv2DTranspose(4, 2, 2)(convolved(layers.MaxPooling2D()(skip)))
        x = layers.SpatialDropout2D(0.3)(convolved(layers.Concatenate()([skip, up])))
        mask = layers.Conv2D(1, 1, activation="sigmoid", dtype="float32")(x)
        return compiled(keras.Model(image, mask), dice)

    return build, (values(8, 8, 3), np.float32(labels(2, 8, 8, 1)))


def vae(own_noise=False):
    class Sampling(layers.Layer):
        def call(self, inputs):
            moments, noise = inputs
            mean, log_variance = tf.split(moments, 2, -1)
            divergence = tf.square(mean) + tf.exp(log_variance) - 1 - log_variance
            self.add_loss(0.1 * tf.reduce_mean(divergence))
            noise = tf.random.normal(tf.shape(mean)) if own_noise else noise
            return mean + tf.exp(log_variance / 2) * noise

    def build():
        x, noise = keras.Input((5,)), keras.Input((2,))
        code = Sampling(dtype="float32")([mlp(5, 4)(x), noise])
        return compiled(keras.Model([x, noise], mlp(2, 5)(code)), "mse")

    return build, ([values(5), values(2, seed=1) / 4], values(5))


def speech():
    """It labels the frames of padded utterances, whose batches each have their own length."""

    def build():
        stack = [layers.Masking(), layers.Dense(6), Norm()]
        stack += [layers.Bidirectional(layers.GRU(4, return_sequences=True, dropout=0.3))]
        stack += [layers.Dense(4, "softmax", dtype="float32")]
        model = keras.Sequential([keras.Input((None, 3)), *stack])
        return compiled(model, "sparse_categorical_crossentropy")

    def utterances():
        for row, (frames, phones) in enumerate(zip(values(7, 3), labels(4, 7))):
            yield frames[: 2 + row % 6], phones[: 2 + row % 6]

    spec = tf.TensorSpec((None, 3)), tf.TensorSpec((None,), tf.int32)
    return build, tf.data.Dataset.from_generator(utterances, output_signature=spec).padded_batch(4)


def text():
    """It has sparse gradients, attention with dropout, and sample weights."""

    def build():
        x = layers.Embedding(20, 4)(words := keras.Input((5,), dtype="int32"))
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2, dropout=0.3)(x, x))
        x = Norm()(layers.GlobalAveragePooling1D()(x))
        model = keras.Model(words, layers.Dense(1, "sigmoid", dtype="float32")(x))
        return compiled(model, "binary_crossentropy", metrics=["accuracy"])

    return build, (labels(20, 5), np.float32(labels(2, 1)), abs(values()))


def survival():
    def cox(y_true, risk):
        at_risk = tf.cast(y_true[:, :1] <= tf.transpose(y_true[:, :1]), risk.dtype)
        likelihood = risk - tf.math.log(tf.matmul(at_risk, tf.exp(risk)))
        return -tf.reduce_sum(likelihood * y_true[:, 1:]) / tf.reduce_sum(y_true[:, 1:])

    targets = np.stack([values(seed=2), np.float32(np.arange(ROWS) % 3 > 0)], 1)
    return lambda: compiled(mlp(5, 1), cox), (values(5), targets)


def distillation():
    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = mlp(5, 3), mlp(5, 3)
            self.teacher.trainable = False
            self.hard = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            self.soft = keras.losses.KLDivergence()

        def call(self, x, training=None):
            return self.student(x, training=training)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            wanted = tf.nn.softmax(self.teacher(x, training=False) / 3)
            return 0.3 * self.hard(y, y_pred) + 9 * self.soft(wanted, tf.nn.softmax(y_pred / 3))

    return lambda: compiled(Distiller()), (values(5), labels(3))


def gan():
    """It has two optimizers, and calls its discriminator three times in a step."""

    class GAN(keras.Model):
        def __init__(self):
            super().__init__()
            self.generator, self.critic = mlp(2, 5), mlp(5, 1)
            self.entropy = keras.losses.BinaryCrossentropy(from_logits=True)

        def compile(self, for_generator, for_critic, **options):
            super().compile(**options)
            self.for_generator, self.for_critic = for_generator, for_critic

        def judged(self, x, is_real):
            logits = self.critic(x, training=True)
            return self.entropy(tf.zeros_like(logits) + is_real, logits)

        def train_step(self, data):
            noise, real = data
            fake = self.generator(noise, training=True)
            with tf.GradientTape() as tape:
                loss = self.judged(real, 1.0) + self.judged(fake, 0.0)
            descend(self.for_critic, tape, loss, self.critic.trainable_weights)
            with tf.GradientTape() as tape:
                fooled = self.judged(self.generator(noise, training=True), 1.0)
            descend(self.for_generator, tape, fooled, self.generator.trainable_weights)
            return {"critic": loss, "generator": fooled}

    def build():
        (model := GAN()).compile(keras.optimizers.Adam(), keras.optimizers.Adam(2e-3))
        return model

    return build, (values(2, seed=1), values(5))


def byol():
    """Its teacher follows all the student's weights, with the statistics."""

    class BYOL(keras.Model):
        def __init__(self):
            super().__init__()
            self.student, self.predictor, self.teacher = mlp(5, 4), mlp(4, 4), mlp(5, 4)
            self.teacher.set_weights(self.student.get_weights())
            self.distance = keras.losses.CosineSimilarity()

        def train_step(self, views):
            wanted = [self.teacher(view, training=True) for view in views]
            with tf.GradientTape() as tape:
                codes = (self.student(view, training=True) for view in views[::-1])
                guesses = [self.predictor(code, training=True) for code in codes]
                loss = sum(map(self.distance, wanted, guesses))
            trained = self.student.trainable_weights + self.predictor.trainable_weights
            descend(self.optimizer, tape, loss, trained)
            for slow, fast in zip(*map(ksb.stock_weights, (self.teacher, self.student))):
                slow.assign(0.99 * slow + 0.01 * fast)
            return {"distance": loss}

    return lambda: compiled(BYOL()), (values(5), values(5, seed=1))


def simclr(gathered=True):
    """Its projection head has no weights until the first step."""

    class SimCLR(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = mlp(5, 4), layers.Dense(3, dtype="float32")
            self.contrastive = ksb.WholeBatchLoss(contrastive) if gathered else contrastive

        def train_step(self, views):
            with tf.GradientTape() as tape:
                codes = [self.head(self.encoder(view, training=True)) for view in views]
                loss = tf.reduce_mean(self.contrastive(*codes))
            descend(self.optimizer, tape, loss, self.trainable_weights)
            return {"contrastive": loss}

    return lambda: compiled(SimCLR()), (values(5), values(5, seed=1))


def sharpness_aware():
    class SAM(keras.Model):
        def train_step(self, data):
            weights = [each for each in self.trainable_weights if not ksb.is_statistic(each)]
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*data, self(data[0], training=True))
            uphill = list(map(ksb.all_reduce, tape.gradient(loss, weights)))
            steps = [0.05 * each / tf.linalg.global_norm(uphill) for each in uphill]
            for weight, step in zip(weights, steps):
                weight.assign(weight + step)
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*data, self(data[0], training=True))
            variables = self.trainable_weights
            gradients = tape.gradient(loss, variables)
            for weight, step in zip(weights, steps):
                weight.assign(weight - step)
            self.optimizer.apply_gradients(zip(gradients, variables))
            return {"at_worst": loss}

    def build():
        return compiled(SAM(x := keras.Input((5,)), mlp(5, 2)(x)), "mse", "sgd")

    return build, (values(5), values(2, seed=1))


ALL = (
    detector,
    unet,
    vae,
    speech,
    text,
    survival,
    distillation,
    gan,
    byol,
    simclr,
    sharpness_aware,
)
