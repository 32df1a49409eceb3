"""The other loaders. They are given the list of files, which weightwire has to find."""

import os
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import boto3
from boto3.s3.transfer import TransferConfig
from fastsafetensors import ParallelLoader
from runai_model_streamer import SafetensorsStreamer
from safetensors import safe_open

from benchmarks.storage.destination import Destination


class _Baseline(Destination):
    def version(self):
        return version(self.package)

    def fill(self, tensors):
        for name, tensor in tensors:
            self.tensors[name].copy_(tensor)


class RunAI(_Baseline):
    package = "runai-model-streamer"

    def configure(self, _, settings):
        os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
        for name, value in settings.items():
            os.environ[f"RUNAI_STREAMER_{name.upper()}"] = str(value)
        # It stays open, as weightwire's client does, so that starting it is not timed.
        self._streamer = SafetensorsStreamer().__enter__()

    def move(self):
        self._streamer.stream_files(self.files, owned=False)  # So that it reuses its buffers.
        self.fill(self._streamer.get_tensors())


class _FilesOnly(_Baseline):
    """It cannot read S3. So all files are downloaded to memory, and each is read as it arrives."""

    def configure(self, downloads, settings):
        self._downloads, self.settings = Path(downloads), dict(settings)
        if streams := self.settings.pop("streams_per_file", None):
            self._s3 = boto3.client("s3")
            self._config = TransferConfig(
                max_concurrency=streams, multipart_chunksize=64 << 20, io_chunksize=1 << 20
            )

    def move(self):
        if not self.uri.startswith("s3://"):
            self.read(self.files)
            return
        with ThreadPoolExecutor(len(self.files)) as pool:
            list(pool.map(self._download_and_read, self.files))

    def _download_and_read(self, uri):
        bucket, key = uri.removeprefix("s3://").split("/", 1)
        path = str(self._downloads / key.replace("/", "-"))
        self._s3.download_file(bucket, key, path, Config=self._config)
        self.read([path])


class Safetensors(_FilesOnly):
    package = "safetensors"

    def read(self, paths):
        with ThreadPoolExecutor(self.settings.get("files_at_once", 1)) as pool:
            list(pool.map(self._read_one, paths))

    def _read_one(self, path):
        with safe_open(path, "pt", backend=self.settings["backend"]) as file:
            self.fill((name, file.get_tensor(name)) for name in file.offset_keys())


class Fastsafetensors(_FilesOnly):
    package = "fastsafetensors"

    def read(self, paths):
        options = dict(self.settings)
        os.environ["FASTSAFETENSORS_ODIRECT"] = str(options.pop("odirect"))
        options |= {"borrowed_tensors": True, "accumulate_resident": False}  # To reuse buffers.
        loader = ParallelLoader(None, paths, nogds=True, use_tqdm_on_load=False, **options)
        self.fill(loader.iterate_weights())
        loader.close()
