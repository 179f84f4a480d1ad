// Times each op at the sizes of GPT-2 124M on one CPU thread, in that thread's own CPU time.
//
//     cmake --build build --target bench_kernels
//     build/bench_kernels [tokens [fp32|bf16|fp16 [part of an op's name]]]
#include "base/random.h"
#include "base/size.h"
#include "device/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WIDTH = 768, VOCABULARY = 50257, MOST_TOKENS = 8192, REPEATS = 9 };

#define BUFFER_FLOATS ((int64_t)VOCABULARY * WIDTH)

typedef struct {
    Device *device;
    const char *filter;
    OpLaunch launch; // with buffers large enough for any op
} Bench;

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void *allocate(Device *device, int64_t bytes) {
    Error error;
    void *memory;
    if (device->allocate(device, bytes, &memory, &error) != STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
    return memory;
}

static void *random_buffer(Device *device, DataType type) {
    enum { PERIOD = 100003 };
    int64_t size = type_size(type);
    char *buffer = allocate(device, 4 * BUFFER_FLOATS);
    for (uint32_t i = 0; i < PERIOD; i++) {
        float value = (float)random_block(0, i, 0, 0, 0).words[0] * 0x1p-33F - 0.25F;
        floats_to_stored(buffer + i * size, &value, type, 1);
    }
    for (int64_t i = PERIOD; i + PERIOD <= BUFFER_FLOATS; i += PERIOD)
        memcpy(buffer + i * size, buffer, (size_t)(PERIOD * size));
    return buffer;
}

static void time_op(const Bench *bench, OpKind kind, OpAttributes attributes, const char *note) {
    const OpDescription *description = op_describe(kind);
    if (!strstr(description->name, bench->filter))
        return;
    OpLaunch launch = bench->launch;
    launch.kind = kind;
    launch.attributes = attributes;
    double best = INFINITY;
    for (int i = 0; i < REPEATS; i++) {
        memset(launch.outputs[0], 0, sizeof(ExactSum));
        double start = thread_seconds();
        bench->device->launch(bench->device, &launch);
        best = fmin(best, thread_seconds() - start);
    }
    printf("%-24s %-22s %9.3f ms", description->name, note, best * 1e3);
    if (description->flops) {
        int matmuls = description->makes_gradients ? 3 : 1; // the loss, and two gradients
        double flops = matmuls * description->flops(&attributes, launch.length) * launch.length;
        printf(" %7.1f GFLOP/s", flops / best * 1e-9);
    }
    printf("\n");
}

static void time_update(const Bench *bench) {
    if (!strstr("update", bench->filter))
        return;
    void *const *buffers = bench->launch.outputs;
    UpdateLaunch launch = {BUFFER_FLOATS,
                           bench->launch.settings,
                           &(Clipping){.factor = 1},
                           bench->launch.inputs[0],
                           buffers[0],
                           buffers[1],
                           buffers[2],
                           .decays = true};
    double squares = INFINITY, update = INFINITY;
    for (int i = 0; i < REPEATS; i++) {
        double start = thread_seconds();
        bench->device->add_squares(bench->device, launch.gradient, TYPE_FP32, launch.count,
                                   launch.settings, &(ExactSum){{0}});
        double middle = thread_seconds();
        bench->device->update(bench->device, &launch);
        squares = fmin(squares, middle - start);
        update = fmin(update, thread_seconds() - middle);
    }
    printf("%-24s %-22s %9.3f ms\n", "add_squares", "the embedding", squares * 1e3);
    printf("%-24s %-22s %9.3f ms\n", "update", "the embedding", update * 1e3);
}

static void time_ops(const Bench *bench) {
    const int64_t shapes[][2] = {{1, 3}, {1, 1}, {1, 4}, {4, 1}};
    for (int32_t i = 0; i < 2 * COUNT_OF(shapes); i++) {
        OpAttributes linear = {shapes[i / 2][0] * WIDTH, shapes[i / 2][1] * WIDTH,
                               .inputs_first = i % 2};
        char note[64];
        snprintf(note, sizeof note, "%d to %d, %s first", (int)linear.width, (int)linear.out_width,
                 linear.inputs_first ? "in" : "out");
        for (OpKind kind = OP_LINEAR; kind <= OP_LINEAR_WEIGHT_BACKWARD; kind++)
            time_op(bench, kind, linear, note);
    }
    OpAttributes model = {.width = WIDTH,
                          .out_width = WIDTH,
                          .vocabulary = VOCABULARY,
                          .positions = MOST_TOKENS,
                          .epsilon = 1e-5F,
                          .heads = 12,
                          .kv_heads = 12,
                          .head_size = 64,
                          .rope = {.theta = 10000},
                          .scale = 0.125F};
    const OpKind dropping[] = {OP_NORM, OP_NORM_BACKWARD, OP_ATTENTION, OP_ATTENTION_BACKWARD};
    for (int32_t i = 0; i < 2 * COUNT_OF(dropping); i++) {
        model.dropout = i % 2 ? 0.1F : 0;
        time_op(bench, dropping[i / 2], model, i % 2 ? "dropout 0.1" : "");
    }
    const OpKind others[] = {OP_EMBED,  OP_EMBED_BACKWARD, OP_QK_NORM, OP_QK_NORM_BACKWARD,
                             OP_ROPE,   OP_HEAD_LOSS,      OP_ADD,     OP_SCALE,
                             OP_DROPOUT};
    for (int32_t i = 0; i < COUNT_OF(others); i++)
        time_op(bench, others[i], model, "");
    model.width *= 4;
    for (OpKind kind = OP_ACTIVATION; kind <= OP_GLU_BACKWARD; kind++) {
        model.activation = kind < OP_GLU ? ACTIVATION_GELU_TANH : ACTIVATION_SILU;
        time_op(bench, kind, model, "");
    }
    time_update(bench);
}

int main(int count, char **arguments) {
    long tokens = count > 1 ? strtol(arguments[1], NULL, 10) : 1024;
    DataType type = TYPE_FP32;
    while (count > 2 && type <= TYPE_FP16 && strcmp(arguments[2], type_name(type)) != 0)
        type++;
    if (tokens < 1 || tokens > MOST_TOKENS || type > TYPE_FP16) {
        fprintf(stderr, "usage: bench_kernels [tokens, up to %d [fp32|bf16|fp16 [op]]]\n",
                MOST_TOKENS);
        return 2;
    }
    Error error;
    Device *device;
    if (cpu_device_create(1, &device, &error) != STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    Slot *slots = allocate(device, tokens * (int64_t)sizeof(Slot));
    for (int32_t t = 0; t < tokens; t++)
        slots[t] = (Slot){t * 7919 % VOCABULARY, t * 104729 % VOCABULARY, t, 0, 1, 0};
    StepSettings settings = {.gradient_scale = 1,
                             .inverse_loss_scale = 1,
                             .epsilon = 1e-8F,
                             .one_minus_beta2 = 0.001F,
                             .correction2_root = 1};
    Bench bench = {device,
                   count > 3 ? arguments[3] : "",
                   {.type = type,
                    .rows = 1,
                    .length = (int32_t)tokens,
                    .slots = slots,
                    .settings = &settings,
                    .workspace = allocate(device, GIB)}};
    const void *inputs[] = {random_buffer(device, type), random_buffer(device, type)};
    for (int i = 0; i < OP_MAX_INPUTS; i++)
        bench.launch.inputs[i] = inputs[i % 2];
    for (int i = 0; i < OP_MAX_OUTPUTS; i++)
        bench.launch.outputs[i] = allocate(device, 4 * BUFFER_FLOATS);
    time_ops(&bench);
    Status status = device->finish(device, &error);
    if (status != STATUS_OK)
        fprintf(stderr, "%s\n", error.message);
    device->destroy(device);
    return status != STATUS_OK;
}
