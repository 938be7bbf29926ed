from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from reading import codes
from studies import losses

import fedcmi_flwr
from fedcmi_flwr.data.questions import AmbiguousDataError
from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

SORTED = ("north/cat/1.png", "north/dog/1.PNG", "south/dog/1.bmp")


def write(*names, picture=None, **options):
    for number, name in enumerate(names):
        file = Path("photos", name)
        file.parent.mkdir(parents=True, exist_ok=True)
        (picture or Image.new("RGB", (5, 4), (number, 0, 9))).save(file, **options)


def read(**keys):
    return load_dataset(DataKeys(source="photos", **keys))


def test_a_folder_trains_as_its_arrays_do():
    x = np.random.default_rng(0).integers(256, size=(24, 4, 5, 3), dtype=np.uint8)
    client, y = np.repeat([*"pqr"], 8), np.tile(np.repeat(["cat", "dog"], 4), 3)
    for index, picture in enumerate(x):
        write(f"{client[index]}/{y[index]}/{index:02}.png", picture=Image.fromarray(picture))
    study = {"design": {"kind": "crossval"}, "model": {"name": "linear"}, "train": {"rounds": 2}}
    options = {"engine": "local", "report": False, "quiet": True}
    fedcmi_flwr.run(study, set={"data.source": "photos"}, out="folder", **options)
    fedcmi_flwr.run(study, data=(x, y, client), out="arrays", **options)
    np.testing.assert_array_equal(losses("folder"), losses("arrays"))


def test_folders_name_the_clients_and_classes():
    write(*SORTED)
    for name in (".DS_Store", "north/cat/Thumbs.db", "README.txt"):
        Path("photos", name).touch()
    dataset = read()
    assert dataset.x[:, :, 0, 0].tolist() == [[0, 0, 9], [1, 0, 9], [2, 0, 9]]
    assert (dataset.classes, dataset.y.tolist()) == (("cat", "dog"), [0, 1, 1])
    assert dataset.client.tolist() == ["north", "north", "south"]
    assert (dataset.pixels, dataset.image_shape) == (True, (3, 4, 5))
    assert codes(dataset) == ["documents-left-out"]


def test_one_level_is_classes_or_without_labels_clients():
    write("cat/1.png", "dog/1.png")
    assert (read().classes, read().client) == (("cat", "dog"), None)
    assert read(task="unlabelled").client.tolist() == ["cat", "dog"]


@pytest.mark.parametrize(
    ("names", "clients"),
    [
        (("train/cat/1.png", "test/dog/1.png"), None),
        (("p/train/cat/1.png", "q/val/dog/1.png"), ["p", "q"]),
    ],
)
def test_train_and_test_are_no_clients(names, clients):
    write(*names)
    dataset = read()
    assert (dataset.classes, codes(dataset)) == (("cat", "dog"), ["splits-joined"])
    np.testing.assert_equal(dataset.client, clients)


def test_other_files_and_sizes_are_one_question():
    write(*SORTED)
    write("south/cat/large.png", picture=Image.new("L", (9, 8), 70))
    Path("photos/south/cat/scan.dcm").touch()
    with pytest.raises(AmbiguousDataError) as asked:
        read()
    assert len(asked.value.questions) == 2
    dataset = read(**asked.value.suggestion)
    assert (dataset.x.shape, np.unique(dataset.x[2]).tolist()) == ((4, 3, 4, 5), [70])


@pytest.mark.parametrize("stray", ["south/loose.png", "south/dog/cut.png", "west"])
def test_nothing_is_dropped_in_silence(stray):
    write(*SORTED)
    path = Path("photos", stray)
    if path.suffix:
        path.write_bytes(Path("photos", SORTED[0]).read_bytes()[:45])
    else:
        path.mkdir()
    with pytest.raises(InputError, match=path.name):
        read()
    assert len(read(skip_files=[stray]).y) == 3


@pytest.mark.parametrize("keys", [{"label": "pet"}, {"ignore": ["north"]}, {"missing": "drop"}])
def test_keys_for_tables_are_refused(keys):
    write(*SORTED)
    with pytest.raises(InputError, match=f"data.{next(iter(keys))}"):
        read(**keys)


def test_pictures_are_read_as_a_viewer_shows_them():
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    write("a/turned.png", picture=Image.fromarray(np.uint8([[1, 2]])), exif=exif)
    write("b/clear.png", picture=Image.new("LA", (1, 2), (0, 0)))
    assert read().x.reshape(2, 2).tolist() == [[1, 2], [255, 255]]


def test_sixteen_bits_are_kept():
    for name, value in (("a/1.png", 4095), ("b/1.png", 4094)):
        write(name, picture=Image.fromarray(np.full((4, 4), value, np.uint16)))
    dataset = read(image_size=[2, 2])
    assert (dataset.pixels, dataset.image_shape) == (False, (1, 2, 2))
    np.testing.assert_allclose(dataset.x[:, 0, 0, 0] * 65535, [4095, 4094], atol=0.01)
