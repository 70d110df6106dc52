// A Llama-style decoder in CUDA, with a KV cache, tiled online-softmax attention and a fused add-and-norm.
// Activations and weights are float32, float16 or bfloat16, and sums are float32.
//
//     decodercheck check examples/llama.cu --dtype bfloat16

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "decodercheck.h"

constexpr int VOCAB = 256, WIDTH = 128, HEADS = 4, KV_HEADS = 2, FF_WIDTH = 344, LAYERS = 2, MAX_LENGTH = 1100;
constexpr int WARP = 32, HEAD = WARP, KV_WIDTH = KV_HEADS * HEAD, TILE = 16;  // a lane for each channel of a head
constexpr float EPSILON = 1e-5f, ROPE_BASE = 10000.0f;

__device__ float warp_sum(float x) {
    for (int step = WARP / 2; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
    return x;
}

__device__ float warp_max(float x) {
    for (int step = WARP / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, step));
    return x;
}

template <class T> __global__ void embed(T *stream, T *branch, const int *tokens, const T *table) {
    stream[blockIdx.x * WIDTH + threadIdx.x] = table[tokens[blockIdx.x] * WIDTH + threadIdx.x];
    branch[blockIdx.x * WIDTH + threadIdx.x] = 0.0f;
}

// y = x W^T, a tile of each at a time. The last tiles are partial.
template <class T> __global__ void linear(T *y, const T *x, const T *w, int rows, int in, int out) {
    __shared__ float xs[TILE][TILE + 1], ws[TILE][TILE + 1];
    const int row = blockIdx.x * TILE + threadIdx.y, w_row = blockIdx.y * TILE + threadIdx.y;
    float sum = 0;
    for (int start = 0; start < in; start += TILE) {
        const int i = start + threadIdx.x;
        xs[threadIdx.y][threadIdx.x] = row < rows && i < in ? float(x[row * in + i]) : 0;
        ws[threadIdx.y][threadIdx.x] = w_row < out && i < in ? float(w[w_row * in + i]) : 0;
        __syncthreads();
        for (int j = 0; j < TILE; j++) sum += xs[threadIdx.y][j] * ws[threadIdx.x][j];
        __syncthreads();
    }
    const int column = blockIdx.y * TILE + threadIdx.x;
    if (row < rows && column < out) y[row * out + column] = sum;
}

// stream += branch, and normed = RMSNorm(stream). One warp takes a token.
template <class T> __global__ void add_norm(T *normed, T *stream, const T *branch, const T *gain) {
    const int at = blockIdx.x * WIDTH;
    float squares = 0;
    for (int i = threadIdx.x; i < WIDTH; i += WARP) {
        const float sum = stream[at + i] = float(stream[at + i]) + float(branch[at + i]);
        squares += sum * sum;
    }
    const float scale = rsqrtf(warp_sum(squares) / WIDTH + EPSILON);
    for (int i = threadIdx.x; i < WIDTH; i += WARP) normed[at + i] = float(stream[at + i]) * scale * float(gain[i]);
}

// RoPE, on the channel that this lane holds. Its partner is half a head away.
__device__ float turned(float x, int position) {
    const float angle = position * powf(ROPE_BASE, -2.0f * (threadIdx.x % (HEAD / 2)) / HEAD);
    const float partner = __shfl_xor_sync(~0u, x, HEAD / 2);
    return x * cosf(angle) + (threadIdx.x < HEAD / 2 ? -partner : partner) * sinf(angle);
}

// The grid is [token, row, head], here and in attend.
template <class T> __global__ void remember(T *keys, T *values, const T *k, const T *v, int past) {
    const int channel = blockIdx.z * HEAD + threadIdx.x, position = past + blockIdx.x;
    const int from = (blockIdx.y * gridDim.x + blockIdx.x) * KV_WIDTH + channel;
    const int to = (blockIdx.y * MAX_LENGTH + position) * KV_WIDTH + channel;
    keys[to] = turned(k[from], position);
    values[to] = v[from];
}

