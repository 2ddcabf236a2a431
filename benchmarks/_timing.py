"""Times work against a peer, turn about, so that both meet the same machine."""

import time


def all_times(*functions, rounds):
    """Each function's time in each round, in seconds, after one round of warming up."""
    times = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, taken in zip(functions, times):
            start = time.perf_counter()
            function()
            taken.append(time.perf_counter() - start)
    return [taken[1:] for taken in times]


def best_times(*functions, rounds=5):
    return [min(taken) for taken in all_times(*functions, rounds=rounds)]


def verdict(met):
    return "met" if met else "MISSED"
