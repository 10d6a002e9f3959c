"""An engine with no model, whose second request loads the first one's KV."""

from kvrelay.engine import Cache, Group, Identity, Layer, Part, Prompt, Replica

BLOCK, BLOCKS, HEADS, DIM = 16, 100, 2, 8
CONFIG = {
    "kv_connector": "OffloadingConnector",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 1e7},
}

# One layer of [block][K, V][token][head][dim]. A PyTorch tensor would do as well.
shape = (BLOCKS, 2, BLOCK, HEADS, DIM)
kv = memoryview(bytearray(4 * BLOCKS * 2 * BLOCK * HEADS * DIM)).cast("f", shape)
parts = [
    Part.of(it, kv, ("block", n, "token", "shard", "channel"), total_shards=HEADS)
    for n, it in enumerate("kv")
]
cache = Cache(Identity("tiny", "f32"), [Group(BLOCK, BLOCKS)], [Layer("layer.0", 0, parts)], [kv])
replica = Replica(CONFIG, cache)


def serve(tokens: list[int], table: list[int]) -> None:
    """A real engine keeps the futures, and calls `replica.poll()` in each turn of its loop."""
    prompt = Prompt(tokens)
    hit = replica.wait(replica.lookup(prompt))
    replica.wait(replica.load(hit, [table[: -(-hit.tokens // BLOCK)]]))

    places = [(table[at // BLOCK], 0, at % BLOCK, 0, 0) for at in range(len(tokens))]
    for at in range(hit.tokens, len(tokens)):
        kv[places[at]] = tokens[at]  # the forward pass
    assert [kv[place] for place in places] == tokens

    replica.wait(replica.save(prompt, len(tokens), [table]))
    print(f"{hit.tokens} of {len(tokens)} tokens were loaded")


serve(list(range(1, 601)), table=list(range(38)))
serve(list(range(1, 601)), table=list(range(50, 88)))
replica.close()
