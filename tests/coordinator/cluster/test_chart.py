"""The chart and the examples, in a real API server. No kubelet runs their pods, so we do."""

import json
import subprocess
import tomllib
import urllib.error
from contextlib import ExitStack

import pytest
import torch
import trustme
import yaml
from safetensors.torch import save_file

import weightwire as ww
from tests.support.cluster import PROGRAMS, ROOT
from tests.support.layouts import assert_same_bytes
from tests.support.pods import Pod, add_secret, secret_of
from weightwire.settings import choose

pytestmark = pytest.mark.xdist_group("kubernetes")

CHART, EXAMPLES = ROOT / "deploy/helm/weightwire", ROOT / "deploy/examples"
WEIGHTS = {"w": torch.arange(1000)}


class Release:
    def __init__(self, kubernetes, folder):
        self.kubernetes, self.namespace, self._folder = kubernetes, kubernetes.namespace(), folder
        self._pods = 0
        kubernetes.install_crds()
        label = "pod-security.kubernetes.io/enforce=restricted"
        kubernetes.kubectl("label", "namespace", self.namespace, label)

    def helm(self, *verb, name="weightwire", **values):
        command = [PROGRAMS / "helm", *verb, *[name] * bool(name), CHART, "-n", self.namespace]
        return subprocess.run(
            [*command, "-f", "-"],
            input=json.dumps(values),
            env=self.kubernetes.env,
            capture_output=True,
            text=True,
        )

    def install(self, **values):
        done = self.helm("upgrade", "--install", **values)
        assert done.returncode == 0, done.stderr

    def validate(self, text):
        flags = "--dry-run=server", "--validate=strict", "-n", self.namespace
        self.kubernetes.kubectl("apply", *flags, "-f", "-", input=text)

    def pod(self, kind="deployments", name="weightwire"):
        path = f"/apis/apps/v1/namespaces/{self.namespace}/{kind}/{name}"
        spec = self.kubernetes.request("GET", path)["spec"]["template"]["spec"]
        self._pods += 1
        return Pod(self.kubernetes, self.namespace, spec, self._folder / f"pod-{self._pods}")

    def secret(self, name="weightwire"):
        return secret_of(self.kubernetes, self.namespace, name)

    def add_secret(self, name, data):
        add_secret(self.kubernetes, self.namespace, name, data)


@pytest.fixture
def release(kubernetes, tmp_path):
    return Release(kubernetes, tmp_path)


def address_of(*pods):
    return ",".join(f"127.0.0.1:{pod.ports['grpc']}" for pod in pods)


