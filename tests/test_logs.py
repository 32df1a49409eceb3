"""Logs, plain and as JSON, in which users' text stays text."""

import ast
import json
import logging
import os
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import weightwire as ww
from tests.support.commands import COMMAND, run
from tests.support.files import write_files
from tests.support.metrics import HOSTILE
from weightwire.telemetry import printable

SOURCE = Path(ww.__file__).parent
IN_A_PATH = HOSTILE.replace("/", "")
both_formats = pytest.mark.parametrize("log_format", ["text", "json"])


def lines_of(output):
    """Split as bytes, so that Python's own ideas of a line's end hide nothing."""
    lines = [line.decode() for line in output.removesuffix(b"\n").split(b"\n")]
    assert [line for line in lines if not line.isprintable() or line.startswith("FORGED")] == []
    return lines


def messages_in(output, log_format):
    lines = lines_of(output)
    if log_format == "text":
        return lines
    messages = [json.loads(line)["message"] for line in lines]
    assert all(map(str.isprintable, messages))  # For whoever prints one with `jq -r`.
    return messages


def noisy(*arguments, **env):
    command = [sys.executable, "-m", "tests.support.noisy", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, timeout=100)
    assert done.returncode == 0, done.stderr.decode()
    theirs = b"(engine) engine: Ours is\nleft alone.\n"
    assert done.stderr.startswith(theirs)
    return lines_of(done.stderr.removeprefix(theirs))


def test_every_line_goes_through_a_logger_of_ours_or_a_commands_output():
    """Those two are where text is escaped."""
    others = set()
    for path in SOURCE.rglob("*.py"):
        text, name = path.read_text(), str(path.relative_to(SOURCE))
        if not any(word in text for word in ("print", "stderr", "warnings", "logging.")):
            continue
        for line in text.splitlines():
            if line.startswith("log = "):
                assert "getLogger(__name__)" in line or 'getLogger("weightwire.' in line, name
        if any(word in text for word in ("print(", "print_exc", "stderr.write", "warnings.warn")):
            calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
            direct = {"print", "sys.stderr.write", "warnings.warn", "traceback.print_exc"}
            others |= {name for call in calls if ast.unparse(call.func) in direct}
    # The release's number, and JSON for a parent process.
    assert others == {"cli/output.py", "cli/app/__init__.py", "integrations/engine/files.py"}


def test_names_stay_text_in_a_programs_own_handlers(server, tmp_path):
    lines = noisy(server, tmp_path)
    assert all(line.startswith(("(engine) ", "  | ")) for line in lines)
    told_by = {line.split()[1] for line in lines if "FORGED" in line}
    assert told_by >= {"engine:", "weightwire.operations:", "weightwire.transfer.serving.session:"}
    assert f"(engine) weightwire.integrations: {printable(HOSTILE)} failed." in lines
    assert "  | Traceback (most recent call last):" in lines


@pytest.mark.parametrize("way", ["argument", "variable"])
def test_as_json_our_lines_are_whole_objects_and_are_written_once(server, tmp_path, way):
    if way == "argument":
        lines = noisy(server, tmp_path, "json", TZ="XXX-9")
    else:
        lines = noisy(server, tmp_path, WEIGHTWIRE_LOG_FORMAT="json")
    ours = [json.loads(line) for line in lines if not line.startswith("(engine) engine: ")]
    for line in ours:
        assert list(line)[:5] == ["time", "level", "logger", "pid", "message"]
        assert line["message"].isprintable()
        assert abs(datetime.fromisoformat(line["time"]) - datetime.now(UTC)) < timedelta(hours=1)
    published = [line for line in ours if line.get("operation") == "publish"]
    assert [(line["model"], line["version"], line["outcome"]) for line in published] == [
        (f"{HOSTILE}{tmp_path}", version, "ok") for version in (HOSTILE, "2")
    ]
    assert (ours[-1]["level"], ours[-1]["exception"].endswith(HOSTILE)) == ("error", True)


def test_only_an_argument_takes_json_back(server, capfd, caplog):
    logger = logging.getLogger("weightwire")
    level = logger.level
    try:
        for log_format in ("json", "json", None, "text"):
            ww.connect(server, log_format=log_format).close()
            logger.warning("After %s.", log_format)
    finally:
        ww.connect(server, log_format="text").close()
        logger.setLevel(level)
    as_json = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    told = [line["message"] for line in as_json if line["logger"] == "weightwire"]
    assert told == ["After json.", "After json.", "After None."]
    assert "After text." in caplog.messages


@both_formats
def test_names_stay_text_in_all_that_the_services_print(log_format, tmp_path):
    folder = write_files(tmp_path / IN_A_PATH, {"config.json": b"{}"})
    env = os.environ | {"WEIGHTWIRE_LOG_FORMAT": log_format, "WEIGHTWIRE_TIMEOUT": HOSTILE}
    env |= {"WEIGHTWIRE_CACHE_DIR": str(tmp_path / "cache"), "MODEL_EXPRESS_LOG_LEVEL": "debug"}

    def start(*arguments, until):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}  # As a pod's log has them.
        started.append(process := subprocess.Popen([*COMMAND, *arguments], env=env, **pipes))
        output = b""
        while until not in (line := process.stdout.readline()) and line:
            output += line
        return messages_in(output + line, log_format)

    started = []
    try:
        told = start("serve", "--listen", "127.0.0.1:0", until=b"is listening on")
        assert "FORGED" in told[0]
        env["WEIGHTWIRE_SERVER"] = told[-1].split("listening on ")[1].partition(",")[0]
        told = start("seed", folder, until=b" as files: ")
        assert told[-1].startswith(f"Serving {printable(str(folder))} version")
    finally:
        for process in reversed(started):
            process.send_signal(signal.SIGTERM)
            rest = process.communicate(timeout=60)[0]
            assert process.returncode == 0
            assert not rest or messages_in(rest, log_format)


def test_a_commands_error_is_one_object_too(tmp_path):
    result = run("seed", tmp_path / IN_A_PATH, WEIGHTWIRE_LOG_FORMAT="json")
    (line,) = map(json.loads, lines_of(result.stderr.encode()))
    assert (result.returncode, line["level"], line["outcome"]) == (1, "error", "NotFound")
    assert "FORGED" in line["message"]


CRASHING = """
import logging, sys, threading
from weightwire import cli
from weightwire.cli import app

def crash(**_):
    raise RuntimeError(sys.argv[1])

def command(**_):
    logging.getLogger("library").warning("%s", sys.argv[1])
    (thread := threading.Thread(target=crash)).start()
    thread.join()
    crash()

app.app = command
cli.main()
"""


@both_formats
def test_so_do_the_crashes_of_a_command_and_the_lines_of_its_libraries(log_format):
    env = os.environ | {"WEIGHTWIRE_LOG_FORMAT": log_format}
    done = subprocess.run([sys.executable, "-c", CRASHING, HOSTILE], env=env, capture_output=True)
    told = messages_in(done.stderr, log_format)
    assert (done.returncode, told[0]) == (1, printable(HOSTILE))
    assert told.count("An error was not handled.") == done.stderr.count(b"RuntimeError: ") == 2
