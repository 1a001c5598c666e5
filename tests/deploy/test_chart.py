"""The chart's manifests, against a real API server."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import yaml
from torch.distributed.run import get_args_parser

from msa_server.cli.app import build
from tests.support.chart import CHART, DEPLOY, helm, of_kind, render
from tests.support.command import msa
from tests.support.files import write
from tests.support.kubernetes import running_api_server

POSTGRESQL = {"kind": "postgresql", "existingSecret": "catalog"}
EVERY_OPTION = {
    "catalog": POSTGRESQL,
    "image": {"tag": "1", "pullSecrets": ["registry"]},
    "model": {"tokenSecret": "hub", "cache": {"existingClaim": "models"}},
    "gateway": {"replicas": 2, "serviceType": "LoadBalancer", "env": {"MSA_MAX_REQUESTS": 2_000_000}},
    "memory": {"storageClass": "fast", "nodeSelector": {"disk": "ssd"}, "env": {"MSA_KV_PLACEMENT": "host"}},
    "decode": {"tensorParallel": 2},
    "auth": {"existingSecret": "keys"},
    "tls": {"gatewaySecret": "edge", "nodeSecret": "nodes"},
    "networkPolicy": {"clients": [{"podSelector": {}}], "monitoring": [{"namespaceSelector": {}}]},
    "telemetry": {"otlpEndpoint": "http://collector:4318", "dashboard": True, "labels": {"team": "a"}},
}
SEVERAL_HOSTS = {
    "transport": {"kv": "nixl", "cleartextRanks": True},
    "prefill": {"gpus": 2, "rdmaDevices": 1, "tensorParallel": 2, "pipelineParallel": 2, "hosts": 2},
    "decode": {"gpus": 1, "pipelineParallel": 3, "hosts": 3, "bothRoles": True, "autoscaling": {"enabled": True}},
}
PLATFORM = {
    "catalog": POSTGRESQL,
    "image": {"digest": f"sha256:{'a' * 64}"},
    "model": {"servedNames": ["chat", "old"], "cache": {"size": "5Gi", "group": 0}},
    "nextModel": {"name": "/models/next", "decode": {"replicas": 0, "podLabels": {"next": True}}},
    "serviceAccount": {"create": True, "annotations": {"role": "reader"}},
    "common": {
        "podLabels": {"team": "a", "tier": 1},
        "podAnnotations": {"scrape": True},
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
        "spreadOverZones": True,
        "priorityClassName": "high",
        "podSecurityContext": {"runAsUser": 2000, "fsGroup": None},
        "extraVolumes": [{"name": "shared", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        "envFrom": [{"configMapRef": {"name": "proxy"}}],
    },
    "gateway": {"replicas": 0, "serviceAnnotations": {"internal": True}},
    "memory": {"replicas": 2, "requireSpread": True},
    "prefill": {"autoscaling": {"enabled": True}, "podLabels": {"tier": 2}},
    "decode": {
        "runtimeClassName": "nvidia",
        "securityContext": {"readOnlyRootFilesystem": False},
        "topologySpreadConstraints": [
            {"maxSkew": 2, "topologyKey": "topology.kubernetes.io/zone", "whenUnsatisfiable": "DoNotSchedule"}
        ],
        "initContainers": [
            {
                "name": "wait",
                "image": "busybox",
                "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            }
        ],
        "extraVolumes": [{"name": "adapters", "configMap": {"name": "adapters"}}],
        "env": {"MSA_KV_UTILIZATION": 0.25, "POD": {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}},
    },
    "auth": {"keys": [{"name": "a", "secret": {"name": "a", "key": "key"}, "grants": ["read"], "tokenQuota": "5M"}]},
    "tls": {"gatewaySecret": "edge"},
    "keda": {"prometheusAddress": "http://prometheus:9090"},
    "ingress": {"enabled": True, "className": "nginx", "hosts": ["msa.example"], "tls": [{"secretName": "edge"}]},
    **{route: {"enabled": True, "parentRefs": [{"name": "edge"}]} for route in ("httpRoute", "grpcRoute")},
    "backup": {"enabled": True, "destination": "s3://bucket/msa", "envFrom": [{"secretRef": {"name": "s3"}}]},
}
VARIANTS = {
    "platform": ([], PLATFORM),
    "upgrade": ([], {"upgrade": True, "backup": {"enabled": True, "existingClaim": "backups"}}),
    "several hosts": ([], SEVERAL_HOSTS),
    "default": ([], {}),
    "every option": ([], EVERY_OPTION),
    **{file.name: ([file], {}) for file in sorted((DEPLOY / "values").iterdir())},
}
APPLY = ("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f-")


def stand_in_definition(kind, group="monitoring.coreos.com", version="v1"):
    """The operators' own aren't at hand, so these kinds' fields go unchecked."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    with running_api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "msa", "labels": labels}}
        server.create(namespace, *map(stand_in_definition, ("ServiceMonitor", "PrometheusRule")))
        server.create(stand_in_definition("LeaderWorkerSet", "leaderworkerset.x-k8s.io"))
        server.create(stand_in_definition("ScaledObject", "keda.sh", "v1alpha1"))
        server.create(*(stand_in_definition(f"{kind}Route", "gateway.networking.k8s.io") for kind in ("HTTP", "GRPC")))
        assert server.kubectl("wait", "--for=condition=established", "crd", "--all").returncode == 0
        yield server


