"""Ray, set up to start a cluster on this machine that talks to nothing outside it."""

import os
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

# Despite its name, this keeps Ray on loopback. Ray reads it on import.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray


@contextmanager
def cluster() -> Iterator[str]:
    """Yields a folder that lasts as long as the cluster."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Even with usage statistics off, Ray asks the clouds' metadata addresses where it runs,
        # unless it finds this file in the home folder.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=folder,
            PYTHONUSERBASE=site.getuserbase(),  # What `pip install --user` installed stays found.
            RAY_USAGE_STATS_ENABLED="0",
            GLOO_SOCKET_IFNAME="lo",
        )
        with ray.init(
            "local",
            num_cpus=0,  # Ray would start an idle process for each. The actors ask for none.
            include_dashboard=False,
            object_store_memory=100 * 2**20,
            _temp_dir=folder,
        ):
            yield folder
