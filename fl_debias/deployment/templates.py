"""The text files that `deploy` writes."""

import json

# Registering and unregistering nodes are fleet routes too, but the operator's business.
FLEET_ROUTES = (
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "pull-messages",
    "push-messages",
    "get-run",
    "get-fab",
    "pull-object",
    "push-object",
    "confirm-message-received",
)
INSTALLATION = "/opt/fl-debias/.venv"
SERVICE_HOME = "/var/lib/fl-debias"


def nginx_config(listen: list[str], control_port: int) -> str:
    """Exact routes, each to a fixed target: no spelling of a path leads anywhere else."""
    listeners = "".join(f"        listen {address} ssl;\n" for address in listen)
    routes = "".join(
        f"        location = /v1/fleet/{route} {{\n"
        f"            proxy_pass https://superlink/v1/fleet/{route};\n"
        "        }\n"
        for route in FLEET_ROUTES
    )
    scratch = "".join(
        f"    {kind}_temp_path nginx-temp;\n"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    return f"""\
# Written by `fl-debias deploy`. The SuperLink's own port is on loopback, and sites get the fleet
# routes alone.
daemon off;
pid nginx.pid;
error_log stderr warn;
events {{ worker_connections 4096; }}

http {{
    access_log off;
    server_tokens off;
{scratch}
    upstream superlink {{
        server 127.0.0.1:{control_port};
        keepalive 16;
        keepalive_timeout 3s;
    }}

    server {{
{listeners}        ssl_certificate server.crt;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.2 TLSv1.3;

        # Flower sends arrays in pieces of 5 MB. They stream through, and never touch the disk.
        client_max_body_size 64m;
        proxy_request_buffering off;
        proxy_max_temp_file_size 0;
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_ssl_verify on;
        proxy_ssl_name localhost;
        proxy_ssl_protocols TLSv1.2 TLSv1.3;
        proxy_ssl_trusted_certificate ca.crt;

{routes}        location / {{
            return 403;
        }}
    }}
}}
"""


def node_config(site: str) -> str:
    return f"""\
# This site's own choices. The coordinator cannot change them. Paths are relative to this folder.
name = {json.dumps(site, ensure_ascii=False)}
data-path = "data"   # the file or folder to train on
state-dir = "state"  # private state and finished models: back it up

[policy]
secure = true      # refuse a run without secure sums. A federation of two sites needs false
min-sites = 3      # the fewest sites, with this one, in any sum that it joins
approve = false    # hold each run until `fl-debias approve` has shown and approved its settings
evaluate = true    # let a run score a finished model on all the rows
modules = []       # the modules that a run may name as its model, algorithm, data or augmentation
pretrained = []    # the models that a run may load or download here, beside the default ones
# epsilon = 8      # refuse a run without privacy.epsilon, or beyond this total over all runs

# [policy.offers]  # only these columns, each only in these roles
# label = ["outcome"]
# features = ["age", "cholesterol"]
# bias = ["sex"]

# Where this site writes its table in another way than the federation:
# [columns]
# Geschlecht = "sex"
# [codes.sex]
# M = "male"
# [units]
# cholesterol = 38.67
"""


def systemd_unit(role: str) -> str:
    """`role` is coordinator or site."""
    return f"""\
[Unit]
Description=fl-debias {role}
After=network-online.target
Wants=network-online.target
StartLimitIntervalSec=0

[Service]
User=fl-debias
ExecStart={INSTALLATION}/bin/fl-debias serve {SERVICE_HOME}/{role}
Restart=always
RestartSec=10
RestartPreventExitStatus=2
KillMode=mixed
UMask=0077
NoNewPrivileges=true
{"AmbientCapabilities=CAP_NET_BIND_SERVICE" if role == "coordinator" else "PrivateTmp=true"}

[Install]
WantedBy=multi-user.target
"""
