import pytest
import yaml

from fl_debias.base.errors import UserError
from fl_debias.config import layers
from fl_debias.config.resolve import resolve, to_yaml


def config(words="", experiment=None):
    return resolve(experiment, layers.read_overrides(words.split()))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("round=3", "'round' is unknown. Did you mean 'rounds'"),
        ("train.batchsize=3", "Did you mean 'train.batch_size'"),
        ("alpha=0.1", "Did you mean 'partition.alpha'"),
        ("model=cnn", "Did you mean 'model.name'"),
        ("rounds=many", "rounds=many is not valid"),
        ("train.lr=nan", "train.lr=nan is not valid"),
        ("clients=0", "clients=0 is not valid"),
        ("algorithm.name=fedproxx", "Did you mean 'fedprox'"),
        ("partition.kind=dirichelt", "Did you mean 'dirichlet'"),
        ("algorithm.name=nowhere:Thing", "Cannot load 'nowhere:Thing'"),
        ("algorithm.name=fedprox algorithm.mu=-1", "algorithm.mu=-1 is not valid"),
        ("rounds", "KEY=VALUE"),
        ("algorithm.mu=1", "'algorithm.mu' has no effect: algorithm.name is fedavg"),
        ("partition.kind=iid partition.alpha=1", "'partition.alpha' has no effect"),
        ("dbe.enabled=false dbe.kappa=1", "'dbe.kappa' has no effect"),
        ("algorithm.name=ditto dbe.enabled=true", "does not combine"),
        ("algorithm.name=fedper bise.enabled=true", "no global model to prune"),
        ("algorithm.name=local bise.gamma=2", "no global model"),
        ("data.name=mnist data.rho=0.9", "'data.rho' has no effect"),
        ("data.path=somewhere", "no .*somewhere"),
    ],
)
def test_a_bad_setting_is_named(words, message):
    with pytest.raises(UserError, match=message):
        config(words)


def test_an_unknown_preset_is_named():
    with pytest.raises(UserError, match="Did you mean 'biased-mnist'"):
        config(experiment="biased_mnist")


def test_a_presets_value_that_lost_its_effect_is_dropped():
    changed = config(
        "partition.file=split.csv algorithm.name=fedrep model.name=cnn", "biased-mnist"
    )
    stored = yaml.safe_load(to_yaml(changed))
    assert (changed.partition.kind, changed.clients) == ("file", None)
    assert "alpha" not in stored["partition"]
    assert stored["dbe"] == {"enabled": False}
    assert not changed.debiases


@pytest.mark.parametrize("name", layers.presets())
def test_every_preset_survives_being_stored(name, tmp_path):
    (tmp_path / "config.yaml").write_text(to_yaml(config(experiment=name)))
    assert to_yaml(config(experiment="config.yaml")) == to_yaml(config(experiment=name))


def test_outside_the_papers_presets_a_client_reports_its_exact_mean():
    for name in layers.presets():
        if (dbe := resolve(name, {}).dbe).enabled:
            assert (dbe.client_mean == "running") == name.startswith("dbe-paper"), name


def test_privacy_replaces_a_presets_recipe_and_keeps_what_the_user_set():
    plain, private = (config(words, "biased-mnist").bise for words in ("", "privacy.epsilon=8"))
    assert (plain.augment, plain.finetune.augment) == ("affine", "affine")
    assert (private.augment, private.finetune.augment) == ("none", "none")
    assert config("privacy.epsilon=8 bise.augment=flip", "biased-mnist").bise.augment == "flip"


def test_berts_rate_falls_in_a_line_from_epoch_to_epoch():
    train = resolve("bise-paper-civilcomments", {}).train
    rates = [train.rate(round_, 10) for round_ in (1, 2, 10)]
    assert rates == pytest.approx([1e-5, 9e-6, 1e-6])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    text = "# café\r\npreset: demo\r\ntrain:\r\n  lr: 1e-3\r\ndbe.enabled: no\r\nmodel:\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    assert config(experiment="mine.yaml") == config("train.lr=0.001 dbe.enabled=false", "demo")


def test_an_override_may_silence_a_files_value_but_the_file_may_not_silence_its_own(tmp_path):
    (tmp_path / "fine.yaml").write_text("dbe: {kappa: 3}")
    assert not config("dbe.enabled=false", "fine.yaml").dbe.enabled
    (tmp_path / "idle.yaml").write_text("dbe: {kappa: 3, enabled: false}")
    with pytest.raises(UserError, match="no effect"):
        config(experiment="idle.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rounds: 1\nrounds: 2", "line 2: 'rounds' is set twice"),
        ("- rounds", "must hold settings"),
        ("rounds: [", "not valid YAML"),
        ("a: &a {b: *a}", "limit"),
        ("format: 3", "upgrade"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, text, message):
    (tmp_path / "broken.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        config(experiment="broken.yaml")
