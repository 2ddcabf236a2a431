"""Two layers of roberta-base's encoder in Flax nnx, on a batch padded on the right."""

from functools import cache

from benchmarks.faults.common import assign, language_model, tokens
from benchmarks.faults.planting import Edit, Family, bug


@cache
def reference():
    settings = {"num_hidden_layers": 2, "add_pooling_layer": False}
    return language_model("RobertaModel", "FacebookAI/roberta-base", **settings)


def convert(module, weights):
    """The port, with the three methods of a torch module that planting a fault takes."""
    from flax import nnx

    def named_modules(model):
        return [(".".join(map(str, path)), each) for path, each in nnx.iter_modules(model)]

    def get_submodule(model, path):
        return dict(named_modules(model))[path]

    def set_submodule(model, path, new):
        parent, _, name = path.rpartition(".")
        if name.isdigit():
            get_submodule(model, parent)[int(name)] = new
        else:
            setattr(get_submodule(model, parent), name, new)

    for method in (named_modules, get_submodule, set_submodule):
        setattr(module.Encoder, method.__name__, method)
    return module.convert(weights)


def cand_call(model, ids, real):
    from jax import device_put

    return model(device_put(ids), device_put(real))


def jitted_call(model, ids, real):
    from flax import nnx

    return nnx.jit(type(model).__call__)(model, ids, real)


case = Family(
    "flax",
    reference=reference,
    weights=lambda: reference().state_dict(),
    convert=convert,
    ref_call=lambda model, ids, real: model(ids, attention_mask=real).last_hidden_state,
    cand_call=cand_call,
    **tokens([12, 8, 5], pad=1),
).case


def change(name, function):
    def step(module):
        parameter = getattr(module, name)
        parameter.set_value(function(parameter[...]))

    return step


def heads_last(kernel):
    """torch's (out, in) matrix, cut into (size, heads) where it should be (heads, size)."""
    return kernel.reshape(768, 64, 12).swapaxes(1, 2)


JITTED = {"cand_call": jitted_call}
DEFAULT_EPSILON = ("norm-epsilon", ".", assign("epsilon", 1e-6))
DEFAULT_GELU = ("activation", ". down", Edit(", approximate=False", ""))
NORMS = ["inlet.norm", *(f"blocks.{i}.after_{part}" for i in (0, 1) for part in ("attend", "mlp"))]

CASES = [
    case("correct", quick=True),
    case("correct-jitted", JITTED),
    case("correct-two-pass-variance", Edit("1e-5,", "1e-5, use_fast_variance=False,")),
    case("correct-no-key-bias", lambda m: change("bias", lambda b: 0 * b)(m.blocks[0].attend.key)),
    case("default-epsilon-first", bug(*DEFAULT_EPSILON, at="inlet.norm")),
    case("default-gelu-late", bug(*DEFAULT_GELU, at="blocks.1.mlp")),
    case(
        "defaults-left-in",
        bug(*DEFAULT_EPSILON, at=NORMS),
        bug(*DEFAULT_GELU, at=["blocks.0.mlp", "blocks.1.mlp"]),
        quick=True,
    ),
    case("jitted+default-gelu", JITTED, bug(*DEFAULT_GELU, at="blocks.0.mlp")),
    case(
        "kernel-not-transposed",
        bug(
            "weight-transposed",
            ".",
            change("kernel", lambda kernel: kernel.reshape(768, 768).T.reshape(kernel.shape)),
            at="blocks.1.attend.out",
        ),
    ),
    case(
        "head-axis-last",
        bug(
            "weight-permuted layout", ".", change("kernel", heads_last), at="blocks.0.attend.value"
        ),
    ),
    case(
        "positions-from-zero",
        bug("shift", ". places", Edit("* real + PAD", "* real - real"), at="inlet"),
    ),
    case(
        "mask-left-out",
        bug(
            "mask padding",
            ". attend attend.out",
            Edit(", mask=real[:, None, None, :] == 1", ""),
            at="blocks.1",
        ),
    ),
]
