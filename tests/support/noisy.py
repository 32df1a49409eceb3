"""A program that gets a hostile name into as many of weightwire's log lines as it can.

Like an engine, it has its own handler, and puts a prefix on what goes to `sys.stderr`.
"""

import logging
import sys
from pathlib import Path

import weightwire as ww
from tests.support.metrics import HOSTILE


def main(server, folder, log_format=None):
    write = sys.stderr.write
    sys.stderr.write = lambda text: write(f"(engine) {text}")
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("weightwire").setLevel(logging.DEBUG)
    logging.getLogger("engine").warning("Ours is\nleft alone.")

    def failing(verb, *arguments, **options):
        try:
            verb(*arguments, **options)
        except ww.WeightwireError as error:
            logging.getLogger("engine").warning("%s", error)  # So errors must quote names too.
        else:
            raise AssertionError(verb)

    folder, model = Path(folder), f"{HOSTILE}{folder}"
    (folder / HOSTILE.replace("/", "")).mkdir()
    (folder := folder / HOSTILE.replace("/", "")).joinpath("file").write_bytes(b"x" * 100)
    with ww.connect(server, log_format=log_format) as holder, ww.connect(server) as reader:
        holder.publish(model, HOSTILE, folder, variant=HOSTILE)
        failing(reader.pull, model, HOSTILE, timeout=0)
        with open(folder / "file", "r+b") as file:
            file.write(b"y")
        failing(reader.pull, model, HOSTILE, folder.parent / "copy", variant=HOSTILE, timeout=0)
        holder.publish(model, "2", folder)
        reader.retire(model, "2")
        failing(reader.wait, model, HOSTILE, timeout=0)
        failing(reader.load, folder)
        failing(reader.fetch, folder / "absent")
    with ww.connect("127.0.0.1:9") as alone:
        alone.fetch(folder, folder.parent / "alone", serve=False)
    try:
        raise OSError(HOSTILE)
    except OSError:  # As the engines' plug-ins do with what they cannot foresee.
        logging.getLogger("weightwire.integrations").exception("%s failed.", HOSTILE)


if __name__ == "__main__":
    main(*sys.argv[1:])
