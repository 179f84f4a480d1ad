// Sorts a plan's forecast into columns of equal time, and draws those, so that the plot's size
// does not depend on the plan's.
#include "report/plan_plots.h"

#include "plan/explain.h"
#include "plan/forecast.h"
#include "report/chart.h"
#include "report/page.h"

#include <math.h>

// What a stream does in a column.
typedef struct {
    double busy;    // the fraction of the column in which it works
    double longest; // the fraction that its longest instruction takes; `program` and `at` name it
    ProgramKind program;
    int32_t at;
} Cell;

typedef struct {
    const int64_t *memory; // by kind, at the column's peak
    Cell cells[STREAM_COUNT];
} Column;

typedef struct {
    FILE *out;
    const Plan *plan;
    ProgramForecast programs[PROGRAM_KIND_COUNT];
    Axis time;
    Column columns[CHART_WIDTH];
} Plot;

// From the bottom up: what stays comes first, so that only what varies has a ragged edge.
static const MemoryKind layers[] = {
    MEMORY_OVERHEAD,  MEMORY_OFFLOADED, MEMORY_WEIGHTS,     MEMORY_MASTER,   MEMORY_OPTIMIZER,
    MEMORY_GRADIENTS, MEMORY_WORKSPACE, MEMORY_ACTIVATIONS, MEMORY_GATHERED, MEMORY_UNREDUCED};
_Static_assert(COUNT_OF(layers) == MEMORY_KIND_COUNT - 1, "every kind in use is drawn");

typedef enum {
    WORK_FORWARD,
    WORK_BACKWARD,
    WORK_REPLAY,
    WORK_UPDATE,
    WORK_GATHER,
    WORK_REDUCE,
    WORK_LOAD,
    WORK_STORE,
    WORK_COUNT
} Work;

static const struct {
    const char *name;
    int32_t colour;
} works[WORK_COUNT] = {{"forward", 0}, {"backward", 2}, {"recomputed", 6}, {"update", 3},
                       {"gather", 4},  {"reduce", 5},   {"load", 7},       {"store", 9}};

static Work work_of(const Instruction *instruction) {
    if (instruction->stream == STREAM_COPY)
        return instruction->opcode == DO_LOAD ? WORK_LOAD : WORK_STORE;
    if (instruction->stream == STREAM_COMMUNICATE)
        return instruction_reduces(instruction) ? WORK_REDUCE : WORK_GATHER;
    if (instruction->opcode != DO_OP)
        return WORK_UPDATE;
    return instruction->replay ? WORK_REPLAY : instruction->phase ? WORK_BACKWARD : WORK_FORWARD;
}

static int32_t column_at(double x) {
    return (int32_t)fmax(0, fmin(x, CHART_WIDTH - 1));
}

static void hold_memory(Plot *plot, const int64_t *memory, double left, double right) {
    for (int32_t x = column_at(left); x <= column_at(right); x++) {
        Column *column = &plot->columns[x];
        if (!column->memory || memory[MEMORY_UNUSED] < column->memory[MEMORY_UNUSED])
            column->memory = memory;
    }
}

static void occupy(Plot *plot, ProgramKind kind, int32_t at, double left, double right) {
    Stream stream = plot->plan->programs[kind].items[at].stream;
    for (int32_t x = column_at(left); x <= column_at(right); x++) {
        Cell *cell = &plot->columns[x].cells[stream];
        double fraction = fmax(0, fmin(right, x + 1) - fmax(left, x));
        cell->busy += fraction;
        if (fraction > cell->longest)
            *cell = (Cell){cell->busy, fraction, kind, at};
    }
}

// Buffers come and go in the program's order, which only the compute stream's times follow.
static void place_program(Plot *plot, ProgramKind kind, double start) {
    const Program *program = &plot->plan->programs[kind];
    const ProgramForecast *forecast = &plot->programs[kind];
    double reached = chart_x(plot->time, start);
    for (int32_t at = 0; at < program->count; at++) {
        const InstructionForecast *instruction = &forecast->instructions[at];
        double right = chart_x(plot->time, start + instruction->end);
        occupy(plot, kind, at, chart_x(plot->time, start + instruction->start), right);
        if (at == program->count - 1)
            right = chart_x(plot->time, start + forecast->seconds);
        else if (program->items[at].stream != STREAM_COMPUTE)
            right = reached;
        hold_memory(plot, instruction->memory, reached, right);
        reached = right;
    }
}

