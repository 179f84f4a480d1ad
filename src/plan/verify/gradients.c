// What a gradient must hold on its way: its terms, its reductions, and its rounding to bf16.
#include "plan/verify/walk.h"

enum { FLOAT_SIZE = sizeof(float) };

// Terms are added in the graph's order, so that every plan rounds alike.
Status add_term(Walk *walk, int32_t parameter_group, int32_t number, Place place, bool accumulate) {
    int64_t term = (int64_t)walk->micro_batch * walk->term_counts[parameter_group] + number;
    Value value = {
        .kind = VALUE_TERMS, .id = parameter_group, .version = walk->step, .terms = {term, term}};
    value = value_at(value, place, walk->plan->places[parameter_group].offset * FLOAT_SIZE);
    if (accumulate) {
        Value found = walk_peek(walk, place);
        value.terms.begin = found.kind == VALUE_TERMS ? found.terms.begin : 0;
        TRY(walk_read(walk, place, value));
    }
    value.terms.end++;
    return walk_write(walk, place, value);
}

static int64_t size_of(bool rounded) {
    return type_size(rounded ? TYPE_BF16 : TYPE_FP32);
}

// Reads or writes this rank's own gradient of some elements of a unit: every term of the given
// micro-batches.
static Status visit_terms(Walk *walk, Access *access, const Unit *unit, Range elements, Place place,
                          Range micro_batches, bool rounded) {
    int64_t size = size_of(rounded), origin = place.bytes.begin - elements.begin * size;
    for (int32_t i = 0; i < unit->parameter_groups.count; i++) {
        int32_t parameter_group = unit->parameter_groups.items[i];
        int64_t count = walk->term_counts[parameter_group];
        Range part =
            range_intersect(elements, plan_parameter_group_range(walk->plan, parameter_group));
        Value terms = {.kind = VALUE_TERMS,
                       .id = parameter_group,
                       .version = walk->step,
                       .rounded = rounded,
                       .terms = {micro_batches.begin * count, micro_batches.end * count},
                       .origin = origin};
        Range bytes = {origin + part.begin * size, origin + part.end * size};
        TRY(access(walk, (Place){place.space, bytes}, terms));
    }
    return STATUS_OK;
}

static Value reduced(const Walk *walk, int32_t unit, Range micro_batches, bool joined,
                     bool rounded) {
    return (Value){.kind = VALUE_REDUCED,
                   .id = unit,
                   .version = walk->step,
                   .terms = micro_batches,
                   .joined = joined,
                   .rounded = rounded};
}

// Reads a slice of this rank's shard of the gradient, reduced over the shard group if there is one,
// and over the replicas if `joined`.
static Status read_gradient(Walk *walk, int32_t index, Range slice, Operand operand,
                            Range micro_batches, bool joined, bool rounded) {
    const Unit *unit = &walk->plan->units.items[index];
    Range elements = range_shift(slice, walk->shard * unit->shard_elements);
    Place place;
    TRY(locate_sized(walk, operand, range_size(slice) * size_of(rounded), unit->name, &place));
    if (walk->plan->shards == 1 && !joined)
        return visit_terms(walk, walk_read, unit, elements, place, micro_batches, rounded);
    return walk_read(walk, place,
                     value_at(reduced(walk, index, micro_batches, joined, rounded), place,
                              elements.begin * size_of(rounded)));
}

static Status write_shard(Walk *walk, const Instruction *instruction, Range micro_batches,
                          bool joined) {
    const Unit *unit = &walk->plan->units.items[instruction->unit];
    int64_t bytes = unit->shard_elements * FLOAT_SIZE;
    if (instruction->workspace.bytes < walk->plan->options.ranks * KIB)
        return walk_refuse(walk, "has too little scratch memory");
    Place shard;
    TRY(locate_sized(walk, instruction->writes[0], bytes, unit->name, &shard));
    return walk_write(walk, shard,
                      value_at(reduced(walk, instruction->unit, micro_batches, joined, false),
                               shard, walk->shard * bytes));
}

