"""The flags that several commands share."""

from typing import Annotated

import typer

URI_HELP = "A folder, a file, a Hub model, or an s3://, gs:// or az:// address."
Revision = Annotated[str | None, typer.Option(help="A Hub branch, tag or commit.")]
Include = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Only such files. May be repeated.")
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="No such files. May be repeated.")
]
CacheDir = Annotated[
    str | None, typer.Option(metavar="DIR", help="The cache.", show_default="~/.cache/weightwire")
]
ArchiveUri = Annotated[
    str | None,
    typer.Option(
        "--archive",
        metavar="URI",
        help="A folder, or an s3://, gs:// or az:// address.",
        show_default="WEIGHTWIRE_ARCHIVE",
    ),
]
OneModel = Annotated[str | None, typer.Argument(help="Only this one.")]
Server = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="The coordinator, or several with commas between.",
        show_default="localhost:8001",
    ),
]
Insecure = Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback with no token.")]
Listen = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Wait here for this command on another host."),
]
Peer = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Join the command that listens there.")
]
Device = Annotated[str, typer.Option(help="Where this host's tensors are: cpu, cuda, cuda:1, xpu.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
