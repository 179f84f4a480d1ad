// cuBLASLt for real, column-major matrices summed in fp32, with or without a bias.
#include "internal.h"

#include <cublasLt.h>

struct cublasLtContext {
    int gpu;
};

typedef struct {
    int32_t transposed[2];
    uint32_t epilogue;
    int32_t bias_type;
    const void *bias;
} Operation;

typedef struct {
    uint64_t rows, columns;
    int64_t leading, batch_stride;
    uint32_t type;
    int32_t batch;
} Layout;

enum { A, B, C, D, BIAS };

typedef struct {
    uint64_t workspace_bytes;
    uint32_t reductions, alignments[4];
} Preference;

// An algorithm relies on all that the heuristic was told.
typedef struct {
    uint64_t problem, workspace_bytes;
    uint32_t alignments[5];
} Algorithm;

#define CREATE(handle, Type, ...)                                                                  \
    (ENTER(), *(handle) = memcpy(zeros(sizeof(Type)), &(Type){__VA_ARGS__}, sizeof(Type)),         \
     CUBLAS_STATUS_SUCCESS)
#define DESTROY(handle) (ENTER(), free(handle), CUBLAS_STATUS_SUCCESS)
#define SET(field) (ENTER(), set(&(field), sizeof(field), buf, sizeInBytes))

