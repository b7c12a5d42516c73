"""The ``fedsift deploy`` commands that change a consortium: its members, keys and certificate.

Each prints the `Summary` of its Python form, which it imports when it is called.
"""

from typing import Annotated

import typer

from fedsift.core.errors import InputError

app = typer.Typer(rich_markup_mode=None)

ServerArgument = Annotated[
    str, typer.Argument(metavar="DIR", help="The deployment's folder, from `deploy init`.")
]
SiteArgument = Annotated[str, typer.Argument(metavar="SITE_DIR", help="The site's folder.")]
NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The site's name.")]


@app.command("add")
def add_command(
    folder: ServerArgument,
    name: NameArgument,
    data: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="For a site on this machine: its table or its folder."),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The public key that the site made with `deploy key`."),
    ] = None,
) -> None:
    """At the server: admit a site, or a site's new key."""
    from fedsift.deploy.setup.addition import add

    print(add(folder, name, data=data, key=key))


@app.command("remove")
def remove_command(
    folder: ServerArgument,
    name: NameArgument,
    force: Annotated[
        bool,
        typer.Option("--force", help="Even if an unfinished run or privacy.least-sites needs it."),
    ] = False,
) -> None:
    """At the server: revoke a site. Its folder and all runs stay."""
    from fedsift.deploy.setup.removal import remove

    print(remove(folder, name, force=force))


@app.command("renew")
def renew_command(
    folder: ServerArgument,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="A new address at which sites reach the server."),
    ] = None,
    switch: Annotated[
        bool,
        typer.Option("--switch", help="Use the new certificate, which the sites have accepted."),
    ] = False,
) -> None:
    """At the server: renew its certificate, or change its address."""
    from fedsift.deploy.setup.renewal import renew

    print(renew(folder, address=address, switch=switch))


@app.command("key")
def key_command(folder: SiteArgument) -> None:
    """At a site: make a new key that the server never sees."""
    from fedsift.deploy.setup.acceptance import make_key

    print(make_key(folder))


@app.command("accept")
def accept_command(
    folder: SiteArgument,
    roster: Annotated[
        str, typer.Argument(metavar="FILE", help="The roster.txt from the server's operator.")
    ],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    keep_address: Annotated[
        bool,
        typer.Option("--keep-address", help="Go on dialling the address in deployment.toml."),
    ] = False,
) -> None:
    """At a site: see what a new roster changes, and take it up."""
    from fedsift.deploy.setup.acceptance import accept

    print(accept(folder, roster, keep_address=keep_address, confirm=None if yes else _ask))


@app.command("upgrade")
def upgrade_command(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The server's folder, or a site's.")],
) -> None:
    """Rewrite a folder's compose file, image and guide."""
    from fedsift.deploy.setup.upgrading import upgrade

    print(upgrade(folder))


def _ask(changes: str) -> bool:
    print(changes)
    print("Compare that fingerprint with the other sites' by telephone, not through the server.")
    print("Check any new certificate or address with the server's operator.")
    try:
        return input("Accept this roster? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        raise InputError("Nobody answered, so nothing has changed. --yes does not ask.") from None
