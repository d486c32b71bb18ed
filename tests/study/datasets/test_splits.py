import io
import zipfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from pyrobnn.errors import DataError, SettingError
from pyrobnn.study.datasets import Data, load_split, named
from tests.image_sets import write_bars


def test_the_parts_of_a_table_are_disjoint_and_only_training_rows_set_the_scales():
    data = Data(source="diabetes", valid_fraction=0.25, train_rows=200)
    split = load_split(data, 0)
    rows = [set(x.index) for x, _ in (split.train, split.valid, split.test)]
    assert [len(part) for part in rows] == [200, 88, 88] and len(set.union(*rows)) == 376
    assert split.preprocessing.inputs(split.train[0]).mean(0).abs().max() < 1e-12
    assert split.preprocessing.target_shift == pytest.approx(split.train[1].mean())
    assert set(load_split(data, 0).test[0].index) == rows[2]
    assert set(load_split(data, 1).test[0].index) != rows[2]


def test_classes_are_split_in_proportion_and_a_rare_one_is_trained_on(tmp_path):
    labels = ["a"] * 80 + ["b"] * 20 + ["rare"]
    pd.DataFrame({"x": range(101), "y": labels}).to_csv(tmp_path / "t.csv", index=False)
    for number in range(10):
        split = load_split(Data(source=str(tmp_path / "t.csv"), target="y"), number)
        assert split.test[1].value_counts().to_dict() == {"a": 16, "b": 4}


def test_held_out_classes_of_a_table():
    split = load_split(Data(source="digits", classes=[3, 8], ood=["held-out"]), 0)
    assert split.preprocessing.classes == ("3", "8") and split.sizes["out_features"] == 2
    truth = named.named_table("digits", None).y
    assert set(truth[split.ood["held-out"].index]) == set(range(10)) - {3, 8}


def test_uci_sets_use_their_standard_splits(tmp_path):
    (tmp_path / "uci").mkdir()
    (tmp_path / "uci/wine.csv").write_text(
        "a,quality\n" + "".join(f"{n},{n % 3}\n" for n in range(9))
    )
    (tmp_path / "uci/wine.test-rows.txt").write_text("0 1\n7 2\n")
    split = load_split(Data(source="wine"), 1, tmp_path)
    assert split.task == "regression"
    assert list(split.test[0]["a"]) == [7, 2] and list(split.train[0]["a"]) == [0, 1, 3, 4, 5, 6, 8]
    with pytest.raises(DataError, match="0 to 1, but no split 2"):
        load_split(Data(source="wine"), 2, tmp_path)


def test_the_data_folder_is_named_when_it_lacks_a_set(tmp_path, monkeypatch):
    monkeypatch.setenv("PYROBNN_DATA", str(tmp_path))
    with pytest.raises(DataError, match=f"{tmp_path} has no uci/yacht.csv.*--data"):
        load_split(Data(source="yacht"), 0, named.data_folder(None))
    with pytest.raises(DataError, match="does not exist"):
        named.data_folder(tmp_path / "absent")


def test_images_keep_their_pixels_and_classes_are_renumbered(tmp_path):
    images, labels = write_bars(tmp_path / "mnist")["t10k"]
    split = load_split(Data(source="mnist", classes=[0, 2], ood=["held-out"]), 0, tmp_path)
    np.testing.assert_allclose(split.test[0][:, 0] * 255, images[labels != 1], rtol=1e-6)
    np.testing.assert_allclose(split.ood["held-out"][:, 0] * 255, images[labels == 1], rtol=1e-6)
    assert split.test[1].tolist() == [0, 1] * 10 and split.sizes["num_classes"] == 2


def test_shifts_and_ood_sets_get_the_training_normalisation(tmp_path):
    write_bars(tmp_path / "mnist")
    write_bars(tmp_path / "fashion-mnist", seed=1, side=12)
    plain, normal = (
        load_split(Data(source="mnist", normalize=flag, ood=["fashion-mnist"]), 0, tmp_path)
        for flag in (False, True)
    )
    scale, shift = torch.std_mean(plain.train[0])
    assert normal.ood["fashion-mnist"].shape == (30, 1, 8, 8)
    for part in (lambda s: s.rotated(45)[0], lambda s: s.ood["fashion-mnist"]):
        torch.testing.assert_close(part(normal), (part(plain) - shift) / scale)
    x, y = next(iter(normal.augmented(90)))
    assert sorted(y.tolist()) == sorted(normal.train[1].tolist())
    assert (x - x.min() < 1e-5).float().mean() > 0.2  # the padding
    torch.testing.assert_close(x.min(), -shift / scale)


