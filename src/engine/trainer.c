// Sets up a rank's device, communicator and runtime, and takes optimizer steps on them.
#include "engine/trainer.h"

#include "base/file.h"
#include "base/random.h"

#include <math.h>
#include <unistd.h>

// Offload files have no names once they are open, so a folder made for them can go at once, and
// even a killed job leaves nothing behind.
static Status start_runtime(Trainer *trainer, const char *offload_folder, Error *error) {
    const World *world = trainer->world;
    bool makes_folder = trainer->plan->space_bytes[SPACE_OFFLOAD] > 0 && *offload_folder &&
                        world->local_rank == 0 && !path_is_folder(offload_folder);
    Status status = makes_folder ? folder_create(offload_folder, error) : STATUS_OK;
    status = world_agree(world, status, error);
    RuntimeSetup setup = {
        .plan = trainer->plan,
        .device = trainer->device,
        .communicator = trainer->communicator,
        .rank = world->rank,
        .activity = world->activity,
        .offload_folder = *offload_folder ? offload_folder : NULL,
        .paranoid = trainer->options->paranoid,
        .traced = trainer->options->trace != NULL,
    };
    if (status == STATUS_OK)
        status = world_agree(world, runtime_create(&setup, &trainer->runtime, error), error);
    if (makes_folder)
        rmdir(offload_folder);
    return status;
}

Status trainer_open(Trainer *trainer, const World *world, const Options *options, const Plan *plan,
                    const Hardware *hardware, const char *offload_folder, Error *error) {
    *trainer = (Trainer){.world = world, .options = options, .plan = plan};
    trainer->state.scaler = loss_scaler_start(options->loss_scale);
    int64_t slots = (int64_t)plan->options.micro_batch * plan->options.length;
    TRY(world_agree(world, health_open(&trainer->health, &plan->model, slots, error), error));
    TRY(hardware_open(hardware, world, plan->target.threads, plan->shards, &trainer->device,
                      &trainer->communicator, error));
    return start_runtime(trainer, offload_folder, error);
}

void trainer_close(Trainer *trainer) {
    runtime_destroy(trainer->runtime);
    if (trainer->communicator)
        trainer->communicator->destroy(trainer->communicator);
    if (trainer->device)
        trainer->device->destroy(trainer->device);
    health_close(&trainer->health);
    *trainer = (Trainer){0};
}

StepSettings trainer_settings(const Options *options, const TrainerState *state, int64_t targets,
                              double learning_rate) {
    double t = (double)(state->updates + 1);
    return (StepSettings){
        .dropout_key =
            random_key((uint64_t)options->seed, RANDOM_DROPOUT, (uint64_t)state->steps + 1),
        .gradient_scale = (float)(state->scaler.scale / (double)targets),
        .inverse_loss_scale = (float)(1 / state->scaler.scale),
        .clip = (float)options->clip,
        .learning_rate = (float)learning_rate,
        .decay_factor = (float)(1 - learning_rate * options->weight_decay),
        .beta1 = (float)options->beta1,
        .beta2 = (float)options->beta2,
        .one_minus_beta1 = (float)(1 - options->beta1),
        .one_minus_beta2 = (float)(1 - options->beta2),
        .epsilon = (float)options->adam_eps,
        .step_size = (float)(learning_rate / (1 - pow(options->beta1, t))),
        .correction2_root = (float)sqrt(1 - pow(options->beta2, t)),
    };
}

static Status run_micro_batches(Trainer *trainer, const StepSettings *settings,
                                const MicroBatches *micro_batches, StepResult *result,
                                Error *error) {
    Runtime *runtime = trainer->runtime;
    runtime_begin_step(runtime, settings);
    for (int32_t micro_batch = 0; micro_batch < micro_batches->micro_batches; micro_batch++) {
        Batch batch;
        TRY(micro_batches->fill(micro_batches->context, micro_batch, &batch, error));
        TRY(runtime_micro_batch(runtime, micro_batch, micro_batches->micro_batches, &batch, error));
        if (micro_batch == 0)
            health_keep_batch(&trainer->health, &batch);
    }
    if (micro_batches->approve) {
        TRY(trainer->device->finish(trainer->device, error));
        TRY(micro_batches->approve(micro_batches->context, error));
    }
    return runtime_end_step(runtime, result, error);
}

Status trainer_step(Trainer *trainer, const MicroBatches *micro_batches, double learning_rate,
                    StepOutcome *outcome, Error *error) {
    TrainerState *state = &trainer->state;
    *outcome = (StepOutcome){
        .loss = NAN, .gradient_norm = NAN, .loss_scale = state->scaler.scale, .skipped = true};
    if (micro_batches->targets > 0) {
        StepSettings settings =
            trainer_settings(trainer->options, state, micro_batches->targets, learning_rate);
        StepResult result;
        TRY(run_micro_batches(trainer, &settings, micro_batches, &result, error));
        outcome->loss = result.loss_sum / (double)micro_batches->targets;
        outcome->gradient_norm = result.gradient_norm;
        outcome->skipped = result.skipped;
        loss_scaler_record(&state->scaler, result.skipped, isfinite(outcome->loss));
        health_record_step(trainer, outcome->loss);
    }
    state->steps++;
    state->updates += !outcome->skipped;
    return STATUS_OK;
}

Status trainer_read_state(const Trainer *trainer, StateKind kind, int32_t parameter, Range elements,
                          float *out, Error *error) {
    const Graph *graph = &trainer->plan->model;
    if (trainer->originals.read && parameter_is_frozen(graph, parameter))
        return trainer->originals.read(trainer->originals.context, parameter, elements, out, error);
    const Parameter *place = &graph->parameters.items[parameter];
    return runtime_read_state(trainer->runtime, kind, place->parameter_group,
                              range_shift(elements, place->offset), out, error);
}
