// Fused attention through cuDNN. It is C++ because cuDNN's frontend is, and a module of its own so
// that the CUDA device loads where cuDNN is missing. No exception leaves this file.
#include "device/cuda/fused_kernel.h"

#include <cudnn_frontend.h>
#include <list>

namespace {

namespace frontend = cudnn_frontend;
using frontend::DataType_t;
using frontend::graph::Graph;
using frontend::graph::Tensor_attributes;
using Tensor = std::shared_ptr<Tensor_attributes>;

enum Operand : int64_t {
    QUERIES = 1,
    KEYS,
    VALUES,
    Y,
    LOG_SUMS,
    DY,
    DQUERIES,
    DKEYS,
    DVALUES,
    SEED,
    OFFSET,
};

struct Graphs {
    Graph by_direction[FUSED_DIRECTION_COUNT];
};

struct Cudnn : FusedKernel {
    cudnnHandle_t handle = nullptr;
    std::list<Graphs> graphs;
};

void require(cudnnStatus_t status) {
    if (status != CUDNN_STATUS_SUCCESS)
        throw std::runtime_error(cudnnGetErrorString(status));
}

void require(frontend::error_t result) {
    if (result.is_bad())
        throw std::runtime_error(result.get_message());
}

template <typename Work> Status guarded(Error *error, Work work) {
    try {
        work();
        return STATUS_OK;
    } catch (const std::exception &exception) {
        return FAIL(error, STATUS_FAILED, "cuDNN %zu: %s", cudnnGetVersion(), exception.what());
    }
}

// cuDNN's order is [rows, heads, length, head_size], whatever the strides.
Tensor_attributes &describe(Tensor_attributes &tensor, Operand operand, const FusedShape &shape) {
    tensor.set_uid(operand).set_name("operand " + std::to_string(operand));
    int64_t length = shape.length;
    if (operand == SEED || operand == OFFSET)
        return tensor.set_dim({1, 1, 1, 1})
            .set_stride({1, 1, 1, 1})
            .set_data_type(DataType_t::INT64);
    if (operand == LOG_SUMS)
        return tensor.set_dim({shape.rows, shape.heads, length, 1})
            .set_stride({shape.heads * length, length, 1, 1})
            .set_data_type(DataType_t::FLOAT);
    bool shared = operand == KEYS || operand == VALUES || operand == DKEYS || operand == DVALUES;
    int64_t stride = operand == Y || operand == DY ? shape.y_stride
                     : shared                      ? shape.kv_stride
                                                   : shape.query_stride;
    return tensor
        .set_dim({shape.rows, shared ? shape.kv_heads : shape.heads, length, shape.head_size})
        .set_stride({length * stride, shape.head_size, stride, 1});
}

Tensor input(Graph &graph, Operand operand, const FusedShape &shape) {
    Tensor_attributes tensor;
    return graph.tensor(describe(tensor, operand, shape));
}

void output(const Tensor &tensor, Operand operand, const FusedShape &shape) {
    describe(*tensor, operand, shape).set_output(true);
}

// Sets the graph's types, and returns what the two directions' options have in common.
template <typename Options> Options begin(Graph &graph, const FusedShape &shape) {
    graph.set_io_data_type(shape.type == TYPE_BF16 ? DataType_t::BFLOAT16 : DataType_t::HALF)
        .set_intermediate_data_type(DataType_t::FLOAT)
        .set_compute_data_type(DataType_t::FLOAT);
    Options options;
    options.set_name("attention").set_attn_scale(shape.scale).set_diagonal_band_right_bound(0);
    options.set_diagonal_alignment(frontend::DiagonalAlignment_t::TOP_LEFT);
    if (shape.window) // cuDNN's bound counts the query's own key, as ours does
        options.set_diagonal_band_left_bound(shape.window);
    if (shape.dropout > 0)
        options.set_dropout(shape.dropout, input(graph, SEED, shape), input(graph, OFFSET, shape));
    return options;
}

void define_forward(Graph &graph, const FusedShape &shape) {
    auto options = begin<frontend::graph::SDPA_attributes>(graph, shape);
    auto [y, log_sums] = graph.sdpa(input(graph, QUERIES, shape), input(graph, KEYS, shape),
                                    input(graph, VALUES, shape), options.set_generate_stats(true));
    output(y, Y, shape);
    output(log_sums, LOG_SUMS, shape);
}

void define_backward(Graph &graph, const FusedShape &shape) {
    auto options = begin<frontend::graph::SDPA_backward_attributes>(graph, shape);
    auto [dqueries, dkeys, dvalues] = graph.sdpa_backward(
        input(graph, QUERIES, shape), input(graph, KEYS, shape), input(graph, VALUES, shape),
        input(graph, Y, shape), input(graph, DY, shape), input(graph, LOG_SUMS, shape),
        options.set_deterministic_algorithm(shape.deterministic));
    output(dqueries, DQUERIES, shape);
    output(dkeys, DKEYS, shape);
    output(dvalues, DVALUES, shape);
}

Status prepare(FusedKernel *kernel, const FusedShape *shape, FusedPlan *plan, Error *error) {
    auto *cudnn = static_cast<Cudnn *>(kernel);
    return guarded(error, [&] {
        std::list<Graphs> made(1);
        Graph *graphs = made.front().by_direction;
        define_forward(graphs[FUSED_FORWARD], *shape);
        define_backward(graphs[FUSED_BACKWARD], *shape);
        for (int direction = 0; direction < FUSED_DIRECTION_COUNT; direction++) {
            require(graphs[direction].build(cudnn->handle, {frontend::HeurMode_t::A}));
            require(graphs[direction].get_workspace_size(plan->workspace_bytes[direction]));
        }
        plan->graphs = &made.front();
        cudnn->graphs.splice(cudnn->graphs.end(), made);
    });
}

Status queue(FusedKernel *kernel, const FusedPlan *plan, FusedDirection direction,
             const FusedOperands *operands, void *stream, Error *error) {
    auto *cudnn = static_cast<Cudnn *>(kernel);
    const std::pair<Operand, const void *> addresses[] = {
        {QUERIES, operands->queries},   {KEYS, operands->keys},
        {VALUES, operands->values},     {Y, operands->y},
        {LOG_SUMS, operands->log_sums}, {DY, operands->dy},
        {DQUERIES, operands->dqueries}, {DKEYS, operands->dkeys},
        {DVALUES, operands->dvalues},   {SEED, operands->seed},
        {OFFSET, operands->offset},
    };
    return guarded(error, [&] {
        std::unordered_map<int64_t, void *> present;
        for (auto [operand, address] : addresses) {
            if (address)
                present[operand] = const_cast<void *>(address);
        }
        const Graph &graph = static_cast<Graphs *>(plan->graphs)->by_direction[direction];
        require(cudnnSetStream(cudnn->handle, static_cast<cudaStream_t>(stream)));
        require(graph.execute(cudnn->handle, present, operands->workspace));
    });
}

void destroy(FusedKernel *kernel) {
    auto *cudnn = static_cast<Cudnn *>(kernel);
    cudnn->graphs.clear();
    cudnnDestroy(cudnn->handle);
    delete cudnn;
}

} // namespace

extern "C" __attribute__((visibility("default"))) FusedKernelEntry shardline_fused_kernel_3;

Status shardline_fused_kernel_3(FusedKernel **kernel, Error *error) {
    return guarded(error, [&] {
        auto cudnn = std::make_unique<Cudnn>();
        cudnn->destroy = destroy;
        cudnn->prepare = prepare;
        cudnn->queue = queue;
        require(cudnnCreate(&cudnn->handle));
        *kernel = cudnn.release();
    });
}