def pods_of_sets(manifests):
    for name, workload in of_kind(manifests, "LeaderWorkerSet").items():
        for kind in ("leader", "worker"):
            template = workload["spec"]["leaderWorkerTemplate"][f"{kind}Template"]
            metadata = template["metadata"] | {"name": f"{name}-{kind}"}
            yield {"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata, "template": template}


def templates_of(manifests):
    """By their workloads' names."""
    workloads = of_kind(manifests, "Deployment", "StatefulSet", "Job")
    workloads |= {name: job["spec"]["jobTemplate"] for name, job in of_kind(manifests, "CronJob").items()}
    return {name: workload["spec"]["template"] for name, workload in workloads.items()}


def containers_of(manifests):
    for template in (*(pod["template"] for pod in pods_of_sets(manifests)), *templates_of(manifests).values()):
        yield from template["spec"]["containers"]


def variables_of(words):
    command = build()
    for word in words:
        command = command.commands[word] if hasattr(command, "commands") else command
    return {parameter.envvar for parameter in command.params} | {"MSA_CACHE_DIR"}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_values_file_is_accepted_at_the_restricted_level(api_server, variant):
    files, values = VARIANTS[variant]
    manifests = render(*files, **values)
    result = api_server.kubectl(*APPLY, manifests=[*manifests, *pods_of_sets(manifests)])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("field", "named"), [("securityContext", "PodSecurity"), ("imagePullPolicyy", "unknown field")]
)
def test_the_api_server_would_refuse_a_slip(api_server, field, named):
    manifests = copy.deepcopy(render())
    next(containers_of(manifests))[field] = {}
    result = api_server.kubectl(*APPLY, manifests=manifests)
    assert result.returncode and named in result.stderr


def released(api_server, action, name, **values):
    result = helm(action, name, CHART, f"--kubeconfig={api_server.config}", "--no-hooks", **values)
    assert result.returncode == 0, result.stderr


def stored(api_server, kind, name):
    return json.loads(api_server.kubectl("get", kind, name, "-o=json").stdout)


def test_the_job_makes_the_secrets_once_and_an_upgrade_keeps_those_that_helm_holds(api_server, tmp_path):
    config = json.loads(api_server.config.read_text())
    cluster = config["clusters"][0]["cluster"]
    account = {"token": "test", "namespace": "msa", "ca.crt": Path(cluster["certificate-authority"]).read_text()}
    for name, text in account.items():
        write(tmp_path / name, text)
    [container] = templates_of(render())["msa-secrets"]["spec"]["containers"]
    variables = {entry["name"]: entry["value"] for entry in container["env"]}
    variables |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": cluster["server"].split(":")[-1]}

    def secrets():
        msa(*container["command"][1:], "--account", tmp_path, **variables)
        return [stored(api_server, "secret", name)["data"] for name in ("msa-auth", "msa-node-tls")]

    first = secrets()
    assert [sorted(data) for data in first] == [["admin-key"], ["ca.crt", "tls.crt", "tls.key"]] and secrets() == first
    owner = ("meta.helm.sh/release-name=msa", "meta.helm.sh/release-namespace=msa")
    api_server.kubectl("annotate", "secret", "msa-auth", *owner)
    api_server.kubectl("label", "secret", "msa-auth", "app.kubernetes.io/managed-by=Helm")
    for action in ("install", "upgrade"):
        released(api_server, action, "msa")
    assert stored(api_server, "secret", "msa-auth")["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    assert secrets() == first
    assert helm("uninstall", "msa", f"--kubeconfig={api_server.config}").returncode == 0


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_render_is_the_same_and_its_hooks_need_nothing_that_comes_later(variant):
    files, values = VARIANTS[variant]
    manifests = render(*files, **values | {"upgrade": False})
    assert manifests == render(*files, **values | {"upgrade": False})
    later = [each for each in manifests if "helm.sh/hook" not in each["metadata"].get("annotations", {})]
    names = of_kind(later, "PersistentVolumeClaim", "ServiceAccount", "Secret", "ConfigMap")
    for job in of_kind(manifests, "Job").values():
        spec = json.dumps(job["spec"]["template"]["spec"] | {"topologySpreadConstraints": None})
        assert not [name for name in names if f'ame": "{name}"' in spec] and "podAffinity" not in spec


def test_a_shards_volumes_grow_with_an_upgrade(api_server):
    storage = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "growing"}}
    api_server.create(storage | {"provisioner": "none", "allowVolumeExpansion": True})
    released(api_server, "install", "grown", memory={"storageClass": "growing", "size": "20Gi"})
    claim = "data-grown-memory-0-0"
    bound = json.dumps({"status": {"phase": "Bound", "capacity": {"storage": "20Gi"}}})
    assert api_server.kubectl("patch", "pvc", claim, "--subresource=status", f"--patch={bound}").returncode == 0
    released(api_server, "upgrade", "grown", memory={"storageClass": "growing", "size": "50Gi"})
    assert stored(api_server, "pvc", claim)["spec"]["resources"]["requests"]["storage"] == "50Gi"
    sets = [of_kind(render(memory={"size": size}), "StatefulSet") for size in ("20Gi", "50Gi")]
    assert sets[0] == sets[1]


