// Writes the trace as a bare JSON array, which viewers read even if a killed job never ends it.
#include "engine/trace.h"

#include "base/file.h"
#include "engine/engine.h"
#include "engine/ranks.h"
#include "plan/explain.h"
#include "plan/forecast.h"

#include <sys/stat.h>

enum { SPANS_AT_ONCE = 512 };

static const char opening[] = "[{\"name\":\"process_name\",";

Status trace_check(const char *path, Error *error) {
    struct stat facts;
    if (stat(path, &facts) != 0 || facts.st_size == 0)
        return STATUS_OK;
    char head[sizeof opening] = "";
    if (file_read_start(path, head, sizeof head - 1, error) != STATUS_OK ||
        strcmp(head, opening) != 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--trace %s exists and is not a trace; choose another name", path);
    return STATUS_OK;
}

static Status flush(const Trace *trace, Error *error) {
    if (fflush(trace->file) != 0 || ferror(trace->file))
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write the trace %s", trace->path);
    return STATUS_OK;
}

static Status start_file(Trace *trace, int32_t ranks, Error *error) {
    trace->file = fopen(trace->path, "we");
    if (!trace->file)
        return FAIL_ERRNO(error, STATUS_BAD_INPUT, "cannot create --trace %s", trace->path);
    for (int32_t rank = 0; rank < ranks; rank++) {
        fprintf(trace->file,
                "%s%s\"ph\":\"M\",\"pid\":%d,\"tid\":0,\"args\":{\"name\":\"rank %d\"}}",
                rank ? ",\n" : "", opening + (rank > 0), rank, rank);
        for (int stream = 0; stream < STREAM_COUNT; stream++)
            fprintf(trace->file,
                    ",\n{\"name\":\"thread_name\",\"ph\":\"M\",\"pid\":%d,\"tid\":%d,"
                    "\"args\":{\"name\":\"%s\"}}",
                    rank, stream, stream_name((Stream)stream));
    }
    return flush(trace, error);
}

Status trace_open(Engine *engine, Error *error) {
    const World *world = engine->world;
    Trace *trace = &engine->trace;
    trace->path = engine->options->trace;
    if (!trace->path)
        return STATUS_OK;
    TRY(ON_RANK_0(world, start_file(trace, world->size, error), error));
    trace->origin = clock_seconds();
    return STATUS_OK;
}

// Labels are made of the models' own module names, so none needs escaping.
static void write_spans(FILE *file, const Plan *plan, int32_t rank, double origin,
                        const TraceSpan *spans, int64_t count) {
    for (const TraceSpan *span = spans; span < spans + count; span++) {
        const Instruction *instruction = &plan->programs[span->program].items[span->instruction];
        char label[256];
        instruction_label(plan, span->program, instruction, label, sizeof label);
        InstructionWork work = instruction_work(plan, span->program, instruction);
        fprintf(file,
                ",\n{\"name\":\"%s\",\"cat\":\"%s\",\"ph\":\"X\",\"ts\":%.3f,\"dur\":%.3f,"
                "\"pid\":%d,\"tid\":%d,\"args\":{\"op\":\"%s\",\"flops\":%.0f,\"bytes\":%.0f}}",
                label, program_name(span->program), (span->begin - origin) * 1e6,
                (span->end - span->begin) * 1e6, rank, (int)instruction->stream,
                instruction_verb(plan, span->program, instruction), work.flops, work.bytes);
    }
}

// Followed by the spans, SPANS_AT_ONCE to a message.
typedef struct {
    int64_t count;
    double origin;
} Header;

static int64_t message_bytes(int64_t spans_left) {
    return size_min(spans_left, SPANS_AT_ONCE) * (int64_t)sizeof(TraceSpan);
}

static Status send_spans(const Engine *engine, const Runtime *runtime, Error *error) {
    Header header = {.origin = engine->trace.origin};
    const TraceSpan *spans = runtime_trace(runtime, &header.count);
    TRY(world_send(engine->world, 0, &header, sizeof header, error));
    for (int64_t done = 0; done < header.count; done += SPANS_AT_ONCE)
        TRY(world_send(engine->world, 0, spans + done, message_bytes(header.count - done), error));
    return STATUS_OK;
}

static Status write_all_spans(const Engine *engine, const Runtime *runtime, Error *error) {
    const World *world = engine->world;
    const Trace *trace = &engine->trace;
    int64_t count = 0;
    const TraceSpan *own = runtime_trace(runtime, &count);
    write_spans(trace->file, runtime_plan(runtime), 0, trace->origin, own, count);
    for (int32_t rank = 1; rank < world->size; rank++) {
        Header header;
        TRY(world_receive(world, rank, &header, sizeof header, error));
        for (int64_t left = header.count; left > 0; left -= SPANS_AT_ONCE) {
            TraceSpan spans[SPANS_AT_ONCE];
            TRY(world_receive(world, rank, spans, message_bytes(left), error));
            write_spans(trace->file, runtime_plan(runtime), rank, header.origin, spans,
                        size_min(left, SPANS_AT_ONCE));
        }
    }
    return flush(trace, error);
}

Status trace_append(Engine *engine, Error *error) {
    return trace_append_from(engine, engine->runtime, error);
}

Status trace_append_from(Engine *engine, const Runtime *runtime, Error *error) {
    const Trace *trace = &engine->trace;
    if (!trace->path)
        return STATUS_OK;
    Status status =
        trace->file ? write_all_spans(engine, runtime, error) : send_spans(engine, runtime, error);
    return world_agree(engine->world, status, error);
}

void trace_close(Trace *trace) {
    if (trace->file) {
        fputs("]\n", trace->file);
        fclose(trace->file);
    }
    *trace = (Trace){0};
}
