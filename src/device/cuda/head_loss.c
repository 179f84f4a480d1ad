// The output layer, its cross entropy and both its gradients, a chunk of tokens at a time. Logits
// are computed once, in fp32, and their gradient replaces them.
#include "device/cuda/composed.h"
#include "device/cuda/kernels/kernels.h"
#include "device/cuda/matmul.h"

typedef struct {
    Range tokens;
    CudaMatrix x;       // [tokens, width]
    CudaMatrix logits;  // [tokens, vocabulary]
    CudaMatrix dlogits; // each row lies on its logits
    CudaMatrix dx;      // fp32, because it sums two products
} Chunk;

static CudaMatrix matrix_of(const void *data, DataType type, int64_t stride) {
    return (CudaMatrix){.data = data, .type = type, .stride = stride};
}

static CudaMatrix from_element(CudaMatrix matrix, int64_t row, int64_t column) {
    matrix.data =
        (const char *)matrix.data + (row * matrix.stride + column) * type_size(matrix.type);
    return matrix;
}

static CudaMatrix transposed(CudaMatrix matrix) {
    matrix.transposed = true;
    return matrix;
}

static CudaMatrix weight_of(const OpLaunch *launch, Range words) {
    CudaMatrix weight = matrix_of(launch->inputs[1], launch->type, launch->attributes.width);
    return from_element(weight, words.begin, 0);
}

// logits = x·weightᵀ
static void make_logits(CudaContext *context, const OpLaunch *launch, const Chunk *chunk,
                        Range words) {
    cuda_multiply(context, &(CudaMatmul){.rows = range_size(chunk->tokens),
                                         .columns = range_size(words),
                                         .depth = launch->attributes.width,
                                         .a = chunk->x,
                                         .b = transposed(weight_of(launch, words)),
                                         .c = from_element(chunk->logits, 0, words.begin)});
}

// dx = dlogits·weight and dweight = dlogitsᵀ·x
static void add_gradients(CudaContext *context, const OpLaunch *launch, const Chunk *chunk,
                          Range words) {
    int64_t width = launch->attributes.width;
    CudaMatrix dlogits = from_element(chunk->dlogits, 0, words.begin);
    if (launch->outputs[1])
        cuda_multiply(context, &(CudaMatmul){.rows = range_size(chunk->tokens),
                                             .columns = width,
                                             .depth = range_size(words),
                                             .a = dlogits,
                                             .b = weight_of(launch, words),
                                             .c = chunk->dx,
                                             .accumulate = words.begin > 0});
    if (!launch->outputs[2])
        return;
    CudaMatrix dweight = matrix_of(launch->outputs[2], TYPE_FP32, width);
    bool accumulate = launch->accumulate[2] || chunk->tokens.begin > 0;
    cuda_multiply(context, &(CudaMatmul){.rows = range_size(words),
                                         .columns = width,
                                         .depth = range_size(chunk->tokens),
                                         .a = transposed(dlogits),
                                         .b = chunk->x,
                                         .c = from_element(dweight, words.begin, 0),
                                         .accumulate = accumulate});
}

static void run_chunk(CudaContext *context, const OpLaunch *launch, Range tokens) {
    DataType type = launch->type;
    int64_t width = launch->attributes.width, stride = cuda_logit_stride(&launch->attributes);
    float *logits = launch->workspace, *dx = logits + range_size(tokens) * stride;
    Chunk chunk = {.tokens = tokens,
                   .x = from_element(matrix_of(launch->inputs[0], type, width), tokens.begin, 0),
                   .logits = matrix_of(logits, TYPE_FP32, stride),
                   .dlogits = matrix_of(logits, type, stride * 4 / type_size(type)),
                   .dx = matrix_of(dx, TYPE_FP32, width)};

    // The last few words get products of their own, so that the others' suit tensor cores.
    int64_t vocabulary = launch->attributes.vocabulary;
    int64_t even = vocabulary / CUDA_SIDE_MULTIPLE * CUDA_SIDE_MULTIPLE;
    const Range parts[] = {{0, even}, {even, vocabulary}};
    for (int32_t i = 0; i < COUNT_OF(parts); i++)
        if (range_size(parts[i]) > 0)
            make_logits(context, launch, &chunk, parts[i]);
    cuda_cross_entropy(context->stream, launch, tokens, logits);
    for (int32_t i = 0; i < COUNT_OF(parts); i++)
        if (range_size(parts[i]) > 0)
            add_gradients(context, launch, &chunk, parts[i]);
    if (launch->outputs[1])
        cuda_floats_to_stored(context->stream,
                              (char *)launch->outputs[1] + tokens.begin * width * type_size(type),
                              dx, type, range_size(tokens) * width);
}

void cuda_head_loss(CudaContext *context, const OpLaunch *launch) {
    int64_t tokens = (int64_t)launch->rows * launch->length;
    int64_t chunk = cuda_head_chunk(&launch->attributes, tokens);
    for (int64_t first = 0; first < tokens && !cuda_failed(context); first += chunk)
        run_chunk(context, launch, (Range){first, size_min(first + chunk, tokens)});
}

void cuda_head_logits(CudaContext *context, const OpLaunch *launch) {
    int64_t tokens = (int64_t)launch->rows * launch->length;
    int64_t vocabulary = launch->attributes.vocabulary;
    CudaMatrix x = matrix_of(launch->inputs[0], launch->type, launch->attributes.width);
    Chunk last = {.tokens = {tokens - 1, tokens},
                  .x = from_element(x, tokens - 1, 0),
                  .logits = matrix_of(launch->outputs[0], TYPE_FP32, vocabulary)};
    make_logits(context, launch, &last, (Range){0, vocabulary});
}
