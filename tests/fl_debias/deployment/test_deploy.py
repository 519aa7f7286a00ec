"""The folders that `deploy` writes, and what `serve` refuses to start."""

import json
import os
import shutil
import tomllib
from pathlib import Path

import pytest
from cryptography import x509

from fl_debias.base.console import plain_console
from fl_debias.base.errors import UserError
from fl_debias.commands.apps import EXECUTOR
from fl_debias.config.resolve import resolve
from fl_debias.deployment import keys
from fl_debias.deployment.generate import deploy, make_site_key
from fl_debias.deployment.serve import ready, serve, trust
from fl_debias.deployment.status import print_status
from fl_debias.folders.deployment import CoordinatorFolder, Policy, SiteFolder
from fl_debias.launch.superlink import free_port
from fl_debias.preflight import with_sites

OUT = Path("federation")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_private_keys_are_their_owners_alone_and_each_is_in_one_folder():
    previous = os.umask(0)
    try:
        deploy("localhost", ["north", "south"], OUT)
    finally:
        os.umask(previous)
    private = {path: content for path, content in files().items() if b"PRIVATE KEY" in content}
    assert {f"{path.parent.name}/{path.name}" for path in private} == {
        *("coordinator/ca.key", "coordinator/server.key", "north/node.key", "south/node.key")
    }
    assert len(set(private.values())) == 4
    assert {path.stat().st_mode & 0o777 for path in private} == {0o600}


@pytest.mark.parametrize(
    ("host", "name", "listen"),
    [
        ("FL.example.org", "fl.example.org", "8443"),
        ("192.0.2.7:443", "192.0.2.7", "443"),
        ("[2001:db8::1]:9000", "2001:db8::1", "[::]:9000"),
        ("localhost", "localhost", "127.0.0.1:8443"),
    ],
)
def test_the_certificate_and_the_proxy_follow_the_host(host, name, listen):
    make_site_key(SiteFolder(Path("own")))
    site = deploy(host, ["north=own/node.pub"], OUT)["north"]
    coordinator = CoordinatorFolder(OUT / "coordinator")
    certificate = x509.load_pem_x509_certificate(coordinator.certificate.read_bytes())
    certificate.verify_directly_issued_by(
        x509.load_pem_x509_certificate(site.authority.read_bytes())
    )
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert name in {str(each.value) for each in names}
    assert f"listen {listen} ssl;" in coordinator.proxy_config.read_text()


