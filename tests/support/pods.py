"""Runs a pod's container as a process, with what the API server says that it would be given."""

import base64
import os
import signal
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager

from tests.support.commands import COMMAND
from tests.support.waiting import eventually, free_port


class Pod:
    """Its volumes are folders, and each of its ports is replaced by a free one."""

    def __init__(self, kubernetes, namespace, spec, folder):
        self._kubernetes, self._namespace, self._spec = kubernetes, namespace, spec
        (self.container,) = spec["containers"]
        self.ports = {port["name"]: free_port() for port in self.container.get("ports", ())}
        self.swaps = {
            str(port["containerPort"]): str(self.ports[port["name"]])
            for port in self.container.get("ports", ())
        }
        self._mounts = {}
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            (root := folder / mount["name"]).mkdir(parents=True)
            volume = volumes.get(mount["name"], {})
            self._mounts[mount["mountPath"]] = volume.get("hostPath", {}).get("path", str(root))
            for source in volume["projected"]["sources"] if "projected" in volume else [volume]:
                for path, data in self._files(source).items():
                    (root / path).parent.mkdir(exist_ok=True)
                    (root / path).write_bytes(data)

    @property
    def env(self):
        return {each["name"]: self._value(each) for each in self.container["env"]}

    @contextmanager
    def running(self, **env):
        """With no rights in Kubernetes but its service account's. It must stop cleanly."""
        account, kubeconfig = self._spec["serviceAccountName"], os.devnull
        if self._spec["automountServiceAccountToken"]:
            kubeconfig = self._kubernetes.kubeconfig_for(self._namespace, account)
        env = os.environ | self.env | {"KUBECONFIG": str(kubeconfig)} | env
        command = [*COMMAND, *map(self._local, self.container["args"])]
        with subprocess.Popen(command, env=env) as process:
            try:
                for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
                    if probe := self.container.get(kind):
                        eventually(
                            lambda p=probe: process.poll() is not None or self._passes(p), 60
                        )
                assert process.poll() is None
                yield self
                process.send_signal(signal.SIGTERM)
                assert process.wait(30) == 0
            finally:
                process.kill()

    def _passes(self, probe):
        """A kubelet checks no certificate, and has none."""
        ask = probe["httpGet"]
        url = f"{ask['scheme'].lower()}://127.0.0.1:{self.ports[ask['port']]}{ask['path']}"
        try:
            with urllib.request.urlopen(url, timeout=5, context=ssl._create_unverified_context()):
                return True
        except OSError:
            return False

    def _local(self, text):
        for path, folder in self._mounts.items():
            flag, equals, value = text.rpartition("=")
            if value == path or value.startswith(path + "/"):
                return flag + equals + folder + value.removeprefix(path)
        host, colon, port = text.rpartition(":")
        return host + colon + self.swaps.get(port, port)

    def _value(self, variable):
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            return secret_of(self._kubernetes, self._namespace, secret["name"])[
                secret["key"]
            ].decode()
        if field := source.get("fieldRef"):
            return {"metadata.name": "pod-0", "status.podIP": "127.0.0.1"}[field["fieldPath"]]
        return self._local(variable["value"])

    def _files(self, source):
        if secret := source.get("secret"):
            name = secret.get("secretName") or secret["name"]
            try:
                data = secret_of(self._kubernetes, self._namespace, name)
            except urllib.error.HTTPError as error:
                if error.code == 404 and secret.get("optional"):
                    return {}
                raise
            return {item["path"]: data[item["key"]] for item in secret.get("items", ())} or data
        if config := source.get("configMap"):
            path = f"/api/v1/namespaces/{self._namespace}/configmaps/{config['name']}"
            return {k: v.encode() for k, v in self._kubernetes.request("GET", path)["data"].items()}
        if token := source.get("serviceAccountToken"):
            account = self._spec["serviceAccountName"]
            text = self._kubernetes.token(self._namespace, account, token["audience"])
            return {token["path"]: text.encode()}
        return {}


def secret_of(kubernetes, namespace, name):
    data = kubernetes.request("GET", f"/api/v1/namespaces/{namespace}/secrets/{name}")["data"]
    return {key: base64.b64decode(value) for key, value in data.items()}


def add_secret(kubernetes, namespace, name, data):
    body = {"metadata": {"name": name}, "stringData": data}
    kubernetes.request("POST", f"/api/v1/namespaces/{namespace}/secrets", body)
