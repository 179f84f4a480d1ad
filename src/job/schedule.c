// Counts the steps in some epochs or tokens, and computes the learning rate's schedules.
#include "job/schedule.h"

#include "base/size.h"

#include <math.h>

enum { EVALUATIONS_TO_CHOOSE_FROM = 10 };

static const double USUAL_DECAY = 0.1; // of the steps

// An epoch's last step may be short, so whole epochs are counted first.
static double steps_for_tokens(const Schedule *schedule, const Options *options,
                               const Mixture *data, int64_t tokens) {
    double row = data->count > 0 ? mixture_row_tokens(data) : (double)options->seq_len;
    double step = row * (double)options->batch_size, epoch_steps = (double)schedule->epoch_steps;
    if (schedule->epoch_steps == 0 || data->weighted)
        return (double)tokens / step;
    int64_t epoch = mixture_facts(data).targets, epochs = tokens / epoch;
    return (double)epochs * epoch_steps + fmin((double)(tokens % epoch) / step, epoch_steps);
}

static Status count_steps(Schedule *schedule, const Options *options, const Mixture *data,
                          Phase phase, Error *error) {
    bool by_tokens = options->tokens != AUTO;
    if (options->steps != AUTO || (schedule->epoch_steps == 0 && !by_tokens))
        return STATUS_OK;
    double epochs = options->epochs == AUTO ? 1 : options->epochs;
    double steps = by_tokens ? steps_for_tokens(schedule, options, data,
                                                size_max(0, options->tokens - phase.tokens))
                             : epochs * (double)schedule->epoch_steps;
    if (steps > (double)(INT32_MAX - phase.step))
        return by_tokens ? FAIL(error, STATUS_BAD_INPUT,
                                "--tokens makes %.0f steps, too many; raise --batch-size", steps)
                         : FAIL(error, STATUS_BAD_INPUT,
                                "%g epochs make %.0f steps, too many; give --steps", epochs, steps);
    // 1.1 epochs of 50 steps are 55, though their product in binary is a little more.
    schedule->steps = phase.step + (int64_t)ceil(steps * (1 - 1e-12));
    return STATUS_OK;
}

// Every epoch alone would leave a run of one epoch with only its last weights to choose from.
static int64_t steps_between_evaluations(const Schedule *schedule, const Options *options) {
    if (options->eval_every != AUTO)
        return options->eval_every == EVERY_EPOCH ? schedule->epoch_steps : options->eval_every;
    if (!options->keep_best && options->patience == 0)
        return 0;
    int64_t every = size_max(1, divide_up(schedule->steps, EVALUATIONS_TO_CHOOSE_FROM));
    return schedule->epoch_steps > 0 ? size_min(every, schedule->epoch_steps) : every;
}

static int64_t count_or_ratio(double value, int64_t steps) {
    return (int64_t)(value < 1 ? ceil(value * (double)steps) : value);
}

static double decay_asked(const Options *options) {
    return options->decay_steps == AUTO ? USUAL_DECAY : options->decay_steps;
}

Status schedule_make(Schedule *schedule, const Options *options, const Mixture *data, Phase phase,
                     Error *error) {
    *schedule = (Schedule){
        .kind = (ScheduleKind)options->schedule,
        .peak = options_learning_rate(options),
        .floor_ratio = options->min_lr_ratio,
        .steps = options->steps,
    };
    if (data->count > 0 && !mixture_facts(data).endless)
        schedule->epoch_steps = divide_up(mixture_facts(data).rows, options->batch_size);
    else if (data->count > 0 &&
             (options->eval_every == EVERY_EPOCH || options->save_every == EVERY_EPOCH))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--data random has no epochs; give --%s a number of steps",
                    options->eval_every == EVERY_EPOCH ? "eval-every" : "save-every");
    TRY(count_steps(schedule, options, data, phase, error));
    schedule->warmup_steps = count_or_ratio(options->warmup_steps, schedule->steps);
    if (options->tokens != AUTO && phase.step > 0) {
        double steps =
            (double)phase.tokens / mixture_row_tokens(data) / (double)options->batch_size;
        schedule->phase_step = phase.step;
        schedule->shift = llround(steps) - phase.step;
    }
    schedule->decay_steps = count_or_ratio(decay_asked(options), schedule->steps + schedule->shift);
    schedule->eval_every = steps_between_evaluations(schedule, options);
    schedule->save_every =
        options->save_every == EVERY_EPOCH ? schedule->epoch_steps : options->save_every;
    return STATUS_OK;
}

// What follows from the run's length is saved as a number, so that more steps do not move it. The
// decay lies at the end, so it moves anyway, and a ratio stays one.
Options schedule_chosen_options(const Schedule *schedule, Options chosen) {
    chosen.lr = schedule->peak; // its default depends on a file, which may since have gone
    chosen.steps = schedule->steps;
    if (schedule->kind == SCHEDULE_WSD)
        chosen.decay_steps = decay_asked(&chosen);
    if (chosen.eval_every == AUTO && (schedule->steps != AUTO || schedule->eval_every == 0))
        chosen.eval_every = schedule->eval_every;
    if (schedule->steps != AUTO) {
        chosen.epochs = AUTO;
        chosen.tokens = AUTO;
        chosen.warmup_steps = (double)schedule->warmup_steps;
    }
    return chosen;
}

static bool comes_between(int64_t every, int64_t step, int64_t last) {
    return every > 0 && (last - 1) / every > step / every;
}

// The time is a rough estimate, so a run of a third of the interval counts.
bool schedule_saves_on_the_way(const Schedule *schedule, const Options *options, int64_t step,
                               double seconds) {
    if (schedule->steps == AUTO)
        return options->save_every > 0 || options->save_every == EVERY_EPOCH || options->keep_best;
    int64_t last =
        size_min(schedule->steps, options->stop_after == AUTO ? INT64_MAX : options->stop_after);
    return comes_between(schedule->save_every, step, last) ||
           (options->keep_best && comes_between(schedule->eval_every, step, last)) ||
           (schedule->save_every == AUTO &&
            3 * seconds * (double)(last - step) >= SECONDS_BETWEEN_SAVES);
}

// Counted as the steps of the latest phase are, so it may be negative.
static int64_t end_of_warmup(const Schedule *schedule) {
    int64_t warmup = schedule->warmup_steps;
    if (warmup >= schedule->phase_step)
        return warmup;
    return warmup + (int64_t)((__int128)warmup * schedule->shift / schedule->phase_step) -
           schedule->shift;
}

double schedule_learning_rate(const Schedule *schedule, int64_t updates) {
    if (updates < schedule->warmup_steps)
        return schedule->peak * ((double)updates / (double)schedule->warmup_steps);
    bool holds = schedule->kind == SCHEDULE_WSD;
    int64_t first = holds ? schedule->steps - schedule->decay_steps : end_of_warmup(schedule);
    if (schedule->kind == SCHEDULE_CONSTANT || (holds && updates <= first))
        return schedule->peak;
    int64_t span = size_max(1, schedule->steps - first);
    int64_t done = size_max(0, size_min(span, updates - first));
    double factor = schedule->kind == SCHEDULE_COSINE
                        ? 0.5 * (1 + cos(M_PI * ((double)done / (double)span)))
                        : (double)(span - done) / (double)span;
    return schedule->peak * (schedule->floor_ratio + (1 - schedule->floor_ratio) * factor);
}
