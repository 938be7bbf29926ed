"""Pictures as arrays, and a folder of them, sorted by client and class, as a `Dataset`."""

import math
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedcmi_flwr.data.arrays import from_arrays
from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.data.questions import Question, ask, setting
from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.helpers.machine import check_memory
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.study.data_keys import TABLE_SUFFIXES, DataKeys, format_of

PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
SYSTEM_FILES = (".*", "thumbs.db", "desktop.ini", "__macosx")
DOCUMENTS = ("readme*", "license*", "licence*")
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
DEEPEST = 4  # split/client/class/picture.png
LAYOUT = "Sort the pictures as client/class/picture.png, or as class/picture.png."


def pixels(image: Image.Image, name: str) -> NDArray[Any]:
    """Return a picture as uint8 [height, width] or [height, width, 3], on white if transparent.

    A 16-bit picture becomes float32 [1, height, width], divided by 65,535.
    """
    if image.mode.startswith("I;16"):
        return np.asarray(image, np.float32)[None] / 65535
    if image.mode in ("I", "F"):
        values = np.asarray(image)
        if not (values == np.clip(values, 0, 255).round()).all():
            raise InputError(
                f"{name} is an image of mode {image.mode}, with values that 8-bit pixels cannot "
                "hold. Give the images as an array of floats, scaled as your model needs them."
            )
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert(mode))


def stack(records: list[NDArray[Any]], name: str) -> NDArray[Any]:
    """Join records of one shape into an array. Among colour pictures, grey ones become colour."""
    coloured = {array.shape[:2] for array in records if array.shape[2:] == (3,)}
    records = [
        np.broadcast_to(array[..., None], (*array.shape, 3))
        if array.shape in coloured and array.dtype == np.uint8
        else array
        for array in records
    ]
    for index, array in enumerate(records):
        if array.shape != records[0].shape:
            raise InputError(
                f"{name} has shape {array.shape} in record {index}, but {records[0].shape} in "
                "record 0. Resize, convert or pad the records to one shape."
            )
    return np.stack(records)


def holds_images(folder: Path, data: DataKeys) -> bool:
    """Tell whether a folder has more pictures than tables and array files."""
    formats = [format_of(file) for file in _files(folder, data.skip_files)]
    pictures = sum(suffix in PICTURES for suffix in formats)
    return pictures > sum(suffix in (".npz", *TABLE_SUFFIXES) for suffix in formats)


def read_images(folder: Path, data: DataKeys) -> Dataset:
    """Read client/class/picture.png or class/picture.png. Without labels, client/picture.png."""
    idle = [key for key in data.unused_by(Path("arrays.npz")) if key != "data.image_size"]
    idle += [f"data.{name}" for name in ("label", "client") if getattr(data, name)]
    if idle:
        raise InputError(
            f"{idle[0]} has no effect on the pictures in {folder}, whose subfolders name the "
            "classes and clients. Remove it."
        )
    files = _files(folder, data.skip_files)
    pictures = [file for file in files if format_of(file) in PICTURES]
    others = [file for file in files if format_of(file) not in PICTURES]
    documents = [file for file in others if _matches(file.name, DOCUMENTS)]
    levels, remarks = _levels(folder, pictures, data)
    questions = _ask_about_files(folder, [file for file in others if file not in documents])
    remedy = "Use fewer pictures, or a smaller data.image_size."
    check_memory(math.prod(data.image_size or ()), "A picture of data.image_size", remedy)
    records = [_read(folder / pictures[0], data)]
    check_memory(len(pictures) * records[0].nbytes, f"data.source: {folder}", remedy)
    for file in pictures[1:]:
        records.append(_read(folder / file, data))
        if _size(records[-1]) != _size(records[0]):
            questions.append(_ask_about_size(pictures[0], file, records))
            break
    ask(questions, data)
    x = stack(records, f"data.source: {folder}")
    if x.dtype == np.uint8:
        x = x[:, None] if x.ndim == 3 else np.ascontiguousarray(x.transpose(0, 3, 1, 2))
        data = data.model_copy(update={"inputs": data.inputs or "pixels"})
    dataset = from_arrays({"x": x, **levels}, data, str(folder))
    if documents:
        names = ", ".join(file.as_posix() for file in documents[:3])
        remarks.append(Remark("documents-left-out", f"Documents such as {names} are not read."))
    return replace(dataset, warnings=(*dataset.warnings, *remarks))