Status check_reduce(Walk *walk, const Instruction *instruction, const Unit *unit) {
    Place whole;
    TRY(locate_sized(walk, instruction->writes[1], unit->elements * FLOAT_SIZE, unit->name,
                     &whole));
    // The whole gradient holds the micro-batches since the last reduction. Its first parameter
    // group tells how many those are.
    Range micro_batches = {walk->micro_batch, walk->micro_batch + 1};
    Value found = walk_peek(walk, whole);
    if (found.kind == VALUE_TERMS)
        micro_batches.begin = found.terms.begin / walk->term_counts[found.id];
    TRY(visit_terms(walk, walk_read, unit, (Range){0, unit->elements}, whole, micro_batches,
                    false));
    if (instruction->accumulate[0]) {
        TRY(read_gradient(walk, instruction->unit, (Range){0, unit->shard_elements},
                          instruction->writes[0], (Range){0, micro_batches.begin}, false, false));
        micro_batches.begin = 0;
    }
    TRY(write_shard(walk, instruction, micro_batches, false));
    // Outside the shard, the whole gradient is overwritten.
    Range shard = range_intersect(walk_locate(walk, instruction->writes[0]).bytes, whole.bytes);
    if (range_size(shard) == 0)
        return walk_write(walk, whole, (Value){0});
    if (shard.begin > whole.bytes.begin)
        TRY(walk_write(walk, (Place){whole.space, {whole.bytes.begin, shard.begin}}, (Value){0}));
    if (shard.end < whole.bytes.end)
        TRY(walk_write(walk, (Place){whole.space, {shard.end, whole.bytes.end}}, (Value){0}));
    return STATUS_OK;
}

Status check_reduce_replicas(Walk *walk, const Instruction *instruction, const Unit *unit) {
    Range micro_batches = {0, walk->micro_batches};
    TRY(read_gradient(walk, instruction->unit, (Range){0, unit->shard_elements},
                      instruction->writes[0], micro_batches, false, false));
    return write_shard(walk, instruction, micro_batches, true);
}

// It keeps what the gradient holds: this rank's own terms for the whole unit, or a reduced shard.
Status check_conversion(Walk *walk, const Instruction *instruction, const Unit *unit) {
    bool rounds = instruction->opcode == DO_ROUND;
    if (!instruction->reads[0].bytes)
        return walk_refuse(walk, "has no gradient of %s to convert", unit->name);
    Value found = walk_peek(walk, walk_locate(walk, instruction->reads[0]));
    bool own = found.kind == VALUE_TERMS;
    Range elements =
        own ? (Range){0, unit->elements}
            : range_shift((Range){0, unit->shard_elements}, walk->shard * unit->shard_elements);
    Range micro_batches = {0, walk->micro_batch + 1 - !rounds};
    for (int side = 0; side < 2; side++) {
        Access *access = side == 0 ? walk_read : walk_write;
        bool rounded = rounds == (side == 1);
        Place place;
        TRY(locate_sized(walk, side == 0 ? instruction->reads[0] : instruction->writes[0],
                         range_size(elements) * size_of(rounded), unit->name, &place));
        Value sum = reduced(walk, instruction->unit, micro_batches, found.joined, rounded);
        TRY(own ? visit_terms(walk, access, unit, elements, place, micro_batches, rounded)
                : access(walk, place, value_at(sum, place, elements.begin * size_of(rounded))));
    }
    return STATUS_OK;
}

Status read_step_gradient(Walk *walk, const Instruction *instruction) {
    const Plan *plan = walk->plan;
    return read_gradient(walk, instruction->unit, instruction->slice, instruction->reads[0],
                         (Range){0, walk->micro_batches}, plan->options.ranks > plan->shards,
                         plan->options.state_precision == TYPE_BF16);
}
