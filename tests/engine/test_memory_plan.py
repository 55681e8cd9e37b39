from dataclasses import replace

import pytest

from engine import catalog
from engine.memory_plan import GIB, ModelFootprint, build_memory_plan, get_usable_memory_bytes
from engine.mlx.model import preload_openblas
from engine.model import ModelError

# These values are from the config.json of Qwen 3.6 35B-A3B.
QWEN_FOOTPRINT = ModelFootprint.from_config(
    {
        "model_type": "qwen3_5_moe",
        "vision_config": {
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_heads": 16,
            "out_hidden_size": 2048,
            "spatial_merge_size": 2,
        },
        "text_config": {
            "num_hidden_layers": 40,
            "full_attention_interval": 4,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "hidden_size": 2048,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
            "max_position_embeddings": 262_144,
        },
    },
    weight_bytes=20_400_000_000,
)


def sum_planned_bytes(plan):
    return (
        plan.footprint.weight_bytes
        + plan.footprint.image_cache_bytes
        + plan.cache_budget_bytes
        + plan.scratch_bytes
        + plan.buffer_cache_bytes
    )


@pytest.fixture
def simulate_mac(monkeypatch):
    def patch_hardware(memory_gib, working_set_gib):
        preload_openblas()
        device_info = {"max_recommended_working_set_size": working_set_gib * GIB}
        monkeypatch.setattr(catalog, "get_total_memory_bytes", lambda: memory_gib * GIB)
        monkeypatch.setattr(catalog, "is_cpu_backend", lambda: False)
        monkeypatch.setattr("mlx.core.metal.is_available", lambda: True)
        monkeypatch.setattr("mlx.core.device_info", lambda: device_info)

    return patch_hardware


def test_footprint_of_default_model():
    assert QWEN_FOOTPRINT.kv_bytes_per_token == 20_480
    assert QWEN_FOOTPRINT.snapshot_bytes // 10**6 == 64
    assert QWEN_FOOTPRINT.attention_score_bytes == 32
    assert QWEN_FOOTPRINT.tower_scratch_bytes // 10**6 == 869
    assert QWEN_FOOTPRINT.image_cache_bytes // 10**6 == 67


def test_estimated_footprint_matches_mlx_allocation(tiny_model_directory):
    preload_openblas()
    from engine.mlx.loaded_model import LoadedModel

    loaded_model = LoadedModel(tiny_model_directory)
    footprint = catalog.estimate_footprint(tiny_model_directory)
    assert footprint.kv_bytes_per_token == loaded_model.kv_bytes_per_token
    assert footprint.snapshot_bytes == loaded_model.snapshot_bytes


def test_plan_for_48_gib_fits_full_window_and_next_segment():
    plan = build_memory_plan(QWEN_FOOTPRINT, 48 * GIB)
    assert plan.context_window == 262_144
    assert plan.cache_budget_bytes >= QWEN_FOOTPRINT.get_cache_bytes(262_144) + QWEN_FOOTPRINT.get_cache_bytes(131_072)
    assert plan.get_max_prefill_step_size(0) == 2048
    assert 32 * plan.get_max_prefill_step_size(262_144) * 262_144 <= 2 * GIB


@pytest.mark.parametrize("memory_gib", [32, 36, 48, 64, 128])
@pytest.mark.parametrize(
    ("context_window", "cache_budget_bytes"), [(None, None), (65_536, None), (10**7, 10**12), (None, 2 * GIB)]
)
def test_plan_never_exceeds_usable_memory(memory_gib, context_window, cache_budget_bytes):
    memory_bytes = memory_gib * GIB
    plan = build_memory_plan(QWEN_FOOTPRINT, memory_bytes, context_window, cache_budget_bytes)
    assert sum_planned_bytes(plan) <= get_usable_memory_bytes(memory_bytes) <= 0.75 * memory_bytes
    assert QWEN_FOOTPRINT.get_cache_bytes(plan.context_window) <= plan.cache_budget_bytes
    assert plan.context_window <= QWEN_FOOTPRINT.context_window
    assert plan.context_window <= (context_window or QWEN_FOOTPRINT.context_window)


def test_plan_reserves_vision_scratch_on_small_machine():
    plan = build_memory_plan(replace(QWEN_FOOTPRINT, weight_bytes=GIB), 8 * GIB)
    assert plan.scratch_bytes == QWEN_FOOTPRINT.tower_scratch_bytes
    assert sum_planned_bytes(plan) <= get_usable_memory_bytes(8 * GIB)


def test_plan_respects_gpu_working_set(simulate_mac):
    unconstrained_plan = build_memory_plan(QWEN_FOOTPRINT, 36 * GIB)
    assert sum_planned_bytes(unconstrained_plan) > 24 * GIB
    simulate_mac(36, 24)
    assert sum_planned_bytes(catalog.plan_host_memory(QWEN_FOOTPRINT)) <= 24 * GIB
    simulate_mac(36, 34)
    assert catalog.plan_host_memory(QWEN_FOOTPRINT) == unconstrained_plan
    simulate_mac(32, 21.33)
    with pytest.raises(ModelError, match=r"32 GB.*GPU 21.*PINYON_MODEL"):
        catalog.plan_host_memory(QWEN_FOOTPRINT)


def test_oversized_model_is_rejected_before_loading(simulate_mac, tiny_model_directory, tmp_path, monkeypatch):
    simulate_mac(48, 0.01)
    from engine.mlx import runtime

    monkeypatch.setattr(runtime, "LoadedModel", lambda _: pytest.fail("LoadedModel must not be constructed."))
    with pytest.raises(ModelError, match="does not fit"):
        runtime.load_runtime(tiny_model_directory, tmp_path, None, None, 10**9, False)


def test_plan_error_names_the_setting_to_change():
    with pytest.raises(ModelError, match=r"24 GB.*PINYON_MODEL"):
        build_memory_plan(QWEN_FOOTPRINT, 24 * GIB)
    with pytest.raises(ModelError, match="PINYON_CACHE_MEMORY_GB"):
        build_memory_plan(QWEN_FOOTPRINT, 48 * GIB, cache_budget_bytes=10**8)


@pytest.mark.parametrize(
    ("memory_gib", "working_set_gib", "expected_model"),
    [(48, 36, "35B"), (48, 20, "9B"), (24, 16, "9B"), (16, 10.6, "4B")],
)
def test_only_lowered_working_set_changes_default_model(simulate_mac, memory_gib, working_set_gib, expected_model):
    simulate_mac(memory_gib, working_set_gib)
    assert expected_model in catalog.select_default_model()


@pytest.mark.parametrize(
    ("memory_gib", "is_mac", "expected_model"),
    [(64, True, "35B"), (48, True, "35B"), (32, True, "9B"), (16, True, "4B"), (8, True, "Smol"), (64, False, "Smol")],
)
def test_default_model_depends_on_memory_and_platform(monkeypatch, memory_gib, is_mac, expected_model):
    monkeypatch.setattr(catalog, "get_total_memory_bytes", lambda: memory_gib * GIB)
    monkeypatch.setattr(catalog, "is_cpu_backend", lambda: not is_mac)
    assert expected_model in catalog.select_default_model()
    assert catalog.fits_in_memory(catalog.DEFAULT_MODEL) == (expected_model == "35B")
