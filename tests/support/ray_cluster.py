"""A real Ray of several nodes on this machine, with token auth. It starts only in isolation."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.isolation import OWN_PROCESSES, UNSHARE, is_isolated

ADDRESS = "127.0.0.1:6379"
CLIENT_ADDRESS = "ray://127.0.0.1:10001"
_HEAD_ID = "f" * 51 + "0" * 5  # the one that Ray's single-machine node provider expects
_RAY = (sys.executable, "-m", "ray.scripts.scripts")
_SMALL = ("--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0")

# Ray reads these once in each process, so all of a test run's clusters share them.
VARIABLES = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_raylet_start_wait_time_s": "90",  # these two, for a busy machine
    "RAY_worker_register_timeout_seconds": "240",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}


class RayCluster:
    def __init__(self, folder, hidden):
        self._folder = Path(folder)
        self._hidden = hidden
        self._started = []
        self.workers = {}
        self.lost = 0

    def start_head(self, node_types=None):
        """With no CPUs. Given `node_types`, the real autoscaler adds such nodes."""
        flags = ["--head", "--node-ip-address=127.0.0.1", "--num-cpus=0", "--include-dashboard=0"]
        variables = {}
        if node_types:
            config = self._folder / "autoscaler.yaml"
            config.write_text(json.dumps(_autoscaler_config(node_types)))
            flags.append(f"--autoscaling-config={config}")
            variables = {
                "RAY_FAKE_CLUSTER": "1",
                "RAY_enable_autoscaler_v2": "1",
                "AUTOSCALER_UPDATE_INTERVAL_S": "1",
                "RAY_CLOUD_INSTANCE_ID": _HEAD_ID,
                "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_ID,
            }
        self._start("head", [], flags, variables)

    def add_worker(self, cpus=2):
        """It has its own address, processes and home, and cannot see the hidden folder."""
        host = f"127.0.0.{len(self._started) + 1}"
        script = 'mount -t tmpfs none "$0" && "$@"; exit $?'
        wrapper = [*UNSHARE, *OWN_PROCESSES, "sh", "-c", script, self._hidden]
        flags = [f"--address={ADDRESS}", f"--node-ip-address={host}", f"--num-cpus={cpus}"]
        self.workers[host] = self._start(host, wrapper, flags, {})
        return host

    def kill_worker(self, host):
        _kill_tree(self.workers.pop(host))
        self.lost += 1

    def cached_on(self, host):
        return sorted(
            path.name for path in (self._folder / host).glob(".cache/paddock/cache/[!.]*")
        )

    def stop(self):
        for process in self._started:
            _kill_tree(process)

    def _start(self, name, wrapper, flags, variables):
        home = self._folder / name
        home.mkdir()
        command = [*wrapper, *_RAY, "start", "--block", "--dashboard-agent-listen-port=0"]
        with (home / "output").open("wb") as output:
            process = subprocess.Popen(
                [*command, *_SMALL, *flags],
                env=os.environ | variables | {"HOME": str(home), "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._started.append(process)
        deadline = time.monotonic() + 240
        while "Ray runtime started" not in (said := (home / "output").read_text()):
            assert process.poll() is None, said
            assert time.monotonic() < deadline, said
            time.sleep(0.1)
        return process


@contextmanager
def ray_cluster(folder, hidden):
    assert is_isolated()
    cluster = RayCluster(folder, hidden)
    try:
        # With Serve's port taken Paddock starts no proxies, which on one machine would clash.
        with socket.create_server(("127.0.0.1", 8000)):
            yield cluster
    finally:
        cluster.stop()


class Link:
    """The network between a server and the head's client port."""

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"ray://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._is_cut = [], False
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._drop(self._listener, *self._sockets)

    @contextmanager
    def cut(self):
        self._is_cut = True
        self._drop(*self._sockets)
        try:
            yield
        finally:
            self._is_cut = False

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self._is_cut:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", 10001))
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        self._drop(source, target)

    def _drop(self, *sockets):
        for each in sockets:
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)


def replica_processes():
    """Ray renames its workers after what they run."""
    return _descendants("^ray::ServeReplica:paddock-")


def client_servers():
    """The head forks one for each client that joins over ray://."""
    return set(_descendants("--mode=specific-server"))


def _descendants(pattern):
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if re.search(pattern, " ".join(child.cmdline())):
                found.append(child)
    return found


def _kill_tree(process):
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for each in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                each.kill()
    process.wait()


def _autoscaler_config(node_types):
    head = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
    workers = {
        name: {
            "resources": resources | {"object_store_memory": 100_000_000},
            "node_config": {},
            "min_workers": 0,
            "max_workers": most,
        }
        for name, (resources, most) in node_types.items()
    }
    commands = ("initialization", "setup", "head_setup", "worker_setup")
    commands += ("head_start_ray", "worker_start_ray")
    return {
        "cluster_name": "test",
        "max_workers": sum(most for _, most in node_types.values()),
        "upscaling_speed": 100,
        "idle_timeout_minutes": 0.2,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": ADDRESS,
            "head_node_id": _HEAD_ID,
        }
        | dict.fromkeys(("use_node_id_as_ip", "launch_multiple"), True)
        | dict.fromkeys(("disable_node_updaters", "disable_launch_config_check"), True),
        "available_node_types": {"ray.head.default": head, **workers},
        "head_node_type": "ray.head.default",
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in commands},
        **{name: {} for name in ("auth", "docker", "file_mounts")},
    }
