"""Times the first token from whole vLLM servers, with kvrelay's connector and with a peer's.

The clock runs at the client, from before it connects to the engine that loads the KV until the
first streamed token has come. The prompt is sent as tokens, and its prefill is not timed.
"""

import argparse
import json
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from prompts import register
from server import SMOL, SOURCES, new_salt
from transformers import AutoTokenizer
from vllm_sides import LMCacheOffload, OurHandoff, OurOffload, VllmHandoff

ROWS = {
    "vllm_handoff_ttft": {"ours": OurHandoff, "baseline": VllmHandoff},
    "vllm_offload_ttft": {"ours": OurOffload, "baseline": LMCacheOffload},
}
PROMPT_TOKENS = 2000
ANSWER_TOKENS = 6
WARM_UPS = 3
ROUNDS = 15
# They take turns, so that what earlier rounds have left in the blocks gives a wrong answer.
PASSWORDS = ("marmalade thunder violin", "pineapple lightning harbor")


@dataclass
class Prompt:
    tokens: list[int]
    password: str
    # The prompts begin alike, and must share no KV.
    salt: str = field(default_factory=new_salt)


@dataclass
class Reply:
    seconds_to_first_token: float
    text: str
    sources: tuple


def make_prompts():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    return [
        Prompt(tokenizer.encode(register(150, password))[-PROMPT_TOKENS:], password)
        for password in PASSWORDS
    ]


def stream(server, prompt, params=None):
    before, texts, arrivals = server.sources(), [], []
    start = time.perf_counter()
    connection = server.submit(
        prompt.tokens, prompt.salt, params, max_tokens=ANSWER_TOKENS, stream=True
    )
    for line in connection.getresponse():
        if line.strip() not in (b"", b"data: [DONE]"):
            arrivals.append(time.perf_counter())
            event = json.loads(line.removeprefix(b"data: "))
            check("choices" in event, f"the request has failed: {event}", server)
            texts.append(event["choices"][0]["text"])
    return Reply(arrivals[0] - start, "".join(texts), server.sources_since(before))


def check(holds, complaint, server):
    if not holds:
        sys.exit(f"{complaint}; see {server.log}")


def check_sources(reply, loaded, server):
    expected = (PROMPT_TOKENS - loaded, 0, loaded)
    complaint = f"the tokens from {SOURCES} are {reply.sources}, and should be {expected}"
    check(reply.sources == expected, complaint, server)


def run_cold(side, prompt):
    reply = stream(side.source, prompt)
    check_sources(reply, 0, side.source)
    recalled = reply.text.split()[:1] == prompt.password.split()[:1]
    check(recalled, f"the cold text {reply.text!r} does not tell the prompts apart", side.source)
    return reply.text


def time_hit(side, prompt, cold_text):
    side.loader.empty_own_cache()
    reply = stream(side.loader, prompt, side.prepare(prompt))
    check_sources(reply, side.loadable(PROMPT_TOKENS), side.loader)
    check(reply.text == cold_text, f"{reply.text!r} is not the cold {cold_text!r}", side.loader)
    return reply.seconds_to_first_token


def measure(kinds, logs):
    prompts, sides, cold_texts = make_prompts(), {}, {}
    with ExitStack() as stack:
        for name, kind in kinds.items():
            side = sides[name] = stack.enter_context(kind(logs / name))
            with side.turn():
                side.start()
                cold_texts[name] = [run_cold(side, prompt) for prompt in prompts]

        seconds = {name: [] for name in sides}
        for index in range(WARM_UPS + ROUNDS):
            which = index % len(prompts)
            for name, side in sides.items():
                with side.turn():
                    seconds[name].append(time_hit(side, prompts[which], cold_texts[name][which]))
    return {name: rounds[WARM_UPS:] for name, rounds in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=ROWS)
    row = parser.parse_args().row
    # The servers are in sessions of their own, and would outlive us.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    logs = Path(tempfile.mkdtemp(prefix="kvrelay-bench-"))
    print(json.dumps(measure(ROWS[row], logs)))
    # A failure keeps them.
    shutil.rmtree(logs)


if __name__ == "__main__":
    main()
