"""MinIO on a host of the lab. Its objects outlive the lab, in a folder."""

import os
import secrets
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.swarm.lab import Failed

BUCKET, ADDRESS = "models", "10.77.0.200"

_PORT = 9000
_START_SECONDS = 60


@dataclass(frozen=True)
class Checkpoint:
    size: int  # As asked for. The shapes round it to `nbytes`.
    nbytes: int
    files: tuple[str, ...]
    folder: str

    @property
    def prefix(self):
        return Path(self.folder).name

    @property
    def uri(self):
        return f"s3://{BUCKET}/{self.prefix}"


def use_only_this_origin():
    """Replace the user's settings, for every process that starts from now on."""
    for name in list(os.environ):
        theirs = name.startswith(("AWS_", "MINIO_", "WEIGHTWIRE_", "RUNAI_", "FASTSAFETENSORS_"))
        if theirs or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{ADDRESS}:{_PORT}",
        AWS_ACCESS_KEY_ID="benchmark",
        AWS_SECRET_ACCESS_KEY=secrets.token_hex(16),
        AWS_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


def start(lab, host, program, folder):
    """Returns once it serves."""
    (folder / "objects" / BUCKET).mkdir(parents=True, exist_ok=True)
    env = os.environ | {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_SCANNER_SPEED": "slowest",
    }
    command = [program, "server", "objects", "--certs-dir=certs", f"--address={ADDRESS}:{_PORT}"]
    log = folder / "log"
    with log.open("w") as output:
        server = lab.start(
            host.name, command, cwd=folder, env=env, stdout=output, stderr=subprocess.STDOUT
        )
    deadline = time.monotonic() + _START_SECONDS
    while "API: http" not in (said := log.read_text()):
        if server.poll() is not None or time.monotonic() > deadline:
            raise Failed(f"MinIO did not start: {said.strip()}")
        time.sleep(0.05)
