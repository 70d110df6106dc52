"""Tests that must fail under `make test-oldest`, because of a fault or a gap in a library's own release."""

from fnmatch import fnmatchcase
from importlib.metadata import version

import pytest
from packaging.version import Version

# The package, the release after the last that is known to have the trouble, the trouble, and the tests that it fails.
KNOWN = [
    (
        "onnxruntime",
        "1.24",
        "its LayerNorm takes the variance in one pass, which norm.large rightly finds",
        [
            "test_every_kind_of_cache_is_exported*",
            "test_other_decoders_are_exported?data-dependent branch?",
            "test_other_decoders_are_exported?experts?",
            "test_the_users_own_session_is_what_runs*",
            "test_the_report_states_the_provider_tf32_and_nodes_on_the_cpu",
            "test_a_correct_graph_passes_alone_and_against_its_source",
            "test_a_graph_of_fixed_shapes_is_checked_inside_them*",
            "test_the_laws_hold_and_parity_is_a_divergence*",
        ],
    ),
    (
        "onnxruntime",
        "1.22",
        "left pads break causal.padded too in its GroupQueryAttention",
        ["test_left_padding_on_a_genai_graph_is_reported_and_unpadded_use_passes"],
    ),
    (
        "transformers",
        "5",
        "its Gemma-2 drops the soft cap under sdpa",
        ["test_other_architectures_pass_the_core_families?gemma2*"],
    ),
]


def mark(item):
    for package, fixed, trouble, tests in KNOWN:
        if any(fnmatchcase(item.name, each) for each in tests) and Version(version(package)) < Version(fixed):
            item.add_marker(pytest.mark.xfail(reason=f"{package} {version(package)}: {trouble}", raises=AssertionError))