def test_a_platforms_values_reach_every_pod():
    manifests = render(**PLATFORM)
    templates = templates_of(manifests)
    assert len(templates) == 9
    for name, template in templates.items():
        spec, labels = template["spec"], template["metadata"]["labels"]
        [container] = spec["containers"]
        assert (labels["team"], labels["tier"]) == ("a", "2" if "prefill" in name else "1")
        assert template["metadata"]["annotations"] == {"scrape": "true"} and spec["priorityClassName"] == "high"
        assert "fsGroup" not in spec["securityContext"] and spec["securityContext"]["supplementalGroups"] == [0]
        assert "nodeAffinity" in spec["affinity"] and len(spec["topologySpreadConstraints"]) == 2
        assert container["image"].endswith(PLATFORM["image"]["digest"]) and container["envFrom"]
    decode = templates["msa-next-decode"]["spec"]
    [container] = decode["containers"]
    assert {"shared", "adapters"} <= {volume["name"] for volume in decode["volumes"]} and decode["initContainers"]
    assert not container["securityContext"]["readOnlyRootFilesystem"] and decode["serviceAccountName"] == "msa"
    assert {"name": "MSA_KV_UTILIZATION", "value": "0.25"} in container["env"]
    assert "podAntiAffinity" in templates["msa-memory-0"]["spec"]["affinity"]
    assert of_kind(manifests, "Deployment")["msa-next-decode"]["spec"]["replicas"] == 0
    [trigger] = of_kind(manifests, "ScaledObject")["msa-prefill"]["spec"]["triggers"]
    assert trigger["metadata"]["threshold"] == "0.7" and not of_kind(manifests, "HorizontalPodAutoscaler")


def test_adding_the_next_model_restarts_no_pod():
    before, after = (templates_of(render(nextModel={"name": name})) for name in ("", "/models/next"))
    assert before.items() < after.items()


def test_it_works_as_a_subchart(api_server, tmp_path):
    shutil.copytree(CHART, tmp_path / "charts" / "msa-server")
    dependency = {"name": "msa-server", "version": "*", "condition": "msa-server.enabled"}
    parent = {"apiVersion": "v2", "name": "app", "version": "1.0.0", "dependencies": [dependency]}
    write(tmp_path / "Chart.yaml", json.dumps(parent))
    manifests = render(chart=tmp_path, **{"global": {"team": "a"}, "msa-server": {"enabled": True}})
    assert "msa" not in of_kind(manifests, "Service")  # That name is the parent's.
    assert api_server.kubectl(*APPLY, manifests=manifests).returncode == 0


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variable_is_a_flag_of_its_command(variant):
    files, values = VARIANTS[variant]
    for container in containers_of(render(*files, **values)):
        given = {entry["name"]: entry.get("value", "") for entry in container["env"]}
        words = container["command"][container["command"].index("msa") + 1 :]
        assert {name for name in given if name.startswith("MSA_")} <= variables_of(words)
        assert given.get("MSA_MAX_REQUESTS", "2000000") == "2000000"


