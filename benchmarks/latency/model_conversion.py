"""Converts the random-weight model to the formats that mlx-vlm and llama.cpp load."""

import json
import re
import shutil

import gguf
import numpy as np
from safetensors.numpy import load_file

ARCHITECTURE = gguf.MODEL_ARCH.QWEN35MOE
# These replacements convert MLX's tensor names to those of transformers, which `gguf` expects.
TENSOR_NAME_REPLACEMENTS = {"language_model.": "", "switch_mlp": "experts", "dt_bias": "dt_proj.bias"}


def convert_for_mlx_vlm(model_directory, output_directory):
    """Copy the model, and add the config values that mlx-vlm requires and mlx-lm has defaults for."""
    shutil.copytree(model_directory, output_directory)
    config = json.loads((model_directory / "config.json").read_text())
    config.setdefault("vision_config", {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2})
    config["text_config"].setdefault("rms_norm_eps", 1e-6)
    (output_directory / "config.json").write_text(json.dumps(config))
    return output_directory


def convert_to_gguf(model_directory, output_path):
    """Write the model as GGUF. No weights need reordering, because its recurrent layers have one key head."""
    config = json.loads((model_directory / "config.json").read_text())
    writer = gguf.GGUFWriter(output_path, gguf.MODEL_ARCH_NAMES[ARCHITECTURE])
    _add_hyperparameters(writer, config["text_config"])
    tokens = _add_vocabulary(writer, model_directory, config["eos_token_id"][0])
    weights = load_file(model_directory / "model.safetensors")
    # The server fails on the invalid UTF-8 that random weights generate, so non-alphabetic tokens get zero logits.
    weights["language_model.lm_head.weight"][[not re.fullmatch("Ġ?[A-Za-z]+", token) for token in tokens]] = 0
    name_map = gguf.get_tensor_name_map(ARCHITECTURE, config["text_config"]["num_hidden_layers"])
    for name, array in weights.items():
        if name.startswith("language_model."):
            for old, new in TENSOR_NAME_REPLACEMENTS.items():
                name = name.replace(old, new)
            tensor = -np.exp(array) if name.endswith("A_log") else array.squeeze()
            writer.add_tensor(name_map.get_name(name, try_suffixes=(".weight", ".bias")), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output_path


def _add_hyperparameters(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(100_000)
    writer.add_rope_dimension_count(config["head_dim"] // 4)
    # Every split into sections gives the same result for text-only input.
    writer.add_rope_dimension_sections([config["head_dim"] // 8, 0, 0, 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])


def _add_vocabulary(writer, model_directory, eos_token_id):
    tokenizer = json.loads((model_directory / "tokenizer.json").read_text())
    added_tokens = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids_by_token = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added_tokens.items()}
    tokens = sorted(ids_by_token, key=ids_by_token.get)

    def get_token_type(text):
        if text not in added_tokens:
            return gguf.TokenType.NORMAL
        return gguf.TokenType.CONTROL if added_tokens[text]["special"] else gguf.TokenType.USER_DEFINED

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([get_token_type(text) for text in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_eos_token_id(eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template((model_directory / "chat_template.jinja").read_text())
    return tokens
