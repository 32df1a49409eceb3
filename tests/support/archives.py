"""Filling an archive, and looking into one."""

import json
import uuid

from typer.testing import CliRunner

from tests.support.steps import cut, stepped
from weightwire.cli.app import app


def history(first, count, share=0.01):
    steps = [first]
    while len(steps) < count:
        steps.append(stepped(steps[-1], len(steps), share))
    return steps


def save(trainers, model, version, tensors, dim=0, run=None, **options):
    """As one rank for each trainer. Each releases before the next publishes."""
    trainers, run = trainers if isinstance(trainers, list) else [trainers], run or uuid.uuid4().hex
    for rank, trainer in enumerate(trainers):
        state, place = tensors, {}
        if len(trainers) > 1:
            state = cut(tensors, dim, len(trainers), rank)
            place = {"rank": rank, "world_size": len(trainers), "run": run}
        with trainer.publish(model, str(version), state, delta=True, **place, **options) as holding:
            holding.save()


def save_all(trainers, model, steps):
    for version, tensors in enumerate(steps):
        save(trainers, model, version, tensors)


def command(uri, *arguments):
    """`weightwire archive`, in this process. Returns its JSON, or raises its error."""
    arguments = ["archive", *map(str, arguments), "--archive", str(uri), "--json"]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def listed(uri, *model):
    return command(uri, "list", *model)["versions"]


def names(client, model):
    return [info.version for info in client.versions(model)]


def file_of(root, version, suffix):
    (path,) = root.glob(f"*/data/{version}-*/00000-*{suffix}")
    return path


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
