"""diffusers, at whichever release is installed."""

import diffusers
import torch

from pytest_parity import Parity, load


def test_a_folder_passes_against_itself_and_not_with_another_epsilon(tmp_path):
    sizes = {"sample_size": 8, "layers_per_block": 1, "norm_num_groups": 4}
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    for name, eps in (("right", 1e-5), ("wrong", 1e-3)):
        torch.manual_seed(0)
        unet = diffusers.UNet2DModel(**sizes, **blocks, block_out_channels=[8], norm_eps=eps)
        unet.save_pretrained(tmp_path / name)
    reference, same, other = (load(f"hf:{tmp_path / n}") for n in ("right", "right", "wrong"))
    assert all(Parity().check(reference, same, budget=6))
    assert Parity().check(reference, other, budget=6)[0].findings[0].cause == "norm-epsilon"
