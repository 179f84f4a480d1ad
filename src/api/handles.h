// What lies behind the public handles, and what their files share.
#pragma once

#include "api/call.h"
#include "api/generate.h"
#include "api/rows.h"

#include <sys/types.h>

struct sl_options {
    Options options;
};

struct sl_plan {
    char *json;
};

struct sl_trainer {
    pid_t process; // that made it
    Options options;
    World world;
    Engine engine;
    char *plan_json;
    Feeder feeder;
    Replier replier;
    double gradient_scale; // the loss scale in the gradients that are held; 0 if there are none
    bool broken;
    Error breakage; // why
};

Status plan_print(const Engine *engine, char **json, Error *error); // the caller frees the text

// Opens and plans an engine on a copy of the caller's options. Call engine_close and options_free
// whatever the status.
Status plan_engine(Engine *engine, Purpose purpose, const sl_options *asked, Options *copy,
                   const World *world, Error *error);

// Refuses a trainer that is NULL, of no more use, or from before a fork. Not collective.
Status trainer_check(const sl_trainer *trainer, Call *call);

typedef enum {
    ACTION_STEP,
    ACTION_STEP_WEIGHTED,
    ACTION_LOGPROBS,
    ACTION_EVALUATE,
    ACTION_GENERATE,
    ACTION_READ_PARAMETER,
    ACTION_READ_GRADIENT,
    ACTION_SAVE,
    ACTION_RESUME,
    ACTION_EXPORT,
    ACTION_DESTROY,
} Action;

// Opens every collective call, given this rank's `verdict` on its arguments. It fails on all ranks
// if they are in different calls, if any refuses its arguments, or if they differ in the `size`
// bytes of the one argument that they must have in `common`.
Status trainer_meet(sl_trainer *trainer, Action action, Status verdict, const void *common,
                    size_t size, Call *call);

// Passes on the status of work that cannot be undone. A failure ends the trainer's use.
Status trainer_settle(sl_trainer *trainer, Status status, const Error *error);

// Passes on the status of the engine's work. A failure ends the trainer's use if it broke the
// engine.
Status trainer_settle_engine(sl_trainer *trainer, Status status, const Error *error);
