"""The command line. Commands import what they need, so that --help does not wait for torch."""

import signal
import sys

import typer

from fl_debias.base.console import plain_console
from fl_debias.base.errors import RunError, UserError
from fl_debias.cli import operating, runs
from fl_debias.commands.ahead import head_start

app = typer.Typer(
    help="Federated learning that removes client bias (DBE) and shortcuts (BISE).",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",  # without it, typer 0.20 prints "\[required]"
)
app.add_typer(runs.app)
app.add_typer(operating.app)


def main() -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(stop, signal.default_int_handler)
    try:
        with head_start(sys.argv[1:]):
            app()
    except (UserError, RunError, OSError) as error:
        plain_console(stderr=True).print(f"Error: {error}")
        sys.exit(2 if isinstance(error, UserError) else 1)
