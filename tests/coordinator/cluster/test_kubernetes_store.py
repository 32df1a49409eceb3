"""Reaching the Kubernetes API, what is said when that fails, and how much is asked of it."""

from contextlib import closing
from urllib.parse import urlsplit

import pytest
from kubernetes.config import incluster_config

from tests.support.certificates import Authority
from tests.support.store_contract import LARGE, values
from tests.support.waiting import eventually, free_port
from weightwire.coordinator.stores import kubernetes as backend
from weightwire.coordinator.stores import open_store
from weightwire.errors import InvalidInput, Unavailable

pytestmark = pytest.mark.xdist_group("kubernetes")

VERBS = ["get", "list", "watch", "create", "update", "patch", "delete"]


@pytest.fixture
def url(kubernetes, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig))
    return kubernetes.store_url()


def entries_path(url):
    return f"/apis/weightwire.dev/v1/namespaces/{urlsplit(url).netloc}/entries"


def token_with(kubernetes, url, verbs):
    """Of a new account, once its Role has taken effect."""
    namespace, name = urlsplit(url).netloc, "-".join(verbs)
    kubernetes.service_account(namespace, name)
    rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}"
    rule = {"apiGroups": ["weightwire.dev"], "resources": ["entries"], "verbs": verbs}
    kubernetes.request("POST", f"{rbac}/roles", {"metadata": {"name": name}, "rules": [rule]})
    subject = {"kind": "ServiceAccount", "name": name, "namespace": namespace}
    binding = {"subjects": [subject], "roleRef": {"kind": "Role", "name": name}}
    kubernetes.request("POST", f"{rbac}/rolebindings", {"metadata": {"name": name}, **binding})
    asked = {"group": "weightwire.dev", "resource": "entries", "namespace": namespace}
    spec = {"user": f"system:serviceaccount:{namespace}:{name}"}
    review = {"spec": spec | {"resourceAttributes": asked | {"verb": verbs[0]}}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    eventually(lambda: kubernetes.request("POST", path, review)["status"]["allowed"])
    return kubernetes.token(namespace, name)


def test_a_pod_with_only_the_seven_verbs(kubernetes, url, monkeypatch, tmp_path):
    (tmp_path / "token").write_text(token_with(kubernetes, url, VERBS))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(kubernetes.ca))
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(kubernetes.port))
    monkeypatch.setattr(backend, "_PAGE", 2)
    with closing(open_store(url)) as one:
        kept = {f"k{number}": b"%d" % number for number in range(5)}
        for key, value in [*kept.items(), ("large", b""), ("large", LARGE)]:
            assert one.swap(key, None, value, 60)
        with closing(open_store(url)) as other:
            assert values(other) == kept | {"large": LARGE}
            assert len(other._backend.list_parts()) > 2
        for key in values(one):
            assert one.swap(key, None, None)
        eventually(lambda: not one._backend.list_parts())
    assert kubernetes.request("GET", entries_path(url))["items"] == []


def test_each_missing_verb_is_named_at_once(kubernetes, url, monkeypatch):
    for verb in VERBS:
        token = token_with(kubernetes, url, [other for other in VERBS if other != verb])
        monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig_with(token)))
        with pytest.raises(InvalidInput, match=f'cannot {verb} resource "entries".*: allow get'):
            open_store(url)


def test_what_is_missing_or_wrong_is_named(kubernetes, url, monkeypatch, tmp_path):
    with pytest.raises(InvalidInput, match="has no namespace 'nowhere'"):
        open_store("kubernetes://nowhere")
    with monkeypatch.context() as patch:  # To the API server, this is a CRD that was not installed.
        patch.setattr(backend, "GROUP", "absent.weightwire.dev")
        with pytest.raises(InvalidInput, match=r"does not know entries\..*kubectl apply"):
            open_store(url)
    distrusting = kubernetes.kubeconfig_with("secret")
    text = distrusting.read_text().replace(str(kubernetes.ca), Authority(tmp_path).path)
    distrusting.write_text(text)
    nobody = f"https://user:secret@127.0.0.1:{free_port()}"
    for kubeconfig, kind, message in (
        (kubernetes.kubeconfig_with("secret"), InvalidInput, "refused the credentials"),
        (distrusting, InvalidInput, "certificate that is not accepted"),
        (kubernetes.kubeconfig_with("secret", nobody), Unavailable, "Connection refused"),
    ):
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
        with pytest.raises(kind, match=message) as caught:
            open_store(url)
        assert "secret" not in str(caught.value)


def test_a_later_format_is_left_alone(kubernetes, url):
    later = {"apiVersion": "weightwire.dev/v1", "kind": "Entry", "metadata": {"name": "entry-0"}}
    later["spec"] = {"format": 2, "unheard-of": [1]}
    made = kubernetes.request("POST", entries_path(url), later)
    assert made["spec"] == later["spec"]
    with pytest.raises(InvalidInput, match="later weightwire wrote, in format 2"):
        open_store(url)
    assert kubernetes.request("GET", entries_path(url))["items"] == [made]
