"""`examples/deploy`, with a real Prometheus."""

import json
import os
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import kubernetes_validate
import yaml
from configs import store
from servers.server import free_port

ROOT = Path(__file__).parents[3]
DEPLOY, PROMETHEUS = ROOT / "examples/deploy", ROOT / ".tools/deploy/prometheus/usr/bin"


def test_each_alert_fires():
    subprocess.run([PROMETHEUS / "promtool", "check", "rules", DEPLOY / "alerts.yaml"], check=True)
    tests = DEPLOY / "alerts.test.yaml"
    subprocess.run([PROMETHEUS / "promtool", "test", "rules", tests], check=True)
    assert [it["alert"] for it in rules() if it["alert"] not in tests.read_text()] == []


def test_the_manifests_are_valid():
    manifests = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    assert len(manifests) == 5
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_every_query_has_data_after_a_run_with_faults(tmp_path):
    scenario = json.loads((ROOT / "examples/scenarios/churn.json").read_text())
    stack = scenario["decode"]["kv_transfer_config"]["kv_connector_extra_config"]
    stack["connectors"].insert(1, store(tmp_path / "kv", max_bytes=2e7))
    (tmp_path / "scenario.json").write_text(json.dumps(scenario))
    engine, server = (f"127.0.0.1:{free_port()}" for _ in range(2))
    job = {"job_name": "run", "scrape_interval": "1s", "static_configs": [{"targets": [engine]}]}
    (tmp_path / "prometheus.yaml").write_text(json.dumps({"scrape_configs": [job]}))

    def query(expression):
        # The run has ended, so look back over all of it, and leave out what is not a number.
        expression = expression.replace("$__rate_interval", "5s")
        url = f"http://{server}/api/v1/query?"
        url += urlencode({"query": f"max_over_time((({expression}) >= 0)[5m:1s])"})
        return json.load(build_opener(ProxyHandler({})).open(url))["data"]["result"]

    with ExitStack() as running:
        flags = ["--config.file=prometheus.yaml", f"--web.listen-address={server}"]
        command = [PROMETHEUS / "prometheus", *flags, "--storage.tsdb.path=data"]
        running.callback(running.enter_context(subprocess.Popen(command, cwd=tmp_path)).kill)
        for _ in range(600):
            try:
                if query("up"):
                    break
            except URLError:
                pass
            time.sleep(0.1)
        run = [os.environ["KVRELAY_COMMAND"], "run", "scenario.json", "--metrics", engine]
        subprocess.run(run, cwd=tmp_path, check=True)

        panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        # Without its threshold, an alert's query has data whether it fires or not.
        queries += [rule["expr"].rsplit(maxsplit=2)[0] for rule in rules()]
        assert [it for it in queries if not query(it)] == []
        assert query("kvrelay_remote_prefills_missed_total > 0")


def rules():
    return yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]
