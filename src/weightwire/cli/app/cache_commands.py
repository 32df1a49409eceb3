"""`weightwire cache`."""

from typing import Annotated

import typer

from weightwire.cli.app.flags import CacheDir, Json, OneModel

cache = typer.Typer(help="Look after the disk cache that `seed` fills.", no_args_is_help=True)


@cache.command("list")
def list_cache(cache_dir: CacheDir = None, json: Json = False) -> None:
    """List what it holds, with the next to be evicted first."""
    from weightwire.cli.files import list_entries

    list_entries(cache_dir, json)


@cache.command()
def remove(
    model: Annotated[str | None, typer.Argument(help="As `cache list` shows it.")] = None,
    version: Annotated[str | None, typer.Argument(help="Or its first characters.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="All that is not in use.")] = False,
    cache_dir: CacheDir = None,
) -> None:
    """Remove a model, or one version of it, unless it is in use."""
    from weightwire.cli.files import remove_entries

    remove_entries(cache_dir, model, version, everything)


@cache.command()
def verify(
    model: OneModel = None,
    version: Annotated[str | None, typer.Argument(help="Or its first characters.")] = None,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Read every file, and compare it with the digests from when it was fetched."""
    from weightwire.cli.files import verify_entries

    verify_entries(cache_dir, model, version, json)
