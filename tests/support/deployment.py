"""A coordinator and three sites, set up by the commands of docs/deployment.md."""

import shutil
from pathlib import Path

from fl_debias.folders.run import RunFolder
from tests.support.commands import Command
from tests.support.network import Network

SITES = ("0", "1", "2")


class Deployment:
    def __init__(self, *experiment, private=False):
        self.network = network = Network("coordinator", *SITES)
        self.root, self.services, self.commands = Path.cwd(), {}, []
        self.address = f"{network.addresses['coordinator']}:{network.port}"
        self.experiment, self.private = experiment, private

    def __enter__(self):
        try:
            self._set_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _set_up(self):
        partition = Command("partition", *self.experiment, "--out", "parts")
        Command("keygen", "own").finish()
        ports = (self.address, "--control-port", self.network.other_port)
        Command(
            "deploy", *ports, "0", "1", "2=own/node.pub", *["--private"] * self.private
        ).finish()
        self.serve("coordinator")
        shutil.move("own/node.key", self.folder("2"))
        partition.finish()
        for site in SITES:
            shutil.move(f"parts/{site}", self.folder(site) / "data")
            self.serve(site)

    def folder(self, host):
        return self.root / "federation" / (host if host == "coordinator" else f"sites/{host}")

    def serve(self, host):
        self.services[host] = self.command("serve", self.folder(host), on=host)

    def command(self, *words, on="coordinator"):
        self.commands.append(Command(*words, prefix=self.network.on(on)))
        return self.commands[-1]

    def run(self, out, *settings):
        where = f"coordinator={self.folder('coordinator')}"
        command = self.command("run", "parts/experiment.yaml", where, *settings, "--out", out)
        return command, RunFolder(Path(out))

    def copy_at(self, site, folder):
        """The site's own folder for a run."""
        return RunFolder(self.folder(site) / "state" / folder.identity())

    def __exit__(self, *exception):
        for command in self.commands:
            command.process.terminate()
        for command in self.commands:
            command.stop()
            print(command.process.args[-3:], command.output()[-3000:])
        self.network.close()
