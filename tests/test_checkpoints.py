"""What `hf:` and `hf-tiny:` run, refuse and leave unchanged. The Hub is mocked."""

import json
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from helpers import IS_OLD, tiny
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars
from huggingface_hub.utils.tqdm import progress_bar_states
from transformers import modeling_utils
from transformers.integrations import hub_kernels

from decodercheck import DecoderCheckError, check, load_module
from decodercheck.adapters.hf.hub import remove_hub_kernels

SCHEMES = ["hf", "hf-tiny"]
CUSTOM_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class CustomConfig(LlamaConfig):
    model_type = "custom_llama"

class CustomModel(LlamaForCausalLM):
    config_class = CustomConfig

class LeakingModel(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, output: output + output.mean(1, keepdim=True))
"""


@pytest.fixture(autouse=True)
def _use_temporary_module_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def save_checkpoint(architecture="llama", **fields):
    tiny(architecture, num_hidden_layers=1).save_pretrained("checkpoint")
    config_path = Path("checkpoint/config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | fields))
    Path("checkpoint/custom.py").write_text(CUSTOM_CODE)


def check_causality(target):
    return check(target, laws="causal.future", profile="quick", save_to=None)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_auto_map_requires_a_choice_of_class(scheme):
    save_checkpoint(auto_map={"AutoModelForCausalLM": "custom.LeakingModel"})
    with pytest.raises(DecoderCheckError, match="trust_remote_code=true"):
        check_causality(f"{scheme}:checkpoint")
    assert not Path("modules").exists()
    assert check_causality(f"{scheme}:checkpoint,trust_remote_code=true").verdict == "fail"
    report = check_causality(f"{scheme}:checkpoint,trust_remote_code=false")
    assert report.verdict == "pass" and any("custom.LeakingModel" in note for note in report.subjects[0].notes)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_custom_model_type_loads_only_with_trust(scheme):
    auto_map = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomModel"}
    save_checkpoint(model_type="custom_llama", auto_map=auto_map)
    for settings in ("", ",trust_remote_code=false"):
        with pytest.raises(DecoderCheckError, match="trust_remote_code=true"):
            load_module(f"{scheme}:checkpoint{settings}")
    assert type(load_module(f"{scheme}:checkpoint,trust_remote_code=True")).__name__ == "CustomModel"


def test_an_encoder_decoder_counts_its_own_auto_class():
    transformers.T5Config(auto_map={"AutoModelForSeq2SeqLM": "custom.Model"}).save_pretrained("checkpoint")
    with pytest.raises(DecoderCheckError, match="trust_remote_code=true"):
        load_module("hf-tiny:checkpoint")


def test_auto_map_entries_for_other_classes_are_ignored():
    save_checkpoint(auto_map={"AutoTokenizer": ["custom.Tokenizer", None], "AutoModelForSeq2SeqLM": "custom.Model"})
    assert type(load_module("hf:checkpoint")) is transformers.LlamaForCausalLM


@pytest.mark.parametrize(
    "settings", ["trust_remote_code=yes", "trust=true", "trust_remote_code=true,trust_remote_code=false"]
)
def test_invalid_settings_are_refused(settings):
    with pytest.raises(DecoderCheckError, match="Invalid settings"):
        load_module(f"hf-tiny:llama,{settings}")


def test_a_bin_checkpoint_starts_no_conversion_and_changes_no_setting(monkeypatch):
    model = tiny("llama", num_hidden_layers=1)
    model.config.save_pretrained("checkpoint")
    Path("remote").mkdir()
    torch.save(model.state_dict(), "remote/pytorch_model.bin")

    def download_file(repository, filename, **kwargs):
        return str(path) if (path := Path("remote", filename)).exists() else None

    # The weights are resolved as those of a Hub repository, on a mock that has no safetensors file.
    resolve_files, convert = modeling_utils._get_resolved_checkpoint_files, mock.Mock()
    monkeypatch.setattr(
        modeling_utils,
        "_get_resolved_checkpoint_files",
        lambda pretrained_model_name_or_path, **kwargs: resolve_files("mock/model", **kwargs),
    )
    monkeypatch.setattr(modeling_utils, "cached_file", download_file)
    monkeypatch.setattr(modeling_utils, "has_file", lambda *args, **kwargs: False)
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(modeling_utils, "auto_conversion", convert)
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)

    def count_conversions():
        for thread in threading.enumerate():
            if thread.name == "Thread-auto_conversion":
                thread.join()
        return convert.call_count

    with mock.patch.dict(progress_bar_states):
        disable_progress_bars("downloads")
        environment = dict(os.environ)
        load_module("hf:checkpoint")
        assert count_conversions() == 0 and dict(os.environ) == environment
        assert are_progress_bars_disabled("downloads")
    transformers.AutoModelForCausalLM.from_pretrained("checkpoint")
    assert count_conversions() == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"attn_implementation": "mock/kernel:attend"},
        {"attn_implementation": "flash_attention_2"},
        {"_attn_implementation_internal": "mock/kernel:attend"},
        {"experts_implementation": "sonicmoe"},
    ],
    ids=str,
)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_kernel_that_the_config_selects_is_replaced(scheme, fields):
    save_checkpoint("mixtral", **fields)
    model = load_module(f"{scheme}:checkpoint")
    assert model.config._attn_implementation == "sdpa"
    assert getattr(model.config, "_experts_implementation", None) != "sonicmoe"


def test_a_replaced_kernel_is_reported():
    save_checkpoint(attn_implementation="mock/kernel")
    assert any("mock/kernel" in note for note in check_causality("hf:checkpoint").subjects[0].notes)


def test_kernels_are_removed_from_nested_configs():
    builtin = {"attn_implementation": "eager", "experts_implementation": "batched_mm"}
    fields = {
        "attn_implementation": {"": "sdpa", "text_config": "mock/kernel"},
        "text_config": {"_experts_implementation": "deepgemm", "quantization_config": {"quant_method": "mxfp4"}},
        "vision_config": builtin,
    }
    kept, removed = remove_hub_kernels(fields)
    dequantized = {"quantization_config": {"quant_method": "mxfp4", "dequantize": True}}
    assert kept == {"text_config": dequantized, "vision_config": builtin} and len(removed) == 3


@pytest.mark.skipif(IS_OLD, reason="transformers 4 has no lazy_load_kernel")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_kernel_that_the_architecture_requests_is_not_loaded(scheme, monkeypatch):
    save_checkpoint()
    get_kernel, kernels = mock.Mock(), []
    monkeypatch.setitem(sys.modules, "kernels", SimpleNamespace(get_kernel=get_kernel))
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", get_kernel, raising=False)
    monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda: True)
    monkeypatch.setitem(hub_kernels._HUB_KERNEL_MAPPING, "mock", {"repo_id": "mock/kernel"})

    def request_kernel(model):
        kernels.append(hub_kernels.lazy_load_kernel("mock", {}))
        transformers.PreTrainedModel.post_init(model)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "post_init", request_kernel)
    load_module(f"{scheme}:checkpoint")
    assert set(kernels) == {None} and not get_kernel.called
    assert sys.modules["kernels"].get_kernel is get_kernel and hub_kernels.get_kernel_hub is get_kernel
