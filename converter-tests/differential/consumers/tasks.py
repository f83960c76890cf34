"""MediaPipe Tasks, and its own classes for the metadata schema."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from . import consumer

Array = NDArray[Any]
# The index, the label, the display name and the score.
Category = tuple[int | None, str | None, str | None, float]
# Left, top, width and height, in pixels.
Box = tuple[int, int, int, int]


def _open(task: str, path: Path, **options: Any) -> Any:
    import mediapipe as mp

    family = mp.tasks.audio if task.startswith("Audio") else mp.tasks.vision
    base = mp.tasks.BaseOptions(model_asset_path=str(path))
    return getattr(family, task).create_from_options(getattr(family, f"{task}Options")(base_options=base, **options))


def _image(pixels: Array) -> Any:
    import mediapipe as mp

    return mp.Image(mp.ImageFormat.SRGB, pixels)


def _category(category: Any) -> Category:
    return category.index, category.category_name, category.display_name, category.score


@consumer
def classify(paths: list[Path], pixels: Array, **options: Any) -> list[dict[str, list[Category]] | str]:
    """For each model, the categories of each head, best first, or else why MediaPipe refuses it."""

    def heads(path: Path) -> dict[str, list[Category]] | str:
        try:
            with _open("ImageClassifier", path, **options) as task:
                found = task.classify(_image(pixels)).classifications
        except (RuntimeError, ValueError, OSError) as error:
            return str(error)
        return {head.head_name: [_category(category) for category in head.categories] for head in found}

    return [heads(path) for path in paths]


@consumer
def detect(paths: list[Path], pixels: Array) -> list[list[tuple[Box, Category]]]:
    def detections(path: Path) -> list[tuple[Box, Category]]:
        with _open("ObjectDetector", path) as task:
            found = [(each.bounding_box, each.categories[0]) for each in task.detect(_image(pixels)).detections]
        return [((box.origin_x, box.origin_y, box.width, box.height), _category(best)) for box, best in found]

    return [detections(path) for path in paths]


@consumer
def segment(path: Path, pixels: Array) -> dict[str, Array]:
    """The confidence mask of each label."""
    with _open("ImageSegmenter", path) as task:
        masks = task.segment(_image(pixels)).confidence_masks
        return {label: mask.numpy_view().squeeze().copy() for label, mask in zip(task.labels, masks, strict=True)}


@consumer
def classify_sound(path: Path, samples: Array, rate: int) -> list[Category]:
    import mediapipe as mp

    with _open("AudioClassifier", path) as task:
        [result] = task.classify(mp.tasks.components.containers.AudioData.create_from_array(samples, rate))
        return [_category(category) for category in result.classifications[0].categories]


@consumer
def pack_metadata(description: dict[str, Any]) -> bytes:
    """Builds a buffer from the JSON that `inspect` prints, in which `table` says which class each object is."""
    import flatbuffers
    from mediapipe.tasks.metadata import metadata_schema_py_generated as schema

    names = [
        "AssociatedFileType",
        "ColorSpaceType",
        "ScoreTransformationType",
        "ProcessUnitOptions",
        "ContentProperties",
    ]
    numbers = {name: number for enum in names for name, number in vars(getattr(schema, enum)).items()}

    def build(value: Any) -> Any:
        if isinstance(value, list):
            return [build(item) for item in value]
        if not isinstance(value, dict):
            return numbers.get(value, value)
        table = getattr(schema, value["table"] + "T")()
        for key in value.keys() - {"table"}:
            first, *rest = key.split("_")
            assert hasattr(table, attribute := first + "".join(word.title() for word in rest)), key
            setattr(table, attribute, build(value[key]))
        return table

    builder = flatbuffers.Builder()
    builder.Finish(build(description).Pack(builder), b"M001")
    return bytes(builder.Output())
