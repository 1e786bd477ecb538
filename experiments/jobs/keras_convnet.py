"""Trains a small convolutional classifier with `model.fit`, on made-up images of digits' size."""

import os

import numpy as np


def main() -> None:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers

    generator = np.random.default_rng(0)
    labels = generator.integers(10, size=8192)
    images = generator.random((10, 28, 28, 1), np.float32)[labels] + generator.random((8192, 28, 28, 1), np.float32)
    keras.utils.set_random_seed(0)
    stages = [own for width in (32, 64) for own in (layers.Conv2D(width, 3, activation="relu"), layers.MaxPool2D())]
    head = [layers.Flatten(), layers.Dropout(0.5), layers.Dense(10, activation="softmax")]
    model = keras.Sequential([keras.Input((28, 28, 1)), *stages, *head])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(images, labels, batch_size=128, epochs=int(os.environ.get("LONGER", 1)), verbose=0)
    print(model.evaluate(images[:1024], labels[:1024], verbose=0))


if __name__ == "__main__":
    main()