// Each lane scores one key of the tile. What was summed so far is rescaled whenever the maximum grows.
template <class T> __global__ void attend(T *y, const T *q, const T *keys, const T *values, int past) {
    __shared__ float query[HEAD];
    const int lane = threadIdx.x, seen = past + blockIdx.x + 1;
    const int at = (blockIdx.y * gridDim.x + blockIdx.x) * WIDTH + blockIdx.z * HEAD + lane;
    const int first = blockIdx.y * MAX_LENGTH * KV_WIDTH + blockIdx.z / (HEADS / KV_HEADS) * HEAD;
    query[lane] = turned(q[at], seen - 1) * rsqrtf(HEAD);
    __syncwarp();
    float maximum = -INFINITY, total = 0, sum = 0;
    for (int tile = 0; tile < seen; tile += WARP) {
        const int count = min(WARP, seen - tile);
        float score = lane < count ? 0 : -INFINITY;
        for (int i = 0; lane < count && i < HEAD; i++)
            score += query[i] * float(keys[first + (tile + lane) * KV_WIDTH + i]);
        const float grown = fmaxf(maximum, warp_max(score));
        const float rescale = expf(maximum - grown), weight = expf(score - grown);
        maximum = grown, total = total * rescale + warp_sum(weight), sum *= rescale;
        for (int key = 0; key < count; key++)
            sum += __shfl_sync(~0u, weight, key) * float(values[first + (tile + key) * KV_WIDTH + lane]);
    }
    y[at] = sum / total;
}

template <class T> __global__ void swiglu(T *gate, const T *up) {
    const int at = blockIdx.x * FF_WIDTH + threadIdx.x;
    gate[at] = float(gate[at]) / (1 + expf(-float(gate[at]))) * float(up[at]);
}

struct dc_decoder {
    const dc_context *context;
    dc_dtype dtype;
    virtual void load(const char *name, const float *values, size_t count) = 0;
    virtual void reset(int batch) = 0;
    virtual void step(dc_tensor input, dc_tensor output) = 0;
    virtual ~dc_decoder() = default;
};

