"""Images and recordings as samples. A model that gives its input back shows what tf2lite has fed it."""

import json
import struct
import wave

import numpy as np
import pytest
import tensorflow as tf
from harness import convert, integers, normal, refusal, save, scratch_path, tf2lite
from quantizing import DIGITS


def folder_with(**files):
    folder = scratch_path()
    for name, content in files.items():
        path = folder / name.replace("__", "/").replace("_", ".")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return folder


def png(pixels):
    return tf.io.encode_png(np.uint8(pixels)).numpy()


def turned_jpeg(pixels):
    """As a phone stores a photo that was taken upright: lying on its side, with the orientation 6."""
    data = tf.io.encode_jpeg(np.rot90(np.uint8(pixels)), quality=100, chroma_downsampling=False).numpy()
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, 6, 0)
    return data[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + data[2:]


def wav(samples, rate):
    path = scratch_path(".wav")
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(np.int16(np.round(samples * 32768)).tobytes())
    return path.read_bytes()


def largest_error(folder, expected, *flags):
    """Between what the model gets from the folder's one sample, and `expected`."""
    expected = np.float32(expected)
    echo, constant = (
        convert(save(f, expected)).path for f in (lambda x: x + 0.0, lambda x: tf.maximum(x, 1e9) * 0 + expected)
    )
    done = tf2lite("diff", echo, constant, "--data", folder, "--json", *flags)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)["outputs"][0]["max_error"]


PIXELS = integers(0, 256, 6, 8, 3)
RAMP = np.broadcast_to(np.linspace(0, 255, 64)[:, None, None], (64, 48, 3))


def test_pixels_are_scaled_as_stated():
    folder, mean, std = folder_with(a_png=png(PIXELS)), np.array([120, 110, 100]), np.array([60, 50, 40])
    assert largest_error(folder, [PIXELS / 255], "--normalize", "0/255") < 1e-6
    assert largest_error(folder, [(PIXELS - mean) / std], "--normalize", "120,110,100/60,50,40") < 1e-6
    assert largest_error(folder, [PIXELS.transpose(2, 0, 1)], "--normalize", "0/1") == 0


def test_grey_and_transparent_images_get_the_inputs_channels():
    grey = PIXELS[..., :1]
    with_alpha = np.concatenate([PIXELS, np.full_like(grey, 200)], -1)
    assert largest_error(folder_with(a_png=png(grey)), [np.repeat(grey, 3, -1)], "--normalize", "0/1") == 0
    assert largest_error(folder_with(a_png=png(with_alpha)), [PIXELS], "--normalize", "0/1") == 0
    assert largest_error(folder_with(a_png=png(np.repeat(grey, 3, -1))), [grey], "--normalize", "0/1") <= 1


def test_a_photo_is_turned_upright_and_resized():
    expected = tf.image.resize(RAMP, [16, 16], antialias=True)
    assert largest_error(folder_with(a_JPG=turned_jpeg(RAMP)), [expected], "--normalize", "0/1") < 3


def test_a_folder_as_people_have_it_calibrates():
    images = np.load(DIGITS.with_name("digits-calibration.npz"))["image"]
    files = {f"class{at % 3}__{at}_png": png(np.round(255 * image.clip(0, 1))) for at, image in enumerate(images[:30])}
    files["misnamed_jpg"] = files.pop("class0__0_png")
    folder = folder_with(**files, notes_txt=b"notes", Thumbs_db=b"", _DS_Store=b"", _hidden_png=b"no image")
    flags = [DIGITS, "--quantize", "int8", "--calibration", folder]
    assert "--normalize MEAN/STD" in refusal(*flags)

    stated = convert(*flags, "--normalize", "0/255")
    assert stated.report["calibration_samples"] == 30 and stated.report["snr_db"]["probabilities"] > 25
    described = convert(*flags, "--metadata", '{"mean": 0, "std": 255}')
    assert described.report["snr_db"] == stated.report["snr_db"]

    (folder / "torn.png").write_bytes(png(PIXELS)[:60])
    assert "torn.png" in refusal(*flags, "--normalize", "0/255")


def tone(count, rate):
    return np.sin(2 * np.pi * 440 * np.arange(count) / rate)[:, None] / 2


def test_a_recording_is_mixed_down_and_padded():
    stereo = np.concatenate([tone(300, 16000), tone(300, 16000) / 2], 1)
    expected = np.pad(0.75 * tone(300, 16000)[:, 0], (0, 100))
    assert largest_error(folder_with(a_wav=wav(stereo, 16000)), [expected]) < 1e-4


def test_recordings_are_resampled_and_cut():
    """The model tells a tone of 440 Hz from any other, and from one that has folded down from 15 kHz."""
    time = np.arange(800) / 16000

    def model(x):
        waves = [f(2 * np.pi * hertz * time) for hertz in (440, 1000) for f in (np.sin, np.cos)]
        parts = tf.reshape(x @ np.float32(waves).T / 400, [2, 2])
        return {"y": tf.sqrt(tf.reduce_sum(parts * parts, 1)) * np.float32([1, 10])}

    high = np.sin(2 * np.pi * 15000 * np.arange(8000) / 44100)[:, None] / 4
    folder = folder_with(a_wav=wav(tone(8000, 44100) + high, 44100), b_wav=wav(tone(900, 8000), 8000))
    flags = [save(model, normal(1, 800)), "--quantize", "int8", "--calibration", folder, "--output-type", "int8"]
    assert "sample_rate in --metadata" in refusal(*flags)

    converted = convert(*flags, "--min-snr", "-inf", "--metadata", '{"content": "audio", "sample_rate": 16000}')
    assert converted.report["calibration_samples"] == 3 + 2
    scale = converted.report["signatures"][0]["outputs"][0]["quantization"]["scale"]
    assert 255 * scale == pytest.approx(0.5, abs=0.01)


def test_media_do_not_fit_every_model():
    folder, flags = folder_with(a_png=png(PIXELS)), ["--quantize", "int8", "--normalize", "0/1", "--calibration"]
    assert "no shape for one image" in refusal(save(tf.tanh, normal(1, 10)), *flags, folder)
    assert "one input" in refusal(save(tf.add, normal(1, 4, 4, 3), normal(1, 4, 4, 3)), *flags, folder)


def test_a_recording_of_doubles_behind_a_chunk_of_odd_length():
    samples = tone(400, 16000)
    chunks = b"fmt " + struct.pack("<IHHIIHH", 16, 3, 1, 16000, 128000, 8, 64)
    chunks += b"note" + struct.pack("<I", 3) + b"abc\0"
    chunks += b"data" + struct.pack("<I", 8 * len(samples)) + np.float64(samples).tobytes()
    content = b"RIFF" + struct.pack("<I", 4 + len(chunks)) + b"WAVE" + chunks
    assert largest_error(folder_with(a_wav=content), [samples.ravel()]) < 1e-6


def test_constants_for_pixels_up_to_one_are_refused_with_the_right_ones():
    flags = ["--quantize", "int8", "--calibration", folder_with(a_png=png(PIXELS))]
    assert "--normalize 127.50/51.00" in refusal(DIGITS, *flags, "--normalize", "0.5/0.2")


def test_metadata_states_the_normalization_of_the_pictures():
    flags = ["--quantize", "int8", "--calibration", folder_with(a_png=png(PIXELS)), "--min-snr", -100]
    by_flag = convert(DIGITS, *flags, "--normalize", "0/255", "--metadata", "{}")
    by_keys = convert(DIGITS, *flags, "--metadata", '{"mean": 0, "std": 255}')
    assert by_flag.path.read_bytes() == by_keys.path.read_bytes()
