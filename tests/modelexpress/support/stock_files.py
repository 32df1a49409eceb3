"""Flow 2 of the unmodified client: a model's files, through the server."""

from pathlib import Path

from modelexpress.model_client import ModelCacheClient


class Files:
    """Each call connects afresh, as each of the two halves does in an engine."""

    def metadata(self, url, cache, name, **how):
        with ModelCacheClient(url, cache_directory=cache) as client:
            return str(client.install_metadata_snapshot(name, **how))

    def weights(self, url, cache, name, folder, **how):
        with ModelCacheClient(url, cache_directory=cache) as client:
            client.install_weight_files(name, Path(folder), **how)
