"""The plugin's logger."""

from kvrelay.vllm._internals.connector import init_logger

# vLLM's logging config shows only loggers whose names start with `vllm`.
logger = init_logger("vllm.kvrelay")
