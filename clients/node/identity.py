"""A real site's own key, and those of its peers. Both are in its folder, not in any message."""

from functools import lru_cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fl_debias.base.errors import UserError
from fl_debias.folders.deployment import SiteFolder

_SCHEME = ec.ECDSA(hashes.SHA384())


class Identity:
    def __init__(self, folder: SiteFolder) -> None:
        if not (folder.key.is_file() and folder.peers_file.is_file()):
            raise UserError(
                f"secure sums need {folder.key.name} and {folder.peers_file.name} in its folder. "
                f"Repeat `fl-debias deploy`, and give each site its {folder.peers_file.name}."
            )
        self.folder, self.peers = folder, folder.peers()

    def sign(self, message: bytes) -> str:
        key = serialization.load_ssh_private_key(self.folder.key.read_bytes(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return key.sign(message, _SCHEME).hex()

    def verify(self, peer: str, message: bytes, signature: str) -> None:
        listed = self.folder.peers_file.name
        if peer not in self.peers:
            raise UserError(f"the run includes '{peer}', which is not in its {listed}.")
        if not _is_signed(self.peers[peer], message, signature):
            raise UserError(f"the key offered for '{peer}' does not match the one in its {listed}.")


@lru_cache(1024)
def _is_signed(public_key: str, message: bytes, signature: str) -> bool:
    try:
        key = serialization.load_ssh_public_key(public_key.encode())
        if not isinstance(key, ec.EllipticCurvePublicKey):
            return False
        key.verify(bytes.fromhex(signature), message, _SCHEME)
    except (InvalidSignature, ValueError):
        return False
    return True
