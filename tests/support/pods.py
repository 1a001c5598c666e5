"""Plays Kubernetes for the rendered chart, with a process for each pod.

Commands, variables, probes and update strategies are the chart's. Only addresses and paths are
mapped: each pod has a loopback address of its own, a headless Service's name becomes its pods'
addresses, volumes become folders, and a relay stands for the gateways' Service. The Secrets that
the chart's Job would ask an API server for are made here by the same code.
"""

import asyncio
import base64
import contextlib
import itertools
import os
import random
import re
import sys
from pathlib import Path

import httpx

from msa_server.cli.options.amounts import bytes_in
from msa_server.launcher import kubernetes
from tests.support.chart import of_kind
from tests.support.cluster import eventually
from tests.support.files import write


class Pod:
    def __init__(self, template, address, log):
        self.spec, self.labels, self.address, self.log = template["spec"], template["metadata"]["labels"], address, log
        [self.container] = self.spec["containers"]
        self.process = None
        # In its Service's endpoints.
        self.serving = False

    def port(self, name):
        return next(port["containerPort"] for port in self.container["ports"] if port["name"] == name)

    async def get(self, path, port):
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=20) as http:
            return await http.get(f"http://{self.address}:{self.port(port)}{path}")

    async def passes(self, probe):
        assert self.process.returncode is None, self.log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return (await self.get(**self.container[probe]["httpGet"])).is_success
        await asyncio.sleep(0.2)
        return False

    async def terminate(self):
        self.serving = False
        async with asyncio.timeout(self.spec["terminationGracePeriodSeconds"]):
            await asyncio.sleep(
                self.container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
            )
            self.process.terminate()
            assert await self.process.wait() == 0, self.log.read_text()


