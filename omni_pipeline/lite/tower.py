"""A picture as embeddings for SmolVLM: its vision tower on the VPM's own SigLIP encoder, and its connector."""

from __future__ import annotations

from collections.abc import Generator

import numpy as np
import torch
from PIL import Image

from omni_pipeline.backends.builtin.layers import Target, Weights, among_themselves, to_numpy
from omni_pipeline.backends.builtin.siglip import SiglipEncoder, cut_patches
from omni_pipeline.events import Floats, Picture
from omni_pipeline.lite.checkpoint import Checkpoint
from omni_pipeline.lite.models import Models, read_json, reading
from omni_pipeline.llm.sampling import finite
from omni_pipeline.runtime.stage import Lap

# The encoder knows its tensors by the names of MiniCPM-o's file.
_NAMES = {
    "patch_embd": "embeddings.patch_embedding",
    "position_embd": "embeddings.position_embedding",
    "blk.": "encoder.layers.",
    ".attn_q": ".self_attn.q_proj",
    ".attn_k": ".self_attn.k_proj",
    ".attn_v": ".self_attn.v_proj",
    ".attn_out": ".self_attn.out_proj",
    ".ln1": ".layer_norm1",
    ".ln2": ".layer_norm2",
    ".ffn_up": ".mlp.fc1",
    ".ffn_down": ".mlp.fc2",
    "post_ln": "post_layernorm",
}


class Tower:
    """Every picture is stretched to one square tile, as SmolVLM was trained to see a whole picture."""

    def __init__(self, models: Models, device: torch.device) -> None:
        config = read_json(models["vlm_config"])
        vision = config["vision_config"]
        self._device = device
        self._tile = vision["image_size"]
        self._patch = vision["patch_size"]
        self._merged = config["scale_factor"]  # patches along each side of the square that makes one embedding
        self._side = self._tile // self._patch // self._merged
        self.positions: int = self._side**2
        with reading(models["vlm"]):
            weights = Weights(Checkpoint(models["vlm"], _NAMES), Target(device))
            self._encoder = SiglipEncoder(
                weights.under("vision_model"),
                patch=self._patch,
                width=vision["hidden_size"],
                heads=vision["num_attention_heads"],
                layers=vision["num_hidden_layers"],
                eps=vision["layer_norm_eps"],
            )
            self._connect = weights.product(weights.tensor("connector.modality_projection.proj.weight"))

    def encode(self, picture: Picture) -> Generator[Lap, None, Floats]:
        """[positions, the LLM's width]. It pauses after each block, so that other conversations' words can pass."""
        tile = Image.fromarray(picture).resize((self._tile, self._tile), Image.Resampling.LANCZOS)
        pixels = np.asarray(tile, np.float32).transpose(2, 0, 1) / np.float32(127.5) - np.float32(1)
        patches = torch.from_numpy(cut_patches(pixels, self._patch)).to(self._device)
        x = self._encoder.embed(patches, torch.arange(len(patches), device=self._device))
        for block in self._encoder.blocks:
            yield Lap("block")
            x = block(x, among_themselves(None))
        squares = self._encoder.norm(x).view(self._side, self._merged, self._side, self._merged, -1).transpose(1, 2)
        return finite(to_numpy(self._connect(squares.reshape(self.positions, -1))), "the vision tower's output")