static void fill_columns(Plot *plot) {
    plot->time = (Axis){AXIS_SECONDS, 0, 0};
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++)
        plot->time.high += plot->programs[kind].seconds;
    double start = 0;
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++) {
        if (plot->programs[kind].runs > 0)
            place_program(plot, kind, start);
        start += plot->programs[kind].seconds;
    }
}

static void describe_programs(const Plot *plot) {
    const char *separator = "<p>From left to right: ";
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++) {
        const ProgramForecast *program = &plot->programs[kind];
        if (program->runs == 0)
            continue;
        fprintf(plot->out, "%sthe %s (%s", separator, program_name(kind),
                axis_text(AXIS_SECONDS, program->seconds).text);
        if (program->runs > 1)
            fprintf(plot->out, "; drawn once, run %d times", program->runs);
        fputc(')', plot->out);
        separator = ", ";
    }
    fputs(". Times are the planner's estimates, not measurements.</p>\n", plot->out);
}

static int64_t stacked_bytes(const Column *column, int32_t top_layer) {
    int64_t bytes = 0;
    for (int32_t layer = 0; column->memory && layer <= top_layer; layer++)
        bytes += column->memory[layers[layer]];
    return bytes;
}

static int64_t most_bytes(const Plot *plot, MemoryKind kind) {
    int64_t most = 0;
    for (int32_t x = 0; x < CHART_WIDTH; x++)
        if (plot->columns[x].memory)
            most = size_max(most, plot->columns[x].memory[kind]);
    return most;
}

// Each layer is filled down to zero, and the lower ones then cover it.
static void draw_layer(const Plot *plot, Axis bytes, int32_t layer) {
    FILE *out = plot->out;
    MemoryKind kind = layers[layer];
    fprintf(out, "<path class=\"c%d\" d=\"M0 %d", (int)kind, CHART_HEIGHT);
    long level = CHART_HEIGHT;
    for (int32_t x = 0; x < CHART_WIDTH; x++) {
        long y = lround(chart_y(bytes, (double)stacked_bytes(&plot->columns[x], layer)));
        if (y != level)
            fprintf(out, "H%dV%ld", x, y);
        level = y;
    }
    fprintf(out, "H%dV%dZ\"><title>%s: %s at the peak</title></path>\n", CHART_WIDTH, CHART_HEIGHT,
            memory_kind_name(kind), text_bytes(plot->plan->totals.memory[kind]).text);
}

static void draw_memory(const Plot *plot) {
    FILE *out = plot->out;
    const PlanTotals *totals = &plot->plan->totals;
    fprintf(out,
            "<section id=\"memory\">\n<h2>Memory of a rank over a step</h2>\n"
            "<p>The dashed line is what a rank reserves, %s. The legend gives each kind at the "
            "peak, when %s is in use.</p>\n",
            text_bytes(totals->memory_bytes).text,
            text_bytes(totals->memory_bytes - totals->memory[MEMORY_UNUSED]).text);
    Axis bytes = axis_around(AXIS_BYTES, 0, (double)totals->memory_bytes);
    chart_begin(out, "Memory by kind over a step", 260, plot->time);
    chart_add_scale(out, bytes);
    chart_begin_drawing(out);
    for (int32_t layer = COUNT_OF(layers) - 1; layer >= 0; layer--)
        if (most_bytes(plot, layers[layer]) > 0)
            draw_layer(plot, bytes, layer);
    double reserved = chart_y(bytes, (double)totals->memory_bytes);
    fprintf(out, "<line class=\"mark\" x2=\"%d\" y1=\"%.0f\" y2=\"%.0f\"/>\n", CHART_WIDTH,
            reserved, reserved);
    chart_end_drawing(out);
    chart_begin_legend(out);
    for (int32_t layer = COUNT_OF(layers) - 1; layer >= 0; layer--) {
        MemoryKind kind = layers[layer];
        if (most_bytes(plot, kind) > 0)
            chart_add_key(out, (int32_t)kind, memory_kind_name(kind),
                          text_bytes(totals->memory[kind]).text);
    }
    fputs("</ul>\n</section>\n", out);
}

