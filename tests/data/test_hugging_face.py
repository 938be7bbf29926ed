import datasets
import numpy as np
import pytest
from PIL import Image
from reading import codes, given

from fedcmi_flwr.data.questions import AmbiguousDataError
from fedcmi_flwr.errors import InputError

PETS = datasets.ClassLabel(names=["dog", "cat", "NA"])


def partitioners():
    return pytest.importorskip("flwr_datasets.partitioner")


def records(types=(), **columns):
    dataset = datasets.Dataset.from_dict({"site": list("abab"), "label": [0, 1, 1, 0], **columns})
    return dataset.cast(datasets.Features({**dataset.features, **dict(types)}))


def by_site(types=(), partitioner=None, **columns):
    partitioner = partitioner or partitioners().NaturalIdPartitioner("site")
    partitioner.dataset = records(types, **columns)
    return partitioner


def test_each_partition_is_a_client():
    dataset = given(by_site(img=[Image.new("L", (3, 3), grey) for grey in (0, 1, 2, 99)]))
    assert (dataset.x.dtype, dataset.x.shape) == (np.uint8, (4, 1, 3, 3))
    assert dataset.x[:, 0, 0, 0].tolist() == [0, 2, 1, 99]
    assert (dataset.y.tolist(), dataset.client.tolist()) == ([0, 1, 1, 0], list("aabb"))
    with pytest.raises(InputError, match="has no data"):
        given(partitioners().IidPartitioner(2))


@pytest.mark.parametrize("keys", [{}, {"client": "site"}, {"ignore": ["site"]}])
def test_the_id_column_names_the_clients_and_is_no_feature(keys):
    dataset = given(by_site(age=[1, 9, 4, 6]), **keys)
    assert (dataset.x.tolist(), dataset.client.tolist()) == ([[1], [4], [9], [6]], list("aabb"))


def test_grouped_ids_are_no_feature_either():
    grouped = partitioners().GroupedNaturalIdPartitioner("site", group_size=2)
    dataset = given(by_site(partitioner=grouped, site=list("abcd"), age=[1, 9, 4, 6]))
    assert (dataset.features, dataset.client.tolist()) == (("age",), list("0011"))


@pytest.mark.parametrize("name", ["", "iid", "natural"])
def test_a_transform_is_applied(name):
    def doubled(batch):
        return batch | {"age": [2 * age for age in batch["age"]]} if "age" in batch else batch

    data = records({"label": PETS}, age=[1, 9, 4, 6]).with_transform(doubled)
    if name:
        natural = partitioners().NaturalIdPartitioner("site")
        source, data = data, natural if name == "natural" else partitioners().IidPartitioner(2)
        data.dataset = source
    dataset = given(data, ignore=["site"])
    pairs = sorted(zip(dataset.x.ravel(), dataset.y, strict=True))
    assert pairs == [
        (2, 0),
        (8, 1),
        (12, 0),
        (18, 1),
    ]
    assert (dataset.classes, codes(dataset)) == (("dog", "cat", "NA"), [])


VECTORS = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 9.0]]


def test_a_random_transform_repeats_and_may_leave_out_the_label():
    def jitter(batch):
        return {"pixels": [np.add(row, np.random.rand()) for row in batch["v"]]}  # noqa: NPY002

    data = records(v=VECTORS).with_transform(jitter)
    first, again, other = (given(data, seed, client="site") for seed in (0, 0, 1))
    assert first.hash == again.hash != other.hash
    assert (np.floor(first.x).tolist(), first.y.tolist()) == (VECTORS, [0, 1, 1, 0])
    assert (first.client.tolist(), codes(first)) == (list("abab"), ["random-transform"])


def test_what_a_transform_makes_of_an_image_is_the_input():
    def convert(batch):
        return batch | {"values": [np.asarray(image)[None] / 100 for image in batch["img"]]}

    images = [Image.new("L", (3, 3), 25 * number) for number in range(4)]
    dataset = given((records(img=images).with_transform(convert), list("ppqq")))
    assert dataset.x[:, 0, 0, 0].tolist() == [0, 0.25, 0.5, 0.75]
    assert dataset.client.tolist() == list("ppqq")


def test_a_tokenizers_columns_are_suggested_together():
    data = records(input_ids=[[7, 2], [3, 0], [4, 4], [5, 0]], mask=[[1, 1], [1, 0]] * 2)
    with pytest.raises(AmbiguousDataError) as asked:
        given(data)
    dataset = given(data, **asked.value.suggestion)
    np.testing.assert_array_equal(dataset.x, np.array(data["input_ids"][:]), strict=True)
    assert dataset.batch == (("input_ids", "x"), ("mask", "mask"), ("labels", "y"))


@pytest.mark.parametrize("key", ["label", "client"])
def test_a_column_that_is_not_there_is_refused(key):
    with pytest.raises(InputError, match=f"data.{key}"):
        given(records(v=VECTORS), **{key: "absent"})


def test_a_label_that_a_transform_changes_loses_its_names():
    def flip(batch):
        return batch | {"label": [1 - label for label in batch["label"]]}

    dataset = given(records({"label": PETS}, v=VECTORS).with_transform(flip), client="site")
    assert (dataset.classes, dataset.y.tolist()) == (("0", "1"), [1, 0, 0, 1])