SAVED = {
    "clean": lambda key: key.encode(),
    "comment": lambda key: f"{key} it@north hospital\r\n".encode(),
    "wrapped": lambda key: f"\n{key[:70]}\r\n{key[70:140]}\r\n{key[140:]}\n".encode(),
    "utf-16": lambda key: key.encode("utf-16"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_site_hands_over_only_its_public_key(form):
    key = make_site_key(SiteFolder(Path("own")))
    Path("north.pub").write_bytes(SAVED[form](key))
    assert not deploy("localhost", ["north=north.pub"], OUT)["north"].key.exists()
    assert CoordinatorFolder(OUT / "coordinator").sites() == {"north": key}


def test_deploying_again_adds_a_site_and_keeps_the_others_working():
    north = deploy("localhost", ["north"], OUT)["north"]
    north.node_config.write_text("edited")
    before = files()
    deploy("localhost", ["north", "south"], OUT)
    changed = {path.name for path, content in before.items() if path.read_bytes() != content}
    assert changed == {"server.crt", "server.key", "peers.txt"}
    config = resolve("demo", {"coordinator": str(OUT / "coordinator"), "privacy.secure": False})
    assert (with_sites(config).sites, config.quorum) == (["north", "south"], 0.5)


def test_every_site_has_a_policy_and_a_fingerprint_of_its_peers():
    north = deploy("localhost", ["north", "east", "south"], OUT)["north"]
    north.node_config.write_text('name = "north"\ndata-path = "data"\nstate-dir = "state"\n')
    sites = deploy("localhost", ["west"], OUT)
    assert north.node().policy == sites["west"].node().policy == Policy()
    assert "only secure sums over 3 or more" in trust(north)
    assert north.peers() == CoordinatorFolder(OUT / "coordinator").sites()

    def fingerprint(site):
        return trust(site).splitlines()[1]

    assert fingerprint(north) == fingerprint(sites["west"])
    north.write_peers(north.peers() | {"east": make_site_key(SiteFolder(Path("own")))})
    assert fingerprint(north) != fingerprint(sites["west"])


def test_a_site_of_the_last_release_keeps_its_key_and_remembers_its_first_sum():
    released = Path(__file__).parents[2] / "released/126546d"
    site = SiteFolder(shutil.copytree(released / "private/keys/sites/a", Path("a")))
    shutil.copytree(released / "sites/a", site.node().state_dir)
    site.key.chmod(0o600)
    (site.path / "data").mkdir()
    before = files()
    ready(site)
    crowds = site.node().state_dir / "crowds.json"
    assert json.loads(crowds.read_text())["crowds"] == [["a", "b", "c"]]
    assert before.items() < files().items()
    assert site.node().state_dir.stat().st_mode & 0o777 == 0o700
    assert site.node().policy.secure


def test_two_sites_must_each_allow_plain_replies():
    north = deploy("localhost", ["north", "south"], OUT)["north"]
    (north.path / "data").mkdir()
    with pytest.raises(UserError, match="`secure = false`"):
        serve(north.path, EXECUTOR, plain_console())
    editing("secure = true", "secure = false")(north)
    assert "plain replies too" in trust(north)


def test_beyond_loopback_the_coordinator_holds_no_sites_key(capsys):
    for name in "ab":
        make_site_key(SiteFolder(Path(name)))
    for entries in (["a=a/node.pub", "b=b/node.pub"], ["a"]):
        deploy("fl.example.org", entries, OUT)
    assert {path.name for path in OUT.rglob("*.key")} == {"ca.key", "server.key"}
    print_status(plain_console(), OUT / "coordinator")
    assert "pose" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("days", "said"), [(825, "lasts until"), (20, "ends in 19 days"), (-0.5, "has ended")]
)
def test_status_tells_of_a_certificate_near_its_end(monkeypatch, capsys, days, said):
    monkeypatch.setattr(keys, "SERVER_DAYS", days)
    deploy(f"localhost:{free_port()}", ["north"], OUT, free_port())
    print_status(plain_console(), OUT / "coordinator")
    output = capsys.readouterr().out
    assert f"The server's certificate {said}" in output
    assert "not running" in output
    assert "can pose as 'north'" in output


def test_a_sites_name_stays_text():
    name = '../St "Mary\'s" $(x); é'
    site = deploy("localhost", [name], OUT)[name]
    assert site.path.parent == (OUT / "sites").resolve()
    assert tomllib.loads(site.node_config.read_text())["name"] == name
    assert list(CoordinatorFolder(OUT / "coordinator").sites()) == [name]


@pytest.mark.parametrize(
    ("host", "sites", "cause"),
    [
        ("https://fl.example.org", ["a"], "not a host name"),
        ("a; include x", ["a"], "not a host name"),
        ("fl.example.org:99999", ["a"], "not a host name"),
        ("10.0.0.300", ["a"], "not a host name"),
        ("0.0.0.0", ["a"], "at which sites reach"),
        ("fl.example.org", ["a=own/node.pub", "b"], "'b' must make its own key"),
        ("localhost", ["a", "a"], "named twice"),
        ("localhost", ["a\nb"], "cannot be a site's name"),
        ("localhost", ["a=own/node.key"], "is a private key"),
        ("localhost", ["a=own/node.pub", "b=own/node.pub"], "same public key"),
        ("localhost", ["a=missing.pub"], "no file"),
    ],
)
def test_a_mistake_writes_nothing(host, sites, cause):
    make_site_key(SiteFolder(Path("own")))
    with pytest.raises(UserError, match=cause):
        deploy(host, sites, OUT)
    assert not OUT.exists()


def editing(old, new):
    return lambda site: site.node_config.write_text(site.node_config.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (editing("secure = true", 'secure = "no"'), "policy.secure is wrong"),
        (editing("min-sites = 3", "min-sites = 2"), "policy.min-sites is wrong"),
        (editing("modules =", "module ="), "policy.module is wrong"),
        (
            editing("# [policy.offers]", "[policy.offers]\nlabels = []"),
            "policy.offers.labels is wr",
        ),
        (editing("# [units]", '[units]\nchol = "mg"'), "units.chol"),
        (editing("[policy]", "[polcy]"), "unknown key 'polcy'"),
        (lambda site: site.peers_file.unlink(), "Secure sums need"),
        (lambda site: site.write_peers({"north": site.peers()["east"]}), "this site's own key"),
        (lambda site: site.key.chmod(0o644), "chmod 600"),
        (lambda site: site.key.unlink(), "is missing"),
        (lambda site: (site.path / "data").rmdir(), "Set data-path"),
        (lambda site: site.node_config.write_text('data_path = "x"'), "unknown key 'data_path'"),
    ],
)
def test_a_site_that_cannot_work_does_not_start(spoil, cause):
    site = deploy("localhost", ["north", "east", "south"], OUT)["north"]
    (site.path / "data").mkdir()
    spoil(site)
    with pytest.raises(UserError, match=cause):
        serve(site.path, EXECUTOR, plain_console())