// A bar is as wide as its columns are busy, so that many brief instructions do not fill a lane.
static void draw_bar(const Plot *plot, const Cell *cell, int32_t x, double width) {
    const Instruction *instruction = &plot->plan->programs[cell->program].items[cell->at];
    const InstructionForecast *forecast = &plot->programs[cell->program].instructions[cell->at];
    int32_t lane = CHART_HEIGHT / STREAM_COUNT;
    fprintf(plot->out, "<rect class=\"c%d\" x=\"%d\" y=\"%d\" width=\"%.2f\" height=\"%d\"><title>",
            works[work_of(instruction)].colour, x, (int32_t)instruction->stream * lane + lane / 8,
            fmax(width, 0.35), lane * 3 / 4);
    char label[256];
    instruction_label(plot->plan, cell->program, instruction, label, sizeof label);
    page_text(plot->out, label);
    fprintf(plot->out, ": %s</title></rect>\n",
            axis_text(AXIS_SECONDS, forecast->end - forecast->start).text);
}

static void draw_lane(const Plot *plot, Stream stream) {
    for (int32_t x = 0, end = 0; x < CHART_WIDTH; x = end) {
        const Cell *first = &plot->columns[x].cells[stream];
        double width = first->busy;
        for (end = x + 1; width > 0 && end < CHART_WIDTH; end++) {
            const Cell *next = &plot->columns[end].cells[stream];
            if (next->busy == 0 || next->program != first->program || next->at != first->at)
                break;
            width += next->busy;
        }
        if (width > 0)
            draw_bar(plot, first, x, width);
    }
}

static void list_work(const Plot *plot) {
    double seconds[WORK_COUNT] = {0};
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++) {
        const Program *program = &plot->plan->programs[kind];
        const ProgramForecast *forecast = &plot->programs[kind];
        for (int32_t at = 0; forecast->runs > 0 && at < program->count; at++)
            seconds[work_of(&program->items[at])] +=
                forecast->runs *
                (forecast->instructions[at].end - forecast->instructions[at].start);
    }
    for (Work work = 0; work < WORK_COUNT; work++)
        if (seconds[work] > 0)
            chart_add_key(plot->out, works[work].colour, works[work].name,
                          axis_text(AXIS_SECONDS, seconds[work]).text);
}

static void draw_streams(const Plot *plot) {
    FILE *out = plot->out;
    fputs("<section id=\"streams\">\n<h2>Streams over a step</h2>\n", out);
    describe_programs(plot);
    chart_begin(out, "What each stream does over a step", 130, plot->time);
    for (Stream stream = 0; stream < STREAM_COUNT; stream++)
        fprintf(out, "<text x=\"-6\" y=\"%.1f%%\" dy=\"4\" text-anchor=\"end\">%s</text>\n",
                100 * ((double)stream + 0.5) / STREAM_COUNT, stream_name(stream));
    chart_begin_drawing(out);
    // Crisp edges hide the seams between bars that touch, but would lose the thin ones that do not.
    fputs("<g shape-rendering=\"crispEdges\">\n", out);
    draw_lane(plot, STREAM_COMPUTE);
    fputs("</g>\n", out);
    draw_lane(plot, STREAM_COMMUNICATE);
    draw_lane(plot, STREAM_COPY);
    chart_end_drawing(out);
    chart_begin_legend(out);
    list_work(plot);
    fputs("</ul>\n</section>\n", out);
}

Status plan_plots_draw(FILE *out, const Plan *plan, Error *error) {
    Pool pool = {0};
    Plot *plot = POOL_NEW(&pool, Plot, 1);
    Status status =
        plot ? plan_forecast(plan, &pool, plot->programs, error) : FAIL_NO_MEMORY(error);
    if (status == STATUS_OK) {
        plot->out = out;
        plot->plan = plan;
        fill_columns(plot);
        draw_memory(plot);
        draw_streams(plot);
    }
    pool_free(&pool);
    return status;
}
