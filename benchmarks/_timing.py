"""Times work against a peer, turn about, so that both meet the same machine."""

import time


def best_times(*functions, rounds=5):
    """The shortest time of each function, in seconds, after one round of warming up."""
    times = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, taken in zip(functions, times):
            start = time.perf_counter()
            function()
            taken.append(time.perf_counter() - start)
    return [min(taken[1:]) for taken in times]


def verdict(met):
    return "met" if met else "MISSED"
