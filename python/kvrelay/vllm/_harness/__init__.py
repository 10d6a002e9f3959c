"""Runs the installed vLLM's real scheduler, with a model that checks every byte of its KV.

It needs no GPU, no weights and none of vLLM's kernels. `python -m kvrelay.vllm conform` and the
contract tests both stand on it. Call `platform.use_cpu` before importing any other file of it.
"""
