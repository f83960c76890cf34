"""The forms that calibration data takes."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from harness import BINARY, convert, freeze, normal, refusal, save, save_data
from harness import scratch_path as scratch
from quantizing import (
    CALIBRATION,
    DIGITS,
    flags_for,
)


def saved(suffix, write):
    path = scratch(suffix)
    write(path)
    return path


def folder_of(arrays, write):
    folder = scratch()
    folder.mkdir()
    for number, array in enumerate(arrays):
        write(folder / f"{number:03}", array)
    return folder


def test_every_form_of_calibration_data_gives_the_same_file():
    x = np.load(CALIBRATION)["image"][:6]
    forms = [
        save_data(image=x, label=np.arange(6)),
        save_data(arr_0=x),
        save_data(arr_0=x, arr_1=np.arange(6)),
        saved(".npz", lambda path: np.savez(path, *x)),
        save_data(image=x, files=np.array([None] * 6)),
        save_data(**{"serving_default/image": x, "other/image": 9 * x}),
        save_data(image=x.astype(np.float64)),
        save_data(image=np.asfortranarray(x)),
        save_data(image=x.astype(">f4")),
        save_data(image=x[:, None]),
        saved(".npz", lambda path: np.savez_compressed(path, image=x)),
        saved(".npy", lambda path: np.save(path, x)),
        folder_of(x, np.save),
        folder_of(x[:, None], np.save),
        folder_of([x[:2], x[2:]], lambda path, array: np.savez(path, image=array)),
    ]
    assert len({convert(DIGITS, *flags_for("int8", form)).path.read_bytes() for form in forms}) == 1


def test_bad_calibration_data_is_an_error_that_names_the_input():
    x = np.load(CALIBRATION)["image"][:2]
    for arrays in (
        {},
        {"imgae": x, "other": x},
        {"image": x[:0]},
        {"image": x[:, 1:]},
        {"image": x * np.nan},
        {"image": x + np.inf},
        {"image": x.astype(np.float64) * 1e300},
        {"image": x.astype("S")},
    ):
        assert "input 'image'" in refusal(DIGITS, *flags_for("int8", save_data(**arrays)))
    cut_short = saved(".npz", lambda path: path.write_bytes(CALIBRATION.read_bytes()[:999]))
    for path in (scratch(".npz"), folder_of([], np.save), cut_short, save_data(image=np.array([x, None], object))):
        assert str(path) in refusal(DIGITS, *flags_for("int8", path))


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_changed_byte_is_noticed(write):
    path = saved(".npz", lambda path: write(path, image=np.load(CALIBRATION)["image"][:3]))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert "damaged" in refusal(DIGITS, *flags_for("int8", path))


def command_for(data):
    source = freeze(lambda x: tf.tanh(x[:, :8]), normal(1, 1 << 14))
    return [*map(str, [BINARY, "convert", *source, "-o", scratch(".tflite"), *flags_for("int8", data)])]


def peak_kilobytes(command):
    """A child's peak starts from its parent's, so a small process stands between."""
    report = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    done = subprocess.run([sys.executable, "-S", "-c", report, *command, "-q"], capture_output=True, check=True)
    assert not done.stderr
    return int(done.stdout)


@pytest.mark.parametrize(("suffix", "write"), [(".npy", np.save), (".npz", np.savez), (".npz", np.savez_compressed)])
def test_memory_does_not_grow_with_the_samples(suffix, write):
    def peak(count):
        return peak_kilobytes(command_for(saved(suffix, lambda path: write(path, np.ones((count, 1 << 14))))))

    assert peak(576) < peak(320) + 12_000  # the extra samples take 32 MB


def test_memory_does_not_grow_with_the_files_either():
    def peak(count):
        folder = folder_of(np.ones((count, 1 << 14), np.int8), np.save)
        return peak_kilobytes(command_for(folder))

    assert peak(1000) < peak(100) + 12_000


def test_blank_samples_are_named_and_do_not_verify():
    flags = flags_for("int8", save_data(image=np.zeros((4, 16, 16, 1))))
    assert "'image' is zero in every calibration sample" in refusal(DIGITS, *flags)
    assert "fails --verify" in refusal(DIGITS, *flags, "--input-range", "0,1", "--min-snr", "-inf", "--verify")


def test_a_terminal_shows_a_bar():
    ours, theirs = pty.openpty()
    data, shown = saved(".npz", lambda path: np.savez_compressed(path, np.ones((20_000, 1 << 14), np.int8))), b""
    with subprocess.Popen(command_for(data), stderr=theirs, stdout=subprocess.DEVNULL) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while b"samples" not in shown:
                shown += os.read(ours, 4096)
        process.kill()
    os.close(ours)
    assert re.search(rb"\[#* *\] \d+/20000 samples", shown), shown


def test_a_nameless_array_for_two_inputs_gets_the_way_to_save_both():
    source = save(lambda x, y: x + y, normal(1, 4), normal(1, 4))
    lone = saved(".npy", lambda path: np.save(path, normal(8, 4)))
    assert "numpy.savez(FILE, x0=..., x1=...)" in refusal(source, *flags_for("int8", lone))
