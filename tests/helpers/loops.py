"""Training loops as people write them for the stock layer. None of them knows this package.

Each takes a function that builds a model and one that builds an optimizer. It returns a step on
one batch, and the models whose weights are its result.
"""

import tensorflow as tf


def error(model, x):
    return tf.reduce_mean(tf.square(model(x, training=True) - tf.sin(x)))


def gradients_of(model, loss):
    with tf.GradientTape() as tape:
        value = loss()
    return tape.gradient(value, model.trainable_variables)


def apply(optimizer, model, gradients):
    optimizer.apply_gradients(zip(gradients, model.trainable_variables))


def sharpness_aware(new_model, new_optimizer):
    model, optimizer = new_model(), new_optimizer()

    def step(x):
        first = gradients_of(model, lambda: error(model, x))
        moves = [0.05 * g / tf.linalg.global_norm(first) for g in first]
        for variable, move in zip(model.trainable_variables, moves):
            variable.assign_add(move)
        second = gradients_of(model, lambda: error(model, x))
        for variable, move in zip(model.trainable_variables, moves):
            variable.assign_sub(move)
        apply(optimizer, model, second)

    return step, [model]


def adaptive_clip(gradient, weight):
    def norm(value):
        return tf.sqrt(tf.reduce_sum(tf.square(value), 0, keepdims=True))

    most = 0.01 * tf.maximum(norm(weight), 1e-3)
    clipped = gradient * most / tf.maximum(norm(gradient), 1e-6)
    return tf.where(norm(gradient) < most, gradient, clipped)


def adaptive_clipping(new_model, new_optimizer):
    model, optimizer = new_model(), new_optimizer()

    def step(x):
        gradients = gradients_of(model, lambda: error(model, x))
        apply(optimizer, model, map(adaptive_clip, gradients, model.trainable_variables))

    return step, [model]


def two_views_and_a_teacher(new_model, new_optimizer):
    student, teacher, optimizer = new_model(), new_model(), new_optimizer()

    def step(x):
        views = x, 2 * x[::-1]
        targets = [teacher(view, training=True) for view in reversed(views)]

        def loss():
            outputs = [student(view, training=True) for view in views]
            return tf.reduce_mean(tf.square(tf.stack(outputs) - tf.stack(targets)))

        apply(optimizer, student, gradients_of(student, loss))
        for slow, fast in zip(teacher.trainable_variables, student.trainable_variables):
            slow.assign(0.9 * slow + 0.1 * fast)

    return step, [student, teacher]


def gan(new_model, new_optimizer):
    generator, critic, optimizers = new_model(), new_model(), (new_optimizer(), new_optimizer())

    def score(x, sign):
        return tf.reduce_mean(tf.nn.softplus(sign * critic(x, training=True)))

    def step(x):
        fake = generator(tf.cos(x), training=True)
        apply(optimizers[0], critic, gradients_of(critic, lambda: score(x, -1) + score(fake, 1)))
        fooling = gradients_of(generator, lambda: score(generator(tf.cos(x), training=True), -1))
        apply(optimizers[1], generator, fooling)

    return step, [generator, critic]


def gradient_penalty(new_model, new_optimizer):
    model, optimizer = new_model(), new_optimizer()

    def loss(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = error(model, x)
        return value + 10 * tf.reduce_sum(tf.square(tape.gradient(value, x)))

    return lambda x: apply(optimizer, model, gradients_of(model, lambda: loss(x))), [model]


def accumulation_by_hand(new_model, new_optimizer):
    model, optimizer = new_model(), new_optimizer()

    def step(x):
        parts = [gradients_of(model, lambda x=x: error(model, x)) for x in tf.split(x, 2)]
        apply(optimizer, model, [(first + second) / 2 for first, second in zip(*parts)])

    return step, [model]


def inner_loop_by_hand(new_model, new_optimizer):
    model = new_model()

    def step(x):
        gradients = gradients_of(model, lambda: error(model, x))
        for variable, gradient in zip(model.trainable_variables, gradients):
            variable.assign_sub(0.05 * gradient)

    return step, [model]


def adaptation_at_test_time(new_model, new_optimizer):
    model, optimizer = new_model(), new_optimizer()
    adapted = [model.layers[0].gamma, model.layers[0].beta]

    def step(x):
        with tf.GradientTape() as tape:
            logs = tf.nn.log_softmax(model(x, training=True))
            entropy = -tf.reduce_mean(tf.exp(logs) * logs)
        optimizer.apply_gradients(zip(tape.gradient(entropy, adapted), adapted))

    return step, [model]


def weight_clipping(new_model, new_optimizer):
    model, optimizer = new_model(), new_optimizer()

    def step(x):
        apply(optimizer, model, gradients_of(model, lambda: error(model, x)))
        for variable in model.trainable_variables:
            variable.assign(tf.clip_by_value(variable, -0.1, 0.1))

    return step, [model]
