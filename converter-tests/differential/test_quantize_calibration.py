"""The forms that calibration data takes."""

import numpy as np
from harness import convert, refusal, save_data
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
        {"imgae": x},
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
