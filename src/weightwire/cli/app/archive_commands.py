"""`weightwire archive`."""

from typing import Annotated

import typer

from weightwire.cli.app.flags import ArchiveUri, Json, OneModel

archive = typer.Typer(help="Look after the versions that `save` has written.", no_args_is_help=True)


@archive.command("list")
def list_archive(model: OneModel = None, uri: ArchiveUri = None, json: Json = False) -> None:
    """List its complete versions, oldest first."""
    from weightwire.cli.archive import list_versions

    list_versions(uri, model, json)


@archive.command("verify")
def verify_archive(
    model: OneModel = None, version: OneModel = None, uri: ArchiveUri = None, json: Json = False
) -> None:
    """Rebuild every version, and compare it with the digests from when it was published."""
    from weightwire.cli.archive import verify_versions

    verify_versions(uri, model, version, json)


@archive.command()
def prune(
    keep: Annotated[int, typer.Option(min=0, metavar="N", help="How many of each model's stay.")],
    model: OneModel = None,
    grace: Annotated[
        str | None,
        typer.Option(
            metavar="SECONDS",
            help="Files of no version stay this long. It must exceed the longest save.",
            show_default="a day",
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    uri: ArchiveUri = None,
    json: Json = False,
) -> None:
    """Remove all but the last versions, and the bases that those need."""
    from weightwire.cli.archive import prune_versions

    prune_versions(uri, model, keep, grace, dry_run, json)


@archive.command()
def export(
    model: str,
    version: str,
    to: Annotated[str, typer.Option(metavar="DIR", help="A folder that has no weights yet.")],
    files_from: Annotated[
        str | None,
        typer.Option(metavar="URI", help="A checkpoint whose config and tokenizer to copy."),
    ] = None,
    file_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of each file.", show_default="5GB")
    ] = None,
    uri: ArchiveUri = None,
    json: Json = False,
) -> None:
    """Write a version as an ordinary Hugging Face checkpoint."""
    from weightwire.cli.archive import export_version

    export_version(uri, model, version, to, files_from, file_size, json)
