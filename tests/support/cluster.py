"""Real Valkey and kube-apiserver on loopback, from `make .cluster/ready`."""

import json
import secrets
import ssl
import subprocess
import tempfile
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import quote, urlencode

import trustme

from tests.support.waiting import eventually, free_port

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / ".cluster/bin"
CRDS = ROOT / "deploy/helm/weightwire/crds"


class Program:
    def __init__(self, folder, name, *arguments):
        self._command = [PROGRAMS / name, *map(str, arguments)]
        self.log, self.process = folder / f"{name}.log", None

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def wait_until(self, is_ready):
        def check():
            assert self.process.poll() is None, self.log.read_text(errors="replace")[-3000:]
            return is_ready()

        eventually(check, 100)

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()


class Valkey:
    """`url` has all that a store needs to reach it. It keeps nothing across a restart."""

    def __init__(self, folder, password, tls, mutual, expiry, arguments):
        self.port, self.password, self.folder = free_port(), password, folder
        self.options, self._cli = {}, ["-p", str(self.port), "--no-auth-warning"]
        listen = ["--port", self.port]
        if tls or mutual:
            authority, ca = trustme.CA(), folder / "ca.pem"
            server, client = folder / "server.pem", folder / "client.pem"
            authority.cert_pem.write_to_path(ca)
            for path, not_after in ((server, expiry), (client, None)):
                issued = authority.issue_cert("127.0.0.1", not_after=not_after)
                issued.private_key_and_cert_chain_pem.write_to_path(path)
            listen = ["--port", 0, "--tls-port", self.port, "--tls-ca-cert-file", ca]
            listen += ["--tls-cert-file", server, "--tls-key-file", server]
            listen += ["--tls-auth-clients", "yes" if mutual else "no"]
            self._cli += ["--tls", "--insecure", "--cert", client, "--key", client]
            self.options = {"ssl_ca_certs": ca} | ({"ssl_certfile": client} if mutual else {})
        if password:
            listen += ["--requirepass", password]
            self._cli += ["-a", password]
        common = ["--bind", "127.0.0.1", "--save", "", "--dir", folder]
        self.program = Program(folder, "valkey-server", *common, *listen, *arguments)

    @property
    def url(self):
        return self.url_with()

    def url_with(self, **options):
        """`prefix` gives a test a store of its own."""
        login = f":{quote(self.password, safe='')}@" if self.password else ""
        query = urlencode({k: v for k, v in (self.options | options).items() if v is not None})
        scheme = "rediss" if self.options else "redis"
        return f"{scheme}://{login}127.0.0.1:{self.port}" + (query and f"?{query}")

    def cli(self, *command):
        arguments = [PROGRAMS / "valkey-cli", *self._cli, *map(str, command)]
        return subprocess.run(arguments, capture_output=True, text=True, timeout=30).stdout.strip()

    def start(self):
        self.program.start()
        self.program.wait_until(lambda: self.cli("ping") == "PONG")

    def stop(self):
        self.program.stop()

    def restart(self):
        self.stop()
        self.start()

    def flush(self):
        assert self.cli("flushall") == "OK"


@contextmanager
def run_valkey(*arguments, password="", tls=False, mutual=False, expiry=None):
    """`mutual` demands a client certificate, and `expiry` is when the server's own ends."""
    with tempfile.TemporaryDirectory(prefix="valkey-") as folder:
        valkey = Valkey(Path(folder), password, tls, mutual, expiry, arguments)
        try:
            valkey.start()
            yield valkey
        finally:
            valkey.stop()


class Kubernetes:
    """An API server with RBAC, and with no controllers or nodes. `kubeconfig` is an admin's."""

    def __init__(self, folder, arguments):
        self.folder, self.ca = folder, folder / "ca.pem"
        port, self.admin_token = free_port(), secrets.token_hex(16)
        self.port, self.url = port, f"https://127.0.0.1:{port}"
        self.etcd_url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(served := folder / "server.pem")
        issued.private_key_pem.write_to_path(signing := folder / "accounts.key")
        (folder / "tokens.csv").write_text(f"{self.admin_token},admin,1,system:masters\n")
        self.etcd = Program(
            folder,
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        self.apiserver = Program(
            folder,
            "kube-apiserver",
            f"--etcd-servers={self.etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            f"--tls-cert-file={served}",
            f"--tls-private-key-file={served}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={signing}",
            f"--service-account-signing-key-file={signing}",
            f"--service-account-issuer={self.url}",
            *arguments,
        )
        self.kubeconfig = self.kubeconfig_with(self.admin_token)
        self._has_crds = False

    @property
    def env(self):
        """Leads a coordinator, kubectl or helm here, and keeps their caches out of the home."""
        helm = {f"HELM_{k}_HOME": f"{self.folder}/helm" for k in ("CACHE", "CONFIG", "DATA")}
        return {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": f"{self.folder}/cache", **helm}

    def kubectl(self, *arguments, input=None, check=True):
        """Returns what it printed. With `check=False`, the finished process."""
        command = [PROGRAMS / "kubectl", *map(str, arguments)]
        done = subprocess.run(
            command, input=input, env=self.env, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip() if check else done

    def request(self, method, path, body=None):
        """As the admin, and much quicker than `kubectl`. JSON is decoded."""
        trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.ca))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)
        headers = {"Authorization": f"Bearer {self.admin_token}"}
        headers["Content-Type"] = "application/json"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        with opener.open(request, timeout=30) as reply:
            is_json = reply.headers.get_content_type() == "application/json"
            return json.load(reply) if is_json else reply.read().decode()

    def namespace(self):
        """A fresh one, with the `default` service account that a controller would add."""
        name = f"test-{secrets.token_hex(4)}"
        self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        self.service_account(name, "default")
        return name

    def service_account(self, namespace, name):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        self.request("POST", path, {"metadata": {"name": name}})

    def token(self, namespace, account, *audiences):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.request("POST", path, {"spec": {"audiences": audiences}})["status"]["token"]

    def kubeconfig_for(self, namespace, account):
        """The path of a kubeconfig with only the rights of a service account that exists."""
        return self.kubeconfig_with(self.token(namespace, account))

    def kubeconfig_with(self, token, url=None):
        cluster = {"server": url or self.url, "certificate-authority": str(self.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (path := self.folder / f"kubeconfig-{secrets.token_hex(4)}").touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def install_crds(self):
        """The chart's own. Safe to repeat."""
        if not self._has_crds:
            self.kubectl("apply", "--server-side", "--force-conflicts", "-f", CRDS)
            eventually(lambda: self._answers("/apis/weightwire.dev/v1/entries"))
            self._has_crds = True

    def store_url(self):
        """Of a fresh store. Whoever opens it needs `env`."""
        self.install_crds()
        return f"kubernetes://{self.namespace()}"

    def start(self):
        self.apiserver.start()
        self.apiserver.wait_until(lambda: self._answers("/readyz"))

    def stop(self):
        """Only the API server, so what it stored is there after `start`."""
        self.apiserver.stop()

    def _answers(self, path):
        try:
            return self.request("GET", path)
        except OSError:
            return False


@contextmanager
def run_kubernetes(*arguments):
    with tempfile.TemporaryDirectory(prefix="kubernetes-") as folder, ExitStack() as stack:
        kubernetes = Kubernetes(Path(folder), arguments)
        stack.callback(kubernetes.etcd.stop)
        stack.callback(kubernetes.stop)
        kubernetes.etcd.start()
        kubernetes.start()
        yield kubernetes
