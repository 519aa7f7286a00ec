"""The commands that set up a federation, and look after it and its runs."""

from pathlib import Path
from typing import Annotated

import typer

from fl_debias.base.console import plain_console, print_table

app, console = typer.Typer(), plain_console()

Site = Annotated[Path, typer.Argument(metavar="DIR", help="The site's folder.")]


@app.command()
def keygen(path: Site) -> None:
    """At a site: make its key, of which only the public half leaves."""
    from fl_debias.deployment.generate import make_site_key
    from fl_debias.folders.deployment import SiteFolder

    make_site_key(site := SiteFolder(path))
    console.print(f"Hand {site.public_key} to the coordinator. {site.key} stays here.")


@app.command()
def deploy(
    host: Annotated[
        str, typer.Argument(metavar="HOST[:PORT]", help="Where sites reach the coordinator.")
    ],
    sites: Annotated[
        list[str],
        typer.Argument(metavar="SITE=KEY.pub...", help="On localhost, names alone will do."),
    ],
    out: Annotated[Path, typer.Option(help="A new folder, or one to add sites to.")] = Path(
        "federation"
    ),
    control_port: Annotated[
        int | None, typer.Option(help="The SuperLink's, on loopback; by default PORT + 1.")
    ] = None,
    _private: Annotated[bool, typer.Option("--private", hidden=True)] = True,  # all sites are
) -> None:
    """Write a coordinator's folder, and one for each site."""
    from fl_debias.deployment.generate import deploy as write

    rows = [
        [name, str(site.path), "in the folder" if site.key.exists() else "the site's own"]
        for name, site in write(host, sites, out, control_port).items()
    ]
    print_table(console, [["site", "folder", "private key"], *rows], numbers=False)
    console.print(f"The coordinator's folder is {(out / 'coordinator').resolve()}.")
    console.print(
        "Each site copies its folder's files beside its key, and names its data in node.toml. "
        "Then run `fl-debias serve FOLDER` on every machine."
    )


@app.command()
def serve(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="A folder from `deploy`.")],
) -> None:
    """Run a coordinator or a site, and restart it whenever it stops."""
    from fl_debias.commands.apps import EXECUTOR
    from fl_debias.deployment.serve import serve as keep_running

    keep_running(path, EXECUTOR, console)


@app.command()
def status(
    path: Annotated[
        Path, typer.Argument(metavar="DIR", help="A run's, a coordinator's or a site's folder.")
    ],
) -> None:
    """Show a run's state, or which sites are connected, their versions, and the certificates."""
    from fl_debias.deployment.status import print_status

    print_status(console, path)


@app.command()
def stop(path: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]) -> None:
    """End a run, wherever on this machine its command is. `resume` continues it."""
    from fl_debias.launch.state import stop as end

    console.print(end(path))


@app.command()
def approve(
    path: Site,
    code: Annotated[
        str | None, typer.Argument(help="A waiting run's code. Without it, they are shown.")
    ] = None,
) -> None:
    """At a site: show the runs that wait, with their settings, or approve one."""
    from fl_debias.commands.oversight import approve as decide

    decide(console, path, code)


@app.command()
def sent(
    path: Site,
    run: Annotated[
        str | None, typer.Argument(help="A run's name, or its beginning. By default, every run.")
    ] = None,
) -> None:
    """At a site: say in plain words all that it has sent."""
    from fl_debias.commands.oversight import print_sent

    print_sent(console, path, run)


@app.command()
def copies(
    path: Annotated[
        Path, typer.Argument(metavar="DIR", help="A run's or a site's folder, or a data.cache.")
    ] = Path("data"),
    remove: Annotated[
        bool, typer.Option("--remove", help="They are made again if needed.")
    ] = False,
) -> None:
    """Find the decoded images and cached features that were made from your data."""
    from fl_debias.commands.copies import find_copies

    console.print(find_copies(path, remove))
