import pickle
import shutil
import tarfile

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from fl_debias.base.errors import UserError
from fl_debias.config.resolve import resolve
from fl_debias.data.benchmarks import celeba
from fl_debias.data.benchmarks.corruptions import NAMES, Corruptions
from fl_debias.data.benchmarks.idx import read_idx
from fl_debias.data.benchmarks.mnist import COLOURS, LEFT_COLOURS
from fl_debias.data.images import decoded
from fl_debias.data.inputs.pixels import image_encoding
from fl_debias.data.settings import DataSettings
from fl_debias.data.sources import read_dataset, single_shard
from tests.support import layouts


def read(name, path=None, **settings):
    return read_dataset(DataSettings(name=name, path=path, **settings), seed=0)


def pixels(dataset):
    assert dataset.inputs.white == 255
    return dataset.inputs.images[np.arange(len(dataset))]


def test_biased_mnist_is_white_on_the_planted_colour(mnist_folder):
    grey, biased = read("mnist", mnist_folder), read("biased-mnist", mnist_folder, rho=0.9)
    colours = biased.biases["colour"].codes
    background = np.array(list(COLOURS.values()))[colours][:, None, None]
    assert (pixels(biased) == np.where(pixels(grey) > 0, 255, background)).all()
    aligned = colours == biased.labels.codes
    assert (aligned[:500].mean(), aligned[500:].mean()) == pytest.approx((0.9, 0.1), abs=0.011)


def test_multicolor_mnist_tints_each_half(mnist_folder):
    dataset = read("multicolor-mnist", mnist_folder, rho=0.98, second_rho=0.8)
    left, right = (dataset.biases[half].codes for half in ("left", "right"))
    np.testing.assert_allclose(
        pixels(dataset)[:, 0, 0] / 255, np.array(LEFT_COLOURS)[left], atol=0.03
    )
    np.testing.assert_allclose(
        pixels(dataset)[:, 0, -1] / 255, 1 - np.array(LEFT_COLOURS)[right], atol=0.03
    )
    shares = [(half == dataset.labels.codes)[:500].mean() for half in (left, right)]
    assert shares == pytest.approx([0.98, 0.8], abs=0.01)


def test_the_papers_multicolor_mnist_is_divided_by_255_twice(mnist_folder):
    dataset = read("multicolor-mnist", mnist_folder)
    scaling = resolve("bise-paper-multicolor-mnist", {}).data.pixels
    batch = dataset.inputs.encoder(image_encoding([3, 28, 28], scaling))(torch.arange(4))
    np.testing.assert_allclose(batch.permute(0, 2, 3, 1), pixels(dataset)[:4] / 255**2, rtol=1e-6)


def test_no_test_digit_is_a_training_digit():
    dataset = read("digits")
    is_blue = dataset.biases["colour"].codes == 2
    shapes = [
        {image.tobytes() for image in pixels(dataset)[is_blue & (dataset.splits == s)]}
        for s in (0, 2)
    ]
    assert len(shapes[1]) == 449
    assert not shapes[0] & shapes[1]


def test_mnist_is_downloaded_through_torchvision_once(mnist_folder, monkeypatch, tmp_path):
    def download(root, download):
        shutil.copytree(mnist_folder, root / "MNIST" / "raw")

    monkeypatch.setattr(torchvision.datasets, "MNIST", download)
    assert len(read("mnist")) == len(read("mnist")) == 600
    assert (tmp_path / "data" / "MNIST").is_dir()


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(root, download):
        raise RuntimeError("Error downloading")

    monkeypatch.setattr(torchvision.datasets, "FashionMNIST", offline)
    with pytest.raises(UserError, match=r"train-images-idx3-ubyte.* set data.path"):
        read("fashion-mnist")


@pytest.mark.parametrize(
    "name", ["mnist", "cifar10", "tiny-imagenet", "corrupted-cifar10", "celeba", "civilcomments"]
)
def test_missing_data_says_where_to_put_it(name, tmp_path):
    with pytest.raises(UserError, match=r"nowhere.*data\.path"):
        read(name, tmp_path / "nowhere")


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte"])
def test_a_truncated_idx_file_is_named(mnist_folder, tmp_path, name):
    (tmp_path / name).write_bytes((mnist_folder / name).read_bytes()[:-20])
    with pytest.raises(UserError, match=f"{name} is damaged"):
        read_idx(tmp_path / name, 3 if "images" in name else 1)


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("form", ["binary", 2, 4])
def test_cifars_official_files(tmp_path, classes, form):
    expected, labels = layouts.cifar(tmp_path / f"cifar-{classes}-batches", classes, form)
    with tarfile.open("cifar.tar", "w") as archive:
        archive.add(f"cifar-{classes}-batches")
    for source in (tmp_path, tmp_path / "cifar.tar"):
        dataset = read(f"cifar{classes}", source)
        assert (pixels(dataset) == expected).all()
        assert (dataset.labels.codes == labels).all()
        assert (dataset.splits == 2).sum() == (50 if classes == 10 else 150)


class MakesAFile:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_cifars_pickles_are_never_run(tmp_path):
    (tmp_path / "train").write_bytes(pickle.dumps(MakesAFile()))
    with pytest.raises(UserError, match="damaged"):
        read("cifar100", tmp_path)
    assert not (tmp_path / "unpickled").exists()


