// A stack of post-norm blocks (Vaswani et al. 2017) in plain C++, from hidden states to hidden states.
//
//     decodercheck check examples/post_norm.cpp

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "decodercheck.h"

namespace {

constexpr int WIDTH = 64, HEADS = 4, HEAD = WIDTH / HEADS, FF_WIDTH = 128, LAYERS = 2, MAX_LENGTH = 300, TILE = 8;
constexpr float EPSILON = 1e-5f;

using Buffer = std::unique_ptr<float[], void (*)(void *)>;
using Weight = std::vector<float>;

std::string last_error;

int fail(const std::string &reason) {
    last_error = reason;
    return 1;
}

// y = x W^T + b, a tile of rows at a time, so that each row of W is read once for the tile.
void linear(float *y, const float *x, const Weight &w, const Weight &b, int rows) {
    const int out = b.size(), in = w.size() / out;
    for (int tile = 0; tile < rows; tile += TILE)
        for (int o = 0; o < out; o++)
            for (int r = tile; r < std::min(tile + TILE, rows); r++) {
                float sum = 0;
                for (int i = 0; i < in; i++) sum += x[r * in + i] * w[o * in + i];
                y[r * out + o] = sum + b[o];
            }
}

// x = LayerNorm(x + branch), for one token.
void add_norm(float *x, const float *branch, const Weight &gain, const Weight &bias) {
    float mean = 0, variance = 0;
    for (int i = 0; i < WIDTH; i++) mean += (x[i] += branch[i]) / WIDTH;
    for (int i = 0; i < WIDTH; i++) variance += (x[i] - mean) * (x[i] - mean) / WIDTH;
    for (int i = 0; i < WIDTH; i++) x[i] = (x[i] - mean) / std::sqrt(variance + EPSILON) * gain[i] + bias[i];
}

// One head of one token, over the `seen` keys and values up to its own.
void attend(float *y, const float *q, const float *keys, const float *values, int seen) {
    std::vector<float> scores(seen);
    for (int t = 0; t < seen; t++)
        for (int i = 0; i < HEAD; i++) scores[t] += q[i] * keys[t * WIDTH + i] / std::sqrt(float(HEAD));
    const float maximum = *std::max_element(scores.begin(), scores.end());
    float total = 0;
    for (float &score : scores) total += score = std::exp(score - maximum);
    std::fill_n(y, HEAD, 0.0f);
    for (int t = 0; t < seen; t++)
        for (int i = 0; i < HEAD; i++) y[i] += scores[t] / total * values[t * WIDTH + i];
}

}  // namespace

struct dc_decoder {
    const dc_context *context;
    std::map<std::string, Weight> weights;
    Buffer cache{nullptr, nullptr};  // [layer, keys or values, row, position, channel]
    int batch = 0, past = 0;

    // The checker's memory is poisoned and guarded, so a stray read or write is caught.
    Buffer allocate(const char *name, size_t count) {
        return {static_cast<float *>(context->allocate(name, count * sizeof(float), DC_HOST)), context->release};
    }

    void block(int layer, float *x, int length) {
        const int rows = batch * length;
        const std::string prefix = "blocks." + std::to_string(layer) + ".";
        auto tap = [&](std::string part, dc_side side, float *values, float *addend = nullptr) {
            context->tap(layer, part.c_str(), side, values, addend, rows * WIDTH);
        };
        auto project = [&](std::string name, const float *input) {
            const Weight &bias = weights.at(prefix + name + ".bias");
            Buffer output = allocate(name.c_str(), rows * bias.size());
            linear(output.get(), input, weights.at(prefix + name + ".weight"), bias, rows);
            return output;
        };
        auto rejoin = [&](std::string sublayer, Buffer branch) {
            const std::string norm = sublayer + "_norm";
            const Weight &gain = weights.at(prefix + norm + ".gain"), &bias = weights.at(prefix + norm + ".bias");
            tap(sublayer, DC_OUTPUT, branch.get());
            tap(norm, DC_INPUT, x, branch.get());
            for (int r = 0; r < rows; r++) add_norm(x + r * WIDTH, &branch[r * WIDTH], gain, bias);
            tap(norm, DC_OUTPUT, x);
        };

        tap("block", DC_INPUT, x);
        tap("attention", DC_INPUT, x);
        Buffer q = project("attention.query", x), k = project("attention.key", x), v = project("attention.value", x);
        Buffer heads = allocate("heads", rows * WIDTH);
        for (int row = 0; row < batch; row++) {
            float *keys = &cache[(2 * layer * batch + row) * MAX_LENGTH * WIDTH];
            float *values = keys + batch * MAX_LENGTH * WIDTH;
            std::copy_n(&k[row * length * WIDTH], length * WIDTH, keys + past * WIDTH);
            std::copy_n(&v[row * length * WIDTH], length * WIDTH, values + past * WIDTH);
            for (int t = 0; t < length; t++)
                for (int channel = 0; channel < WIDTH; channel += HEAD) {
                    const int at = (row * length + t) * WIDTH + channel;
                    attend(&heads[at], &q[at], keys + channel, values + channel, past + t + 1);
                }
        }
        rejoin("attention", project("attention.output", heads.get()));

        tap("feed_forward", DC_INPUT, x);
        Buffer inner = project("feed_forward.up", x);
        for (int i = 0; i < rows * FF_WIDTH; i++) inner[i] = std::max(inner[i], 0.0f);
        rejoin("feed_forward", project("feed_forward.down", inner.get()));
        tap("block", DC_OUTPUT, x);
    }
};

dc_decoder *dc_create(const dc_context *context) { return new dc_decoder{context}; }

void dc_describe(dc_decoder *, dc_info *info) {
    info->width = WIDTH, info->heads = HEADS, info->ff_width = FF_WIDTH, info->layers = LAYERS;
    info->max_length = MAX_LENGTH;
    info->spec = "norm_placement = 'post'\n norm = 'layer'\n norm_eps = 1e-5\n activation = 'relu'";
}

int dc_load(dc_decoder *decoder, const char *name, const float *values, size_t count) {
    decoder->weights[name].assign(values, values + count);
    return 0;
}

int dc_reset(dc_decoder *decoder, int batch) {
    decoder->cache = decoder->allocate("cache", LAYERS * 2 * batch * MAX_LENGTH * WIDTH);
    decoder->batch = batch;
    decoder->past = 0;
    return 0;
}

int dc_step(dc_decoder *decoder, dc_tensor input, dc_tensor output) {
    if (input.width != WIDTH) return fail("the width is " + std::to_string(input.width));
    if (input.batch != decoder->batch) return fail("the batch is not the cache's");
    if (decoder->past + input.length > MAX_LENGTH) return fail("the cache is full");
    const int count = input.batch * input.length * WIDTH;
    Buffer stream = decoder->allocate("stream", count);
    std::copy_n(static_cast<const float *>(input.data), count, stream.get());
    for (int layer = 0; layer < LAYERS; layer++) decoder->block(layer, stream.get(), input.length);
    std::copy_n(stream.get(), count, static_cast<float *>(output.data));
    decoder->past += input.length;
    return 0;
}

int dc_forward(dc_decoder *decoder, dc_tensor input, dc_tensor output) {
    return dc_reset(decoder, input.batch) || dc_step(decoder, input, output);
}

void dc_destroy(dc_decoder *decoder) { delete decoder; }

const char *dc_last_error() { return last_error.c_str(); }
