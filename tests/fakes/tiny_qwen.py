"""Builds a four-layer Qwen 3.6 with random weights and the real architecture, cache and chat template.

    directory = tiny_qwen.build_model(tmp_path / "model")  # Pass it to MlxModel, or set it as PINYON_MODEL.

The model's own output is noise. A scripted sampler chooses the output, while the engine still prefills the prompt,
runs a forward pass for each token and parses the result:

    def script(request):  # It is called once for each response, and returns the raw output, including tags.
        if request.messages[-1].role == "tool":
            return "Noted."
        return tiny_qwen.format_tool_call("pin", text="Likes tea")

    sampler_factory = tiny_qwen.build_scripted_sampler_factory(directory, script)
    model = MlxModel(str(directory), tmp_path / "cache", sampler_factory=sampler_factory)

With thinking enabled, the output starts inside the think block, so a script returns "hmm</think>Hello".
"""

import json
import shutil
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer

from engine.catalog import FALLBACK_MODEL, download_snapshot
from engine.mlx.model import preload_openblas

EOS_TOKEN = "<|im_end|>"
CONTROL_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TEXT_CONFIG = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": False,
}
VISION_TAGS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VISION_CONFIG = {
    "depth": 2,
    "hidden_size": 144,
    "num_heads": 2,
    "intermediate_size": 64,
    "num_position_embeddings": 36,
    "out_hidden_size": TEXT_CONFIG["hidden_size"],
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
ROPE_PARAMETERS = {
    "mrope_interleaved": True,
    "mrope_section": [11, 11, 10],
    "partial_rotary_factor": 0.25,
    "rope_theta": 10_000_000,
    "rope_type": "default",
}


def read_chat_template(name="qwen3_6_v2"):
    return Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")).read_text()


def build_model(directory, seed=0, vision=None, **text_config_overrides):
    """Write the model to `directory` unless it exists, and return `directory`. `vision` is a vision tower's config."""
    if (directory / "model.safetensors").exists():
        return directory
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer.from_file(str(download_snapshot(FALLBACK_MODEL) / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(tag, normalized=False, special=False) for tag in CONTROL_TAGS])
    tokenizer.add_special_tokens(VISION_TAGS if vision else [])
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS_TOKEN, "pad_token": EOS_TOKEN}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (directory / "chat_template.jinja").write_text(read_chat_template())

    config = {
        "model_type": "qwen3_5_moe",
        "eos_token_id": [tokenizer.token_to_id(EOS_TOKEN), tokenizer.token_to_id("<|endoftext|>")],
        "text_config": {**TEXT_CONFIG, **text_config_overrides, "vocab_size": tokenizer.get_vocab_size()},
    }
    if vision:
        config["vision_config"] = vision
        config_keys = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
        for key, tag in zip(config_keys, VISION_TAGS, strict=True):
            config[key] = tokenizer.token_to_id(tag)
    (directory / "config.json").write_text(json.dumps(config))

    rng = np.random.default_rng(seed)
    weights = _generate_text_weights(config, rng)
    if vision:
        weights |= _generate_vision_weights(vision, rng)
    save_file(weights, directory / "model.safetensors")
    return directory


def build_vision_model(directory, **overrides):
    """Build a model with a vision tower in mlx-vlm's layout. An image of up to 256 by 256 pixels takes 64 tokens."""
    defaults = {"vision": VISION_CONFIG, "head_dim": 256, "rope_parameters": dict(ROPE_PARAMETERS)}
    return build_model(directory, **(defaults | overrides))


def build_quantized_model(directory):
    """Build a model with 4-bit weights and bfloat16 activations, like the production model."""
    build_model(directory, moe_intermediate_size=64, shared_expert_intermediate_size=64)
    import mlx.core as mx
    from mlx_lm import utils

    model, config = utils.load_model(directory)
    model.set_dtype(mx.bfloat16)
    model, config = utils.quantize_model(model, config, group_size=64, bits=4)
    utils.save_model(directory, model)
    utils.save_config(config, directory / "config.json")
    return directory


def copy_with_template(source_directory, target_directory, chat_template):
    shutil.copytree(source_directory, target_directory)
    (target_directory / "chat_template.jinja").write_text(chat_template)
    return target_directory


def _generate_text_weights(config, rng):
    preload_openblas()
    from mlx.utils import tree_flatten
    from mlx_lm.models.qwen3_5_moe import Model, ModelArgs

    def generate_tensor(name, shape):
        if "norm" in name:
            return np.ones(shape)
        if "A_log" in name:  # With a slow decay, an incorrect recurrent state is still detectable many tokens later.
            return np.full(shape, -5.0)
        standard_deviation = 0.5 if "conv1d" in name or "embed" in name else shape[-1] ** -0.5
        return rng.normal(0, standard_deviation, shape)

    parameters = tree_flatten(Model(ModelArgs.from_dict(config)).parameters())
    return {name: generate_tensor(name, tuple(array.shape)).astype(np.float32) for name, array in parameters}


def _generate_vision_weights(vision_config, rng):
    hidden_size = vision_config["hidden_size"]
    intermediate_size = vision_config["intermediate_size"]
    patch_size = vision_config["patch_size"]
    block_shapes = {
        "norm1": (hidden_size,),
        "norm2": (hidden_size,),
        "attn.qkv": (3 * hidden_size, hidden_size),
        "attn.proj": (hidden_size, hidden_size),
        "mlp.linear_fc1": (intermediate_size, hidden_size),
        "mlp.linear_fc2": (hidden_size, intermediate_size),
    }
    shapes = {
        "patch_embed.proj": (hidden_size, vision_config["temporal_patch_size"], patch_size, patch_size, 3),
        **{
            f"blocks.{index}.{name}": shape
            for index in range(vision_config["depth"])
            for name, shape in block_shapes.items()
        },
        "merger.norm": (hidden_size,),
        "merger.linear_fc1": (4 * hidden_size, 4 * hidden_size),
        "merger.linear_fc2": (vision_config["out_hidden_size"], 4 * hidden_size),
    }
    weights = {"pos_embed.weight": rng.normal(0, 0.5, (vision_config["num_position_embeddings"], hidden_size))}
    for name, shape in shapes.items():
        if "norm" in name:
            weights[f"{name}.weight"] = rng.normal(1, 0.1, shape)
        else:
            weights[f"{name}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    return {f"vision_tower.{name}": array.astype(np.float32) for name, array in weights.items()}


def format_tool_call(name, /, **arguments):
    """Return a tool call in Qwen's output format."""
    encoded_values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in encoded_values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def build_scripted_sampler_factory(model_directory, script):
    """Return a sampler factory for MlxModel whose samplers generate `script(request)`, followed by the EOS token."""
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))

    def create_sampler(request):
        token_ids = iter(tokenizer.encode(script(request), add_special_tokens=False).ids)
        # The result depends on the logits, so that MLX's lazy evaluation cannot skip the forward pass.
        return lambda logits: logits.argmax() * 0 + next(token_ids, tokenizer.token_to_id(EOS_TOKEN))

    return create_sampler
