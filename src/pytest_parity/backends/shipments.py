"""What a model ships beyond its forward pass, as plain data for `parity check` to account for."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..core.deployed import Deployed

# The methods by which a model of two towers gives the embeddings of one.
OF_ONE_TOWER = ("get_text_features", "get_image_features", "get_audio_features")


class Loading(NamedTuple):
    """What its loader did with the checkpoint."""

    unloaded: tuple[str, ...] = ()  # weights that it left at random
    unused: tuple[str, ...] = ()  # tensors that the model has no place for
    # Where only the first blocks were loaded: how many, and each stack's full depth by its setting.
    kept_blocks: int = 0
    depths: dict[str, int] = {}  # noqa: RUF012
    is_guessed: bool = False  # its config names no class, so it was loaded with no head


class Shipment(NamedTuple):
    deployed: Deployed = {}  # noqa: RUF012
    # What its library itself does without in inference: outputs by name, and weights by glob.
    spare_outputs: tuple[str, ...] = ()
    spare_weights: tuple[str, ...] = ()
    computed_weights: tuple[str, ...] = ()  # parameters that its code fills, as a sinusoid
    no_place_for: tuple[str, ...] = ()  # the roles of inputs that its library never takes
    branches: tuple[str, ...] = ()  # the steps of a graph that run only one of their bodies
    unfed_cache: tuple[str, ...] = ()  # inputs of a cache that no output is known to fill
    optional_inputs: tuple[str, ...] = ()  # those that change its results, beyond the usual mask
    own_cache: tuple[str, ...] = ()  # inputs for a cache that its convention cannot step
    precision: str = ""  # the dtype that it runs in, where its config may choose that
    # Its folder, if it has one: a path or a hub name, and what was loaded from within it.
    address: str = ""
    on_disk: bool = False
    parts: tuple[str, ...] = ()
    is_export: bool = False  # it is one file, and any others merely lie beside it
    step_graph: str = ""  # the file with the nodes that only its cached steps run, if it has such
    unknown_graphs: tuple[str, ...] = ()  # files in its folder, of which no use is known
    half: str = ""  # "encoder" or "decoder", if its file is named as that part of a model
    has_a_folder: bool = False  # it is an export, and a library loads the folder around it whole
    label_numbers: dict[str, Any] = {}  # noqa: RUF012  # `label2id` in the config beside an export


class Code(NamedTuple):
    """What a model would run, on any input. Empty where its backend cannot tell."""

    program: str = ""  # a digest of its functions
    structure: str = ""  # a digest of the layers and attributes that its constructors made
    kernels: str = ""  # those that a setting of its library chooses, as for attention
    # The names that its code mentions, and so the only settings that it may read.
    read_in_runs: tuple[str, ...] = ()
    read_in_building: tuple[str, ...] = ()
    # The paths of the layers that call those kernels. None if that is not known.
    kernel_callers: tuple[str, ...] | None = None

    def is_same(self, other: Code) -> bool:
        return bool(self.program) and self[:3] == other[:3]
