/* The interface through which decodercheck runs a decoder written in C, C++ or CUDA.
 *
 * Define dc_create, dc_describe, dc_destroy and dc_last_error, and dc_forward or dc_reset with dc_step, or all three.
 * A function that returns int gives 0 for success. One decoder lives at a time, on one thread.
 */
#ifndef DECODERCHECK_H
#define DECODERCHECK_H

#include <stddef.h>
#include <stdint.h>

#define DC_VERSION 1
#define DC_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { DC_FLOAT32, DC_FLOAT16, DC_BFLOAT16, DC_FLOAT64 } dc_dtype;
typedef enum { DC_HOST, DC_CUDA } dc_memory;
typedef enum { DC_ANY_CHUNKS, DC_PREFILL_THEN_ONE, DC_ONE_TOKEN } dc_steps;
typedef enum { DC_INPUT, DC_OUTPUT } dc_side;

/* Yours to define. Keep all state in it, so that each case starts afresh. */
typedef struct dc_decoder dc_decoder;

/* [batch, length, width], contiguous. Tokens are int32_t, with a width of 1. */
typedef struct {
    void *data;
    int batch, length, width;
} dc_tensor;

/* What the checker offers. It outlives the decoder. */
typedef struct {
    const char *argument; /* the user's text, such as a checkpoint's path, or "" */
    dc_dtype dtype;       /* asked for. To decline, ignore it: dc_info says what you compute in. */

    /* Optional: poisoned memory between guard zones, best for the cache and for scratch. `name` is for messages. */
    void *(*allocate)(const char *name, size_t bytes, dc_memory memory);
    void (*release)(void *pointer);

    /* Optional, with dc_load: lets the checker read and overwrite the live input and output of each part.
     * `part` is "block", "attention", "attention_norm", "feed_forward", "feed_forward_norm" or "final_norm".
     * Where a fused kernel has yet to add two buffers, give both; otherwise `addend` is NULL.
     * `count` values are at each. Several calls may cover the rows and positions in their order. */
    void (*tap)(int layer, const char *part, dc_side side, void *values, void *addend, size_t count);
} dc_context;

/* It comes filled with zeros, and a size of 0 is not stated. */
typedef struct {
    int vocab; /* 0: hidden states in and out, and then the width is needed */
    int width, layers, heads, kv_heads, head_size, ff_width;
    int max_length, max_batch;
    const char *spec; /* a preset's name, or a spec's other fields as TOML */

    dc_dtype dtype;
    dc_memory memory;       /* where inputs, outputs and tapped buffers are */
    dc_steps steps;         /* how many tokens dc_step takes */
    int float32_output;     /* whatever the dtype */
    int last_position_only; /* outputs are [batch, 1, width] */
    int tf32;               /* float32 products keep 10 bits */
    int has_weights;        /* dc_create loaded some, so dc_load is for other weight regimes only */
} dc_info;

DC_API dc_decoder *dc_create(const dc_context *context); /* NULL on failure */
DC_API void dc_describe(dc_decoder *decoder, dc_info *info);
DC_API void dc_destroy(dc_decoder *decoder);
DC_API const char *dc_last_error(void); /* why the last call failed */

/* One causal pass. It may use the cache. Refuse hidden states of the wrong width. */
DC_API int dc_forward(dc_decoder *decoder, dc_tensor input, dc_tensor output);

/* Empty the cache, for this many rows. Then each step continues from the tokens of the steps before it. */
DC_API int dc_reset(dc_decoder *decoder, int batch);
DC_API int dc_step(dc_decoder *decoder, dc_tensor input, dc_tensor output);

/* Optional: copy a weight from host memory. Names and shapes are the reference decoder's; a matrix is [out, in].
 * A name may come again, to replace its values. dc_info must state spec, width, layers, heads and ff_width. */
DC_API int dc_load(dc_decoder *decoder, const char *name, const float *values, size_t count);

DC_API int dc_version(void);
__attribute__((weak)) int dc_version(void) { return DC_VERSION; }

#ifdef __cplusplus
}
#endif
#endif
