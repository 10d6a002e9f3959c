"""Layers that check every byte of the caches that vLLM has bound to a real model's modules.

They follow the backends' kernels, and take the number of heads from the model's own modules. They
share no code with the plugin's description of a cache.
"""

import torch

from kvrelay.vllm._harness.checks import require
from kvrelay.vllm._harness.layers import held_shards, slots_of, values

# The kernels of these backends put all of a page's values before its scales. The keys are a row's
# size in bytes, and the values are how many of them are not scales.
_VALUE_BYTES = {
    "DEEPSEEK_SPARSE_SWA": {584: 576},
    "FLASHMLA_SPARSE_DSV4": {584: 576},
    "FLASHMLA_SPARSE_DSV41": {584: 576},
    "DEEPSEEK_V32_INDEXER": {132: 128},
    "DEEPSEEK_V4_INDEXER": {132: 128, 68: 64},
    "DEEPSEEK_V41_INDEXER": {132: 128, 68: 64},
}


def checker(module, owner, layer_config, num_blocks):
    """The checking layer for `module`. `owner` is the module that has it as a child."""
    kind = layer_config.manager_cls.__name__
    if kind == "MambaManager":
        return State(module)
    if kind == "CircularBufferManager":
        return Ring(module)
    return Rows(module, owner, layer_config, num_blocks)


def _kv_heads(module, owner):
    for holder in (module, owner):
        if heads := getattr(getattr(holder, "qkv_proj", None), "total_num_kv_heads", None):
            return heads
    # vLLM runs this model with the modules of Transformers.
    return owner.config.num_key_value_heads


class _Checker:
    replayed = False
    """Whether vLLM computes this layer's window again after a hit."""
    cached = 0
    """The end of the hit that vLLM is replaying. The kernels leave that hit's KV as it is."""

    def __init__(self, module):
        self.real = module
        self.draft = module.is_draft_layer


class Rows(_Checker):
    """A cache with a row for each token, or for each run of tokens that the layer compresses."""

    def __init__(self, module, owner, layer_config, num_blocks):
        super().__init__(module)
        spec, params = layer_config.spec, layer_config.manager_config.params
        self.ratio = spec.tokens_per_state
        self.window = getattr(params, "sliding_window", None)
        self.chunk = getattr(params, "attention_chunk_size", None)
        self.replayed = getattr(params, "bounded_replay", False)
        self.sharded = spec.dcp_sharded
        self.num_blocks = num_blocks
        self.heads = _kv_heads(module, owner) if spec.head_size_v else 1

    def _pieces(self):
        """Views of `[page, head, row, pair of bytes]` that together have each row's bytes."""
        cache = self.real.kv_cache.view(torch.uint8)
        cache = cache[:, None] if cache.dim() == 3 else cache
        pages, _, rows, size = cache.shape
        first = _VALUE_BYTES.get(self.real.get_attn_backend().get_name(), {}).get(size)
        if first is None:
            return [cache.view(torch.int16)]
        flat = cache.view(pages, rows * size)
        halves = flat.split([rows * first, rows * (size - first)], dim=1)
        return [half.view(torch.int16).view(pages, 1, rows, -1) for half in halves]

    def _first_read(self, start):
        if self.replayed:
            return start
        if self.window:
            return max(0, start - self.window + 1)
        return start // self.chunk * self.chunk if self.chunk else 0

    def forward(self, name, tensor, place, table, block_size, hashes, start):
        tokens = torch.arange(self._first_read(start), len(hashes))
        # A compressed row is written with the last of its tokens.
        tokens = tokens[(tokens + 1) % self.ratio == 0]
        tokens, blocks, offsets = slots_of(tokens, table, block_size, place, self.sharded)
        pieces = self._pieces()
        rows, widths = pieces[0].shape[2], [piece.shape[3] for piece in pieces]
        per_block = block_size // (place.dcp if self.sharded else 1) // self.ratio // rows
        # In a packed cache the kernels' view also spans other layers' pages, between its own.
        block_bytes = len(tensor) // self.num_blocks * tensor.stride(0) * tensor.element_size()
        pitch = block_bytes // (2 * pieces[0].stride(0)) if per_block > 1 else 1
        page, row = blocks * pitch + offsets // self.ratio // rows, offsets // self.ratio % rows
        expected = values(hashes[tokens], name, held_shards(self.heads, place), sum(widths))
        old = tokens < (start if self.replayed else max(start, self.cached))
        new = ~old & (blocks != 0)
        for piece, part in zip(pieces, expected.split(widths, dim=2), strict=True):
            wrong = (piece[page[old], :, row[old]] != part[old]).flatten(1).any(1)
            require(not wrong.any(), f"{name} has wrong KV at {tokens[old][wrong][:8].tolist()}")
            piece[page[new], :, row[new]] = part[new]


class Ring(_Checker):
    """DeepSeek V4.1's one block of the tokens that wait to be compressed, two at a time."""

    def forward(self, name, tensor, place, table, block_size, hashes, start):
        ring = self.real.kv_cache[table[0]].view(torch.int16)
        for token in range(start - start % 2, len(hashes)):
            row = values(hashes[token : token + 1], name, [0], ring.shape[1])[0, 0]
            if token < start:
                require(torch.equal(ring[token % len(ring)], row), f"{name} lacks token {token}")
            elif token >= len(hashes) - len(ring):
                ring[token % len(ring)] = row


class State(_Checker):
    """The convolution's and the temporal state of a recurrent layer."""

    checkpoint = None
    """The offset in this step's tokens and the block at which vLLM wants a state exported."""

    def _inputs(self):
        """The kernel's width, and the heads and head size of each of the convolution's inputs."""
        it = self.real
        if hasattr(it, "ssm_state_size"):
            group = (it.model_n_groups, it.ssm_state_size)
            return it.conv_kernel_size, [(it.num_heads, it.head_dim), group, group]
        if hasattr(it, "num_v_heads"):
            key = (it.num_k_heads, it.head_k_dim)
            return it.conv_kernel_size, [key, key, (it.num_v_heads, it.head_v_dim)]
        return it.conv_size, [(it.num_heads, it.head_dim)] * 3

    def _states(self, name, place, block, prefix):
        """Each of the block's states, beside the values that it has after `prefix`."""
        from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

        conv, temporal = (state[block] for state in self.real.kv_cache)
        kernel, inputs = self._inputs()
        conv = (conv if is_conv_state_dim_first() else conv.T)[:, : kernel - 1].view(torch.int16)
        of_conv = [
            values(prefix, f"{name} {index}", held_shards(heads, place), width * (kernel - 1))
            for index, (heads, width) in enumerate(inputs)
        ]
        temporal = temporal.flatten(1).view(torch.int16)
        heads = held_shards(len(temporal) * place.tp, place)
        return [
            (conv, torch.cat([part.view(-1, kernel - 1) for part in of_conv])),
            (temporal, values(prefix, name, heads, temporal.shape[1])[0]),
        ]

    def forward(self, name, tensor, place, table, block_size, hashes, start):
        if start:
            block = table[(start - 1) // block_size]
            for found, expected in self._states(name, place, block, hashes[start - 1 : start]):
                require(torch.equal(found, expected), f"{name} has a wrong state at {start}")
        written = [(len(hashes), table[(len(hashes) - 1) // block_size])]
        if self.checkpoint:
            written.append((start + self.checkpoint[0], self.checkpoint[1]))
        for end, block in written:
            for state, value in self._states(name, place, block, hashes[end - 1 : end]):
                state.copy_(value)
