"""The reference for image input: transformers' implementation of Qwen 3.6, loaded with a tiny model's weights."""

import json

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

IMAGE_PROCESSOR = Qwen2VLImageProcessorPil(
    size={"shortest_edge": 256 * 256, "longest_edge": 1024 * 1024},
    patch_size=16,
    image_mean=[0.5] * 3,
    image_std=[0.5] * 3,
)
IMAGE_PLACEHOLDER = "<|image_pad|>"
PATCHES_PER_TOKEN = 4
MLX_TO_TRANSFORMERS_NAMES = {
    "vision_tower": "model.visual",
    "language_model.model": "model.language_model",
    "language_model.lm_head": "lm_head",
    "switch_mlp.gate_proj.weight": "experts.gate_up_proj",
    "switch_mlp.down_proj.weight": "experts.down_proj",
}


def convert_to_transformers_weights(mlx_weights):
    """Convert weights from the names and layouts of an MLX conversion to those of Qwen's published files."""
    weights = {}
    for name, array in mlx_weights.items():
        if "conv1d" in name or "patch_embed.proj.weight" in name:
            array = np.moveaxis(array, -1, 1)
        elif name.startswith("language_model") and "norm" in name and "linear_attn" not in name:
            array = array - 1
        elif "switch_mlp.up_proj" in name:
            continue
        elif "switch_mlp.gate_proj" in name:
            array = np.concatenate([array, mlx_weights[name.replace("gate_proj", "up_proj")]], axis=1)
        for mlx_name, transformers_name in MLX_TO_TRANSFORMERS_NAMES.items():
            name = name.replace(mlx_name, transformers_name)
        weights[name] = np.ascontiguousarray(array)
    return weights


class ReferenceModel:
    def __init__(self, directory, tokenizer=None):
        self.tokenizer = tokenizer or AutoTokenizer.from_pretrained(directory)
        config = AutoConfig.for_model(**json.loads((directory / "config.json").read_text()))
        self._model = AutoModelForImageTextToText.from_config(config).eval()
        arrays = convert_to_transformers_weights(load_file(directory / "model.safetensors"))
        weights = {name: torch.tensor(array) for name, array in arrays.items()}
        if config.text_config.tie_word_embeddings:
            weights["lm_head.weight"] = weights["model.language_model.embed_tokens.weight"]
        self._model.load_state_dict(weights)

    def assert_logits_match(self, request, actual_logits):
        """Compare the logits of each token of a greedy response with the reference, and return the prompt length."""
        messages = [
            {
                "role": message.role,
                "content": [*[{"type": "image"}] * len(message.image_paths), {"type": "text", "text": message.text}],
            }
            for message in request.messages
        ]
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=False, tokenize=False
        )
        images = [Image.open(path) for message in request.messages for path in message.image_paths]
        image_inputs = IMAGE_PROCESSOR(images=images, return_tensors="pt")
        image_token_counts = (image_inputs["image_grid_thw"].prod(1) // PATCHES_PER_TOKEN).tolist()
        expanded_text, *fragments = text.split(IMAGE_PLACEHOLDER)
        for token_count, fragment in zip(image_token_counts, fragments, strict=True):
            expanded_text += IMAGE_PLACEHOLDER * token_count + fragment
        prompt_tokens = self.tokenizer.encode(expanded_text, add_special_tokens=False)
        input_ids = torch.tensor([prompt_tokens + [int(logits.argmax()) for logits in actual_logits[:-1]]])
        token_type_ids = (input_ids == self._model.config.image_token_id).int()
        with torch.no_grad():
            output = self._model(
                input_ids=input_ids, mm_token_type_ids=token_type_ids, logits_to_keep=len(actual_logits), **image_inputs
            )
        np.testing.assert_allclose(np.array(actual_logits), output.logits[0].numpy(), atol=1e-3)
        return len(prompt_tokens)