def _matches(name: str, patterns: tuple[str, ...] | list[str]) -> bool:
    return any(fnmatchcase(name.casefold(), pattern.casefold()) for pattern in patterns)


def _entries(root: Path, inside: Path, skipped: list[str]) -> list[Path]:
    """List a subfolder by paths from the root, without system files and skipped ones."""
    with blaming(f"data.source: cannot read {root / inside}"):
        names = sorted(entry.name for entry in (root / inside).iterdir())
    return [
        inside / name
        for name in names
        if not _matches(name, [*SYSTEM_FILES, *skipped])
        and not _matches((inside / name).as_posix(), skipped)
    ]


def _files(root: Path, skipped: list[str], inside: Path = Path()) -> list[Path]:
    """List the files under `root`. A folder that lies too deep, as in a loop, counts as a file."""
    files = []
    for entry in _entries(root, inside, skipped):
        if len(entry.parts) <= DEEPEST and (root / entry).is_dir():
            files += _files(root, skipped, entry)
        else:
            files.append(entry)
    return files


def _levels(
    folder: Path, pictures: list[Path], data: DataKeys
) -> tuple[dict[str, NDArray[np.str_]], list[Remark]]:
    """Return each picture's client and class, as far as its folders give them."""
    by_depth = {len(file.parts): file for file in pictures}
    if len(by_depth) > 1:
        first, second, *_ = by_depth.values()
        raise InputError(
            f"data.source: in {folder}, {first} and {second} lie at different depths. {LAYOUT} "
            "data.skip_files leaves files out."
        )
    filled = {file.parts[0] for file in pictures}
    for entry in _entries(folder, Path(), data.skip_files):
        if entry.name not in filled and (folder / entry).is_dir():
            raise InputError(
                f"data.source: {folder / entry} holds no picture. Remove it, or list it in "
                "data.skip_files."
            )
    levels = [np.array(names) for names in zip(*(f.parts[:-1] for f in pictures), strict=True)]
    remarks = []
    is_split = [{name.casefold() for name in np.unique(names)} <= SPLITS for names in levels]
    if data.has_labels and is_split[-1:] == [True]:
        raise InputError(f"data.source: {pictures[0]} in {folder} names no class. {LAYOUT}")
    if any(is_split):
        remarks.append(splits_joined(np.unique(levels.pop(is_split.index(True))).tolist()))
    if len(levels) > 2 or (data.has_labels and not levels):
        raise InputError(f"data.source: cannot tell the class of {folder / pictures[0]}. {LAYOUT}")
    roles = ["y"] if data.has_labels and len(levels) == 1 else ["client", "y"]
    return dict(zip(roles, levels, strict=False)), remarks


def splits_joined(names: list[str]) -> Remark:
    """Say that splits such as train and test count as one set of records."""
    return Remark(
        "splits-joined",
        f"The records of {', '.join(names)} count as one set, since a study makes its own splits.",
    )


def _ask_about_files(folder: Path, strays: list[Path]) -> list[Question]:
    if not strays:
        return []
    patterns = sorted({f"*{file.suffix}" if file.suffix else file.name for file in strays})
    doubt = (
        f"{folder} has {len(strays):,} files that cannot be read as pictures, such as {strays[0]}. "
        "If they are records, save them as PNG."
    )
    return [Question(doubt, (setting("skip_files", patterns),))]


def _ask_about_size(first: Path, last: Path, records: list[NDArray[Any]]) -> Question:
    sizes = _size(records[0]), _size(records[-1])
    doubt = (
        f"The pictures differ in height and width: {first} has {sizes[0]}, and {last} has "
        f"{sizes[1]}. Choose one size for all."
    )
    return Question(doubt, (setting("image_size", np.min(sizes, axis=0).tolist()),))


def _size(picture: NDArray[Any]) -> tuple[int, ...]:
    return picture.shape[:2] if picture.dtype == np.uint8 else picture.shape[1:]


def _read(file: Path, data: DataKeys) -> NDArray[Any]:
    """Decode a picture, turned as its camera noted, and stretched to data.image_size."""
    with blaming(f"data.source: cannot read {file}"), Image.open(file) as image:
        # A camera's MPO is a JPEG whose further frames are previews.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise InputError(f"data.source: {file} has several frames. Save each as a picture.")
        array = pixels(ImageOps.exif_transpose(image), str(file))
    if not data.image_size:
        return array
    height, width = data.image_size
    is_deep = array.dtype != np.uint8
    picture = Image.fromarray(array[0] if is_deep else array)
    resized = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR))
    return resized[None] if is_deep else resized
