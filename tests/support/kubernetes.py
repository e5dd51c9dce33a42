"""A real kube-apiserver and etcd on loopback. Paddock gets the rights of deploy/rbac.yaml alone."""

import json
import secrets
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
import pytest
from ruamel.yaml import YAML

from tests.support.s3 import free_ports

CORE = "/api/v1/namespaces/default"
SERVICES = "/apis/serving.kserve.io/v1beta1/namespaces/default/inferenceservices"
_RBAC = "/apis/rbac.authorization.k8s.io/v1/namespaces/default"
_DEFINITION = {
    "metadata": {"name": "inferenceservices.serving.kserve.io"},
    "spec": {
        "group": "serving.kserve.io",
        "scope": "Namespaced",
        "names": {"kind": "InferenceService", "plural": "inferenceservices"},
        "versions": [
            {
                "name": "v1beta1",
                "served": True,
                "storage": True,
                "subresources": {"status": {}},
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


@dataclass
class Kubernetes:
    admin: httpx2.Client
    kubeconfig: Path

    def create(self, path, body):
        reply = self.admin.post(path, json=body, params={"fieldValidation": "Strict"})
        assert reply.is_success, reply.text

    def items(self, path):
        listing = self.admin.get(path).raise_for_status().json()["items"]
        return {item["metadata"]["name"]: item for item in listing}

    def set_status(self, path, status, uid=None):
        """With a `uid`, a later object of the same name is left alone."""
        item = self.admin.get(path).json().get("metadata", {})
        if uid not in (None, item.get("uid")):
            return
        # Refused with 409 if the object has been replaced since.
        body = {"metadata": {"resourceVersion": item.get("resourceVersion")}, "status": status}
        headers = {"content-type": "application/merge-patch+json"}
        reply = self.admin.patch(f"{path}/status", json=body, headers=headers)
        assert reply.is_success or reply.status_code in (404, 409), reply.text


@contextmanager
def running_kubernetes(folder):
    if not all(map(shutil.which, ("kube-apiserver", "etcd", "openssl"))):
        pytest.skip("needs `kube-apiserver`, `etcd` and `openssl` on PATH")
    store, peer, api = (f"127.0.0.1:{port}" for port in free_ports(3))
    admin_token, token = secrets.token_hex(16), secrets.token_hex(16)
    (folder / "tokens.csv").write_text(
        f"{admin_token},admin,1,system:masters\n{token},system:serviceaccount:default:paddock,2\n"
    )
    subprocess.run(["openssl", "genrsa", "-out", "accounts.key"], cwd=folder, capture_output=True)
    commands = (
        f"etcd --unsafe-no-fsync --listen-peer-urls=http://{peer} "
        f"--listen-client-urls=http://{store} --advertise-client-urls=http://{store}",
        f"kube-apiserver --etcd-servers=http://{store} --secure-port={api.split(':')[1]} "
        "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
        "--cert-dir=certs --token-auth-file=tokens.csv --authorization-mode=RBAC "
        "--service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key "
        "--service-account-issuer=test --disable-admission-plugins=ServiceAccount",
    )
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("wb"))
        for command in commands:
            process = subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
        headers = {"authorization": f"Bearer {admin_token}"}
        admin = httpx2.Client(
            base_url=f"https://{api}", headers=headers, verify=False, trust_env=False, timeout=60
        )
        cluster = Kubernetes(stack.enter_context(admin), folder / "kubeconfig")
        cluster.kubeconfig.write_text(json.dumps(_kubeconfig(api, token)))
        _wait_for(admin, "/readyz", folder)
        _wait_for(admin, CORE, folder)
        cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", _DEFINITION)
        for each in YAML(typ="safe").load_all(Path(__file__).parents[2] / "deploy/rbac.yaml"):
            group = CORE if each["apiVersion"] == "v1" else _RBAC
            cluster.create(f"{group}/{each['kind'].lower()}s", each)
        _wait_for(admin, SERVICES, folder)
        yield cluster


def _wait_for(admin, path, folder):
    deadline = time.monotonic() + 180
    while time.monotonic() < deadline:
        with suppress(httpx2.TransportError):
            if admin.get(path).is_success:
                return
        time.sleep(0.2)
    raise AssertionError(f"Kubernetes did not start:\n{(folder / 'log').read_text()[-4000:]}")


def _kubeconfig(api, token):
    cluster = {"server": f"https://{api}", "certificate-authority": "certs/apiserver.crt"}
    return {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
