"""The chart's manifests, against a real API server."""

import copy

import pytest
import yaml
from torch.distributed.run import get_args_parser

from msa_server.cli.app import build
from tests.support.chart import CHART, DEPLOY, helm, of_kind, render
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
VARIANTS = {
    "several hosts": ([], SEVERAL_HOSTS),
    "default": ([], {}),
    "every option": ([], EVERY_OPTION),
    **{file.name: ([file], {}) for file in sorted((DEPLOY / "values").iterdir())},
}
APPLY = ("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f-")


def stand_in_definition(kind, group="monitoring.coreos.com"):
    """The operators' own aren't at hand, so these kinds' fields go unchecked."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    with running_api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "msa", "labels": labels}}
        server.create(namespace, *map(stand_in_definition, ("ServiceMonitor", "PrometheusRule")))
        server.create(stand_in_definition("LeaderWorkerSet", "leaderworkerset.x-k8s.io"))
        assert server.kubectl("wait", "--for=condition=established", "crd", "--all").returncode == 0
        yield server


def pods_of_sets(manifests):
    for name, workload in of_kind(manifests, "LeaderWorkerSet").items():
        for kind in ("leader", "worker"):
            template = workload["spec"]["leaderWorkerTemplate"][f"{kind}Template"]
            metadata = template["metadata"] | {"name": f"{name}-{kind}"}
            yield {"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata, "template": template}


def containers_of(manifests):
    for pod in pods_of_sets(manifests):
        yield from pod["template"]["spec"]["containers"]
    for workload in of_kind(manifests, "Deployment", "StatefulSet", "Job").values():
        yield from workload["spec"]["template"]["spec"]["containers"]


def variables_of(words):
    command = build()
    for word in words:
        command = command.commands[word]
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


def test_an_upgrade_keeps_the_generated_secrets(api_server):
    def secrets(action):
        result = helm(action, "kept", CHART, f"--kubeconfig={api_server.config}", "--no-hooks")
        assert result.returncode == 0, result.stderr
        return api_server.kubectl("get", "secret", "kept-auth", "kept-node-tls", "-o=jsonpath={..data}").stdout

    assert "admin-key" in (first := secrets("install")) and secrets("upgrade") == first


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
        ({"memory": {"shards": 0}}, "shards"),
        ({"memory": {"replcas": 2}}, "replcas"),
    ],
)
def test_a_wrong_mix_fails_at_render_time(values, named):
    result = helm("template", "msa", CHART, **values)
    assert result.returncode and named in result.stderr
