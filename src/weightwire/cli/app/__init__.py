"""The commands' names, flags and help."""

from typing import Annotated

import typer

import weightwire
from weightwire.cli.app.archive_commands import archive
from weightwire.cli.app.cache_commands import cache
from weightwire.cli.app.flags import (
    URI_HELP,
    ArchiveUri,
    CacheDir,
    Device,
    Exclude,
    Include,
    Insecure,
    Json,
    Listen,
    Peer,
    Revision,
    Server,
)

app = typer.Typer(
    help="Get model weights into the processes that need them. "
    "Every setting is also a WEIGHTWIRE_* variable, and the token is only that: WEIGHTWIRE_TOKEN.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,  # They can print local variables, the token among them.
)
app.add_typer(cache, name="cache")
app.add_typer(archive, name="archive")


def _print_version(asked: bool) -> None:
    if asked:
        print(weightwire.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


@app.command()
def serve(
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where to listen.", show_default="127.0.0.1:8001"),
    ] = None,
    http: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where to serve the page, metrics and probes."),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="sqlite://PATH, redis://HOST, rediss://HOST or kubernetes://NAMESPACE.",
            show_default="in memory",
        ),
    ] = None,
    access: Annotated[
        str | None, typer.Option(metavar="FILE", help="Rules on who reads and publishes what.")
    ] = None,
    origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="What it downloads for stock clients, such as hf://org/*. May be repeated.",
            show_default="nothing",
        ),
    ] = None,
    insecure: Insecure = False,
    json: Json = False,
) -> None:
    """Run the coordinator."""
    from weightwire.cli.services import run_coordinator

    rest = {"access": access, "origins": origin or None, "insecure": insecure or None}
    run_coordinator(listen, http, store, json, **rest)


@app.command()
def seed(
    uris: Annotated[list[str], typer.Argument(metavar="URI...", help=URI_HELP)],
    revision: Revision = None,
    include: Include = None,
    exclude: Exclude = None,
    cache_dir: CacheDir = None,
    cache_bytes: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The cache's limit.", show_default="half of its disk"),
    ] = None,
    server: Server = None,
    host: Annotated[str | None, typer.Option(help="The address that readers dial.")] = None,
    port: Annotated[
        str | None, typer.Option(help="The port that readers dial, or a range.")
    ] = None,
    drain_timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="How long it serves its readers once stopped.",
            show_default="20",
        ),
    ] = None,
    insecure: Insecure = False,
    json: Json = False,
) -> None:
    """Hold models on disk, and serve each as files and as tensors."""
    from weightwire.cli.services import run_seed

    where = {"server": server, "host": host, "port": port, "insecure": insecure or None}
    disk = {"cache_dir": cache_dir, "cache_bytes": cache_bytes}
    run_seed(uris, revision, (include or None, exclude), drain_timeout, json, **where, **disk)


@app.command()
def pull(
    uri: Annotated[str, typer.Argument(help=URI_HELP)],
    to: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Where the files go.", show_default="a cache"),
    ] = None,
    revision: Revision = None,
    include: Include = None,
    exclude: Exclude = None,
    server: Server = None,
    insecure: Insecure = False,
    json: Json = False,
) -> None:
    """Fetch a model's files, from peers first, and print the folder that has them."""
    from weightwire.cli.files import pull_files

    choice = (include or None, exclude)
    pull_files(uri, to, revision, choice, json, server=server, insecure=insecure or None)


@app.command()
def status(server: Server = None, json: Json = False) -> None:
    """List versions, their holders with load and place, and the transfers under way."""
    from weightwire.cli.admin import show_status

    show_status(server, json)


@app.command()
def retire(model: str, version: str, server: Server = None, uri: ArchiveUri = None) -> None:
    """Stop offering a version, and free its name, in the archive too."""
    from weightwire.cli.admin import retire_version

    retire_version(server, uri, model, version)


@app.command()
def drain(
    holder: Annotated[str, typer.Argument(help="A name that `status` shows, or HOST:PORT.")],
    server: Server = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long to wait.", show_default="300")
    ] = None,
) -> None:
    """Stop a holder taking readers, and wait for those that it has."""
    from weightwire.cli.admin import drain_holder

    drain_holder(server, holder, timeout)


@app.command()
def bench(
    listen: Listen = None,
    peer: Peer = None,
    device: Device = "cpu",
    suite: Annotated[
        str | None,
        typer.Option(
            help="pull, for one reader, or sync, for trainers and rollout workers.",
            show_default="pull",
        ),
    ] = None,
    part: Annotated[
        list[str] | None, typer.Option(help="Of sync: steps, slices or plans.", show_default="all")
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(metavar="REGEX", help="Of pull: only such cases, and their baselines."),
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="dense or moe.", show_default="both")
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            help="Each model's size. It takes up to 6 times this in memory.",
            show_default="2.06GB for pull, less for sync",
        ),
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Timed rounds, after the first.", show_default="5")
    ] = None,
    time_limit: Annotated[
        str | None,
        typer.Option(
            metavar="SECONDS",
            help="Of pull: cut rounds, and stop slow cases, to end in this time.",
            show_default="420 for a device on one host, else none",
        ),
    ] = None,
    insecure: Insecure = False,
    json: Json = False,
) -> None:
    """Measure transfers on this host or between two, each beside its limit or baseline."""
    from weightwire.cli.bench.run import run_bench

    run_bench(
        shape,
        size,
        rounds,
        json,
        suite=suite,
        parts=part,
        only=only,
        time_limit=time_limit,
        device=device,
        listen=listen,
        peer=peer,
        insecure=insecure or None,
    )


@app.command()
def doctor(
    server: Server = None,
    listen: Listen = None,
    peer: Peer = None,
    device: Device = "cpu",
    insecure: Insecure = False,
    json: Json = False,
) -> None:
    """Find what would stop or slow a transfer, on this host or between two, and give the fix."""
    from weightwire.cli.doctor.run import run_doctor

    run_doctor(server, json, listen=listen, peer=peer, device=device, insecure=insecure or None)


@app.command()
def demo(json: Json = False) -> None:
    """Fill several replicas of a real model at once, killing one on the way."""
    from weightwire.cli.demo.run import run_demo

    run_demo(json)
