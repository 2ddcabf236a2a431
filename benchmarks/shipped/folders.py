"""A vision-language model on another kernel, a pooled export, and an adapter against its merge."""

from pathlib import Path

from benchmarks.shipped.exports import wrong_weight
from benchmarks.shipped.pair import Fault, ShippedPair
from fixtures.exports import export_with_optimum, job

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def scaled_weight(place):
    def plant(folder):
        from safetensors.torch import load_file, save_file

        file = folder / "model.safetensors"
        tensors = load_file(file)
        tensors[f"{place}.weight"] = tensors[f"{place}.weight"] * 1.05
        file.unlink()  # it is a link to the original
        save_file(tensors, file, {"format": "pt"})

    return Fault(f"a weight in {place}", place, plant)


def pooled(folder):
    if not folder.exists():
        export = job(MINILM, folder, "feature-extraction", library_name="sentence_transformers")
        export_with_optimum(export)
    return str(folder)


def merged(folder):
    """The adapter is saved beside it."""
    if not folder.exists():
        import peft
        import torch
        import transformers

        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
        tuned = peft.get_peft_model(base, lora)
        for name, weight in tuned.named_parameters():
            if "lora_B" in name:  # which starts at zero
                weight.data.normal_(0, 0.02)
        tuned.save_pretrained(adapter_beside(folder))
        tuned.merge_and_unload().save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return str(folder)


def adapter_beside(folder):
    return str(Path(folder).with_name("adapter"))


PAIRS = {
    "smolvlm": ShippedPair(
        SMOLVLM,
        lambda folder: SMOLVLM,
        (
            scaled_weight("model.vision_model.encoder.layers.7.mlp.fc1"),
            scaled_weight("model.connector.modality_projection.proj"),
        ),
        ("--candidate-option=attn_implementation=eager",),
    ),
    "minilm-pooled": ShippedPair(
        MINILM,
        pooled,
        (wrong_weight("model.onnx", "/0/auto_model/encoder/layer.3/attention/self/key/MatMul"),),
    ),
    "lora": ShippedPair(
        adapter_beside, merged, (scaled_weight("model.layers.17.self_attn.v_proj"),)
    ),
}
