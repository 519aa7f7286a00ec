"""The SuperLink's process. Any user of the machine can reach its port, so a guard stands before it.

Flower protects its task routes with a secret, and its fleet routes with the sites' keys. Its
control routes, which start runs and register sites, have no protection of their own.
"""

import base64
import hmac
import time

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SITES_ROUTE = "/v1/control/sites-seen"
_KEY_HEADER = "flwr-public-key"


class Guard:
    def __init__(self, app: ASGIApp, secret: bytes, has_sites: bool) -> None:
        self.app, self.secret, self.has_sites = app, secret, has_sites
        self.seen: dict[
            str, tuple[float, str]
        ] = {}  # by a site's public key: when, and its version

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, app = scope.get("path", ""), self.app
        if scope["type"] == "lifespan" or path.startswith("/v1/runtime/"):
            pass
        elif self.has_sites and path.startswith("/v1/fleet/"):
            send = self._noting(Headers(scope=scope), path.endswith("/deactivate-node"), send)
        elif not hmac.compare_digest(_user(Headers(scope=scope)), self.secret):
            app = PlainTextResponse("This SuperLink belongs to another user or run.", 403)
        elif path == SITES_ROUTE:
            now = time.monotonic()
            app = JSONResponse({key: [now - at, own] for key, (at, own) in self.seen.items()})
        # Flower would take that header for a login of its own.
        headers = [pair for pair in scope.get("headers", ()) if pair[0] != b"authorization"]
        await app({**scope, "headers": headers}, receive, send)

    def _noting(self, headers: Headers, is_leaving: bool, send: Send) -> Send:
        """Flower answers with 200 only once it has checked the site's signature."""

        async def note(message: Message) -> None:
            if message.get("status") == 200 and (key := headers.get(_KEY_HEADER)):
                self.seen[key] = time.monotonic(), _user(headers)[:40].decode("ascii", "replace")
                if is_leaving:
                    del self.seen[key]
            await send(message)

        return note


def _user(headers: Headers) -> bytes:
    """Of an address such as USER@HOST, which is all that Flower's clients let a caller choose."""
    try:
        return base64.b64decode(headers.get("authorization", "")[len("Basic ") :]).partition(b":")[
            0
        ]
    except ValueError:
        return b""


def main() -> None:
    """Takes the arguments of `flower-superlink`."""
    from fl_debias.launch import internals

    internals.serve_superlink(Guard)


if __name__ == "__main__":
    main()
