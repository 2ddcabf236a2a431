"""Float16 graphs of convolutions, into which the exporter has folded each batch norm."""

import copy
import warnings

import onnx
import pytest
import torch
import transformers as tf
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from pytest_parity import Parity, load

WIDTH = 16
PICTURES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def classifier(seed):
    """Each norm takes off a large mean, and the head sees a mean over the pixels."""
    torch.manual_seed(seed)
    layers = []
    for channels in (3, WIDTH, WIDTH):
        norm = nn.BatchNorm2d(WIDTH, momentum=1.0)
        nn.init.uniform_(norm.weight, 0.2, 0.4)
        nn.init.uniform_(norm.bias, 0.5, 1.0)
        layers += [nn.Conv2d(channels, WIDTH, 3, bias=False), norm, nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 50))
    with torch.no_grad():
        model(PICTURES)
    return model.eval()


def export_in_float16(model, pictures, path):
    names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
    axes = {"pixel_values": {0: "rows"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (pictures,), path, dynamo=False, dynamic_axes=axes, **names)
        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)


@pytest.fixture
def bisect(tmp_path):
    def run(reference, port):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx"
        export_in_float16(port, PICTURES, path)
        graph = load(f"onnx:{path}")
        return Parity().bisect(
            reference, graph, inputs=PICTURES, cand_call=lambda model, x: model(x)["logits"]
        )

    return run


@pytest.mark.parametrize("seed", range(4))
def test_the_rounding_of_folded_weights_is_no_fault(bisect, seed):
    model = classifier(seed)
    assert (check := bisect(model, model)), check


@pytest.mark.parametrize("seed", range(4))
def test_a_norm_that_is_off_by_a_twentieth_is_the_only_finding(bisect, seed):
    reference = classifier(seed)
    port = copy.deepcopy(reference)
    port[4].weight.data *= 1.05
    check = bisect(reference, port)
    assert [finding.reference for finding in check.findings] in (["3"], ["4"]), check


def test_weights_that_underflow_are_a_fault(bisect):
    model = classifier(0)
    small = 2.0**-21
    model[4].weight.data *= small
    model[4].bias.data *= small
    model[7].running_mean *= small
    model[7].running_var *= small**2
    model[7].eps *= small**2
    assert not bisect(model, model)


@pytest.mark.slow
def test_a_pretrained_resnet_and_its_labels(tmp_path):
    """In one layer, the folded weights lose more to rounding than the reference's own would."""
    name = "microsoft/resnet-50"
    model = tf.AutoModelForImageClassification.from_pretrained(name)
    model.config.save_pretrained(tmp_path)
    tf.AutoImageProcessor.from_pretrained(name).save_pretrained(tmp_path)
    path = tmp_path / "model.onnx"
    export_in_float16(model, torch.zeros(1, 3, 224, 224), path)
    checks = Parity().check(load(f"hf:{name}"), load(f"onnx:{path}"), budget=0)
    assert all(checks), checks
