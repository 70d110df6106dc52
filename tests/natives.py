"""Native decoders for the tests: the C++ example with changes, and a tiny one in C."""

from pathlib import Path

from helpers import EXAMPLES

EXAMPLE = EXAMPLES / "post_norm.cpp"
STEP = "    const int count = input.batch"
ANNOUNCE = 'int getpid(void); FILE *f = fopen("new", "w"); fprintf(f, "%d", getpid()); fclose(f); rename("new", "pid")'

# Each output is the mean of the tokens so far. Macros add to dc_describe, dc_forward and dc_step.
MEANS = """
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "decodercheck.h"
#ifndef DESCRIBE
#define DESCRIBE
#endif
#ifndef FORWARD
#define FORWARD
#endif
#ifndef STEP
#define STEP
#endif
enum { VOCAB = 16, ROWS = 16 };
struct dc_decoder { float counts[ROWS][VOCAB]; int past; };
static const char *argument;
dc_decoder *dc_create(const dc_context *context) {
    argument = context->argument;
    return strncmp(argument, "missing", 7) ? calloc(1, sizeof(dc_decoder)) : NULL;
}
void dc_describe(dc_decoder *d, dc_info *info) { info->vocab = VOCAB, info->width = 8; DESCRIBE; }
void dc_destroy(dc_decoder *d) { free(d); }
const char *dc_last_error(void) { return argument; }
static int step(dc_decoder *d, dc_tensor in, dc_tensor out) {
    for (int row = 0; row < in.batch; row++)
        for (int t = 0; t < in.length; t++) {
            d->counts[row][((int32_t *)in.data)[row * in.length + t]] += 1;
            float *y = (float *)out.data + (row * out.length + (out.length == in.length ? t : 0)) * VOCAB;
            for (int i = 0; i < VOCAB; i++) y[i] = d->counts[row][i] / (d->past + t + 1);
        }
    d->past += in.length;
    return 0;
}
#ifndef NO_CACHE
int dc_reset(dc_decoder *d, int batch) { memset(d, 0, sizeof *d); return 0; }
int dc_step(dc_decoder *d, dc_tensor in, dc_tensor out) { STEP; return step(d, in, out); }
#endif
#ifndef NO_FORWARD
int dc_forward(dc_decoder *d, dc_tensor in, dc_tensor out) {
    dc_decoder empty = {0};
    FORWARD;
    return step(&empty, in, out);
}
#endif
"""


def is_running(pid):
    try:
        return "(zombie)" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def changed(*changes, source=None, name="changed.cpp"):
    """A file in the working folder, with each old text replaced by the new one after it."""
    source = source or EXAMPLE.read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(name).write_text(source)
    return name


def means(*changes, name="means.c", **macros):
    defined = "".join(f"#define {macro} {text}\n" for macro, text in macros.items())
    return changed(*changes, source=defined + MEANS, name=name)