def test_a_zip_of_jpegs(tmp_path):
    with zipfile.ZipFile(tmp_path / "cifar10-subset.zip", "w") as archive:
        for name, colour in {"train/ship": "blue", "train/cat": "red", "test/ship": "blue"}.items():
            Image.new("RGB", (4, 4), colour).save(picture := io.BytesIO(), "JPEG")
            archive.writestr(f"{name}/0.jpg", picture.getvalue())
    images = named.named_images("cifar10-subset", tmp_path)
    assert images.num_train == 2 and images.y.tolist() == [0, 1, 1]
    assert images.x[:, :, 0, 0].argmax(1).tolist() == [0, 2, 2]


def test_a_truncated_file_is_named(tmp_path):
    write_bars(tmp_path / "mnist")
    path = tmp_path / "mnist/t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(DataError, match="t10k-images"):
        named.named_images("mnist", tmp_path)


def test_torchvision_supplies_what_the_folder_lacks(tmp_path, monkeypatch):
    def cifar(root, train, download):
        assert root == tmp_path and download
        count = 3 if train else 2
        return SimpleNamespace(data=np.zeros((count, 32, 32, 3), np.uint8), targets=[1] * count)

    def offline(root, train, download):
        (root / "MNIST" / "raw").mkdir(parents=True, exist_ok=True)
        raise RuntimeError("no route")

    monkeypatch.setattr("torchvision.datasets.CIFAR10", cifar)
    monkeypatch.setattr("torchvision.datasets.MNIST", offline)
    monkeypatch.setattr(named, "_SYSTEM_FOLDER", tmp_path)
    images = named.named_images("cifar10", tmp_path)
    assert images.x.shape == (5, 3, 32, 32) and images.num_train == 3
    with pytest.raises(DataError, match=r"no route.*--data.*IDX files in mnist/"):
        named.named_images("mnist", tmp_path)
    assert not any(tmp_path.iterdir())
    partial = tmp_path / "MNIST" / "raw" / "train-images-idx3-ubyte"
    partial.parent.mkdir(parents=True)
    partial.touch()
    with pytest.raises(DataError):
        named.named_images("mnist", tmp_path)
    assert partial.exists()


@pytest.mark.parametrize(
    ("source", "train", "test", "features"),
    [
        ("concrete", 927, 103, 8),
        ("wine", 1439, 160, 11),
        ("mnist", 60000, 10000, 784),
        ("notmnist", 8000, 2000, 784),
    ],
)
def test_the_public_sets_have_their_known_sizes(data_dir, source, train, test, features):
    split = load_split(Data(source=source), 0, data_dir)
    assert (len(split.train[1]), len(split.test[1])) == (train, test)
    assert split.sizes["in_features"] == features


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "concrete", "test_fraction": 0.3}, "'test_fraction' does not apply"),
        ({"source": "diabetes", "augment": True}, "'augment' does not apply"),
        ({"source": "wine", "task": "classification"}, "'task' does not apply"),
        ({"source": "mnist", "valid_fraction": 10}, "between 0 and 1"),
        ({"source": "mnist", "ood": ["held-out"]}, "needs 'classes'"),
        ({"source": "mnist", "ood": ["yacht"]}, "not 'yacht'"),
        ({"source": "mnist", "splits": [1, 1]}, "different numbers"),
        ({"source": "own.csv"}, "'target'"),
    ],
)
def test_options_that_would_do_nothing_or_harm_are_refused(options, message):
    with pytest.raises(SettingError, match=message):
        Data(**options)


def test_halves_share_no_row_and_examples_per_class_are_exact_and_nested(tmp_path):
    write_bars(tmp_path / "mnist")

    def rows(number, **keys):
        x, y = load_split(Data(source="mnist", **keys), number, tmp_path).train
        return {image.numpy().tobytes() for image in x}, y.bincount().tolist()

    (first, counts), (second, _) = rows(0, half=1), rows(1, half=2)
    assert counts == [15] * 3 and len(first | second) == 90
    (few, counts), (more, _) = rows(3, half=2, per_class=2), rows(3, half=2, per_class=5)
    assert counts == [2] * 3 and few < more < second
    assert rows(4, half=2, per_class=2)[0] != few
    with pytest.raises(DataError, match="class 0 of mnist has only 15"):
        rows(0, half=1, per_class=16)
