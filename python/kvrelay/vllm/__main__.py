"""`python -m kvrelay.vllm`: checks a config against the installed vLLM."""

import os
import signal
import sys

from kvrelay.vllm._conform.command import main

if __name__ == "__main__":
    # The machine's GPUs may be a live engine's.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    # An exit, unlike the signal's default action, deletes the command's folders.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # vLLM and UCX log to the standard output, which is kept for the report alone.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        sys.exit(main(sys.argv[1:], output))