template <class T> struct Llama : dc_decoder {
    using Buffer = std::shared_ptr<T>;
    std::map<std::string, Buffer> weights;
    Buffer cache;  // [layer, keys or values, row, position, channel]
    int past = 0;

    // The checker's memory is poisoned and guarded, so a stray read or write is caught.
    Buffer allocate(const std::string &name, size_t count) {
        return {static_cast<T *>(context->allocate(name.c_str(), count * sizeof(T), DC_CUDA)), context->release};
    }

    void load(const char *name, const float *values, size_t count) override {
        const std::vector<T> rounded(values, values + count);
        weights[name] = allocate(name, count);
        cudaMemcpy(weights[name].get(), rounded.data(), count * sizeof(T), cudaMemcpyHostToDevice);
    }

    void reset(int batch) override {
        cache = allocate("cache", LAYERS * 2 * batch * MAX_LENGTH * KV_WIDTH);
        past = 0;
    }

    void step(dc_tensor input, dc_tensor output) override {
        const int rows = input.batch * input.length;
        std::vector<Buffer> scratch;
        auto make = [&](const char *name, int width) { return scratch.emplace_back(allocate(name, rows * width)).get(); };
        T *stream = make("stream", WIDTH), *branch = make("branch", WIDTH), *normed = make("normed", WIDTH);
        T *q = make("q", WIDTH), *k = make("k", KV_WIDTH), *v = make("v", KV_WIDTH), *heads = make("heads", WIDTH);
        T *gate = make("gate", FF_WIDTH), *up = make("up", FF_WIDTH);

        int layer = 0;
        auto weight = [&](const std::string &name) {
            return weights.at(layer < LAYERS ? "blocks." + std::to_string(layer) + "." + name : name).get();
        };
        auto tap = [&](const char *part, dc_side side, T *values, T *addend = nullptr) {
            context->tap(layer, part, side, values, addend, rows * WIDTH);
        };
        auto project = [&](T *y, const T *x, const std::string &name, int in, int out) {
            const dim3 tiles((rows + TILE - 1) / TILE, (out + TILE - 1) / TILE);
            linear<<<tiles, dim3(TILE, TILE)>>>(y, x, weight(name + ".weight"), rows, in, out);
        };
        // Each sublayer's output waits in `branch` until the next norm adds it to the stream.
        auto norm = [&](const char *name) {
            tap(name, DC_INPUT, stream, branch);
            add_norm<<<rows, WARP>>>(normed, stream, branch, weight(std::string(name) + ".gain"));
            tap(name, DC_OUTPUT, normed);
        };

        embed<<<rows, WIDTH>>>(stream, branch, static_cast<int *>(input.data), weights.at("embedding.weight").get());
        for (; layer < LAYERS; layer++) {
            T *keys = cache.get() + 2 * layer * input.batch * MAX_LENGTH * KV_WIDTH;
            T *values = keys + input.batch * MAX_LENGTH * KV_WIDTH;
            tap("block", DC_INPUT, stream, branch);
            norm("attention_norm");
            tap("attention", DC_INPUT, normed);
            project(q, normed, "attention.query", WIDTH, WIDTH);
            project(k, normed, "attention.key", WIDTH, KV_WIDTH);
            project(v, normed, "attention.value", WIDTH, KV_WIDTH);
            remember<<<dim3(input.length, input.batch, KV_HEADS), WARP>>>(keys, values, k, v, past);
            attend<<<dim3(input.length, input.batch, HEADS), WARP>>>(heads, q, keys, values, past);
            project(branch, heads, "attention.output", WIDTH, WIDTH);
            tap("attention", DC_OUTPUT, branch);

            norm("feed_forward_norm");
            tap("feed_forward", DC_INPUT, normed);
            project(gate, normed, "feed_forward.gate", WIDTH, FF_WIDTH);
            project(up, normed, "feed_forward.up", WIDTH, FF_WIDTH);
            swiglu<<<rows, FF_WIDTH>>>(gate, up);
            project(branch, gate, "feed_forward.down", FF_WIDTH, WIDTH);
            tap("feed_forward", DC_OUTPUT, branch);
            tap("block", DC_OUTPUT, stream, branch);
        }
        norm("final_norm");
        project(static_cast<T *>(output.data), normed, "head", WIDTH, VOCAB);
        past += input.length;
    }
};

static cudaError_t last_error;

static int status() { return last_error = cudaGetLastError(); }

dc_decoder *dc_create(const dc_context *context) {
    const dc_dtype dtype = context->dtype == DC_FLOAT64 ? DC_FLOAT32 : context->dtype;
    dc_decoder *decoder;
    if (dtype == DC_FLOAT16) decoder = new Llama<__half>;
    else if (dtype == DC_BFLOAT16) decoder = new Llama<__nv_bfloat16>;
    else decoder = new Llama<float>;
    decoder->context = context, decoder->dtype = dtype;
    return decoder;
}

void dc_describe(dc_decoder *decoder, dc_info *info) {
    info->vocab = VOCAB, info->width = WIDTH, info->heads = HEADS, info->kv_heads = KV_HEADS;
    info->ff_width = FF_WIDTH, info->layers = LAYERS, info->max_length = MAX_LENGTH;
    info->spec = "llama", info->dtype = decoder->dtype, info->memory = DC_CUDA;
}

int dc_load(dc_decoder *decoder, const char *name, const float *values, size_t count) {
    decoder->load(name, values, count);
    return status();
}

int dc_reset(dc_decoder *decoder, int batch) {
    decoder->reset(batch);
    return status();
}

// With no dc_forward, a whole pass is one step on an empty cache.
int dc_step(dc_decoder *decoder, dc_tensor input, dc_tensor output) {
    decoder->step(input, output);
    return status();
}

void dc_destroy(dc_decoder *decoder) { delete decoder; }

const char *dc_last_error() { return cudaGetErrorString(last_error); }
