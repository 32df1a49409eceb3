"""Service accounts, against the real TokenReview."""

import time

import jwt
import pytest
import torch

import weightwire as ww
from tests.modelexpress.support.servers import Calls, code_of, embedded
from tests.support.layouts import assert_same_bytes
from tests.support.rules import ADMIN, as_toml, look_often, replace
from tests.support.waiting import eventually, free_port
from tests.support.web import basic, get

pytestmark = pytest.mark.xdist_group("kubernetes")

WEIGHTS = {"w": torch.arange(1000)}


@pytest.fixture
def namespace(kubernetes, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig))
    name = kubernetes.namespace()
    for account in ("trainer", "worker"):
        kubernetes.service_account(name, account)
    return name


@pytest.fixture
def token(kubernetes, namespace):
    return lambda account, audience="weightwire": kubernetes.token(namespace, account, audience)


@pytest.fixture
def rules(tmp_path, namespace):
    def write(**top):
        text = as_toml({"audiences": ["weightwire"], **top})
        for account, right in (("trainer", "publish"), ("work*", "read")):
            rule = {"service_accounts": [f"{namespace}:{account}"], right: ["policy"]}
            text += "[[rules]]\n" + as_toml(rule)
        replace(tmp_path / "rules.toml", text)
        return {"token": ADMIN, "access": tmp_path / "rules.toml"}

    return write


def reviews(kubernetes):
    lines = kubernetes.request("GET", "/metrics").splitlines()
    counted = (x for x in lines if x.startswith("apiserver_request_total") and "tokenreviews" in x)
    return sum(int(line.rpartition(" ")[2]) for line in counted)


def ending_in(kubernetes, token, seconds):
    """The API issues none for less than ten minutes, so this signs one with its key."""
    claims = jwt.decode(token, options={"verify_signature": False})
    key = (kubernetes.folder / "accounts.key").read_bytes()
    header = jwt.get_unverified_header(token)
    return jwt.encode(claims | {"exp": int(time.time() + seconds)}, key, header["alg"], header)


def refusal(client):
    try:
        client.versions("policy")
    except (ww.Unauthorized, ww.Unavailable) as error:
        return f"{type(error).__name__}: {error}"
    return ""


def test_accounts_exchange_weights_with_one_review_each(kubernetes, rules, token, connect):
    before = reviews(kubernetes)
    with ww.serve(**rules()) as coordinator:
        trainer = connect(coordinator.address, token=token("trainer"))
        worker = connect(coordinator.address, token=token("worker"), transport="tcp")
        trainer.publish("policy", "1", WEIGHTS)
        assert_same_bytes(worker.pull("policy", "1").tensors, WEIGHTS)
        with pytest.raises(ww.Unauthorized, match=r"account '.*:worker' may not publish"):
            worker.publish("policy", "2", WEIGHTS)
    assert reviews(kubernetes) - before == 2


def test_each_wrong_token_is_told_why(kubernetes, rules, token, connect):
    head, body, signature = token("worker").split(".")
    forged = ".".join([head, token("trainer").split(".")[1], signature])
    with ww.serve(**rules()) as coordinator:
        for wrong, why in (
            (token("worker", "another"), "audience"),
            (token("default"), "has no rule"),
            (forged, "Kubernetes says"),
            (ending_in(kubernetes, token("worker"), -5), "has expired"),
        ):
            said = refusal(connect(coordinator.address, token=wrong))
            assert said.startswith("Unauthorized") and why in said and body not in said


def test_a_verdict_outlasts_neither_its_token_nor_the_cache(
    kubernetes, namespace, rules, token, connect, tmp_path, monkeypatch
):
    look_often(monkeypatch)
    with ww.serve(**rules()) as coordinator:
        replace(file := tmp_path / "token", ending_in(kubernetes, token("worker"), 3))
        worker = connect(coordinator.address, token_file=file)
        assert not refusal(worker)
        eventually(lambda: "has expired" in refusal(worker))
        rules(review_seconds=0.2)
        replace(file, token("worker"))
        eventually(lambda: not refusal(worker))
        rules(review_seconds=0.2, audiences=["another"])
        eventually(lambda: "audience" in refusal(worker))


@pytest.mark.parametrize("why", ["did not answer", "let the coordinator create tokenreviews"])
def test_an_outage_denies(kubernetes, namespace, rules, token, connect, monkeypatch, why):
    broken = kubernetes.kubeconfig_for(namespace, "default")
    if why == "did not answer":
        broken = kubernetes.kubeconfig_with("any", f"https://127.0.0.1:{free_port()}")
    monkeypatch.setenv("KUBECONFIG", str(broken))
    with ww.serve(**rules()) as coordinator:
        said = refusal(connect(coordinator.address, token=token("worker"), timeout=0.2))
        assert said.startswith("Unavailable") and "not reviewed" in said and why in said
        assert not refusal(connect(coordinator.address, token=ADMIN))


def test_stock_clients_under_their_own_variables(namespace, token, monkeypatch):
    monkeypatch.setenv("MODEL_EXPRESS_SECURITY_MODE", "enforce")
    monkeypatch.setenv("MODEL_EXPRESS_SECURITY_TOKEN_AUDIENCES", "mx")
    monkeypatch.setenv("MODEL_EXPRESS_SECURITY_ALLOWED_SERVICE_ACCOUNTS", f"{namespace}:worker")
    with embedded(token=ADMIN) as calls:
        for given, code in (
            (token("worker", "mx"), "OK"),
            (token("trainer", "mx"), "PERMISSION_DENIED"),
            (token("worker"), "UNAUTHENTICATED"),
        ):
            with Calls(calls.address, headers=[("authorization", f"Bearer {given}")]) as stock:
                assert code_of(stock.ListSources) == code


def test_an_account_opens_the_page_until_its_token_expires(kubernetes, rules, token):
    with ww.serve(http="127.0.0.1:0", **rules()) as coordinator:
        address, routes = coordinator.http_address, coordinator._site.routes

        def statuses(password):
            guarded = (path for path, route in routes.items() if not route.is_open)
            return {get(address, path, headers=basic(password)).status for path in guarded}

        assert statuses(token("worker")) == {200}
        assert statuses(token("worker", "another audience")) == {401}
        assert statuses(ending_in(kubernetes, token("worker"), -600)) == {401}
