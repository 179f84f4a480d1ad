// Cuts a launch into pieces, and finds each piece's operands.
#include "device/cuda/fused_pieces.h"

#include "base/size.h"
#include "device/attention.h"
#include "device/cuda/fused_workspace.h"
#include "device/cuda/kernels/fused_seed.h"

enum { MOST_BUILDS = 3 }; // for one launch's shape; each may take seconds

FusedShape fused_shape(const OpLaunch *launch, bool deterministic) {
    const OpAttributes *attributes = &launch->attributes;
    return (FusedShape){.type = launch->type,
                        .rows = launch->rows,
                        .length = launch->length,
                        .heads = attributes->heads,
                        .kv_heads = attributes->kv_heads,
                        .head_size = attributes->head_size,
                        .window = attributes->window < launch->length ? attributes->window : 0,
                        .scale = attributes->scale,
                        .dropout = attributes->dropout,
                        .deterministic = deterministic,
                        .query_stride = attention_part_stride(attributes, PART_QUERIES),
                        .kv_stride = attention_part_stride(attributes, PART_KEYS),
                        .y_stride = (int64_t)attributes->heads * attributes->head_size};
}

static int32_t divisor_below(int32_t whole, int32_t part) {
    do
        part--;
    while (whole % part != 0);
    return part;
}

// Goes to the next smaller piece that divides the launch, if there is one.
static bool shrink(FusedShape *piece, const OpLaunch *launch) {
    const OpAttributes *attributes = &launch->attributes;
    if (piece->rows > 1) {
        piece->rows = divisor_below(launch->rows, piece->rows);
        return true;
    }
    if (piece->kv_heads == 1)
        return false;
    piece->kv_heads = divisor_below(attributes->kv_heads, piece->kv_heads);
    piece->heads = piece->kv_heads * (attributes->heads / attributes->kv_heads);
    return true;
}

// Gives the workspace that any plan that allows this launch leaves for the kernel.
static int64_t room(OpKind kind, const OpLaunch *launch, bool deterministic) {
    return fused_rows_workspace_bytes(kind, &launch->attributes, launch->rows, launch->length,
                                      deterministic) -
           FUSED_SEED_BYTES;
}

Status fused_pieces_prepare(FusedKernel *kernel, const OpLaunch *launch, bool deterministic,
                            FusedPieces *pieces, Error *error) {
    FusedShape *piece = &pieces->shape;
    *piece = fused_shape(launch, deterministic);
    double head_bytes = fused_head_bytes(&launch->attributes, launch->length, deterministic);
    double limit = fused_piece_limit(&launch->attributes, launch->length, deterministic);
    int32_t builds = 0;
    do {
        if ((double)piece->rows * piece->heads * head_bytes > limit)
            continue;
        builds++;
        TRY(kernel->prepare(kernel, piece, &pieces->plan, error));
        const int64_t *bytes = pieces->plan.workspace_bytes;
        if (bytes[FUSED_FORWARD] <= room(OP_ATTENTION, launch, deterministic) &&
            bytes[FUSED_BACKWARD] <= room(OP_ATTENTION_BACKWARD, launch, deterministic))
            return STATUS_OK;
    } while (builds < MOST_BUILDS && shrink(piece, launch));
    if (builds == 0)
        return FAIL(error, STATUS_NO_MEMORY,
                    "its deterministic backward pass would take more than %d GiB; give "
                    "--deterministic off",
                    FUSED_PIECE_LIMIT_GIB);
    return FAIL(error, STATUS_FAILED, "it needs more workspace than the plan has");
}

static void *head_at(const OpLaunch *launch, HeadMatrix matrix, int64_t row, int64_t head) {
    int64_t element = row * launch->length * matrix.stride + head * launch->attributes.head_size;
    return matrix.data ? matrix.data + element * type_size(launch->type) : NULL;
}

// Finds the operands of the piece that starts at this row and key head.
static FusedOperands locate(const OpLaunch *launch, int64_t row, int64_t kv_head) {
    const OpAttributes *attributes = &launch->attributes;
    int64_t head = kv_head * (attributes->heads / attributes->kv_heads);
    AttentionOperands all = attention_operands(launch);
    return (FusedOperands){
        .queries = head_at(launch, all.parts[PART_QUERIES], row, head),
        .keys = head_at(launch, all.parts[PART_KEYS], row, kv_head),
        .values = head_at(launch, all.parts[PART_VALUES], row, kv_head),
        .y = head_at(launch, all.y, row, head),
        .log_sums = all.log_sums + (row * attributes->heads + head) * launch->length,
        .dy = head_at(launch, all.dy, row, head),
        .dqueries = head_at(launch, all.gradients[PART_QUERIES], row, head),
        .dkeys = head_at(launch, all.gradients[PART_KEYS], row, kv_head),
        .dvalues = head_at(launch, all.gradients[PART_VALUES], row, kv_head),
        .workspace = (char *)launch->workspace + FUSED_SEED_BYTES,
    };
}

Status fused_pieces_queue(FusedKernel *kernel, const FusedPieces *pieces, cudaStream_t stream,
                          const OpLaunch *launch, Error *error) {
    const FusedShape *piece = &pieces->shape;
    FusedDirection direction = launch->kind == OP_ATTENTION ? FUSED_FORWARD : FUSED_BACKWARD;
    for (int64_t row = 0; row < launch->rows; row += piece->rows) {
        for (int32_t head = 0; head < launch->attributes.kv_heads; head += piece->kv_heads) {
            FusedOperands operands = locate(launch, row, head);
            if (piece->dropout > 0) {
                FusedSeed *seed = launch->workspace;
                cuda_fused_seed(stream, seed, launch->settings,
                                launch->slots + row * launch->length,
                                launch->attributes.dropout_site, (uint32_t)head);
                TRY(cuda_status(cudaGetLastError(), "seed attention's dropout", error));
                operands.seed = &seed->seed;
                operands.offset = &seed->offset;
            }
            TRY(kernel->queue(kernel, &pieces->plan, direction, &operands, stream, error));
        }
    }
    return STATUS_OK;
}
