import numpy as np
import pytest
from PIL import Image

from fedcmi_flwr.data.memory import save
from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

partitioners = pytest.importorskip("flwr_datasets.partitioner")
datasets = pytest.importorskip("datasets")

PETS = datasets.ClassLabel(names=["dog", "cat", "NA"])


@pytest.fixture
def load(tmp_path):
    def load(data, **keys):
        file = save(data, tmp_path, DataKeys(**keys))
        return load_dataset(DataKeys(source=str(file), **keys))

    return load


def records(types=(), **columns):
    dataset = datasets.Dataset.from_dict({"site": list("abab"), "label": [0, 1, 1, 0], **columns})
    return dataset.cast(datasets.Features({**dataset.features, **dict(types)}))


def by_site(types=(), partitioner=None, **columns):
    partitioner = partitioner or partitioners.NaturalIdPartitioner("site")
    partitioner.dataset = records(types, **columns)
    return partitioner


def test_each_partition_is_a_client(load):
    own = load(by_site(img=[Image.new("L", (3, 3), grey) for grey in range(4)]))
    assert (own.x.dtype, own.x.shape) == (np.uint8, (4, 1, 3, 3))
    assert own.x[:, 0, 0, 0].tolist() == [0, 2, 1, 3]
    assert (own.y.tolist(), own.client.tolist()) == ([0, 1, 1, 0], list("aabb"))
    with pytest.raises(InputError, match="has no data"):
        load(partitioners.IidPartitioner(2))


@pytest.mark.parametrize("keys", [{}, {"client": "site"}, {"ignore": ["site"]}])
def test_the_id_column_names_the_clients_and_is_no_feature(load, keys):
    own = load(by_site(age=[0, 2, 4, 6]), **keys)
    assert (own.x.tolist(), own.client.tolist()) == ([[0], [4], [2], [6]], list("aabb"))


def test_grouped_ids_are_no_feature_either(load):
    grouped = partitioners.GroupedNaturalIdPartitioner("site", group_size=2)
    own = load(by_site(partitioner=grouped, site=list("abcd"), age=[0, 2, 4, 6]))
    assert (own.features, own.client.tolist()) == (("age",), list("0011"))


@pytest.mark.parametrize("name", ["", "iid", "natural"])
def test_a_transform_is_not_dropped_in_silence(load, name):
    def doubled(batch):
        return {key: [2 * v for v in own] if key == "age" else own for key, own in batch.items()}

    data = records(age=[1, 2, 4, 6]).with_transform(doubled)
    if name:
        natural = partitioners.NaturalIdPartitioner("site")
        dataset, data = data, natural if name == "natural" else partitioners.IidPartitioner(2)
        data.dataset = dataset
    own = load(data, ignore=["site"])
    assert sorted(own.x.ravel()) == [1, 2, 4, 6]
    assert ["is not applied" in warning for warning in own.warnings] == [True]


def test_columns_left_out_beside_an_array_are_named(load):
    data = by_site(tags=[[1, 2], [3, 4], [5, 6], [7, 9]], age=[1, 2, 4, 6], bmi=[3, 1, 4, 1])
    (warning,) = load(data).warnings
    assert "only ['tags'], and ['age', 'bmi'] are left out" in warning
    assert load(data, batch={"t": "tags", "a": "age", "b": "bmi"}).warnings == ()


def test_several_arrays_and_texts(load):
    pair = by_site(ids=[[1, 2]] * 4, seen=[[1, 0]] * 4)
    own = load(pair, batch={"input_ids": "ids", "mask": "seen"})
    assert (own.x[0].tolist(), own.more["seen"][0].tolist()) == ([1, 2], [1, 0])
    texts = load(by_site(text=["ab", "ba", "aa", "bb"]), text="text", task="next-token")
    assert (texts.y[:, 0].tolist(), texts.client.tolist()) == ([2, 1, 1, 2], list("aabb"))


@pytest.mark.parametrize(
    ("feature", "stored", "shape"),
    [
        (datasets.Array2D((4, 5), "uint8"), (4, 5), (1, 4, 5)),
        (datasets.Array3D((4, 5, 3), "uint8"), (4, 5, 3), (3, 4, 5)),
        (datasets.Sequence(datasets.Sequence(datasets.Value("uint8"))), (4, 5), (1, 4, 5)),
    ],
)
def test_a_uint8_array_is_an_image(load, feature, stored, shape):
    own = load(by_site({"img": feature}, img=np.full((4, *stored), 200).tolist()))
    assert (own.pixels, own.image_shape, own.x.max(), own.warnings) == (True, shape, 200, ())


@pytest.mark.parametrize("x", [[1.5, 2.5, 3.5, 4.5], [[1.5], [2.5], [3.5], [4.5]]])
def test_classes_keep_their_names_and_numbers_and_minus_one_is_none(load, x):
    data = by_site({"label": PETS}, label=[1, -1, 0, 2], size=x)
    own = load(data)
    assert (own.classes, own.y.tolist()) == (("dog", "cat", "NA"), [1, 0, 2])
    assert (own.x.ravel().tolist(), own.client.tolist()) == ([1.5, 3.5, 4.5], list("aab"))
    assert own.warnings == ("1 of 4 records have no class, and are left out.",)
    assert load(data, classes=[2, 1, 0]).y.tolist() == [1, 2, 0]
    assert load(data, classes=["cat", "dog", "NA"]).y.tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="No record has a class"):
        load(by_site({"label": PETS}, label=[-1] * 4, size=x))


def test_a_dataset_needs_no_partitioner_and_its_class_columns_are_categories(load):
    own = load(records({"pet": PETS}, pet=[0, 1, 1, 1]), client="site")
    assert (own.features, own.client.tolist()) == (("pet=cat", "pet=dog"), list("abab"))


def test_a_class_column_named_by_numbers_is_warned_of(load):
    zones = datasets.ClassLabel(num_classes=3)
    (warning,) = load(records({"zone": zones}, zone=[0, 1, 2, 1]), client="site").warnings
    assert "'zone' is stored as categories" in warning