class Release:
    def __init__(self, manifests, folder):
        self.manifests, self.pods, self._folder = manifests, [], folder
        self.workloads = of_kind(manifests, "Deployment", "StatefulSet")
        network, hosts = f"127.{random.SystemRandom().randint(1, 250)}.{os.getpid() % 250}", itertools.count(1)
        # For a pod and for the one that replaces it, which has another address.
        self._addresses = {
            name: [f"{network}.{next(hosts)}" for _ in range(2 * workload["spec"]["replicas"])]
            for name, workload in self.workloads.items()
        }
        self._running = {}
        self._secrets = {
            name: {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
            for name, secret in of_kind(manifests, "Secret").items()
        }

    def secret(self, name, key):
        return self._secrets[name][key]

    async def run_hook(self, job):
        """Or any other Job."""
        pod = await self._spawn(job["spec"]["template"], "", job["metadata"]["name"])
        return await pod.process.wait(), pod.log.read_text()

    async def install(self):
        jobs = of_kind(self.manifests, "Job")
        [making] = jobs.pop("msa-secrets")["spec"]["template"]["spec"]["containers"]
        names = {entry["name"]: entry["value"] for entry in making["env"]}
        self._secrets[names["MSA_AUTH_SECRET"]] = kubernetes.admin_key()["stringData"]
        self._secrets[names["MSA_NODE_TLS_SECRET"]] = kubernetes.node_certificates()["stringData"]
        for job in jobs.values():
            if "pre-install" in job["metadata"]["annotations"]["helm.sh/hook"]:
                status, log = await self.run_hook(job)
                assert status == 0, log
        places = [(name, i) for name, workload in self.workloads.items() for i in range(workload["spec"]["replicas"])]
        await asyncio.gather(*(self._start(name, index, 0) for name, index in places))

    async def restart(self):
        """As an upgrade does: every workload at once, and each a pod at a time."""
        await asyncio.gather(*map(self._roll, self.workloads))

    async def aclose(self):
        for pod in self.pods:
            if pod.process.returncode is None:
                pod.process.kill()
                await pod.process.wait()

    @contextlib.asynccontextmanager
    async def service(self, port):
        """Its address. As with kube-proxy, a connection stays with its pod."""

        async def pour(reader, writer):
            with contextlib.suppress(OSError), contextlib.closing(writer):
                while data := await reader.read(1 << 16):
                    writer.write(data)
                    await writer.drain()

        async def relay(reader, writer):
            pod = random.choice([pod for pod in self.pods if pod.serving and selector.items() <= pod.labels.items()])
            upstream = await asyncio.open_connection(pod.address, pod.port(port))
            await asyncio.gather(pour(reader, upstream[1]), pour(upstream[0], writer))

        selector = of_kind(self.manifests, "Service")["msa"]["spec"]["selector"]
        with contextlib.closing(await asyncio.start_server(relay, "127.0.0.1", 0)) as server:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _roll(self, name):
        spec = self.workloads[name]["spec"]
        surges = spec.get("strategy", {}).get("rollingUpdate", {}).get("maxSurge")
        for index in reversed(range(spec["replicas"])):
            old = self._running[name, index]
            if not surges:
                await old.terminate()
            await self._start(name, index, 1)
            if self.workloads[name]["kind"] == "Deployment":  # Older StatefulSets ignore it.
                await asyncio.sleep(spec.get("minReadySeconds", 0))
            if surges:
                await old.terminate()

    async def _start(self, name, index, generation):
        spec = self.workloads[name]["spec"]
        claims = [claim["metadata"]["name"] for claim in spec.get("volumeClaimTemplates", ())]
        address = self._addresses[name][2 * index + generation]
        pod = self._running[name, index] = await self._spawn(spec["template"], address, f"{name}-{index}", claims)
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            await eventually(lambda: pod.passes(probe), 200)  # noqa: B023
        readiness = pod.container["readinessProbe"]
        for _ in range(readiness.get("successThreshold", 1) - 1):
            await asyncio.sleep(readiness["periodSeconds"])
            assert await pod.passes("readinessProbe")
        pod.serving = True

    async def _spawn(self, template, address, name, claims=()):
        own = self._folder / f"{name}-{len(self.pods)}-{address}"
        pod = Pod(template, address, write(own / "log", ""))
        volumes = {claim: self._folder / f"{claim}-{name}" for claim in claims}
        volumes |= {volume["name"]: self._volume(volume, own) for volume in pod.spec["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in pod.container["volumeMounts"]}
        variables = {entry["name"]: self._value(entry, pod, mounts) for entry in pod.container["env"]}
        with pod.log.open("w") as log:
            pod.process = await asyncio.create_subprocess_exec(
                *pod.container["command"], env={"PATH": str(Path(sys.executable).parent)} | variables, stderr=log
            )
        self.pods.append(pod)
        return pod

    def _volume(self, volume, own):
        if claim := volume.get("persistentVolumeClaim"):
            assert claim["claimName"] in of_kind(self.manifests, "PersistentVolumeClaim")
            return self._folder / claim["claimName"]
        name = volume.get("secret", {}).get("secretName")
        for key in self._secrets[name] if name else ():
            write(own / volume["name"] / key, self.secret(name, key))
        return own / volume["name"]

    def _value(self, entry, pod, mounts):
        if secret := entry.get("valueFrom", {}).get("secretKeyRef"):
            return self.secret(**secret)
        if "valueFrom" in entry:
            assert entry["valueFrom"]["resourceFieldRef"]["resource"] == "requests.memory"
            return str(bytes_in(pod.container["resources"]["requests"]["memory"], "memory"))
        value = entry["value"]
        if entry["name"] != "MSA_MODEL":
            for path, folder in mounts.items():
                if value == path or value.startswith(f"{path}/"):
                    return f"{folder}{value.removeprefix(path)}"
        return pod.address if value == "::" else re.sub(r"dns://([\w-]+):(\d+)", self._resolve, value)

    def _resolve(self, match):
        if match[1] not in of_kind(self.manifests, "Service"):
            return ""
        service = of_kind(self.manifests, "Service")[match[1]]["spec"]
        assert service["clusterIP"] == "None"
        return ",".join(
            f"{address}:{match[2]}"
            for name, workload in self.workloads.items()
            if service["selector"].items() <= workload["spec"]["template"]["metadata"]["labels"].items()
            for address in self._addresses[name]
        )
