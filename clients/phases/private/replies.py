"""The last noised replies that a client sent. A repeated request gets the same, at no new cost."""

from pathlib import Path

from clients.node.client import Client
from clients.node.ledger import note_spending
from clients.node.site import Site
from fl_debias.base import storage
from fl_debias.base.tensors import Tensors
from fl_debias.protocol.private.account import Account
from fl_debias.protocol.releases import Noised, Release

_KEPT_OF_A_KIND = 3  # a server may fall back by one checkpoint


class Replies:
    def __init__(self, client: Client) -> None:
        # Apart for each account: one that held another's reply could give two sums that differ
        # by only this client's share of the noise.
        self.folder = client.folder / "released" / client.account_file.stem
        self.account, self.durable = Account(client.account_file), client.is_real
        self.client = client

    def recall(self, digest: str) -> tuple[Noised, int] | None:
        """The reply, and among how many clients its noise was shared."""
        if not (path := self._path(digest)).exists():
            return None
        values, fields = storage.read_tensors(path)
        return Noised(values), fields["makers"]

    def last(self, kind: type[Release]) -> Noised | None:
        found = [self.recall(digest) for digest in self._digests(kind)[-1:]]
        return found[0][0] if found and found[0] else None

    def keep(self, digest: str, request: Release, values: Tensors, makers: int) -> None:
        """With the account, which has this release in it. Both are on the disk afterwards."""
        path, fields = self._path(digest), {"makers": makers}
        if not self.account.path.exists():  # replies without an account mean that it was lost
            Account(self.account.path).save(self.durable)
        storage.write_tensors(path, values, fields, durable=self.durable)
        self.account.save(self.durable)
        if isinstance(self.client, Site):
            note_spending(self.client.node)
        if request.category == "train":  # scores may be asked for again long after
            for old in self._digests(type(request))[-_KEPT_OF_A_KIND - 1 : -_KEPT_OF_A_KIND]:
                self._path(old).unlink(missing_ok=True)

    def _digests(self, kind: type[Release]) -> list[str]:
        return [d for d, (name, *_) in self.account.releases.items() if name == kind.__name__]

    def _path(self, digest: str) -> Path:
        return self.folder / f"{digest}.safetensors"
