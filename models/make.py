"""Makes the sample models in this folder: python models/make.py"""

import shutil
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

HERE = Path(__file__).resolve().parent
SIDE = 16
# The strokes of a seven-segment display, as (x0, y0, x1, y1), and the ones that each digit lights.
SEGMENTS = np.array(
    [(-1, -2, 1, -2), (1, -2, 1, 0), (1, 0, 1, 2), (-1, 2, 1, 2), (-1, 0, -1, 2), (-1, -2, -1, 0), (-1, 0, 1, 0)]
)
DIGITS = ["012345", "12", "01346", "01236", "1256", "02356", "023456", "012", "0123456", "012356"]

RATE = 8000
# The pitch of each whistled command, over its time from 0 to 1.
WHISTLES: dict[str, Callable[[Any], Any]] = {
    "up": lambda time: 1 + time,
    "down": lambda time: 2 - time,
    "stay": lambda time: 1.5 + 0 * time,
    "warble": lambda time: 1.5 + 0.3 * np.sin(20 * time),
}

rng = np.random.default_rng(0)


def draw_digit(digit: int) -> NDArray[np.float32]:
    """A wobbly, slanted, noisy digit."""
    strokes = SEGMENTS[[int(segment) for segment in DIGITS[digit]]].reshape(-1, 2, 2)
    strokes = strokes + rng.normal(0, 0.2, strokes.shape)
    ends = strokes @ (2.5 * np.eye(2) + rng.normal(0, 0.3, (2, 2))) + SIDE / 2 + rng.normal(0, 0.8, 2)
    dots = np.linspace(ends[:, 0], ends[:, 1], 12).reshape(-1, 2)
    pixels = np.stack(np.meshgrid(np.arange(SIDE), np.arange(SIDE)), -1) + 0.5
    distance = np.linalg.norm(pixels[:, :, None] - dots, axis=-1).min(-1)
    ink = np.exp(-(distance**2) / rng.uniform(0.4, 1.2)) + rng.normal(0, 0.2, distance.shape)
    return np.asarray(np.round(ink.clip(0, 1) * 15) / 15, np.float32)[..., None]


