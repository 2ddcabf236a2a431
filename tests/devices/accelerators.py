"""The accelerator that each framework sees, or the CPU. `make gpu` first runs this as a script."""

import functools
import sys

import torch

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
DEVICE = (torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")).type


def jax_platform():
    import jax

    return jax.default_backend()


@functools.cache
def onnx_provider():
    """By starting it, since the GPU build lists CUDA's whether or not there is a GPU."""
    import onnxruntime
    from onnxruntime.datasets import get_example

    if CUDA not in onnxruntime.get_available_providers():
        return CPU
    session = onnxruntime.InferenceSession(get_example("mul_1.onnx"), providers=[CUDA, CPU])
    return session.get_providers()[0]


def main():
    found = {"torch": DEVICE, "JAX": jax_platform(), "onnxruntime": onnx_provider()}
    for framework, device in found.items():
        said = "no accelerator, so its tests use the CPU" if device in ("cpu", CPU) else device
        print(f"{framework}: {said}", flush=True)
    if set(found.values()) <= {"cpu", CPU}:
        sys.exit(
            f"No framework in {sys.executable} sees an accelerator. Install a build that does (see "
            "'Accelerators' in docs/frameworks.md), or use 'make test', which runs the same tests "
            "on the CPU."
        )


if __name__ == "__main__":
    main()