def test_composes_commands_parse():
    for service in yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values():
        command, words = build(), service["command"]
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        command.make_context("msa", words)


def test_gpus_shards_and_autoscalers_follow_the_values():
    manifests = render(DEPLOY / "values" / "msa-4b-100m.yaml")
    for container in containers_of(manifests):
        gpus = container["resources"].get("limits", {}).get("nvidia.com/gpu", 0)
        assert gpus == (container["name"] in ("memory", "prefill", "decode")) == container["image"].endswith("-cuda")
    assert [shard["spec"]["replicas"] for shard in of_kind(manifests, "StatefulSet").values()] == [2, 2]
    workloads = of_kind(manifests, "Deployment", "StatefulSet")
    for name, budget in of_kind(manifests, "PodDisruptionBudget").items():
        assert budget["spec"]["selector"] == workloads.pop(name)["spec"]["selector"]
    scalers = of_kind(manifests, "HorizontalPodAutoscaler")
    assert not workloads and scalers.keys() == {"msa-prefill", "msa-decode"}
    assert not any("replicas" in of_kind(manifests, "Deployment")[name]["spec"] for name in scalers)


def test_each_role_has_its_own_degree_and_its_ranks_share_its_cores():
    found = {}
    for container in containers_of(render(decode={"tensorParallel": 2})):
        given = {entry["name"]: entry.get("value") for entry in container["env"]}
        shared = any(mount["mountPath"] == "/dev/shm" for mount in container.get("volumeMounts", ()))
        found[container["name"]] = (given.get("MSA_TP"), given.get("MSA_THREADS"), shared)
    assert (found["prefill"], found["decode"]) == (("1", "2", False), ("2", "1", True))


def test_a_node_on_several_hosts_is_a_leader_worker_set_of_which_only_the_leader_serves():
    manifests = render(**SEVERAL_HOSTS)
    sets, services = of_kind(manifests, "LeaderWorkerSet"), of_kind(manifests, "Service")
    assert {name: each["spec"]["leaderWorkerTemplate"]["size"] for name, each in sets.items()} == {
        "msa-prefill-set": 2,
        "msa-decode-set": 3,
    }
    assert not sets.keys() & services.keys()
    assert of_kind(manifests, "HorizontalPodAutoscaler")["msa-decode"]["spec"]["scaleTargetRef"]["name"] in sets
    for pod in pods_of_sets(manifests):
        [container] = pod["template"]["spec"]["containers"]
        selected = services[f"msa-{container['name']}"]["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert selected == ("readinessProbe" in container) == pod["metadata"]["name"].endswith("leader")
        launch = get_args_parser().parse_args(
            [word.replace("$(LWS_WORKER_INDEX)", "1") for word in container["command"][1:]]
        )
        found = (launch.nnodes, launch.nproc_per_node, launch.training_script_args, container["resources"]["limits"])
        assert found in (
            ("2", "2", ["node", "prefill"], {"nvidia.com/gpu": 2, "rdma/ib": 1}),
            ("3", "1", ["node", "mixed"], {"nvidia.com/gpu": 1}),
        )


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"gateway": {"replicas": 2}}, "SQLite catalog serves one gateway"),
        ({"catalog": {"kind": "postgresql"}}, "needs catalog.existingSecret"),
        ({"catalog": {"existingSecret": "forgot-the-kind"}}, "sqlite takes none"),
        ({"model": {"revision": ""}}, "model.revision"),
        ({"model": {"name": "another/model"}}, "model.revision"),
        ({"prefill": {"gpus": 1}}, "both prefill and decode"),
        ({"prefill": {"gpus": 1}, "decode": {"gpus": 1, "tensorParallel": 2}}, "as many of decode.gpus"),
        ({"decode": {"autoscaling": {"minReplicas": 9}}}, "minReplicas"),
        ({"decode": {"tensorParallel": 2, "hosts": 2}}, "transport.cleartextRanks"),
        ({"decode": {"tensorParallel": 3, "hosts": 2}}, "hosts must divide"),
        ({"decode": {"rdmaDevices": 1}}, "transport.kv to nixl"),
        ({"nextModel": {"name": "another/model"}}, "nextModel.revision"),
        ({"backup": {"enabled": True}}, "backup.destination"),
        ({"grpcRoute": {"enabled": True}}, "parentRefs"),
        ({"memory": {"shards": 0}}, "shards"),
        ({"memory": {"replcas": 2}}, "replcas"),
    ],
)
def test_a_wrong_mix_fails_at_render_time(values, named):
    result = helm("template", "msa", CHART, **values)
    assert result.returncode and named in result.stderr
