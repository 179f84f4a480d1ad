// Matmuls through cuBLASLt, with a cache of descriptors and algorithms. cuBLASLt is
// column-major, so it is asked for cᵀ = bᵀ·aᵀ: our b is its A, and our a its B.
#include "device/cuda/matmul.h"

#include "device/cuda/kernels/kernels.h"
#include "device/cuda/target.h"

#include <cublasLt.h>
#include <float.h>
#include <inttypes.h>
#include <stdlib.h>

enum { CACHE_SETS = 1024, CACHE_WAYS = 8, FAST_ALIGNMENT = 16 };
enum { A, B, C, MATRIX_COUNT }; // as cuBLASLt names them

// Every field is 64 bits wide, so keys have no padding and can be compared as bytes.
typedef struct {
    int64_t rows, columns; // as stored, column-major
    int64_t type, transposed, stride, batch_stride, alignment;
} MatrixKey;

typedef struct {
    MatrixKey matrices[MATRIX_COUNT];
    int64_t batch;
    int64_t bias_alignment; // 0 without a bias
} Key;

typedef struct {
    Key key; // all zeros in an empty entry
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t layouts[MATRIX_COUNT];
    bool has_algorithm;
    cublasLtMatmulAlgo_t algorithm;
    uint64_t last_use;
} Recipe;

struct Matmuls {
    cublasLtHandle_t handle;
    void *workspace;
    uint64_t uses;
    Recipe cache[CACHE_SETS][CACHE_WAYS];
};

#define TRY_LT(call)                                                                               \
    do {                                                                                           \
        cublasStatus_t tried = (call);                                                             \
        if (tried != CUBLAS_STATUS_SUCCESS)                                                        \
            return tried;                                                                          \
    } while (0)

// The greatest power of two, up to the 256 that cuBLASLt would assume, that divides `bits`.
static int64_t alignment_of(uint64_t bits) {
    return (int64_t)1 << __builtin_ctzll(bits | 256);
}

// `rows` and `columns` are those of the row-major matrix after any transposition.
static MatrixKey matrix_key(const Matrix *matrix, int64_t rows, int64_t columns,
                            int64_t batch_stride) {
    int64_t strides = (matrix->stride | batch_stride) * type_size(matrix->type);
    return (MatrixKey){.rows = matrix->transposed ? rows : columns,
                       .columns = matrix->transposed ? columns : rows,
                       .type = matrix->type,
                       .transposed = matrix->transposed,
                       .stride = matrix->stride,
                       .batch_stride = batch_stride,
                       .alignment = alignment_of((uintptr_t)matrix->data | (uint64_t)strides)};
}

static Key key_of(const Matmul *matmul, CudaBatch batch) {
    if (batch.count == 1)
        batch.a_stride = batch.b_stride = batch.c_stride = 0;
    int64_t rows = matmul->rows, columns = matmul->columns, depth = matmul->depth;
    return (Key){.matrices = {[A] = matrix_key(&matmul->b, depth, columns, batch.b_stride),
                              [B] = matrix_key(&matmul->a, rows, depth, batch.a_stride),
                              [C] = matrix_key(&matmul->c, rows, columns, batch.c_stride)},
                 .batch = batch.count,
                 .bias_alignment = matmul->bias ? alignment_of((uintptr_t)matmul->bias) : 0};
}

static cublasStatus_t describe_matrix(const MatrixKey *matrix, int32_t batch,
                                      cublasLtMatrixLayout_t *layout) {
    static const cudaDataType types[] = {
        [TYPE_FP32] = CUDA_R_32F, [TYPE_BF16] = CUDA_R_16BF, [TYPE_FP16] = CUDA_R_16F};
    TRY_LT(cublasLtMatrixLayoutCreate(layout, types[matrix->type], (uint64_t)matrix->rows,
                                      (uint64_t)matrix->columns, matrix->stride));
    if (batch == 1)
        return CUBLAS_STATUS_SUCCESS;
    TRY_LT(cublasLtMatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch,
                                            sizeof batch));
    return cublasLtMatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                            &matrix->batch_stride, sizeof matrix->batch_stride);
}

static cublasStatus_t set_bias(const Recipe *recipe, const void *bias) {
    return cublasLtMatmulDescSetAttribute(recipe->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                                          &bias, sizeof bias);
}

