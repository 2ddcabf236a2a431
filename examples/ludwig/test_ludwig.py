"""Does a trained Ludwig model survive being saved? See README.md for how to run this."""

import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
from ludwig.api import LudwigModel
from PIL import Image

pytestmark = pytest.mark.parity

ROWS = 64
WORDS = ["red", "green", "blue", "round", "flat", "small", "large"]
OUTPUTS = [
    {"name": "sold", "type": "binary"},
    {"name": "price", "type": "number"},
    {"name": "kind", "type": "category"},
]
MODELS = {
    "mixed": {
        "input_features": [
            {"name": "weight", "type": "number"},
            {"name": "fresh", "type": "binary"},
            {"name": "colour", "type": "category"},
            {"name": "review", "type": "text", "encoder": {"type": "embed", "embedding_size": 8}},
            {"name": "reading", "type": "vector"},
        ],
        "combiner": {"type": "concat", "num_fc_layers": 1, "output_size": 16, "norm": "batch"},
        "output_features": [
            *OUTPUTS,
            {"name": "tags", "type": "set"},
            {"name": "reply", "type": "sequence", "decoder": {"type": "generator"}},
        ],
    },
    "torchvision": {
        "input_features": [
            {
                "name": "photo",
                "type": "image",
                "encoder": {"type": "resnet", "model_variant": 18, "use_pretrained": False},
            }
        ],
        "output_features": OUTPUTS,
    },
    "huggingface": {
        "input_features": [
            {
                "name": "review",
                "type": "text",
                "encoder": {
                    "type": "auto_transformer",
                    "pretrained_model_name_or_path": "sentence-transformers/all-MiniLM-L6-v2",
                    "trainable": True,
                },
            }
        ],
        "output_features": OUTPUTS,
    },
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)

    def row(index):
        weight, photo = rng.random(), folder / f"{index}.png"
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(photo)
        review, tags, reply = (" ".join(rng.choice(WORDS, rng.integers(1, 5))) for _ in range(3))
        return {
            "weight": weight,
            "fresh": rng.random() > 0.5,
            "colour": rng.choice(WORDS[:3]),
            "review": review,
            "reading": " ".join(map(str, rng.random(4))),
            "photo": str(photo),
            "sold": weight > 0.5,
            "price": 3 * weight,
            "kind": rng.choice(["fruit", "nut", "seed"]),
            "tags": tags,
            "reply": reply,
        }

    return pd.DataFrame(map(row, range(ROWS)))


@pytest.fixture(scope="module")
def held_out(table):
    return table[-8:].reset_index(drop=True)


@pytest.fixture(scope="module", params=MODELS)
def trained(request, table, held_out, tmp_path_factory):
    """The model, what training logged, and the folder in which training saved it."""
    # A checkpoint holds the latest weights, and the model the best: in one epoch they are the same.
    trainer = {"epochs": 1, "batch_size": 8}
    model = LudwigModel({**MODELS[request.param], "trainer": trainer})
    results = model.train(
        training_set=table[: 16 if request.param == "torchvision" else -8].copy(),
        validation_set=held_out.copy(),
        output_directory=str(tmp_path_factory.mktemp("results")),
        skip_save_processed_input=True,
    )
    return model, results.train_stats, f"{results.output_directory}/model"


def predict(model, rows):
    return model.predict(rows)[0]


def check_reload(parity, model, rows, save, **options):
    """Predictions with their dtypes, then every weight and buffer."""
    parity.roundtrip(
        model,
        save=lambda model, directory: save(str(directory)),
        load=lambda directory: LudwigModel.load(str(directory), **options),
        inputs=rows,
        call=predict,
        module=lambda model: model.model,
    )


def test_save_and_load(parity, trained, held_out):
    model, _, _ = trained
    check_reload(parity, model, held_out, model.save)


@pytest.mark.parametrize("from_checkpoint", [False, True], ids=["results folder", "checkpoint"])
def test_what_training_saved(parity, trained, held_out, from_checkpoint):
    model, _, folder = trained
    save = partial(shutil.copytree, folder, dirs_exist_ok=True)
    check_reload(parity, model, held_out, save, from_checkpoint=from_checkpoint)


def test_the_loss_is_the_one_that_training_logged(parity, trained, held_out):
    _, logged, folder = trained
    figures = LudwigModel.load(folder).evaluate(held_out.copy(), batch_size=8)[0]
    parity.compare(
        "validation loss",
        {name: metrics["loss"][-1] for name, metrics in logged.validation.items()},
        {name: metrics["loss"] for name, metrics in figures.items()},
    )
