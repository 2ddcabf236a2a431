"""The hf extra."""

import pytest
import torch
import transformers

from pytest_parity import Parity, load
from tests.localize.ports import bisect, places, scaled

pytestmark = pytest.mark.slow

IDS = torch.arange(24).reshape(2, 12)
FAULT = "model.layers.0.self_attn.o_proj"


@pytest.fixture(scope="module", params=["Llama", "Mixtral"])
def spec(request, tmp_path_factory):
    torch.manual_seed(0)
    config = getattr(transformers, f"{request.param}Config")(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2, num_local_experts=4, initializer_range=0.1,
    )  # fmt: skip
    folder = tmp_path_factory.mktemp("model")
    getattr(transformers, f"{request.param}ForCausalLM")(config).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.parametrize("options", [{"attn_implementation": "eager"}, {"dtype": "bfloat16"}])
def test_a_variant_passes_with_its_cache_and_a_fault_is_placed(spec, options):
    reference, candidate = load(spec), load(spec, **options)
    assert candidate.dtype == getattr(torch, options.get("dtype", "float32"))
    assert (check := bisect(reference, candidate, IDS)), check
    assert places(bisect(reference, scaled(candidate, FAULT, 1.05), IDS)) == [FAULT]


@pytest.mark.parametrize("spec", ["Llama"], indirect=True)
def test_its_weights_are_those_of_its_folder(spec):
    model, folder = load(spec), spec.removeprefix("hf:")
    assert (check := Parity().weights(model, folder)), check
    assert places(Parity().weights(scaled(model, FAULT), folder)) == [f"{FAULT}.weight"]
