"""Reaching the Kubernetes API, with the official client. `kubernetes.py` lists the store's RBAC."""

import os
from importlib import import_module
from typing import Any

from weightwire.errors import InvalidInput

_CONNECTIONS = 32


def api_client() -> Any:
    """An `ApiClient` from `KUBECONFIG`, or else from the pod's service account.

    It reads a rotated token again, never retries, and uses only a kubeconfig's own `proxy-url`.
    """
    try:
        client, config, yaml = map(
            import_module, ("kubernetes.client", "kubernetes.config", "yaml")
        )
    except ImportError:
        raise InvalidInput(
            "Kubernetes needs its client: `pip install 'weightwire[kubernetes]'`"
        ) from None
    configuration = client.Configuration()
    configuration.proxy = configuration.no_proxy = None  # It has read HTTPS_PROXY.
    configuration.retries = False
    configuration.connection_pool_maxsize = _CONNECTIONS
    # ~/.kube/config is never assumed: its current context could be anybody's production.
    paths = os.environ.get("KUBECONFIG")
    if not paths and not os.environ.get("KUBERNETES_SERVICE_HOST"):
        raise InvalidInput(
            "There is no Kubernetes cluster to use: run in a pod, or set KUBECONFIG to the path "
            "of a kubeconfig"
        )
    try:
        if paths:
            config.load_kube_config(paths, client_configuration=configuration, persist_config=False)
        else:
            config.load_incluster_config(configuration)
        return client.ApiClient(configuration)
    except (config.ConfigException, OSError) as error:
        cause = str(error).rstrip(".")
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError):
        cause = "it is not a kubeconfig"  # A parser's message quotes the file, with its secrets.
    if paths:
        raise InvalidInput(f"KUBECONFIG={paths!r} cannot be used ({cause}): name a valid file")
    raise InvalidInput(
        f"This pod's service account cannot be used ({cause}): set "
        "`automountServiceAccountToken: true`, or set KUBECONFIG"
    )
