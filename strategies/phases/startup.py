"""Meet the clients: agree on a schema, count the groups, and see that nothing has changed."""

from dataclasses import asdict

import torch

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.data.agreement import agree
from fl_debias.data.dataset import natural_order
from fl_debias.preflight import require_runnable, roles
from fl_debias.protocol.requests import Sizes
from fl_debias.protocol.startup import CountGroups
from strategies.session import Session


def meet(session: Session) -> None:
    config, folder, federation = session.config, session.folder, session.federation
    # What real sites said at the start lets the run resume while some of them are away.
    is_known = folder.sites_file.exists()
    descriptions = storage.read_json(folder.sites_file)["descriptions"] if is_known else {}
    federation.transport.wait(
        is_known, lambda n: session.show_progress("sites", n, len(config.sites))
    )
    descriptions |= federation.introduce(None if is_known else 1)

    names = natural_order(descriptions)
    schema = agree({name: descriptions[name] for name in names}, config.data)
    sizes = {name: descriptions[name]["sizes"] for name in names}
    federation.agree(schema, {name: Sizes(*own) for name, own in sizes.items()})
    members, session.late, session.held_out = roles(sizes, config.late_clients)
    session.members = session.debiasers = sorted(members, key=lambda name: -sizes[name][0])

    if is_known:
        session.counts = torch.tensor(storage.read_json(folder.roster_file)["counts"])
    else:
        session.counts = federation.total(CountGroups(), session.members, "Counting", 1).sums.train
    if config.is_deployed:  # a simulation was checked before it started
        require_runnable(config, schema, sizes, session.counts)

    roster = {"schema": asdict(schema), "sizes": sizes, "counts": session.counts.tolist()}
    if not folder.roster_file.exists():
        storage.write_json(folder.roster_file, roster)
    for key, value in storage.read_json(folder.roster_file).items():
        if roster[key] != value:
            raise UserError(f"The clients' data has changed since this run began (its {key}).")
    if config.is_deployed and not is_known:
        storage.write_json(folder.sites_file, {"descriptions": descriptions})
