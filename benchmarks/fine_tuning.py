"""Fine-tunes a pretrained ResNet-18 on two replicas, beside stock Keras on one device.

The backbone is frozen at first. Then the model is saved, loaded and thawed. A second stock run, on
inputs that differ in their last bit, shows how nearly any two runs can agree.
"""

import tempfile

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_syncbn as ksb
from benchmarks.classifiers import pretrained_resnet18

ROWS, UPDATES = 32, 3


def digits():
    images, labels = load_digits(return_X_y=True)
    images = tf.image.resize(images.reshape(-1, 8, 8, 1) / 16, (28, 28)).numpy()
    return images[: ROWS * UPDATES], labels[: ROWS * UPDATES]


def run(strategy, prepare, images, labels):
    """Returns the weights and the statistics at the start, and after each phase."""

    def train(model, thawed):
        with strategy.scope():
            for layer in model.layers[:-1]:
                layer.trainable = thawed
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(keras.optimizers.SGD(1e-3, momentum=0.9), loss, jit_compile=False)
        model.fit(images, labels, ROWS, shuffle=False, verbose=0)
        return state(model)

    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = prepare(pretrained_resnet18(keras.layers.BatchNormalization))
    states = [state(model), train(model, thawed=False)]
    with tempfile.TemporaryDirectory() as directory, strategy.scope():
        model.save(f"{directory}/frozen.keras")
        model = keras.models.load_model(f"{directory}/frozen.keras")
    return [*states, train(model, thawed=True)]


def state(model):
    parts = {"weights": [], "statistics": []}
    for weight in ksb.stock_weights(model):
        parts["statistics" if "moving" in weight.name else "weights"].append(weight.numpy().ravel())
    return {name: np.concatenate(values).astype(float) for name, values in parts.items()}


def main():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    one, two = tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    images, labels = digits()
    stock = run(one, lambda model: model, images, labels)
    others = {
        "stock again": run(one, lambda model: model, np.nextafter(images, np.float32(2)), labels),
        "ours": run(
            two, lambda m: ksb.prepare(m, synchronized=True, unbiased=False), images, labels
        ),
    }
    print("The distance from the stock run, over the distance that this run has moved:")
    for phase, title in ((1, "frozen"), (2, "thawed")):
        for part, expected in stock[phase].items():
            moved = np.linalg.norm(expected - stock[0][part]) or 1
            cells = (
                f"{name} {np.linalg.norm(states[phase][part] - expected) / moved:.1e}"
                for name, states in others.items()
            )
            print(f"{title} {part:11}", *cells, sep="   ")


if __name__ == "__main__":
    main()
