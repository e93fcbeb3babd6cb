"""Runs workers on a Ray cluster. Each has a placement group, which Ray moves to another node if its own is lost.

An actor in the group is only a parent: it starts the same child as on one machine, which then talks over ZMQ.
"""

import contextlib
import logging
from typing import Any

import msgspec
import zmq

from continuo.configs.settings import EngineSettings
from continuo.engine.orchestrator.launching import LocalProcess, Process, num_processes
from continuo.engine.orchestrator.sockets import Network, ParentAddress
from continuo.engine.ray_cluster import joined_ray
from continuo.managers.control_messages import DeviceAssignment

logger = logging.getLogger(__name__)


class WorkerParent:
    def run(self, serial: int, encoded: bytes) -> int:
        """Returns the child's exit code. The child ends with this actor, which ends with its caller."""
        ray, contact = joined_ray(None), msgspec.json.decode(encoded, type=ParentAddress)
        assert contact.network
        network = msgspec.structs.replace(contact.network, host=ray.util.get_node_ip_address())
        return LocalProcess("worker", serial, msgspec.structs.replace(contact, network=network), None).popen.wait()


class _RayProcess:
    pid = 0

    def __init__(self, ray: Any, actor: Any, serial: int, contact: ParentAddress) -> None:
        self._ray, self._actor = ray, actor
        self._started, self._ended = (
            actor.__ray_ready__.remote(),
            actor.run.remote(serial, msgspec.json.encode(contact)),
        )

    def is_placed(self) -> bool:
        return self._is_ready(self._started)

    def ending(self) -> int | str | None:
        try:
            return int(self._ray.get(self._ended)) if self._is_ready(self._ended) else None
        except self._ray.exceptions.RayError as error:
            return f"was lost by Ray: {str(error).strip().splitlines()[-1]}"

    def is_stopped(self) -> bool:
        return False

    def stop(self) -> None:
        with contextlib.suppress(Exception):  # the cluster may have gone first
            if self._ray.is_initialized():  # or Ray would start one
                self._ray.kill(self._actor)

    def _is_ready(self, reference: Any) -> bool:
        if not self._ray.is_initialized():
            raise RuntimeError("this process has left the Ray cluster")
        return bool(self._ray.wait([reference], timeout=0)[0])


class RayLauncher:
    def __init__(self, settings: EngineSettings) -> None:
        self._ray = ray = joined_ray(settings.ray_address)
        self.network: Network | None = Network(ray.util.get_node_ip_address(), *zmq.curve_keypair())
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
        has_gpu = settings.device == "cuda" or (settings.device == "auto" and any("GPU" in node for node in nodes))
        local_world_size = -(-num_processes(settings) // len(cpus))
        threads = settings.threads or (1 if has_gpu else max(min(cpus) // local_world_size, 1))
        self._assignment = DeviceAssignment(
            local_world_size=local_world_size, threads=threads
        )  # Ray shows an actor only its own GPU
        self._bundle = {"CPU": threads} | ({"GPU": 1} if has_gpu else {})
        self._groups: dict[str, Any] = {}
        logger.info("asking Ray for %s for each worker process; the cluster has %d nodes", self._bundle, len(nodes))

    def reserve(self, worker: str, num_ranks: int) -> list[DeviceAssignment]:
        self._groups[worker] = self._ray.util.placement_group([self._bundle] * num_ranks, strategy="PACK")
        return [self._assignment] * num_ranks

    def start(self, worker: str, rank: int, serial: int, contact: ParentAddress) -> Process:
        ray = self._ray
        where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._groups[worker], rank)
        needs = {"num_cpus": self._bundle["CPU"], "num_gpus": self._bundle.get("GPU", 0), "scheduling_strategy": where}
        return _RayProcess(ray, ray.remote(WorkerParent).options(**needs).remote(), serial, contact)

    def release(self, worker: str) -> None:
        with contextlib.suppress(Exception):  # as in `stop`
            if self._ray.is_initialized():
                self._ray.util.remove_placement_group(self._groups.pop(worker))
