"""The kit finds by itself that vLLM's NixlConnector fails from blocks of 64 to 32."""

import json
import subprocess
import sys

from configs import connector


def test_vllms_nixl_connector(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(connector("NixlConnector")))

    def outcome(case):
        command = [sys.executable, "-m", "kvrelay.vllm", "conform", config, "--json"]
        command += ["--only", case]
        [case] = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["cases"]
        return case["outcome"], case.get("seen")

    assert outcome("k07_a_prompt_is_loaded") == ("passed", None)
    seen = "both engines started, and the request ended with `error`"
    assert outcome("k09_blocks_of_64_to_32") == ("failed", seen)
