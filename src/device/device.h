// A device: memory, streams, events and kernels behind one table of functions.
//
// Functions that take no Error queue work on a stream, and may return before it has run. After a
// failure a device drops all later work, and `finish` reports the first one.
#pragma once

#include "base/error.h"
#include "base/exact_sum.h"
#include "device/rounding.h"
#include "graph/step.h"
#include "graph/target.h"

#include <stddef.h>

// One run of an op of graph/op.h on a micro-batch. Absent operands are NULL.
typedef struct {
    OpKind kind;
    OpAttributes attributes;
    DataType type;
    int32_t rows, length;
    const Slot *slots;
    const Slot *host_slots; // the same in host memory, valid only until Device.launch returns
    const StepSettings *settings;
    const void *inputs[OP_MAX_INPUTS];
    void *outputs[OP_MAX_OUTPUTS];
    bool accumulate[OP_MAX_OUTPUTS]; // add to this parameter's gradient, or overwrite it
    void *workspace;                 // has Target.workspace_bytes, and may hold anything
} OpLaunch;

HOST_DEVICE static inline int64_t token_count(const OpLaunch *launch) {
    return (int64_t)launch->rows * launch->length;
}

// Says whether a slot is an example by itself, as each slot of padding is.
HOST_DEVICE static inline bool is_alone(const OpLaunch *launch, int64_t token) {
    return launch->slots[token].position == 0 &&
           (token + 1 == token_count(launch) || launch->slots[token + 1].position == 0);
}

// The rows of a linear or a light op. An expert's ops have one for each of a token's choices.
HOST_DEVICE static inline int64_t row_count(const OpLaunch *launch) {
    return token_count(launch) * op_copies(&launch->attributes);
}

// The type of a light op's operands, and of a linear op's output.
static inline DataType result_type(const OpLaunch *launch) {
    return launch->attributes.fp32 ? TYPE_FP32 : launch->type;
}

// AdamW as in PyTorch, or plain SGD where there are no moments, on gradient · Clipping.factor.
// State in bf16 is rounded stochastically. An element's result depends only on its values and its
// noise, not on its place in the launch.
//
// Muon takes two launches, which both have `direction`. The first has no `master`: it adds the
// gradient to the momentum in `first_moment`, and writes Nesterov's direction. The second has no
// `gradient`: it steps along the direction, which has been orthogonalised in between.
typedef struct {
    int64_t count;
    const StepSettings *settings;
    const Clipping *clipping;
    const void *gradient;
    void *master; // fp32 if `type` is, and otherwise of `state_type`
    void *first_moment, *second_moment;
    bool decays;
    DataType type;
    DataType state_type; // of the gradient and the moments: fp32 or bf16
    Noise noise[ROUNDED_GRADIENT];
    void *weights;   // a 16-bit copy of `master`, written on a skipped step too; or NULL
    void *direction; // of the type muon_type(type); or NULL
} UpdateLaunch;

// Rounds fp32 to bf16 stochastically, or widens bf16 to fp32.
typedef struct {
    int64_t count;
    void *to;
    const void *from;
    bool rounds;
    Noise noise;
} ConvertLaunch;

// Replaces a matrix by the result of Muon's iteration, times 0.2 · the root of its longer side. No
// bit of the result depends on where the matrix lies.
typedef struct {
    int64_t rows, columns;
    DataType type; // fp32 or bf16; sums are fp32
    const StepSettings *settings;
    void *direction;
    void *workspace; // has Target.iteration_bytes, and may hold anything
} OrthogonaliseLaunch;

typedef Status (*HostFunction)(void *argument, Error *error);

enum { HOST_ARGUMENT_BYTES = 128 };

typedef struct Device Device;
struct Device {
    void (*destroy)(Device *device); // waits for running work; frees memory and events

    // The memory is zeroed and aligned, and the device owns it.
    Status (*allocate)(Device *device, int64_t bytes, void **memory, Error *error);
    void (*release)(Device *device, void *memory); // of `allocate`, early; no work may be queued
    // Says that most of these bytes may never be touched. It is NULL where that saves nothing.
    void (*expect_sparse)(void *memory, int64_t bytes);

    // Makes events 0 to count - 1. An event may be recorded again and again; a wait is for the
    // latest record queued before it.
    Status (*create_events)(Device *device, int32_t count, Error *error);
    void (*record)(Device *device, Stream stream, int32_t event);
    void (*wait)(Device *device, Stream stream, int32_t event);
    Status (*finish)(Device *device, Error *error); // waits for all streams

    // Runs a function on the host in stream order, on its own copy of the argument.
    void (*call)(Device *device, Stream stream, HostFunction function, const void *argument,
                 size_t size);

    // These three are NULL if the host can touch the device's memory. Pinned memory lies on the
    // host and is zeroed, and the device owns it.
    Status (*allocate_pinned)(Device *device, int64_t bytes, void **pinned, Error *error);
    void (*copy_in)(Device *device, Stream stream, void *memory, const void *pinned, int64_t bytes);
    void (*copy_out)(Device *device, Stream stream, void *pinned, const void *memory,
                     int64_t bytes);

    // The rest run on the compute stream. `host` may be reused once upload returns, and is filled
    // once download returns.
    void (*upload)(Device *device, void *memory, const void *host, int64_t bytes);
    void (*download)(Device *device, void *host, const void *memory, int64_t bytes);
    void (*fill)(Device *device, void *memory, uint8_t byte, int64_t bytes);

    void (*launch)(Device *device, const OpLaunch *launch);

    // Adds the squares of gradient · inverse_loss_scale to `sum`. Each block of 128 elements (the
    // last may be short) is summed in one fixed order and then added exactly.
    void (*add_squares)(Device *device, const void *gradient, DataType type, int64_t count,
                        const StepSettings *settings, ExactSum *sum);
    void (*decide_clipping)(Device *device, const ExactSum *squares, const ExactSum *loss,
                            const StepSettings *settings, Clipping *clipping);
    void (*update)(Device *device, const UpdateLaunch *launch);
    void (*convert)(Device *device, const ConvertLaunch *launch);
    void (*orthogonalise)(Device *device, const OrthogonaliseLaunch *launch);
};
