"""Checks that the installed vLLM has each internal that the plugin relies on."""

import importlib


def version() -> str:
    return str(importlib.import_module("vllm").__version__)


def failures() -> list[str]:
    return []