def test_a_stream_and_a_format_give_what_their_items_hold():
    plain = records({"label": PETS}, v=VECTORS)
    hidden = records({"label": PETS}, v=VECTORS, w=VECTORS).with_format("torch", columns=["v"])
    hashes = {
        given(data, client="site").hash for data in (plain, plain.to_iterable_dataset(), hidden)
    }
    assert len(hashes) == 1


def test_splits_are_joined_and_sites_are_clients():
    whole = records({"label": PETS}, v=VECTORS)
    first, second = whole.select([0, 1]), whole.select([2, 3])
    joined = given(datasets.DatasetDict(train=first, test=second), client="site")
    assert (joined.hash, codes(joined)) == (given(whole, client="site").hash, ["splits-joined"])
    sites = given(datasets.DatasetDict(north=first, south=second), ignore=["site"])
    assert (sites.x.tolist(), sites.client.tolist()) == (VECTORS, ["north"] * 2 + ["south"] * 2)
    with pytest.raises(InputError, match="splits differ"):
        given(datasets.DatasetDict(train=first, test=second.remove_columns("label")))


def test_numbers_beside_a_vector_are_a_question():
    data = by_site(tags=VECTORS, age=[1, 9, 4, 6])
    with pytest.raises(AmbiguousDataError) as asked:
        given(data)
    alone, together = (given(data, **answer) for answer in asked.value.questions[0].answers)
    assert (alone.x.shape, list(alone.more), list(together.more)) == ((4, 2), [], ["age"])


def test_columns_beside_an_image_are_left_out_with_a_remark():
    dataset = given(records(img=[Image.new("L", (3, 3), 200 + grey) for grey in range(4)]))
    assert (dataset.image_shape, codes(dataset)) == ((1, 3, 3), ["columns-left-out"])


def test_texts_that_list_their_classes_are_multi_label():
    data = records({"tags": datasets.Sequence(PETS)}, text=[*"abcd"], tags=[[0, 1], [], [1], [2]])
    dataset = given(data, text="text", label="tags", task="multi-label")
    assert dataset.y.tolist() == [[1, 1, 0], [0, 0, 0], [0, 1, 0], [0, 0, 1]]
    data = records(text=[*"abcd"], rude=[1, 1, 0, 0])
    dataset = given(data, text="text", label=["rude", "label"], task="multi-label")
    assert dataset.y.tolist() == [[1, 0], [1, 1], [0, 1], [0, 0]]


def test_several_arrays_and_texts():
    pair = by_site(ids=[[1, 2]] * 4, seen=[[1, 0]] * 4)
    dataset = given(pair, batch={"input_ids": "ids", "mask": "seen"})
    assert (dataset.x[0].tolist(), dataset.more["seen"][0].tolist()) == ([1, 2], [1, 0])
    texts = given(by_site(text=["ab", "ba", "aa", "bb"]), text="text", task="next-token")
    assert (texts.y[:, 0].tolist(), texts.client.tolist()) == ([2, 1, 1, 2], list("aabb"))


@pytest.mark.parametrize(
    ("feature", "stored", "shape"),
    [
        (datasets.Array2D((4, 5), "uint8"), (4, 5), (1, 4, 5)),
        (datasets.Array3D((4, 5, 3), "uint8"), (4, 5, 3), (3, 4, 5)),
        (datasets.Sequence(datasets.Sequence(datasets.Value("uint8"))), (4, 5), (1, 4, 5)),
    ],
)
def test_a_uint8_array_is_an_image(feature, stored, shape):
    dataset = given(by_site({"img": feature}, img=np.full((4, *stored), 200).tolist()))
    assert (dataset.pixels, dataset.image_shape, dataset.x.max(), dataset.warnings) == (
        True,
        shape,
        200,
        (),
    )


@pytest.mark.parametrize("x", [[1.5, 2.5, 3.5, 4.5], [[1.5], [2.5], [3.5], [4.5]]])
def test_classes_keep_their_names_and_numbers_and_minus_one_is_none(x):
    data = by_site({"label": PETS}, label=[1, -1, 0, 2], size=x)
    dataset = given(data)
    assert (dataset.classes, dataset.y.tolist()) == (("dog", "cat", "NA"), [1, 0, 2])
    assert (dataset.x.ravel().tolist(), dataset.client.tolist()) == ([1.5, 3.5, 4.5], list("aab"))
    assert codes(dataset) == ["unlabelled-records"]
    assert given(data, classes=[2, 1, 0]).y.tolist() == [1, 2, 0]
    assert given(data, classes=["cat", "dog", "NA"]).y.tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="No record has a class"):
        given(by_site({"label": PETS}, label=[-1] * 4, size=x))


def test_a_dataset_needs_no_partitioner_and_its_class_columns_are_categories():
    dataset = given(records({"pet": PETS}, pet=[0, 1, 1, 1]), client="site")
    used = sorted(np.array(dataset.features)[dataset.x.any(axis=0)])
    assert (used, dataset.client.tolist()) == (["pet=cat", "pet=dog"], list("abab"))
