"""Reuse of built libraries, and the sanitizers' own failures."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
from natives import changed, means

from decodercheck import DecoderCheckError, check
from decodercheck.adapters.native import opening
from decodercheck.adapters.native.building import build

EXPORT = '__attribute__((visibility("default")))'
CALLER = f"int get_value(void);\n{EXPORT} int read_value(void) {{ return get_value(); }}"
INTERNAL_ERROR = "========= Internal Sanitizer Error: The Sanitizer didn't track the launch."


def write_archive(value, directory="lib", ar_flags="rcs"):
    Path(directory).mkdir(exist_ok=True)
    Path("value.c").write_text(f"int get_value(void) {{ return {value}; }}")
    subprocess.run(["cc", "-c", "-fPIC", "value.c", "-o", f"{directory}/value.o"], check=True)
    subprocess.run(["ar", ar_flags, f"{directory}/libvalue.a", f"{directory}/value.o"], check=True)


def read_value(flags, source="caller.c"):
    return ctypes.CDLL(build(Path(source), flags)).read_value()


@pytest.mark.parametrize(
    ("flags", "library_path"),
    [("-Llib -l:libvalue.a", ""), ("-Wl,--whole-archive,lib/libvalue.a,--no-whole-archive", ""), ("-lvalue", "lib")],
)
def test_a_library_is_reused_until_an_archive_changes(flags, library_path, monkeypatch):
    monkeypatch.setenv("LIBRARY_PATH", library_path)
    Path("caller.c").write_text(CALLER)
    write_archive(1)
    inode = build(Path("caller.c"), flags.split()).stat().st_ino
    assert build(Path("caller.c"), flags.split()).stat().st_ino == inode
    write_archive(2)
    assert read_value(flags.split()) == 2


@pytest.mark.parametrize("directory_exists", [False, True])
def test_a_new_archive_earlier_in_the_search_path_is_linked(directory_exists, monkeypatch):
    monkeypatch.setenv("LIBRARY_PATH", "first:second")
    Path("caller.c").write_text(CALLER)
    if directory_exists:
        Path("first").mkdir()
    write_archive(1, "second")
    assert read_value(["-lvalue"]) == 1
    write_archive(2, "first")
    assert read_value(["-lvalue"]) == 2


def test_a_changed_member_of_a_thin_archive_is_linked():
    Path("caller.c").write_text(CALLER)
    for value in (1, 2):
        write_archive(value, ar_flags="rcsT")
        assert read_value(["-Llib", "-lvalue"]) == value


@pytest.mark.parametrize(
    ("preamble", "flags", "template"),
    [
        ("", ["@input"], "-DVALUE={}"),
        ("", ["-specs=input"], "*cpp:\n+ -DVALUE={}\n"),
        ('#include "input"', ["-MMD", "-MF", "rules.d"], "#define VALUE {}"),
        ('asm("data: .incbin \\"input\\""); extern char data[];\n#define VALUE data[0] - 48', [], "{}"),
    ],
)
def test_a_changed_compiler_input_is_compiled(preamble, flags, template):
    source = f"#pragma GCC visibility push(hidden)\n{preamble}\n{EXPORT} int read_value(void) {{ return VALUE; }}"
    Path("caller.c").write_text(source)
    for value in (1, 2):
        Path("input").write_text(template.format(value))
        assert read_value(flags) == value


def test_a_changed_environment_variable_is_compiled(monkeypatch):
    Path("wrapper").write_text('#!/bin/sh\nexec cc -DVALUE=$SETTING "$@"')
    Path("wrapper").chmod(0o755)
    monkeypatch.setenv("CC", "./wrapper")
    Path("caller.c").write_text(f"{EXPORT} int read_value(void) {{ return VALUE; }}")
    for value in (1, 2):
        monkeypatch.setenv("SETTING", str(value))
        assert read_value([]) == value


@pytest.mark.lengthy
@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_a_cuda_library_is_reused_until_nvcc_append_flags_changes(monkeypatch):
    Path("caller.cu").write_text(f'extern "C" {EXPORT} int read_value() {{ return VALUE; }}')
    for value in (1, 2):
        monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-DVALUE={value}")
        library = build(Path("caller.cu"), [])
        assert ctypes.CDLL(library).read_value() == value
    inode = library.stat().st_ino
    assert build(Path("caller.cu"), []).stat().st_ino == inode


@pytest.fixture
def check_sanitized(monkeypatch):
    """Check host code under a stand-in for compute-sanitizer, which prints `startup_message` and runs the program."""

    def check_sanitized(startup_message="", forward=""):
        script = Path("bin/compute-sanitizer").absolute()
        script.parent.mkdir()
        script.write_text(
            f'#!/bin/sh\necho "========= COMPUTE-SANITIZER"\necho "{startup_message}"\n'
            'while [ "${1#--}" != "$1" ]; do shift 2; done\nexec "$@"'
        )
        script.chmod(0o755)
        monkeypatch.setenv("PATH", str(script.parent), prepend=":")
        monkeypatch.setattr(opening, "_address_sanitizer", opening._compute_sanitizer)
        monkeypatch.setattr(opening, "build", lambda path, flags, **_: build(path, flags))
        source = means(FORWARD=f'static const char *volatile symbol = "__asan_init"; (void)symbol; {forward}')
        return check(source, laws="shape.output", profile="quick", sanitize=True)

    return check_sanitized


@pytest.mark.parametrize(
    ("forward", "verdict"),
    [
        ('puts("========= Loading ========="), puts("============ layer 0")', "pass"),
        (f'puts("{INTERNAL_ERROR}")', "error"),
        (f'printf("progress"), puts("{INTERNAL_ERROR}"); for (int i = 0; i < 5000; i++) puts("log")', "error"),
        (f'puts("{INTERNAL_ERROR}"), abort()', "error"),
        ('puts("========= Warning: Results might be incorrect.")', "error"),
        (
            'puts("========= Invalid __global__ read of size 4 bytes"); for (int i = 0; i < 5000; i++) puts("log")',
            "fail",
        ),
        ('puts("========= Malloc/Free error encountered : Double free")', "fail"),
        ('puts("========= Error: process didn\'t terminate successfully"), abort()', "fail"),
    ],
)
def test_a_sanitizer_message_decides_the_verdict(check_sanitized, forward, verdict):
    assert check_sanitized(forward=forward).verdict == verdict


def test_an_unsupported_device_is_an_error(check_sanitized):
    with pytest.raises(DecoderCheckError, match=r"did not check the code.*Device not supported"):
        check_sanitized("========= Error: Device not supported.")


def test_flags_that_disable_address_sanitizer_are_an_error():
    with pytest.raises(DecoderCheckError, match="built without AddressSanitizer"):
        check(means() + ",flags=-fno-sanitize=all", sanitize=True)


def test_a_crash_on_an_overwritten_tap_is_not_a_skip():
    source = changed(
        "tap(norm, DC_INPUT,",
        "if (std::all_of(x, x + WIDTH, [&](float value) { return value == x[0]; })) abort();\ntap(norm, DC_INPUT,",
    )
    assert check(source, laws=["shape.output", "residual.identity"], profile="quick").verdict == "error"
