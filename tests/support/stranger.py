"""Another user of this machine, who tries the doors of the processes that a test has started.

python stranger.py http ADDRESS AUTHORITY PATH... | ray PORT TOKEN | read PATH...
"""

import http.client
import os
import ssl
import subprocess
import sys
from pathlib import Path

NOBODY = 65534
# One of each kind: start a run, see the sites, take a task, take messages, and pose as a site.
ROUTES = (
    *("/v1/control/start-run", "/v1/control/register-node", "/v1/control/sites-seen"),
    *("/v1/runtime/acquire-task", "/v1/runtime/pull-messages", "/v1/fleet/pull-messages"),
    "/v1/runtime/../control/start-run",
)


def tries(*words, prefix=()):
    """What it got at each door. Only root can become another user; others try as themselves."""
    command = [*prefix, sys.executable, "-P", __file__, *map(str, words)]
    return subprocess.check_output(command, text=True, timeout=120).split()


def _become_nobody():
    """After the imports, since that user may not be able to read this Python."""
    "".encode("idna")
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)


def _http(address, authority, *paths):
    tls = {"context": ssl.create_default_context(cafile=authority)} if authority else {}
    kind = http.client.HTTPSConnection if tls else http.client.HTTPConnection
    _become_nobody()
    for path in paths:
        connection = kind(address, **tls)
        connection.request("POST", path, b"", {"Content-Type": "application/protobuf"})
        yield connection.getresponse().status


def _ray(port, token):
    """Without the token, and then with it."""
    import grpc
    from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

    _become_nobody()
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    ask = gcs_service_pb2_grpc.NodeInfoGcsServiceStub(channel).GetClusterId
    for login in ([], [("authorization", f"Bearer {token}")]):
        try:
            ask(gcs_service_pb2.GetClusterIdRequest(), metadata=login, timeout=60)
            yield "OK"
        except grpc.RpcError as error:
            yield error.code().name


def _read(*paths):
    """From the folder above each, so that only its own permissions count."""
    above = [os.open(Path(path).parent, os.O_RDONLY) for path in paths]
    _become_nobody()
    for folder, path in zip(above, paths, strict=True):
        yield "open" if os.access(Path(path).name, os.R_OK, dir_fd=folder) else "closed"


if __name__ == "__main__":
    print(*{"http": _http, "ray": _ray, "read": _read}[sys.argv[1]](*sys.argv[2:]))
