"""What lets a secure run resume without asking other clients for a sum that it already has."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path

from torch import Tensor

from fl_debias.base import storage
from fl_debias.config.model import OPERATIONAL
from fl_debias.folders.run import RunFolder
from fl_debias.protocol.envelopes import Order, pack, unpack
from fl_debias.protocol.ledger import Ledger
from fl_debias.protocol.masks import text
from fl_debias.protocol.secure import Deal, Offer

_KEPT_OF_A_KIND = 4  # more than lie between two checkpoints


@dataclass(frozen=True)
class Lifting:
    """What the server needs to take the masks off a sum."""

    deal: Deal
    occasion: str


@dataclass(frozen=True)
class Kept:
    words: Tensor  # and at their end, the rows withheld
    heard: list[str]
    lifting: Lifting | None = None  # while the words are still masked


class Journal:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.path = folder, folder.path / "secure"
        self.ledger = Ledger(self.path / "ledger", folder.config().is_deployed)
        self._earlier = set(self.path.glob("sums/*/*.safetensors"))

    def offers(self) -> dict[str, Offer]:
        path = self.path / "keys.json"
        stored = storage.read_json(path)["offers"] if path.exists() else {}
        return {name: unpack(Offer, offer, {}) for name, offer in stored.items()}

    def keep_offers(self, offers: dict[str, Offer]) -> None:
        stored = {name: asdict(offer) for name, offer in offers.items()}
        storage.write_json(self.path / "keys.json", {"offers": stored})

    def place(self, order: Order, digest: str, clients: list[str], what: str) -> Path:
        """A sum holds for as long as nothing changes that the clients' answers depend on."""
        recipe = {k: v for k, v in order.briefing.config.items() if k not in OPERATIONAL}
        name = hashlib.sha256(text(what, digest, recipe, order.briefing.edition, clients))
        return self.path / "sums" / order.kind / f"{name.hexdigest()[:32]}.safetensors"

    def recall(self, place: Path) -> Kept | None:
        if place not in self._earlier or not place.exists():
            return None
        tensors, fields = storage.read_tensors(place)
        return unpack(Kept, fields, tensors)

    def keep(self, place: Path, kept: Kept) -> None:
        # Simulated clients can always be asked again, and until start-up is over, data may change.
        if not self.folder.sites_file.exists():
            return
        fields, tensors = pack(kept)
        storage.write_tensors(place, tensors, fields)
        others = set(place.parent.glob("*.safetensors")) - {place}
        for old in sorted(others, key=lambda path: -path.stat().st_mtime_ns)[_KEPT_OF_A_KIND - 1 :]:
            old.unlink()