// CUBLAS_COMPUTE_32F rules out TF32. A bias has the output's type, which is cuBLASLt's default.
static cublasStatus_t describe_operation(Recipe *recipe, const Key *key, const void *bias) {
    TRY_LT(cublasLtMatmulDescCreate(&recipe->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    static const cublasLtMatmulDescAttributes_t attributes[] = {
        [A] = CUBLASLT_MATMUL_DESC_TRANSA, [B] = CUBLASLT_MATMUL_DESC_TRANSB};
    for (int i = A; i <= B; i++) {
        int32_t turn = key->matrices[i].transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
        TRY_LT(
            cublasLtMatmulDescSetAttribute(recipe->operation, attributes[i], &turn, sizeof turn));
    }
    if (!bias)
        return CUBLAS_STATUS_SUCCESS;
    uint32_t epilogue = CUBLASLT_EPILOGUE_BIAS;
    TRY_LT(cublasLtMatmulDescSetAttribute(recipe->operation, CUBLASLT_MATMUL_DESC_EPILOGUE,
                                          &epilogue, sizeof epilogue));
    return set_bias(recipe, bias); // the heuristic reads its alignment
}

static cublasStatus_t choose_algorithm(const Matmuls *matmuls, Recipe *recipe, const Key *key,
                                       cublasLtMatmulPreference_t preference) {
    uint64_t workspace_bytes = CUDA_MATMUL_WORKSPACE_BYTES;
    TRY_LT(cublasLtMatmulPreferenceSetAttribute(preference,
                                                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                &workspace_bytes, sizeof workspace_bytes));
    const struct {
        cublasLtMatmulPreferenceAttributes_t attribute;
        uint32_t value;
    } wishes[] = {
        // The other ways to join the parts of a split sum round each to the output's type.
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, (uint32_t)key->matrices[A].alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, (uint32_t)key->matrices[B].alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, (uint32_t)key->matrices[C].alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, (uint32_t)key->matrices[C].alignment},
    };
    for (int32_t i = 0; i < COUNT_OF(wishes); i++)
        TRY_LT(cublasLtMatmulPreferenceSetAttribute(preference, wishes[i].attribute,
                                                    &wishes[i].value, sizeof wishes[i].value));
    cublasLtMatmulHeuristicResult_t best = {0};
    int found = 0;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        matmuls->handle, recipe->operation, recipe->layouts[A], recipe->layouts[B],
        recipe->layouts[C], recipe->layouts[C], preference, 1, &best, &found);
    recipe->has_algorithm =
        status == CUBLAS_STATUS_SUCCESS && found > 0 && best.state == CUBLAS_STATUS_SUCCESS;
    recipe->algorithm = best.algo;
    return status == CUBLAS_STATUS_NOT_SUPPORTED ? CUBLAS_STATUS_SUCCESS : status;
}

static void clear_recipe(Recipe *recipe) {
    if (recipe->operation)
        cublasLtMatmulDescDestroy(recipe->operation);
    for (int i = 0; i < MATRIX_COUNT; i++)
        if (recipe->layouts[i])
            cublasLtMatrixLayoutDestroy(recipe->layouts[i]);
    *recipe = (Recipe){0};
}

static cublasStatus_t write_recipe(const Matmuls *matmuls, Recipe *recipe, const Key *key,
                                   const void *bias) {
    clear_recipe(recipe);
    TRY_LT(describe_operation(recipe, key, bias));
    for (int i = 0; i < MATRIX_COUNT; i++)
        TRY_LT(describe_matrix(&key->matrices[i], (int32_t)key->batch, &recipe->layouts[i]));
    cublasLtMatmulPreference_t preference;
    TRY_LT(cublasLtMatmulPreferenceCreate(&preference));
    cublasStatus_t status = choose_algorithm(matmuls, recipe, key, preference);
    cublasLtMatmulPreferenceDestroy(preference);
    if (status == CUBLAS_STATUS_SUCCESS)
        recipe->key = *key;
    return status;
}

static uint64_t hash_of(const Key *key) {
    uint64_t words[sizeof *key / sizeof(uint64_t)];
    memcpy(words, key, sizeof words);
    uint64_t hash = 0;
    for (int32_t i = 0; i < COUNT_OF(words); i++)
        hash = (hash ^ hash >> 29 ^ words[i]) * 0x9e3779b97f4a7c15;
    return hash >> 32;
}

// The cache is bounded because experts, and data of varying length, bring ever new shapes. The
// heuristic does not time anything, so a recipe that is written again comes out the same.
static cublasStatus_t find_recipe(Matmuls *matmuls, const Matmul *matmul, CudaBatch batch,
                                  Recipe **recipe) {
    Key key = key_of(matmul, batch);
    Recipe *set = matmuls->cache[hash_of(&key) % CACHE_SETS];
    *recipe = set;
    for (int way = 0; way < CACHE_WAYS; way++) {
        if (memcmp(&set[way].key, &key, sizeof key) == 0) {
            *recipe = &set[way];
            return CUBLAS_STATUS_SUCCESS;
        }
        if (set[way].last_use < (*recipe)->last_use)
            *recipe = &set[way];
    }
    return write_recipe(matmuls, *recipe, &key, matmul->bias);
}