def test_the_api_server_accepts_every_option_under_the_restricted_standard(release):
    values = {
        "access": {"rules": [{"serviceAccounts": ["a:b"], "tokenSecret": "t", "read": ['"<\n']}]},
        "tls": {"existingSecret": "certificate", "mutual": True},
        "origins": ["hf://org/*"],
        "listenHost": "::",
        "image": {"repository": "registry:5000/weightwire"},
        "seeds": [{"name": "s" * 16, "uris": ["org/model"], "size": "1Ti", "storageClass": "fast"}],
        "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True},
        "env": [{"name": "HF_TOKEN", "value": "x"}],
        "podAnnotations": {"a": "b"},
    }
    assert release.helm("lint", "--strict", name="", **values).returncode == 0
    objects = list(yaml.safe_load_all(release.helm("template", name="r" * 53, **values).stdout))
    by_kind = {each["kind"]: each for each in objects}
    alerts = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert by_kind["PrometheusRule"]["spec"] == alerts
    files = {name: text for each in objects for name, text in each.get("data", {}).items()}
    assert tomllib.loads(files["rules.toml"])["rules"][0]["read"] == ['"<\n']
    assert files["weightwire.json"] == (CHART / "files/dashboard.json").read_text()
    ports = {port["name"] for port in by_kind["Service"]["spec"]["ports"]}
    assert by_kind["ServiceMonitor"]["spec"]["endpoints"][0]["port"] in ports

    native = [each for each in objects if "coreos" not in each["apiVersion"]]
    for kind in ("Deployment", "StatefulSet"):  # The standard is enforced only on pods.
        template = by_kind[kind]["spec"]["template"]
        spec = template["spec"] | {"serviceAccountName": "default"}
        if kind == "StatefulSet":
            claim = {"name": "cache", "persistentVolumeClaim": {"claimName": "cache"}}
            spec["volumes"] = [*spec["volumes"], claim]
            assert len(by_kind[kind]["metadata"]["name"]) <= 52  # Or its pods cannot be made.
        metadata = template["metadata"] | {"name": kind.lower()}
        native.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    assert {"NetworkPolicy", "PodDisruptionBudget", "ClusterRole"} < by_kind.keys()
    release.validate("\n".join(map(json.dumps, native)))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"store": {"type": "memory"}}, "set replicas=1"),
        ({"store": {"type": "redis"}}, "set store.existingSecret"),
        ({"tls": {"mutual": True}}, "set tls.existingSecret"),
        ({"tls": {"secret": "certificate"}}, "'secret' not allowed"),
        ({"access": {"rules": [{"read": ["*"]}]}}, "needs serviceAccounts or tokenSecret"),
        ({"networkPolicy": {"clients": []}}, "networkPolicy/clients"),
        ({"store": {"type": None}}, "missing property 'type'"),
        ({"access": {"grantSeconds": None}}, "missing property 'grantSeconds'"),
        ({"image": {"repository": "registry:5000/weightwire:1"}}, "put that in image.tag"),
        ({"seeds": [{"name": "a", "uris": ["org/a"], "size": "1Gi"}] * 2}, "Two seeds"),
    ],
)
def test_values_that_would_mislead_are_refused(values, message):
    command = [PROGRAMS / "helm", "template", CHART, "-f", "-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode and message in done.stderr


def test_a_rotated_token_outlives_upgrades_rollbacks_and_uninstalling(release):
    kubernetes, there = release.kubernetes, ("-n", release.namespace)
    release.install()
    rotation = json.dumps({"stringData": {"token": "rotated"}})
    kubernetes.kubectl("patch", "secret", "weightwire", "-p", rotation, *there)
    release.install(replicas=3)
    for verb in (("rollback", "weightwire", "1"), ("uninstall", "weightwire")):
        subprocess.run([PROGRAMS / "helm", *verb, *there], env=kubernetes.env, check=True)
    release.install()
    assert release.secret()["token"] == b"rotated"


def test_its_replicas_serve_the_example_with_only_the_charts_rights(release, connect, tmp_path):
    kubernetes, namespace = release.kubernetes, release.namespace
    save_file(WEIGHTS, checkpoint := tmp_path / "model.safetensors")
    release.install()
    tokens = release.secret()
    assert len(set(tokens.values())) == 2
    release.add_secret("analysts", {"token": "theirs"})
    rules = [
        {"serviceAccounts": [f"{namespace}:vllm"], "publish": ["HuggingFaceTB/*"]},
        {"tokenSecret": "analysts", "read": ["*"]},
        {"tokenSecret": "deleted", "read": ["*"]},
    ]
    release.install(
        access={"rules": rules},
        seeds=[{"name": "one", "uris": ["/models/model.safetensors"], "size": "1Gi"}],
        volumes=[{"name": "models", "hostPath": {"path": str(tmp_path)}}],
        volumeMounts=[{"name": "models", "mountPath": "/models"}],
    )
    assert release.secret() == tokens
    kubernetes.kubectl("apply", "-n", namespace, "-f", EXAMPLES / "vllm.yaml")

    with ExitStack() as stack:
        one, two = (stack.enter_context(release.pod().running()) for _ in range(2))
        seeding = release.pod("statefulsets", "weightwire-seed-one")
        stack.enter_context(seeding.running(WEIGHTWIRE_SERVER=address_of(one)))
        theirs = release.pod(name="vllm").env["WEIGHTWIRE_TOKEN_FILE"]
        engine = connect(address_of(one), token_file=theirs)
        analyst = connect(address_of(two), token="theirs", transport="tcp")
        engine.publish("HuggingFaceTB/a", "1", WEIGHTS)
        assert_same_bytes(analyst.pull("HuggingFaceTB/a", "1").tensors, WEIGHTS)
        with pytest.raises(ww.Unauthorized):
            engine.publish("another", "1", WEIGHTS)
        holding = analyst.load(checkpoint, serve=False)
        assert [source.name for source in holding.report.sources] == ["pod-0"]
        assert_same_bytes(holding.tensors, WEIGHTS)
        for client in (engine, analyst):
            client.close()

    def may(*action, where=namespace):
        account = f"--as=system:serviceaccount:{namespace}:weightwire"
        return not kubernetes.kubectl(
            "auth", "can-i", *action, account, "-n", where, check=False
        ).returncode

    assert may("list", "entries.weightwire.dev")
    assert not (may("get", "secrets") or may("list", "entries.weightwire.dev", where="default"))


def test_with_redis_and_mutual_tls_it_needs_nothing_of_kubernetes(release, valkey, connect):
    authority, name = trustme.CA(), f"weightwire.{release.namespace}.svc"
    issued = authority.issue_cert(name)
    pems = issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem
    files = zip(("tls.crt", "tls.key", "ca.crt"), pems, strict=True)
    release.add_secret("certificate", {file: pem.bytes().decode() for file, pem in files})
    release.add_secret("redis", {"url": valkey.url_with(prefix=release.namespace)})
    release.install(
        store={"type": "redis", "existingSecret": "redis"},
        tls={"existingSecret": "certificate", "mutual": True},
    )
    with release.pod().running() as pod:
        wanted = ("WEIGHTWIRE_TLS", "WEIGHTWIRE_TOKEN")
        ours = {k[11:].lower(): v for k, v in pod.env.items() if k.startswith(wanted)}
        holder, reader = (connect(address_of(pod), transport="tcp", **ours) for _ in range(2))
        holder.publish("m", "1", WEIGHTS)
        assert_same_bytes(reader.pull("m", "1").tensors, WEIGHTS)
        assert release.namespace in valkey.cli("keys", "*")
        for client in (holder, reader):
            client.close()
    with pytest.raises(urllib.error.HTTPError, match="404"):
        path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{release.namespace}/roles/weightwire"
        release.kubernetes.request("GET", path)


@pytest.mark.parametrize("example", sorted(EXAMPLES.iterdir()), ids=lambda path: path.name)
def test_an_example_is_valid_and_so_are_its_settings(kubernetes, example):
    objects = list(yaml.safe_load_all(example.read_text()))
    if components := objects[0].get("spec", {}).get("components"):  # Dynamo's kind is not here.
        kind = {"apiVersion": "v1", "kind": "PodTemplate"}
        objects = [
            kind | {"metadata": {"name": each["name"]}, "template": each["podTemplate"]}
            for each in components
        ]
    text = "\n".join(map(json.dumps, objects))
    kubernetes.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", input=text)
    template = objects[-1].get("spec", objects[-1])["template"]
    env = template["spec"]["containers"][0]["env"]
    given = {each["name"].removeprefix("WEIGHTWIRE_").lower(): each.get("value") for each in env}
    assert choose(given | {"token": "any"}).values.keys() & {"server", "peers"}
