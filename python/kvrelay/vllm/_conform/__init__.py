"""`python -m kvrelay.vllm conform`: runs a `kv_transfer_config` on `_harness`, and reports."""
