"""Speculative decoding without arithmetic: the tokens that a step runs, accepts and samples."""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from vllm.config import SpeculativeConfig

from kvrelay.vllm._harness.layers import prefix_hashes

SAMPLED_TOKEN = 7
"""The token that the model always samples, unless a request allows only others."""
_WRONG_DRAFT = 8

Attempt = tuple[str, int]


def attempt_of(request: Any) -> Attempt:
    """After a preemption, a request starts again in other blocks."""
    return request.request_id, request.num_preemptions


@dataclass(frozen=True)
class Speculation:
    """A `--speculative-config`. Its drafter's KV is in the model's layers that have `draft` set."""

    method: str = "mtp"
    tokens: int = 3
    modules: int = 1
    """With several MTP modules, each reads one token further ahead than the one before it."""
    checkpoint: str | None = None
    """The drafter's folder, if its weights are not among the model's."""

    def config(self, model_config: Any, parallel_config: Any) -> Any:
        # For any other method, vLLM would import the drafter's model in a new process, which takes
        # many seconds. Its scheduler reads only the fields that are set here.
        config = SpeculativeConfig(
            method="ngram",
            num_speculative_tokens=self.tokens,
            target_model_config=model_config,
            target_parallel_config=parallel_config,
        )
        config.method = self.method
        config.parallel_drafting = self.method in ("dflash", "dspark")
        drafter = config.draft_model_config = copy.copy(model_config)
        drafter.model = self.checkpoint or drafter.model
        drafter.hf_config = copy.copy(drafter.hf_config)
        drafter.hf_config.n_predict = drafter.hf_config.num_nextn_predict_layers = self.modules
        return config


@dataclass(frozen=True)
class Run:
    """One request's part of a step."""

    request: Any
    tables: Sequence[list[int]]
    start: int
    end: int
    """How many of the request's tokens are computed after the step, without rejected drafts."""
    accepted: int
    rejected: int
    sampled: list[int]
    continues: bool
    """The request has run before in these blocks."""
    lookahead: int
    drafter_start: int
    text: list[int]
    """The request's tokens, with those that the step samples."""

    @cached_property
    def hashes(self) -> torch.Tensor:
        """The prefix hashes up to the step's last token, which may be a rejected draft."""
        return prefix_hashes(self.request, self.text[: self.end] + [_WRONG_DRAFT] * self.rejected)

    @cached_property
    def drafter_hashes(self) -> torch.Tensor:
        """For each token up to `end`, the prefix hash of the last token that the drafter reads.

        Past the sampled token, an MTP module reads drafts, and the next step mends its KV.
        """
        read = (self.text + [_WRONG_DRAFT] * self.lookahead)[: self.end + self.lookahead]
        return prefix_hashes(self.request, read)[self.lookahead :]


class Sampler:
    """Turns what vLLM has scheduled into `Run`s. A seeded share of the drafts is wrong."""

    def __init__(self, vllm_config: Any, rejected: float, seed: int) -> None:
        settings = vllm_config.speculative_config
        self._lookahead = 0
        # Not asked of the plugin, whose answer is under test.
        if settings is not None and settings.method in ("eagle", "eagle3", "mtp"):
            self._lookahead = vllm_config.num_prefill_lookahead_tokens
        self._rejected = rejected
        self._random = random.Random(seed)
        # Whether an attempt's last step has sampled, and so drafted.
        self._has_drafted: dict[Attempt, bool] = {}

    def run(
        self, request: Any, tables: Sequence[list[int]], start: int, tokens: int, drafts: int
    ) -> Run:
        """The request runs `tokens` from `start` on, of which the last `drafts` are drafts."""
        attempt = attempt_of(request)
        continues, has_drafted = attempt in self._has_drafted, self._has_drafted.get(attempt)
        # vLLM may pad a request's first step with drafts that nobody has made.
        accepted = 0
        while has_drafted and accepted < drafts and self._random.random() >= self._rejected:
            accepted += 1
        end = start + tokens - drafts + accepted
        samples = self._has_drafted[attempt] = end >= request.num_tokens
        token = (request.sampling_params.allowed_token_ids or [SAMPLED_TOKEN])[0]
        return Run(
            request=request,
            tables=tables,
            start=start,
            end=end,
            accepted=accepted,
            rejected=drafts - accepted,
            sampled=[token] * (accepted + 1) if samples else [],
            continues=continues,
            lookahead=self._lookahead,
            drafter_start=max(0, start - max(0, self._lookahead - 1)) if has_drafted else start,
            text=[*request.all_token_ids, *[token] * (end + 1 - request.num_tokens)],
        )
