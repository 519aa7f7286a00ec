"""A coordinator and four sites, set up as docs/sites.md says, with nothing relaxed."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from fl_debias.deployment.generate import deploy, make_site_key
from fl_debias.folders.deployment import SiteFolder
from fl_debias.folders.run import RunFolder
from tests.support.commands import Command
from tests.support.network import Network

SITES = ("0", "1", "2", "3")


def _children(process):
    with suppress(psutil.Error):
        return process.children()
    return []


class Deployment:
    def __init__(self, root):
        self.network = network = Network("coordinator", *SITES)
        self.root, self.services, self.commands = root, {}, []
        self.address = f"{network.addresses['coordinator']}:{network.port}"

    def __enter__(self):
        try:
            self._set_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _set_up(self):
        for site in SITES:
            make_site_key(SiteFolder(self.folder(site)))
        entries = [f"{site}={self.folder(site) / 'node.pub'}" for site in SITES]
        written = deploy(self.address, entries, self.root / "federation", self.network.other_port)
        self.serve("coordinator")
        for site in SITES:
            shutil.copytree(written[site].path, self.folder(site), dirs_exist_ok=True)
            (self.folder(site) / "data").mkdir()
            (self.folder(site) / "state").mkdir(0o755)
            self.serve(site)

    def folder(self, host):
        return self.root / ("federation/coordinator" if host == "coordinator" else host)

    def give(self, data, *edits):
        """Each site's data for the next run, and (site, old, new) edits to its node.toml."""
        for site in SITES:
            text = (self.root / "federation/sites" / site / "node.toml").read_text()
            text = text.replace('"data"', f"'{Path(data[site]).resolve()}'")
            for old, new in (edit[1:] for edit in edits if edit[0] == site):
                text = text.replace(old, new)
            (self.folder(site) / "node.toml").write_text(text)

    def serve(self, host):
        self.services[host] = self.command("serve", self.folder(host), on=host)

    def command(self, *words, on="coordinator"):
        self.commands.append(Command(*words, prefix=self.network.on(on)))
        return self.commands[-1]

    def run(self, out, *words):
        where = f"coordinator={self.folder('coordinator')}"
        return self.command("run", *words, where, "--out", out), RunFolder(Path(out))

    def copy_at(self, site, folder):
        """The site's own folder for a run."""
        return RunFolder(self.folder(site) / "state" / folder.identity())

    def workers(self, site):
        """They are the children of the site's fork server."""
        forked = self.services[site].under("forkserver")
        return [child for process in forked for child in _children(process)]

    def __exit__(self, *exception):
        for command in self.commands:
            command.process.terminate()
        for command in self.commands:
            command.process.wait(60)
            print(command.process.args[-3:], command.output()[-2000:])
        self.network.close()
