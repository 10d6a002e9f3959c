"""An idle stack's cost, and what ten times the size costs: medians of runs taken in turn."""

import statistics
from collections.abc import Callable

import child

ROUNDS = 3
OFFLOAD, STORE = "OffloadingConnector", "StoreConnector"
HANDOFFS = ("NixlConnector", "TcpConnector")
# What grows, its larger size, and through which connectors.
WORKLOADS = (
    ("prompt", 1_000_000, (OFFLOAD, STORE, *HANDOFFS)),
    ("requests", 10_000, (OFFLOAD, STORE, *HANDOFFS)),
    ("leases", 10_000, HANDOFFS[:1]),
    ("pins", 10_000, (OFFLOAD,)),
    ("chunks", 100_000, (OFFLOAD,)),
    ("chunks", 10_000, (STORE,)),
    ("peers", 100, HANDOFFS),
)
# Each cost, with the most that it is to grow by.
COSTS = {"seconds": 12, "bytes": 12, "one_more_seconds": 2}


def run(program: str, *arguments: object) -> dict[str, float]:
    words = ["scaling", *map(str, arguments)]
    return child.figures([program, *words], " ".join(words))


def grow(program: str, what: str, connector: str, size: int) -> dict[str, dict[str, float]]:
    sizes = {"tenth": size // 10, "whole": size}
    rounds = [
        {side: run(program, what, connector, count) for side, count in sizes.items()}
        for _ in range(ROUNDS)
    ]
    return {
        side: {"size": count}
        | {cost: statistics.median(each[side][cost] for each in rounds) for cost in COSTS}
        for side, count in sizes.items()
    }


def mark(met: bool) -> str:
    return "" if met else "  missed"


def line(name: str, tenth: dict[str, float], whole: dict[str, float]) -> str:
    growth = {cost: whole[cost] / max(tenth[cost], 1e-9) for cost in COSTS}
    cells = (
        f"{whole[cost] * unit:10.1f}{growth[cost]:7.1f}"
        for cost, unit in zip(COSTS, (1e3, 1e-6, 1e6), strict=True)
    )
    met = all(growth[cost] <= most for cost, most in COSTS.items())
    return f"{name:32}{whole['size']:10,}{''.join(cells)}{mark(met)}"


def idle_lines(idle: dict[str, float]) -> str:
    share = idle["share_of_a_core"]
    lines = [f"two idle stacks: {share:.2%} of a core{mark(share < 0.01)}"]
    for what, seconds in (
        ("an empty step", idle["step_seconds"]),
        ("  beside 10,000 requests", idle["step_seconds_beside_10000_requests"]),
    ):
        lines.append(f"{what}: {seconds * 1e9:.0f} ns{mark(seconds < 1e-6)}")
    return "\n".join(lines)


def measure(program: str, say: Callable[[str], None]) -> dict[str, dict]:
    """Each row's figures, or its `error`."""
    results: dict[str, dict] = {}

    def record_failure(name: str, failure: child.Failed) -> None:
        results[name] = {"error": str(failure)}
        say(f"{name:32}{'failed':>10}")

    try:
        results["idle"] = run(program, "idle")
        say(idle_lines(results["idle"]))
    except child.Failed as failure:
        record_failure("idle", failure)
    heads = "".join(f"{head:>10}{'x':>7}" for head in ("ms", "MB", "1 more, us"))
    say(f"\n{'x is against a tenth the size':32}{'size':>10}{heads}")
    for what, size, connectors in WORKLOADS:
        for connector in connectors:
            name = f"{what} {connector}"
            try:
                results[name] = grow(program, what, connector, size)
                say(line(name, **results[name]))
            except child.Failed as failure:
                record_failure(name, failure)
    return results