// cuBLASLt's kernels for unaligned 16-bit matrices round a·b before they add the bias.
static bool adds_bias_exactly(const Recipe *recipe) {
    const MatrixKey *matrices = recipe->key.matrices;
    bool aligned = recipe->key.bias_alignment >= FAST_ALIGNMENT;
    for (int i = 0; i < MATRIX_COUNT; i++)
        aligned &= matrices[i].alignment >= FAST_ALIGNMENT;
    return recipe->has_algorithm && (aligned || matrices[C].type == TYPE_FP32);
}

// In place of the epilogue, c starts as the bias, and a·b is added to it, which rounds once.
static void move_bias_into_output(CudaContext *context, Matmul *matmul) {
    cuda_cast(context->stream, matmul->c, matrix_of(matmul->bias, matmul->b.type, 0), matmul->rows,
              matmul->columns, matmul->accumulate);
    cuda_check(context, cudaGetLastError(), "launch a bias on the GPU");
    matmul->bias = NULL;
    matmul->accumulate = true;
}

// Given a beta of exactly 1, Hopper's kernels round a·b to c's type and add it in memory. With any
// other they add in fp32 and round once. The next float above 1 changes no 16-bit value.
static float beta_of(const Matmul *matmul) {
    if (!matmul->accumulate)
        return 0;
    return matmul->c.type == TYPE_FP32 ? 1 : 1 + FLT_EPSILON;
}

static cublasStatus_t multiply(CudaContext *context, Matmul matmul, CudaBatch batch) {
    Matmuls *matmuls = context->matmuls;
    Recipe *recipe = NULL;
    if (matmul.bias && matmul.c.type != matmul.b.type) // the epilogue's bias has c's type
        move_bias_into_output(context, &matmul);
    TRY_LT(find_recipe(matmuls, &matmul, batch, &recipe));
    recipe->last_use = ++matmuls->uses;
    if (matmul.bias && !adds_bias_exactly(recipe)) {
        move_bias_into_output(context, &matmul);
        return multiply(context, matmul, batch);
    }
    if (matmul.bias)
        TRY_LT(set_bias(recipe, matmul.bias));
    float beta = beta_of(&matmul);
    void *c = matmul.c.data;
    // Without an algorithm cuBLASLt looks for one itself; without a workspace it splits no sum.
    bool chosen = recipe->has_algorithm;
    return cublasLtMatmul(matmuls->handle, recipe->operation, &matmul.scale, matmul.b.data,
                          recipe->layouts[A], matmul.a.data, recipe->layouts[B], &beta, c,
                          recipe->layouts[C], c, recipe->layouts[C],
                          chosen ? &recipe->algorithm : NULL, chosen ? matmuls->workspace : NULL,
                          chosen ? CUDA_MATMUL_WORKSPACE_BYTES : 0, context->stream);
}

void cuda_multiply_batch(CudaContext *context, Matmul first, CudaBatch batch) {
    if (cuda_failed(context) || !first.c.data)
        return;
    cublasStatus_t status = multiply(context, first, batch);
    if (status == CUBLAS_STATUS_SUCCESS)
        return;
    Error error;
    error_write(&error,
                "cuBLASLt cannot multiply [%" PRId64 ", %" PRId64 "] by [%" PRId64 ", %" PRId64
                "] from %s into %s: %s",
                first.rows, first.depth, first.depth, first.columns, type_name(first.a.type),
                type_name(first.c.type), cublasLtGetStatusName(status));
    cuda_fail(context, STATUS_FAILED, &error);
}

void cuda_multiply(CudaContext *context, Matmul matmul) {
    cuda_multiply_batch(context, matmul, (CudaBatch){.count = 1});
}

static Status open_matmuls(Matmuls *matmuls, Error *error) {
    cublasLtHandle_t handle;
    cublasStatus_t status = cublasLtCreate(&handle);
    if (status != CUBLAS_STATUS_SUCCESS)
        return FAIL(error, STATUS_FAILED, "cannot start cuBLASLt: %s",
                    cublasLtGetStatusName(status));
    matmuls->handle = handle;
    return cuda_status(cudaMalloc(&matmuls->workspace, CUDA_MATMUL_WORKSPACE_BYTES),
                       "allocate cuBLASLt's workspace", error);
}

Status matmuls_create(Matmuls **matmuls, Error *error) {
    Matmuls *made = calloc(1, sizeof *made);
    Status status = made ? open_matmuls(made, error) : FAIL_NO_MEMORY(error);
    if (status != STATUS_OK)
        matmuls_destroy(made);
    *matmuls = status == STATUS_OK ? made : NULL;
    return status;
}

void matmuls_destroy(Matmuls *matmuls) {
    if (!matmuls)
        return;
    for (int set = 0; set < CACHE_SETS; set++)
        for (int way = 0; way < CACHE_WAYS; way++)
            clear_recipe(&matmuls->cache[set][way]);
    if (matmuls->workspace)
        cudaFree(matmuls->workspace);
    if (matmuls->handle)
        cublasLtDestroy(matmuls->handle);
    free(matmuls);
}