def test_class_folders(tmp_path):
    for split in ("train", "test"):
        for label in range(10):
            layouts.picture(tmp_path / "set" / split / f"class{label}" / "a.png", 20 * label)
    dataset = read("cifar10", tmp_path / "set")
    assert (pixels(dataset)[:, 0, 0, 0] == 20 * dataset.labels.codes).all()
    assert np.bincount(dataset.splits).tolist() == [10, 0, 10]
    (tmp_path / "set/train/class3/a.png").write_bytes(b"not a picture")
    with pytest.raises(UserError, match=r"class3.a\.png"):
        read("cifar10", tmp_path / "set")


def test_tiny_imagenet(tmp_path):
    dataset = read("tiny-imagenet", layouts.tiny_imagenet(tmp_path))
    assert (dataset.labels.names, pixels(dataset).shape) == (["n01", "n02"], (26, 64, 64, 3))
    assert dataset.labels.codes[dataset.splits == 2].tolist() == [1, 0]


def test_corrupted_cifars_published_folders(tmp_path):
    dataset = read("corrupted-cifar10", layouts.corrupted_cifar(tmp_path), rho=0.99)
    conflicting = dataset.labels.codes != dataset.biases["corruption"].codes
    assert np.bincount(dataset.splits).tolist() == [50, 10, 20]
    assert conflicting[dataset.splits == 0].sum() == 10
    with pytest.raises(UserError, match="found: 1pct"):
        read("corrupted-cifar10", tmp_path, rho=0.995)


def test_generated_corruptions_do_not_depend_on_the_order_of_access(tmp_path):
    clean, _ = layouts.cifar(tmp_path / "cifar", 10, "binary")
    one, other = (read("corrupted-cifar10", tmp_path / "cifar") for _ in range(2))
    other.inputs.images[np.array([200, 7])]
    assert (pixels(one) == pixels(other)).all()
    assert (pixels(one) != clean).any(axis=(1, 2, 3)).mean() > 0.95
    assert "a drawn texture" in one.notes[0]


@pytest.mark.parametrize("name", NAMES)
def test_each_corruption_changes_an_image_and_leaves_it_recognisable(name):
    rows, columns = np.indices((32, 32))
    image = np.stack([rows * 6, columns * 6, (rows // 4 % 2) * 150], -1).astype(np.uint8)
    changed = Corruptions(4, [], np.random.default_rng(0)).apply(name, image)
    assert 0.3 < np.corrcoef(changed.flatten(), image.flatten())[0, 1] < 0.9999


@pytest.mark.parametrize("suffix", [".txt", ".csv"])
def test_celeba(tmp_path, suffix):
    dataset = read("celeba", layouts.celeba(tmp_path, suffix), image_size=16)
    assert np.bincount(2 * dataset.labels.codes + dataset.biases["Male"].codes).tolist() == [
        5,
        25,
        25,
        5,
    ]
    assert np.bincount(dataset.splits).tolist() == [36, 12, 12]
    assert ((pixels(dataset)[:, 0, 0, 0] > 100) == dataset.labels.codes).all()


def test_celeba_with_the_papers_balanced_splits(tmp_path, monkeypatch):
    settings = DataSettings(
        name="celeba", path=layouts.celeba(tmp_path), image_size=16, balanced_splits=True
    )
    assert len(single_shard(settings, seed=0).validation) == 4
    monkeypatch.setattr(celeba, "VALIDATION_SHARE", 0.7)  # the smallest group has three rows
    shard = single_shard(settings, seed=0)
    groups = 2 * shard.dataset.labels.codes + shard.dataset.biases["Male"].codes
    assert np.bincount(groups[shard.validation]).tolist() == [2, 2, 2, 2]
    assert np.bincount(groups[shard.test]).tolist() == [1, 1, 1, 1]
    assert sorted([*shard.train, *shard.validation]) == list(range(36))
    assert set(shard.test) < set(range(36, 48))


def test_civilcomments(tmp_path):
    dataset = read("civilcomments", layouts.civilcomments(tmp_path))
    assert np.bincount(2 * dataset.labels.codes + dataset.biases["identity"].codes).tolist() == [
        25,
        5,
        5,
        25,
    ]
    assert list(dataset.inputs.texts[:2]) == ["", 'awful, "it"\nsaid']
    assert dataset.notes == ["1 comments are empty; they are kept."]


def test_images_decode_alike_in_every_mode_cached_or_not(tmp_path, monkeypatch):
    grey = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
    upright, sideways = Image.fromarray(grey), Image.Exif()
    sideways[0x0112] = 6
    for mode in ("L", "RGB", "RGBA", "P"):
        upright.convert(mode).save(f"{mode}.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    upright.rotate(90).save("turned.png", exif=sideways)
    paths = sorted(tmp_path.glob("*.png"))
    cached = decoded.eight_bit_files(paths, 8, tmp_path / "cache")
    monkeypatch.setattr(decoded, "MAX_CACHE_BYTES", 0)
    on_demand = decoded.eight_bit_files(paths, 8, tmp_path / "unused")
    for source in (cached, on_demand):
        batch = source.encoder(image_encoding([3, 8, 8], "unit"))(torch.arange(6))
        torch.testing.assert_close(batch, torch.tensor(grey / 255).float().expand(6, 3, 8, 8))
    assert not list((tmp_path / "unused").rglob("*.npy"))
