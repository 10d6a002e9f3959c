"""A second Dynamo KV router, which prints what it knows of the prefiller's blocks.

For each line of input, a prompt as a JSON list of tokens, it prints the blocks of that prompt that
the router has indexed in each tier. Dynamo's frontend has no such query.
"""

import asyncio
import json
import sys

from dynamo.llm import KvRouter, KvRouterConfig
from dynamo.runtime import DistributedRuntime


async def main(block_size):
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp")
    router = KvRouter(runtime.endpoint("dynamo.prefill.generate"), block_size, KvRouterConfig())
    while line := await asyncio.to_thread(sys.stdin.readline):
        scores = await router.get_overlap_scores(json.loads(line))
        print(json.dumps(scores["workers"]), flush=True)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