static cublasStatus_t set(void *field, size_t bytes, const void *value, size_t value_bytes) {
    REQUIRE(bytes == value_bytes, "an attribute of %zu bytes is given %zu", bytes, value_bytes);
    memcpy(field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle) {
    return CREATE(lightHandle, struct cublasLtContext, current_gpu);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
    return DESTROY(lightHandle);
}

const char *cublasLtGetStatusName(cublasStatus_t status) {
    return status == CUBLAS_STATUS_SUCCESS ? "CUBLAS_STATUS_SUCCESS" : "a pretend failure";
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc,
                                        cublasComputeType_t computeType, cudaDataType_t scaleType) {
    REQUIRE(computeType == CUBLAS_COMPUTE_32F, "only sums in fp32 are modelled");
    REQUIRE(scaleType == CUDA_R_32F, "sums in fp32 take their scales in fp32");
    return CREATE(matmulDesc, Operation, .epilogue = CUBLASLT_EPILOGUE_DEFAULT, .bias_type = -1);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
    return DESTROY(matmulDesc);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes) {
    Operation *operation = (Operation *)matmulDesc;
    switch (attr) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
    case CUBLASLT_MATMUL_DESC_TRANSB:
        return SET(operation->transposed[attr == CUBLASLT_MATMUL_DESC_TRANSB]);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
        return SET(operation->epilogue);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
        return SET(operation->bias);
    case CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE:
        return SET(operation->bias_type);
    default:
        harness_violation("attribute %d of a matmul is not modelled", attr);
    }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld) {
    return CREATE(matLayout, Layout, rows, cols, ld, .type = type, .batch = 1);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
    return DESTROY(matLayout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr,
                                                const void *buf, size_t sizeInBytes) {
    Layout *layout = (Layout *)matLayout;
    if (attr == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
        return SET(layout->batch);
    REQUIRE(attr == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
            "attribute %d of a layout is not modelled", attr);
    return SET(layout->batch_stride);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref) {
    return CREATE(pref, Preference, 0, CUBLASLT_REDUCTION_SCHEME_MASK, {256, 256, 256, 256});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
    return DESTROY(pref);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *buf, size_t sizeInBytes) {
    Preference *preference = (Preference *)pref;
    if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        return SET(preference->workspace_bytes);
    if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
        return SET(preference->reductions);
    int matrix = (int)attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    REQUIRE(matrix >= A && matrix <= D, "preference %d is not modelled", attr);
    return SET(preference->alignments[matrix]);
}

typedef struct {
    Operation operation;
    Layout layouts[4];
    int64_t depth;
    float alpha, beta;
    char *data[5], *workspace;
    size_t workspace_bytes;
} Matmul;

static DataType type_of(const Layout *layout) {
    REQUIRE(layout->type == CUDA_R_32F || layout->type == CUDA_R_16BF || layout->type == CUDA_R_16F,
            "matrices of type %u are not modelled", layout->type);
    return layout->type == CUDA_R_32F    ? TYPE_FP32
           : layout->type == CUDA_R_16BF ? TYPE_BF16
                                         : TYPE_FP16;
}

static int64_t offset_of(const Layout *layout, int64_t matrix, int64_t column) {
    return (matrix * layout->batch_stride + column * layout->leading) * type_size(type_of(layout));
}

static size_t bytes_of(const Layout *layout) {
    return (size_t)(offset_of(layout, layout->batch - 1, (int64_t)layout->columns - 1) +
                    (int64_t)layout->rows * type_size(type_of(layout)));
}

// A batch's matrices may interleave, as attention's heads do.
static bool batch_overlaps(const Layout *layout) {
    for (int64_t matrix = 1; matrix < layout->batch; matrix++) {
        int64_t column = matrix * layout->batch_stride / layout->leading;
        int64_t row = matrix * layout->batch_stride % layout->leading;
        if ((column < (int64_t)layout->columns && row < (int64_t)layout->rows) ||
            (column + 1 < (int64_t)layout->columns &&
             row + (int64_t)layout->rows > layout->leading))
            return true;
    }
    return false;
}

static Matmul describe(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                       const cublasLtMatrixLayout_t layouts[4]) {
    REQUIRE(handle && handle->gpu == current_gpu, "a cuBLASLt handle of another GPU");
    Matmul matmul = {.operation = *(Operation *)description};
    const Layout *all = matmul.layouts, *d = &all[D];
    for (int i = A; i <= D; i++) {
        matmul.layouts[i] = *(Layout *)layouts[i];
        REQUIRE(all[i].rows - 1 < INT32_MAX && all[i].columns - 1 < INT32_MAX,
                "matrix %c is empty or too large", 'A' + i);
        REQUIRE(all[i].leading >= (int64_t)all[i].rows && all[i].leading <= INT32_MAX,
                "matrix %c has a bad leading dimension", 'A' + i);
        // Many algorithms spread the batch over a grid's z.
        REQUIRE(all[i].batch == all[A].batch && all[i].batch >= 1 && all[i].batch <= 65535 &&
                    all[i].batch_stride >= 0,
                "matrix %c has a bad batch", 'A' + i);
    }
    const Operation *operation = &matmul.operation;
    bool turn_a = operation->transposed[A], turn_b = operation->transposed[B];
    matmul.depth = (int64_t)(turn_a ? all[A].rows : all[A].columns);
    REQUIRE((turn_a ? all[A].columns : all[A].rows) == d->rows &&
                (turn_b ? all[B].rows : all[B].columns) == d->columns &&
                (turn_b ? all[B].columns : all[B].rows) == (uint64_t)matmul.depth &&
                all[C].rows == d->rows && all[C].columns == d->columns,
            "the sizes of a matmul's matrices disagree");
    REQUIRE(all[A].type == all[B].type && all[C].type == d->type &&
                (d->type == all[A].type || d->type == CUDA_R_32F),
            "an unsupported combination of types");
    REQUIRE(!batch_overlaps(d), "the results of a batch overlap");
    if (operation->epilogue != CUBLASLT_EPILOGUE_DEFAULT) {
        REQUIRE(operation->epilogue == CUBLASLT_EPILOGUE_BIAS, "epilogue %u is not modelled",
                operation->epilogue);
        REQUIRE(operation->bias_type == -1 || operation->bias_type == (int32_t)d->type,
                "a bias must have the type of the result");
    }
    return matmul;
}

static uint64_t hash_of(const Matmul *matmul) {
    const Operation *operation = &matmul->operation;
    uint64_t hash = 4 * operation->epilogue + (operation->transposed[A] ? 2U : 0U) +
                    (operation->transposed[B] ? 1U : 0U);
    for (size_t i = 0; i < sizeof matmul->layouts; i++)
        hash = (hash ^ ((const uint8_t *)matmul->layouts)[i]) * 1099511628211U;
    return hash;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int *returnAlgoCount) {
    ENTER();
    Matmul matmul = describe(lightHandle, operationDesc,
                             (cublasLtMatrixLayout_t[]){Adesc, Bdesc, Cdesc, Ddesc});
    const Preference *wish = (Preference *)preference;
    REQUIRE(requestedAlgoCount > 0, "the heuristic is asked for no algorithm");
    REQUIRE(matmul.layouts[D].type == CUDA_R_32F ||
                (wish->reductions & ~(uint32_t)CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) == 0,
            "the heuristic may choose to add partial sums in 16 bits");
    Algorithm algorithm = {hash_of(&matmul), wish->workspace_bytes, {0}};
    for (int i = A; i <= D; i++) {
        algorithm.alignments[i] = wish->alignments[i];
        REQUIRE(__builtin_popcount(wish->alignments[i]) == 1, "an alignment is no power of 2");
    }
    algorithm.alignments[BIAS] = 1U << __builtin_ctzl((uintptr_t)matmul.operation.bias | 16);
    *heuristicResultsArray =
        (cublasLtMatmulHeuristicResult_t){.workspaceSize = wish->workspace_bytes, .wavesCount = 1};
    memcpy(&heuristicResultsArray->algo, &algorithm, sizeof algorithm);
    *returnAlgoCount = 1;
    return CUBLAS_STATUS_SUCCESS;
}

// Reads one matrix as fp32, column after column, or row after row if `turned`.
static float *unpack(const Matmul *matmul, int which, int64_t matrix, bool turned) {
    const Layout *layout = &matmul->layouts[which];
    int64_t rows = (int64_t)layout->rows, columns = (int64_t)layout->columns;
    float *values = zeros((size_t)(rows * (columns + 1)) * sizeof(float));
    float *line = values + rows * columns;
    for (int64_t column = 0; column < columns; column++) {
        floats_from_stored(line, matmul->data[which] + offset_of(layout, matrix, column),
                           type_of(layout), rows);
        for (int64_t row = 0; row < rows; row++)
            values[turned ? row * columns + column : column * rows + row] = line[row];
    }
    return values;
}

static float dot(const float *a, const float *b, int64_t count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return (float)sum;
}

// Hopper's kernels for aligned matrices add in memory when beta is 1, so they round the product.
static bool rounds_product(const Matmul *matmul) {
    uint64_t bits = 0;
    for (int i = A; i <= D; i++)
        bits |= (uintptr_t)matmul->data[i] | (uint64_t)offset_of(&matmul->layouts[i], 0, 1);
    return matmul->beta == 1 && matmul->data[C] == matmul->data[D] && bits % 16 == 0;
}

static bool multiply(void *argument) {
    const Matmul *matmul = argument;
    const Layout *layout = &matmul->layouts[D];
    int64_t rows = (int64_t)layout->rows, depth = matmul->depth;
    bool rounds = rounds_product(matmul);
    float *bias = zeros(2 * (size_t)rows * sizeof(float)), *line = bias + rows;
    if (matmul->data[BIAS])
        floats_from_stored(bias, matmul->data[BIAS], type_of(layout), rows);
    if (matmul->workspace)
        memset(matmul->workspace, GARBAGE, (size_t)size_min((int64_t)matmul->workspace_bytes, 256));
    for (int64_t matrix = 0; matrix < layout->batch; matrix++) {
        float *a = unpack(matmul, A, matrix, !matmul->operation.transposed[A]);
        float *b = unpack(matmul, B, matrix, matmul->operation.transposed[B]);
        float *c = matmul->beta != 0 ? unpack(matmul, C, matrix, false) : NULL;
        for (int64_t column = 0; column < (int64_t)layout->columns; column++) {
            char *stored = matmul->data[D] + offset_of(layout, matrix, column);
            for (int64_t row = 0; row < rows; row++)
                line[row] =
                    matmul->alpha * dot(a + row * depth, b + column * depth, depth) + bias[row];
            if (rounds) {
                floats_to_stored(stored, line, type_of(layout), rows);
                floats_from_stored(line, stored, type_of(layout), rows);
            }
            for (int64_t row = 0; c && row < rows; row++)
                line[row] += matmul->beta * c[column * rows + row];
            floats_to_stored(stored, line, type_of(layout), rows);
        }
        free(a);
        free(b);
        free(c);
    }
    free(bias);
    return true;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void *alpha, const void *a, cublasLtMatrixLayout_t Adesc,
                              const void *b, cublasLtMatrixLayout_t Bdesc, const void *beta,
                              const void *c, cublasLtMatrixLayout_t Cdesc, void *d,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspaceSizeInBytes, cudaStream_t stream) {
    ENTER();
    Matmul matmul =
        describe(lightHandle, computeDesc, (cublasLtMatrixLayout_t[]){Adesc, Bdesc, Cdesc, Ddesc});
    Algorithm algorithm = {hash_of(&matmul), 0, {256, 256, 256, 256, 16}}; // the defaults
    if (algo)
        memcpy(&algorithm, algo, sizeof algorithm);
    REQUIRE(algorithm.problem == hash_of(&matmul), "an algorithm chosen for another matmul");
    const void *pointers[] = {a, b, c, d, matmul.operation.bias};
    const Layout *result = &matmul.layouts[D];
    Layout bias = {result->rows, 1, .type = result->type, .batch = 1};
    int last = matmul.operation.epilogue == CUBLASLT_EPILOGUE_BIAS ? BIAS : D;
    for (int i = A; i <= last; i++) {
        const Layout *layout = i == BIAS ? &bias : &matmul.layouts[i];
        int64_t alignment = size_max(algorithm.alignments[i], type_size(type_of(layout)));
        REQUIRE((uintptr_t)pointers[i] % (uintptr_t)alignment == 0,
                "operand %c is less aligned than the heuristic was told", 'A' + i);
        matmul.data[i] = device_view(pointers[i], bytes_of(layout), "a matmul's operand");
        REQUIRE(i == D || (i == C && c == d && memcmp(layout, result, sizeof *result) == 0) ||
                    !overlap(pointers[i], bytes_of(layout), d, bytes_of(result)),
                "a matmul's result overlaps operand %c", 'A' + i);
    }
    REQUIRE(workspaceSizeInBytes >= algorithm.workspace_bytes && (uintptr_t)workspace % 256 == 0,
            "a matmul's workspace is too small or misaligned");
    if (workspaceSizeInBytes)
        matmul.workspace = device_view(workspace, workspaceSizeInBytes, "a matmul's workspace");
    matmul.workspace_bytes = workspaceSizeInBytes;
    matmul.alpha = *(const float *)alpha;
    matmul.beta = *(const float *)beta;
    enqueue(stream, multiply, memcpy(zeros(sizeof matmul), &matmul, sizeof matmul));
    return CUBLAS_STATUS_SUCCESS;
}
