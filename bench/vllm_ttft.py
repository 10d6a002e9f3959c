"""Times the first token from whole vLLM servers, with kvrelay's connector and with a peer's.

The clock runs at the client, from before it connects to the engine that loads the KV until the
first streamed token has come. The prompt is sent as tokens. Its prefill is timed only in
`vllm_streamed_ttft`, where the clock starts before the prefiller is asked.
"""

import argparse
import json
import shutil
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from prompts import register
from server import SMOL, SOURCES, new_salt
from transformers import AutoTokenizer
from vllm_sides import (
    LMCacheOffload,
    OurHandoff,
    OurOffload,
    OurPush,
    VllmHandoff,
    VllmPull,
    VllmPush,
)

ROWS = {
    "vllm_handoff_ttft": {"ours": OurHandoff, "baseline": VllmHandoff},
    "vllm_offload_ttft": {"ours": OurOffload, "baseline": LMCacheOffload},
    "vllm_streamed_ttft": {"ours": OurPush, "pull": VllmPull, "push": VllmPush},
}
PROMPT_TOKENS = 2000
KV_BYTES = PROMPT_TOKENS * 30 * 2 * 3 * 64 * 4  # layers, K and V, heads, channels, float32
ANSWER_TOKENS = 6
WARM_UPS = 3
ROUNDS = 15
# A round with the prefills takes about a minute.
STREAMED_WARM_UPS = 1
STREAMED_ROUNDS = 5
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


def stream(server, prompt, route=lambda: (None, {})):
    before, texts, arrivals = server.sources(), [], []
    start = time.perf_counter()
    connection = server.submit(
        prompt.tokens, prompt.salt, *route(), max_tokens=ANSWER_TOKENS, stream=True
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
    return reply


def time_hit(side, prompt, cold_text):
    side.loader.empty_own_cache()
    reply = stream(side.loader, prompt, side.prepare(prompt))
    check_sources(reply, side.loadable(PROMPT_TOKENS), side.loader)
    check(reply.text == cold_text, f"{reply.text!r} is not the cold {cold_text!r}", side.loader)
    return reply.seconds_to_first_token


def measure(kinds, logs):
    prompts, sides, colds = make_prompts(), {}, {}
    with ExitStack() as stack:
        for name, kind in kinds.items():
            side = sides[name] = stack.enter_context(kind(logs / name))
            with side.turn():
                side.start()
                colds[name] = [run_cold(side, prompt) for prompt in prompts]

        warm_ups, rounds = WARM_UPS, ROUNDS
        if kinds["ours"] is OurPush:
            warm_ups, rounds = STREAMED_WARM_UPS, STREAMED_ROUNDS
            prefill = colds["ours"][-1].seconds_to_first_token
            OurPush.limit_link(KV_BYTES / prefill)
            print(f"The prefill takes {prefill:.2f} s, and so does the link", file=sys.stderr)

        seconds = {name: [] for name in sides}
        for index in range(warm_ups + rounds):
            which = index % len(prompts)
            for name, side in sides.items():
                with side.turn():
                    seconds[name].append(time_hit(side, prompts[which], colds[name][which].text))
    seconds = {name: times[warm_ups:] for name, times in seconds.items()}
    medians = {name: statistics.median(times) for name, times in seconds.items() if name != "ours"}
    if len(medians) > 1:
        print(f"The baselines' seconds: {medians}", file=sys.stderr)
    return {"ours": seconds["ours"], "baseline": seconds[min(medians, key=medians.get)]}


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
