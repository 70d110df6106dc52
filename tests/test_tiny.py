"""A shrunk config is small, and keeps what makes its architecture special."""

import pytest
import torch

from decodercheck.adapters.errors import AdapterError

transformers = pytest.importorskip("transformers", minversion="5")

from decodercheck.adapters.hf.tiny import build_tiny, shrunk  # noqa: E402


def large(model_type, **fields):
    return transformers.AutoConfig.for_model(model_type, **fields)


def runs(config):
    model = build_tiny(config)
    assert sum(weight.numel() for weight in model.parameters()) < 2_000_000
    assert model(torch.arange(5, 45)[None]).logits.isfinite().all()
    return model.config


@pytest.mark.parametrize(("theirs", "ours"), [(32, 4), (8, 2), (1, 1)])
def test_heads_stay_separate_grouped_or_shared(theirs, ours):
    small = runs(large("llama", num_key_value_heads=theirs))
    assert (small.num_attention_heads, small.num_key_value_heads, small.num_hidden_layers) == (4, ours, 2)


def test_the_large_config_is_left_as_it_was():
    config = large("gemma3")
    before = config.to_dict()
    shrunk(config)
    assert config.to_dict() == before


def test_windows_and_soft_caps_stay():
    small = runs(large("gemma2"))
    assert small.layer_types == ["sliding_attention", "full_attention"]
    assert 6 <= small.sliding_window <= 16
    assert small.attn_logit_softcapping == 50


def test_a_huge_checkpoint_keeps_latent_attention_expert_groups_and_yarn():
    yarn = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
    extras = {"quantization_config": {"quant_method": "fp8"}, "auto_map": {"AutoModelForCausalLM": "theirs.Model"}}
    small = runs(large("deepseek_v3", rope_scaling=yarn, max_position_embeddings=163840, dtype="bfloat16", **extras))
    assert 0 < small.first_k_dense_replace < small.num_hidden_layers
    assert small.topk_group < small.n_group
    assert 1 < small.num_experts_per_tok < small.n_routed_experts // small.n_group
    assert small.n_shared_experts and small.q_lora_rank and small.kv_lora_rank
    rope = small.rope_parameters
    assert 1 < rope["factor"] == small.max_position_embeddings / rope["original_max_position_embeddings"]
    assert not any(hasattr(small, name) for name in extras)


def test_longrope_has_a_factor_for_each_frequency():
    rope = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [1.0 + each for each in range(48)]}
    small = runs(large("phi3", rope_scaling=rope, max_position_embeddings=131072))
    assert len(set(small.rope_parameters["long_factor"])) == small.hidden_size // small.num_attention_heads // 2
    assert small.original_max_position_embeddings < small.max_position_embeddings


def test_partial_rotary_stays_partial():
    small = runs(large("gptj"))
    assert 0 < small.rotary_dim < small.n_embd // small.n_head


def test_every_kind_of_layer_survives():
    jamba = runs(large("jamba"))
    assert len(set(zip(jamba.layers_block_type, jamba.layers_num_experts, strict=True))) == 3
    assert set(runs(large("smollm3")).no_rope_layers) == {0, 1}
    assert set(runs(large("gpt_neo")).attention_layers) == {"global", "local"}
    gemma = runs(large("gemma3n_text"))
    shared = gemma.num_kv_shared_layers
    assert set(gemma.layer_types[:-shared]) == set(gemma.layer_types[-shared:]) == set(large("gemma2").layer_types)


def test_special_ids_stay_distinct_and_inside_the_vocabulary():
    small = shrunk(
        large("llama", vocab_size=128256, bos_token_id=128000, eos_token_id=[128001, 128009], pad_token_id=0)
    )
    ids = [small.pad_token_id, small.bos_token_id, *small.eos_token_id]
    assert ids == sorted(set(ids))
    assert ids[-1] < small.vocab_size <= 256


@pytest.mark.parametrize("model_type", ["t5", "bart", "whisper", "gemma3"])
def test_encoders_and_nested_configs_shrink_too(model_type):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(shrunk(large(model_type)))
    assert sum(weight.numel() for weight in model.parameters()) < 2_000_000


def test_an_encoder_offered_as_a_causal_model_is_made_causal():
    assert runs(large("bert")).is_decoder
    assert runs(large("xlm")).causal


def test_weights_are_repeatable_and_the_process_is_left_as_it_was():
    state = torch.get_rng_state()
    first, second = (build_tiny(large("mixtral"), torch.bfloat16) for _ in range(2))
    assert all(map(torch.equal, first.parameters(), second.parameters()))
    assert {weight.dtype for weight in first.parameters()} == {torch.bfloat16}
    assert first.model.rotary_emb.inv_freq.dtype == torch.float32
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_weight_that_nothing_initialises_is_drawn():
    class Careless:
        @staticmethod
        def from_config(config, **options):
            return torch.nn.ParameterList([torch.empty(1000)])

    assert 0.01 < build_tiny(large("llama"), auto_class=Careless)[0].std() < 0.03


def test_a_model_that_stays_large_is_refused_before_it_is_built():
    class Large:
        @staticmethod
        def from_config(config, **options):
            return torch.nn.ParameterDict({"table": torch.empty(10**12)})

    with pytest.raises(AdapterError, match="of them in table"):
        build_tiny(large("llama"), auto_class=Large)


def test_what_transformers_raises_becomes_an_adapter_error():
    with pytest.raises(AdapterError, match=r"cannot build a small llama.*no_such"):
        build_tiny(large("llama", hidden_act="no_such"))
