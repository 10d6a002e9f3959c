"""Pieces of `--kv-transfer-config`, as a user of vLLM's own connectors would write them."""


def connector(kind, role="kv_both", **extra):
    return {"kv_connector": kind, "kv_role": role, "kv_connector_extra_config": extra}


def patient(config):
    """A busy machine must not turn a hit into a lookup that has timed out."""
    extra = {"lookup_timeout_s": 60} | config["kv_connector_extra_config"]
    return config | {"kv_connector_extra_config": extra}


def ours(config):
    """As a child of vLLM's own MultiConnector."""
    return patient(config) | {"kv_connector_module_path": "kvrelay.vllm"}


def offload(**extra):
    return connector("OffloadingConnector", **{"cpu_bytes_to_use": 5e7, "block_size": 64} | extra)


def store(path, **extra):
    return connector("StoreConnector", **{"url": str(path), "block_size": 64} | extra)


def producer(kind="TcpConnector", **extra):
    return connector(kind, "kv_producer", **extra)


def consumer(kind="TcpConnector", **extra):
    return connector(kind, "kv_consumer", **extra)


def multi(*children):
    return connector("MultiConnector", connectors=list(children))
