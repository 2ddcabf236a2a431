"""The execution providers that were asked for. onnxruntime would replace any of them by the CPU."""

from __future__ import annotations

from typing import Any, Mapping

from ...errors import UsageError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def parse(spec: str, asked: Any) -> list[Any]:
    """Names, and pairs of a name and its options. The ini file's JSON gives a pair as a list."""
    import onnxruntime

    listed = [asked] if _is_provider(asked) else asked
    is_list = isinstance(listed, (list, tuple)) and len(listed) > 0
    if not is_list or not all(map(_is_provider, listed)):
        raise UsageError(
            f"{spec}: providers={asked!r} names no provider; give a list of names, or of pairs "
            "such as ('CUDAExecutionProvider', {'device_id': 0})"
        )
    providers = [
        entry if isinstance(entry, str) else (entry[0], dict(entry[1])) for entry in listed
    ]
    available = onnxruntime.get_available_providers()
    for name in names(providers):
        if name not in available:
            raise UsageError(f"{spec}: onnxruntime has no {name} here, only {', '.join(available)}")
    return providers


def _is_provider(value: Any) -> bool:
    """A name, or a pair of a name and its options."""
    if isinstance(value, str):
        return True
    if not isinstance(value, (list, tuple)) or len(value) != 2:
        return False
    return isinstance(value[0], str) and isinstance(value[1], Mapping)


def names(providers: list[Any]) -> list[str]:
    return [entry if isinstance(entry, str) else entry[0] for entry in providers]


def accelerators(providers: list[Any]) -> list[str]:
    return [name for name in names(providers) if name != CPU]


def uses_tf32(started: Mapping[str, Mapping[str, str]]) -> bool:
    """By the options that a session reports. It does not tell whether the GPU has TF32."""
    return CUDA in started and started[CUDA].get("use_tf32") != "0"


def not_started(spec: str, failed: list[str], why: str) -> UsageError:
    return UsageError(
        f"{spec}: {' or '.join(failed)} did not start ({why}); install the libraries that it "
        "needs and check its options, or leave it out of providers="
    )


def check_used(spec: str, session: Any, providers: list[Any]) -> list[str]:
    """A provider may start and take no node. That is a warning if one after it was asked for."""
    asked = names(providers)
    if asked[0] == CPU or not hasattr(session, "get_provider_graph_assignment_info"):
        return []  # older releases do not tell
    used = sorted({part.ep_name for part in session.get_provider_graph_assignment_info()})
    if not used or asked[0] in used:
        return []
    problem = f"{spec}: {asked[0]} takes none of its nodes, so it runs on {', '.join(used)}"
    if set(used).isdisjoint(asked):
        raise UsageError(f"{problem}; add that to providers= if it will do")
    return [problem]
