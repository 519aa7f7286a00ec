"""When a pretrained model is the default, and what goes with one."""

import numpy as np
import pytest
from PIL import Image

from fl_debias.base.errors import UserError
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve, to_yaml
from fl_debias.data.backbones.files import FOR_IMAGES, FOR_TEXTS, IMAGENET


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("own")
    for side in (63, 64):
        for row in range(4):
            (folder := home / str(side) / str(row % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((side, side), 50 * row, np.uint8)).save(folder / f"{row}.png")
    (home / "texts.csv").write_text("text,label\nes geht mir gut,a\nit hurts a lot,b\n")
    return home


def config(home, words, preset=None):
    return resolve(preset, read_overrides(words.replace("~", str(home)).split()))


@pytest.mark.parametrize(
    ("words", "model", "backbone"),
    [
        ("data.path=~/64", "linear", FOR_IMAGES),
        ("data.path=~/63", "compact", None),
        ("data.path=~/64 data.image_size=32", "compact", None),
        ("data.path=~/64 model.pretrained=false", "compact", None),
        ("data.path=~/64 model.width=2", "compact", None),
        ("data.path=~/64 model.name=cnn", "cnn", None),
        ("data.path=~/64 privacy.epsilon=3", "linear", FOR_IMAGES),
        ("data.path=~/63 model.pretrained=resnet50", "linear", "resnet50"),
        ("data.path=~/64 model.pretrained=imagenet", "linear", IMAGENET),
        ("data.path=~/64 model.name=mlp model.pretrained=resnet50", "mlp", "resnet50"),
        ("data.path=~/texts.csv", "linear", FOR_TEXTS),
        ("data.path=~/texts.csv model.pretrained=false", "mlp", None),
        ("data.path=~/texts.csv model.name=transformer", "transformer", None),
        ("sites=a,b,c data.image=scan data.label=y", "linear", FOR_IMAGES),
        ("sites=a,b,c data.name=image-folders data.image_size=28", "compact", None),
        ("sites=a,b,c data.text=note data.label=y", "linear", FOR_TEXTS),
        ("data.name=cifar10", "compact", None),
    ],
)
def test_the_default_model_and_its_stored_config(home, tmp_path, words, model, backbone):
    made = config(home, words)
    assert (made.model.name, made.data.backbone) == (model, backbone)
    (tmp_path / "config.yaml").write_text(to_yaml(made))
    assert resolve(str(tmp_path / "config.yaml"), {}) == made


def test_from_python_the_model_may_be_false_or_a_path(home):
    given = {"data.path": home / "64"}
    assert resolve(None, given | {"model.pretrained": False}).model.name == "compact"
    assert resolve(None, given | {"model.pretrained": home}).data.backbone == str(home)


def test_a_preset_that_is_asked_for_keeps_its_model(home):
    made = config(home, "data.path=~/64", "own-images")
    assert (made.model.name, made.data.image_size) == ("compact", 64)


def test_a_pretrained_resnet_gets_the_inputs_that_it_was_trained_on(home):
    made = config(home, "data.path=~/64 model.name=resnet18 model.pretrained=imagenet")
    assert (made.data.image_size, made.data.pixels, made.train.epochs) == (224, "imagenet", 1)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("data.path=~/64 rounds=0", "has not been trained"),
        ("data.path=~/63 model.unfreeze=2", "model.unfreeze"),
        ("data.path=~/64 model.unfreeze=2 privacy.epsilon=3", "neither unfrozen nor cut"),
        ("data.path=~/64 bise.enabled=true bise.mac_sparsity=0.3 bise.where=central", "nor cut"),
    ],
)
def test_what_cannot_work_is_refused(home, words, cause):
    with pytest.raises(UserError, match=cause):
        config(home, words)