def draw_digits(count: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    labels = rng.integers(0, 10, count)
    return np.stack([draw_digit(label) for label in labels]), labels


def export(
    name: str, function: Callable[..., Any], shape: list[int | None], layers: object, port: str = "image"
) -> None:
    module = tf.Module()
    module.held = [weight.value for layer in tf.nest.flatten(layers) for weight in layer.weights]
    module.serve = tf.function(function, input_signature=[tf.TensorSpec(shape, name=port)], autograph=False)
    shutil.rmtree(HERE / name, ignore_errors=True)
    tf.saved_model.save(module, str(HERE / name), signatures=module.serve)
    (HERE / name / "fingerprint.pb").unlink()


def digits() -> None:
    """A classifier that is really trained, and held-out images to measure it on."""
    layers: list[Any] = [keras.Input((SIDE, SIDE, 1), name="image")]
    for layer, stride in ((keras.layers.Conv2D, 1), (keras.layers.SeparableConv2D, 2), (keras.layers.Conv2D, 2)):
        convolution = layer(24, 3, strides=stride, padding="same", use_bias=False)
        layers += [convolution, keras.layers.BatchNormalization(momentum=0.9), keras.layers.ReLU(6.0)]
    layers += [keras.layers.Flatten(), keras.layers.Dense(48, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential(layers)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    images, labels = draw_digits(1000)
    model.fit(*draw_digits(12000), batch_size=64, epochs=5, validation_data=(images, labels), verbose=2)
    export("digits", lambda image: {"probabilities": model(image, training=False)}, [None, SIDE, SIDE, 1], model)
    # A model that is not compiled leaves the optimizer's state out.
    keras.Model(model.inputs[0], {"probabilities": model.outputs[0]}, name="digits").save(HERE / "digits.keras")
    np.savez_compressed(HERE / "digits-test.npz", image=images, label=labels)
    np.savez_compressed(HERE / "digits-calibration.npz", image=draw_digits(100)[0])


def annotation(name: str, **attributes: str) -> str:
    return f'name: "{name}" ' + " ".join(f'attr {{ key: "{k}" value {{ {v} }} }}' for k, v in attributes.items())


def ssd() -> None:
    """A detector with seeded weights. Its post-processing has a real body, so it also converts without the op."""
    classes, most, scales = 3, 5, [10.0, 10.0, 5.0, 5.0]
    options = {f"{axis}_scale": f"f: {scale}" for axis, scale in zip("yxhw", scales, strict=True)}
    options |= {"max_detections": f"i: {most}", "max_classes_per_detection": "i: 1", "num_classes": f"i: {classes}"}
    options |= {"nms_score_threshold": "f: 0.3", "nms_iou_threshold": "f: 0.4", "use_regular_nms": "b: false"}

    @tf.function(experimental_implements=annotation("TFLite_Detection_PostProcess", **options))
    def post_process(encodings: Any, scores: Any, anchors: Any) -> Any:
        offsets = encodings[0] / scales
        centres, sizes = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2], tf.exp(offsets[:, 2:]) * anchors[:, 2:]
        boxes = tf.concat([centres - sizes / 2, centres + sizes / 2], 1)
        best, labels = tf.reduce_max(scores[0], 1), tf.cast(tf.argmax(scores[0], 1), tf.float32)
        chosen = tf.image.non_max_suppression(boxes, best, most, iou_threshold=0.4, score_threshold=0.3)
        count, rows = tf.shape(chosen)[0], tf.gather(tf.concat([boxes, labels[:, None], best[:, None]], 1), chosen)
        rows = tf.reshape(tf.pad(rows, [[0, most - count], [0, 0]]), [1, most, 6])
        return rows[..., :4], rows[..., 4], rows[..., 5], tf.cast([count], tf.float32)

    steps = [keras.layers.Conv2D(width, 3, strides=2, padding="same", activation="relu6") for width in (8, 16)]
    network = keras.Sequential([keras.Input((32, 32, 3)), *steps, keras.layers.Conv2D(4 + classes, 2, strides=2)])
    anchors = tf.constant([[(y + 0.5) / 4, (x + 0.5) / 4, 0.5, 0.5] for y in range(4) for x in range(4)])

    def detect(image: Any) -> dict[str, Any]:
        cells = 4 * tf.reshape(network(image), [1, 16, 4 + classes])
        results = post_process(cells[..., :4], tf.sigmoid(cells[..., 4:]), anchors)
        return dict(zip(["boxes", "classes", "scores", "count"], results, strict=True))

    export("ssd", detect, [1, 32, 32, 3], network)


def segnet() -> None:
    """An encoder and a decoder with seeded weights, which hand pooling indices to an annotated unpooling."""
    pair = "list { i: 2 i: 2 }"

    @tf.function(
        experimental_implements=annotation("addons:MaxUnpooling2D", pool_size=pair, strides=pair, padding='s: "SAME"')
    )
    def unpool(values: Any, indices: Any) -> Any:
        _, height, width, channels = values.shape
        flat = tf.scatter_nd(tf.reshape(indices, [-1, 1]), tf.reshape(values, [-1]), [4 * height * width * channels])
        return tf.reshape(flat, [1, 2 * height, 2 * width, channels])

    encode, middle, decode = (keras.layers.Conv2D(width, 3, padding="same", activation="tanh") for width in (8, 8, 3))

    def segment(image: Any) -> dict[str, Any]:
        pooled, indices = tf.nn.max_pool_with_argmax(encode(image), 2, 2, "SAME", output_dtype=tf.int64)
        return {"classes": tf.nn.softmax(decode(unpool(middle(pooled), tf.cast(indices, tf.int32))))}

    segment(tf.zeros([1, 16, 16, 3]))
    export("segnet", segment, [1, 16, 16, 3], [encode, middle, decode])


def whistle(command: str) -> NDArray[np.float32]:
    """Half a second of it, in noise."""
    time = np.linspace(0, 1, RATE // 2)
    phase = 2 * np.pi * np.cumsum(rng.uniform(500, 1200) * WHISTLES[command](time)) / RATE
    loudness = rng.uniform(0.1, 0.6) * np.sin(np.pi * time) ** 0.5
    return np.asarray(
        np.nan_to_num(loudness) * np.sin(phase) + rng.normal(0, rng.uniform(0.01, 0.1), time.size), np.float32
    )


def log_mel(sound: Any) -> Any:
    magnitudes = tf.abs(tf.signal.stft(sound, frame_length=128, frame_step=96))
    bands = tf.signal.linear_to_mel_weight_matrix(24, 65, RATE, 300, 3000)
    return tf.math.log(tf.matmul(magnitudes, bands) + 0.01)[..., None]


def keywords() -> None:
    """A keyword spotter that takes raw sound, trained on whistles, and a few of those as files."""
    layers: list[Any] = [keras.Input((41, 24, 1)), keras.layers.Conv2D(32, 3, padding="same", activation="relu")]
    layers += [keras.layers.SeparableConv2D(32, 3, strides=2, padding="same", activation="relu") for _ in range(3)]
    model = keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(len(WHISTLES), "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    labels = rng.integers(0, len(WHISTLES), 3000)
    sounds = np.stack([whistle(list(WHISTLES)[label]) for label in labels])
    model.fit(log_mel(sounds).numpy(), labels, epochs=6, validation_split=0.1, verbose=2)
    export("keywords", lambda sound: {"command": model(log_mel(sound))}, [1, RATE // 2], model, "sound")

    (HERE / "keywords-sounds").mkdir(exist_ok=True)
    for command in WHISTLES:
        for take in range(4):
            with wave.open(str(HERE / "keywords-sounds" / f"{command}-{take}.wav"), "wb") as file:
                file.setparams((1, 2, RATE, 0, "NONE", ""))
                file.writeframes((whistle(command).clip(-1, 1) * 32767).astype("<i2").tobytes())


if __name__ == "__main__":
    for make in (digits, ssd, segnet, keywords):
        keras.utils.set_random_seed(0)
        make()
