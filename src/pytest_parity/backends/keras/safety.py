"""Finds what in a saved model's config would run code that is not Keras's own layers.

Keras's `safe_mode` is not enough. Keras 2 ignores it for `.h5` files, imports any module that a
config names, and calls any function of TensorFlow's. Early releases of Keras 3 have like gaps.
"""

from __future__ import annotations

import builtins
import importlib
import inspect
import re
import sys
from dataclasses import dataclass
from typing import Any, Iterator, Mapping

_CODE_LAYERS = {
    "TFSMLayer": "loads a SavedModel",
    "ReloadedLayer": "loads a SavedModel",
    "TorchModuleWrapper": "unpickles a torch module",
    "TensorFlowOpLayer": "may hold any operation of TensorFlow's",
    "ClassMethod": "may call any method",
    "InstanceMethod": "may call any method",
    "InstanceProperty": "may read any attribute",
}
# Keras 2 makes these of a call such as `tf.reshape(x, ...)`, and finds the function by its name.
_OPERATION_LAYERS = ("TFOpLambda", "SlicingOpLambda")
# TensorFlow's functions that only compute. Others write files, load libraries or call Python.
_COMPUTATION = re.compile(
    r"(compat\.v[12]\.)?("
    r"(__operators__|math|nn|linalg|signal|image|random|bitwise|dtypes|sparse|ragged|strings)\.\w+"
    r"|abs|add|argmax|argmin|argsort|batch_to_space(_nd)?|bitcast|boolean_mask|broadcast_to|cast"
    r"|clip_by_(value|norm)|complex|concat|convert_to_tensor|depth_to_space|einsum|ensure_shape"
    r"|expand_dims|eye|fill|gather(_nd)?|identity|linspace|matmul|meshgrid|norm|one_hot|pad|range"
    r"|(ones|zeros)(_like)?|rank|realdiv|reduce_\w+|repeat|reshape|reverse(_sequence)?|roll"
    r"|scatter_nd|searchsorted|sequence_mask|shape|size|slice|sort|space_to_(batch(_nd)?|depth)"
    r"|split|squeeze|stack|stop_gradient|strided_slice|tensor_scatter_nd_\w+|tensordot|tile"
    r"|transpose|unique|unstack|where)"
)
# Where Keras defines its functions of tensors. `keras.utils.get_file` is its own too.
_FUNCTION_HOME = re.compile(
    r"(tf_)?keras(\.src)?\.(activations|applications|layers|losses|metrics|ops|random)(\.\w+)*"
)
# Keras 3 imports the layers of these libraries as it does its own.
_COMPANIONS = ("keras_hub", "keras_cv", "keras_nlp")
_TYPE_SPECS = ("TensorSpec", "RaggedTensorSpec", "SparseTensorSpec")
_BYTECODE = "it holds a Python function as bytecode, as a Lambda layer does"


@dataclass(frozen=True)
class Inspector:
    keras: Any  # the release that will load the file
    custom_objects: Mapping[str, Any]

    def code_in(self, config: Any) -> str | None:
        """The first thing that would run code, in words."""
        return next(filter(None, map(self._code_at, _dicts_in(config))), None)

    def _code_at(self, node: dict[str, Any]) -> str | None:
        # Keras 2 marks bytecode with such as `function_type` and `output_shape_type`.
        if any(key.endswith("_type") and value == "lambda" for key, value in node.items()):
            return _BYTECODE
        if "class_name" not in node:
            return None
        name = str(node["class_name"])
        settings = node["config"] if isinstance(node.get("config"), dict) else {}
        if name == "__lambda__":
            return _BYTECODE
        if name == "Lambda" and isinstance(settings.get("function"), list):  # in an .h5 file
            return _BYTECODE
        if name in _CODE_LAYERS:
            return f"it has a {name}, which {_CODE_LAYERS[name]}"
        if name in _OPERATION_LAYERS and not _COMPUTATION.fullmatch(str(settings.get("function"))):
            return f"it calls tf.{settings.get('function')}, which may do more than compute"
        return self._foreign_import(node)

    def _foreign_import(self, node: dict[str, Any]) -> str | None:
        if not node.get("module"):  # Keras looks only among its own objects and the user's
            return None
        module, name = str(node["module"]), str(node["class_name"])
        if name == "__typespec__":
            name = str(node.get("spec_name"))
            is_stock = module.startswith("tensorflow.") and name in _TYPE_SPECS
            allowed = is_stock and node.get("registered_name") is None
        elif name == "function":
            name = str(node.get("config"))
            allowed = self._is_users(name) or self._is_stock_function(module, name, node)
        else:
            registered = node.get("registered_name", name)
            allowed = self._is_users(registered) or self._is_known_class(module, name)
        return None if allowed else f"it names {module}.{name}, which is no layer of this Keras"

    def _is_users(self, name: Any) -> bool:
        """Keras takes an object that was given or registered before it imports anything."""
        if not isinstance(name, str):
            return False
        return self.keras.utils.get_registered_object(name, self.custom_objects) is not None

    def _is_known_class(self, module: str, name: str) -> bool:
        """One of Keras's own, or a layer whose module the user has already imported."""
        imported = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if inspect.isclass(imported) and issubclass(imported, self.keras.layers.Layer):
            return True
        return inspect.isclass(self._stock(module, name))

    def _is_stock_function(self, module: str, name: str, node: dict[str, Any]) -> bool:
        if module == "builtins":
            # So Keras files a function that it knows by name alone. Keras 2 falls back on Python's.
            tried = (name.partition(".")[0], str(node.get("registered_name")))
            return not any(callable(vars(builtins).get(builtin)) for builtin in tried)
        function = self._stock(module, name)
        return inspect.isfunction(function) and bool(_FUNCTION_HOME.fullmatch(function.__module__))

    def _stock(self, module: str, name: str) -> Any:
        """Keras's own object of that name, or None. Nothing else is imported to find it."""
        package, dot, within = module.partition(".")
        is_keras_3 = hasattr(self.keras, "Layer")
        if package in ("keras", "tf_keras"):
            package = self.keras.__name__
        elif not (is_keras_3 and package in _COMPANIONS):
            return None
        try:
            members = vars(importlib.import_module(package + dot + within))
        except ImportError:
            return None
        return members.get(name)  # as Keras 2 looks, which tries other names if it is not there


def _dicts_in(config: Any) -> Iterator[dict[str, Any]]:
    pending = [config]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending.extend(node.values())
        elif isinstance(node, list):
            pending.extend(node)
