"""The alert rules, under promtool."""

import json
import subprocess

import pytest
import yaml

from tests.support.chart import CHART
from tests.support.files import write
from tests.support.programs import program

ALERTS = CHART / "files" / "alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
ONE, TWO = (f'{{job="prod-gateway",instance="{name}"}}' for name in "ab")
STEADY = "1+0x400"


def calls(code, others="0+100x400"):
    return {
        f'msa_requests_total{{call="Ask",code="{code}"}}': "0+10x400",
        'msa_requests_total{call="Ask",code="OK"}': others,
    }


def queue_times(quick):
    buckets = {"5": f"0+{quick}x400", "10": "0+100x400", "+Inf": "0+100x400"}
    return {f'msa_request_queue_time_seconds_bucket{{le="{le}"}}': values for le, values in buckets.items()}


# By alert: the minute at which it is looked at, the series that fire it, and others that don't. A sample takes 15 s.
CASES = [
    (
        "MsaGatewaysDown",
        5,
        {f"msa_gateway_ready{ONE}": "1+0x8 stale", f"msa_gateway_ready{TWO}": "1+0x4 stale"},
        {f"msa_gateway_ready{ONE}": STEADY, f"msa_gateway_ready{TWO}": "1+0x4 stale"},
    ),
    ("MsaGatewaysDown", 3, {'up{job="msa-gateway"}': "0+0x40"}, {'up{job="msa-gateway"}': STEADY}),
    # It is stuck for the minute that liveness takes, and then restarts.
    ("MsaEngineStuck", 1.25, {"msa_node_healthy": "1+0x3 0 0 0 0 stale"}, {"msa_node_healthy": "1+0x3 stale"}),
    ("MsaEngineStuck", 10, {"msa_node_healthy": "1 0 stale _ 1+0x80"}, {"msa_node_healthy": STEADY}),
    ("MsaCannotServe", 6, {"msa_gateway_ready": "0+0x40"}, {"msa_gateway_ready": "0+0x8 1+0x40"}),
    ("MsaShardDown", 2, {"msa_shard_healthy_replicas": "0+0x40"}, {"msa_shard_healthy_replicas": STEADY}),
    ("MsaReplicaLost", 20, {"msa_shard_healthy_replicas": f"2 {STEADY}"}, {"msa_shard_healthy_replicas": STEADY}),
    ("MsaRequestsFailing", 8, calls("UNAVAILABLE"), calls("INVALID_ARGUMENT")),
    ("MsaMismatch", 3, calls("FAILED_PRECONDITION"), calls("FAILED_PRECONDITION", "0+9000x400")),
    ("MsaNextModelDown", 11, {"msa_next_model_down": STEADY}, {"msa_next_model_down": "1+0x20 0+0x40"}),
    ("MsaRefusingRequests", 12, calls("RESOURCE_EXHAUSTED"), calls("CANCELLED")),
    ("MsaLongQueues", 12, queue_times(50), queue_times(99)),
    ("MsaPreempting", 17, {"msa_num_preemptions_total": "0+5x400"}, {"msa_num_preemptions_total": "0+1x400"}),
    ("MsaRequestsMoving", 32, {"msa_migrations_total": "0+1x400"}, {"msa_migrations_total": f"0 {STEADY}"}),
    ("MsaShardLagging", 35, {"msa_shard_lag": STEADY}, {"msa_shard_lag": "400-1x400"}),
    ("MsaBankStuck", 11, {"msa_banks_stuck": STEADY}, {"msa_banks_stuck": "1 0+0x400"}),
]


def test_every_alert_has_a_case():
    assert {case[0] for case in CASES} == RULES.keys()


@pytest.mark.parametrize(("alert", "minute", "firing", "quiet"), CASES, ids=[case[0] for case in CASES])
def test_an_alert_fires_in_time_and_only_then(tmp_path, alert, minute, firing, quiet):
    def case(series, count):
        query = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)'
        check = {
            "expr": query,
            "eval_time": f"{round(60 * minute)}s",
            "exp_samples": [{"labels": "{}", "value": count}],
        }
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        return {"interval": "15s", "input_series": inputs, "promql_expr_test": [check]}

    tests = {"rule_files": [str(ALERTS)], "evaluation_interval": "15s", "tests": [case(firing, 1), case(quiet, 0)]}
    command = [program("promtool"), "test", "rules", write(tmp_path / "tests.yaml", json.dumps(tests))]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr
