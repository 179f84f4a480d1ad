// The verifier refuses each kind of damaged plan, and names what is at stake.
#include "plan/explain.h"
#include "plan/verify/verify.h"
#include "support/damage.h"
#include "support/toy.h"

typedef struct {
    Graph graph;
    Plan plan, lender; // the second is empty unless the first is a guest
    Program *program;
} Fixture;

static Error error;

static Fixture *compile_options(void **state, PlanOptions options) {
    static Fixture fixture;
    *state = &fixture;
    ToyShape shape = toy_gpt2();
    Target target = toy_target(1);
    assert_ok(toy_build(&shape, &fixture.graph, &error));
    assert_ok(plan_compile(&fixture.graph, &options, &target, &fixture.plan, &error));
    fixture.program = &fixture.plan.programs[PROGRAM_MIDDLE];
    return &fixture;
}

static Fixture *compile(void **state, WrapPolicy wrap, Recompute recompute) {
    PlanOptions options = toy_options(2);
    options.wrap = wrap;
    options.recompute = (int32_t)recompute;
    options.recompute_blocks = toy_gpt2().layers;
    options.forward_prefetch = 1;
    options.backward_prefetch = PREFETCH_PRE;
    options.batch_rows = 8;
    return compile_options(state, options);
}

static int release(void **state) {
    Fixture *fixture = *state;
    plan_free(&fixture->plan);
    plan_free(&fixture->lender);
    graph_free(&fixture->graph);
    return 0;
}

static int32_t find(const Fixture *fixture, const char *wanted) {
    ProgramKind kind = (ProgramKind)(fixture->program - fixture->plan.programs);
    for (int32_t at = 0; at < fixture->program->count; at++) {
        char label[256];
        instruction_label(&fixture->plan, kind, &fixture->program->items[at], label, sizeof label);
        if (strcmp(label, wanted) == 0)
            return at;
    }
    fail_msg("no instruction is '%s'", wanted);
    return 0;
}

static Instruction *instruction(const Fixture *fixture, const char *label) {
    return &fixture->program->items[find(fixture, label)];
}

static void expect_refusal(const Fixture *fixture, const char *where, const char *what) {
    assert_fails(plan_verify(&fixture->plan, &error), STATUS_FAILED, where);
    assert_fails(STATUS_FAILED, STATUS_FAILED, what);
}

// One unit for the whole model, freed when the last block's backward pass is done.
static void weights_released_before_a_replay_are_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_ROOT, RECOMPUTE_REENTRANT);
    damage_move(&fixture->plan, fixture->program, find(fixture, "release gathered_weights of root"),
                find(fixture, "replay norm h.2.norm1"));
    expect_refusal(fixture, "(replay norm h.2.norm1)",
                   "(at h.2.norm1.weight), but finds memory that");
}

static void a_saved_tensor_released_before_its_replay_is_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_BLOCK, RECOMPUTE_NON_REENTRANT);
    damage_move(&fixture->plan, fixture->program, find(fixture, "release embed.out"),
                find(fixture, "norm h.1.norm1"));
    expect_refusal(fixture, "(replay norm h.0.norm1)", "needs embed.out, but finds memory that");
}

static void a_gradient_reduced_early_is_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_BLOCK, RECOMPUTE_REENTRANT);
    damage_move(&fixture->plan, fixture->program, find(fixture, "reduce h.2"),
                find(fixture, "norm_backward h.2.norm1"));
    expect_refusal(fixture, "(reduce h.2)", "of the gradient of h.2.norm1.weight");
}

static void a_tied_gradient_without_the_heads_term_is_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_BLOCK, RECOMPUTE_NONE);
    instruction(fixture, "embed_backward embed")->accumulate[0] = false;
    expect_refusal(fixture, "(reduce root)", "of the gradient of embed.weight");
}

static void a_gradient_reduced_twice_is_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_BLOCK, RECOMPUTE_REENTRANT);
    damage_double(&fixture->plan, fixture->program, find(fixture, "reduce h.2"));
    expect_refusal(fixture, "(reduce h.2)", "of the gradient of h.2.norm1.weight");
}

static void a_gradient_never_reduced_is_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_BLOCK, RECOMPUTE_REENTRANT);
    damage_drop(fixture->program, find(fixture, "reduce h.2"));
    expect_refusal(fixture, "last micro-batch (reduce h.2)", "needs the gradient of h.2");
}

static void a_gradient_in_bf16_that_is_not_widened_or_rounded_is_refused(void **state) {
    PlanOptions options = toy_options(2);
    options.batch_rows = 8;
    options.state_precision = TYPE_BF16;
    Fixture *fixture = compile_options(state, options);
    damage_drop(fixture->program, find(fixture, "widen h.2"));
    expect_refusal(fixture, "(reduce h.2)", "needs the gradient of h.2");
    release(state);
    fixture = compile_options(state, options);
    damage_drop(fixture->program, find(fixture, "round h.2"));
    expect_refusal(fixture, "(widen h.2)", "in bf16, but finds the gradient of h.2");
}

static void a_replay_with_another_dropout_key_is_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_BLOCK, RECOMPUTE_NON_REENTRANT);
    instruction(fixture, "replay attention h.1.attn")->dropout_site++;
    expect_refusal(fixture, "uses dropout key 5", "h.1.attn.mixed is defined with key 4");
}

static void overlapping_live_buffers_are_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_BLOCK, RECOMPUTE_NONE);
    Buffer *buffers = fixture->plan.buffers.items;
    buffers[instruction(fixture, "norm h.2.norm1")->writes[0].buffer].offset =
        buffers[instruction(fixture, "norm h.1.norm1")->writes[0].buffer].offset;
    expect_refusal(fixture, "(linear_weight_backward h.1.attn.qkv)", "needs h.1.norm1.out");
}

static void a_read_without_its_wait_is_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_BLOCK, RECOMPUTE_NONE);
    instruction(fixture, "norm h.1.norm1")->waits[STREAM_COMMUNICATE] = NONE;
    expect_refusal(fixture, "(at h.1.norm1.weight)", "without a wait for instruction");
}

static void a_release_without_its_wait_is_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_ROOT, RECOMPUTE_NONE);
    instruction(fixture, "release unreduced_gradients of root")->waits[STREAM_COMMUNICATE] = NONE;
    expect_refusal(fixture, "(release unreduced_gradients of root)",
                   "without a wait for instruction");
}

static void a_cycle_of_waits_is_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_BLOCK, RECOMPUTE_NONE);
    instruction(fixture, "gather h.1")->waits[STREAM_COMPUTE] = find(fixture, "norm h.1.norm1");
    expect_refusal(fixture, "(gather h.1)", "does not come before it");
}

static void a_collective_on_another_stream_is_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_BLOCK, RECOMPUTE_NONE);
    instruction(fixture, "reduce h.1")->stream = STREAM_COPY;
    expect_refusal(fixture, "(reduce h.1)", "is not on the communicate stream");
}

static void an_access_outside_the_arena_is_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_BLOCK, RECOMPUTE_NONE);
    fixture->plan.buffers.items[instruction(fixture, "linear h.1.mlp.up")->writes[0].buffer]
        .offset = fixture->plan.space_bytes[SPACE_DEVICE] - BUFFER_ALIGNMENT;
    expect_refusal(fixture, "(linear h.1.mlp.up)", "outside the arena for h.1.mlp.up.out");
}

static void a_unit_left_out_of_the_update_is_refused(void **state) {
    Fixture *fixture = compile(state, WRAP_BLOCK, RECOMPUTE_NONE);
    fixture->program = &fixture->plan.programs[PROGRAM_UPDATE];
    damage_drop(fixture->program, find(fixture, "update h.3"));
    expect_refusal(fixture, "what follows the update", "needs the weights of h.3 after 1 updates");
}

// The first and the last rank have no more use for those bytes, but the second has.
static void a_buffer_on_a_middle_ranks_shard_is_refused(void **state) {
    PlanOptions options = toy_options(3);
    options.sharding = SHARDING_OPTIMIZER;
    Fixture *fixture = compile_options(state, options);
    Buffer *buffers = fixture->plan.buffers.items;
    const Buffer *home = &buffers[fixture->plan.units.items[1].homes[STATE_GRADIENT].buffer];
    buffers[fixture->plan.clipping.buffer].offset = home->offset + home->bytes / 3;
    expect_refusal(fixture, "(update h.0)", "finds clipping over another rank's shard of h.0");
}

static void logits_that_the_head_did_not_write_are_refused(void **state) {
    PlanOptions options = toy_options(2);
    options.training = false;
    options.prediction = OUTPUT_LOGITS;
    Fixture *fixture = compile_options(state, options);
    fixture->plan.ports[fixture->plan.prediction].buffer = fixture->plan.batch.buffer;
    expect_refusal(fixture, "what follows the prediction", "needs logits, but finds batch");
}

// Its KV cache is too large for the lender's idle memory, which holds the rest.
static Fixture *compile_guest(void **state) {
    PlanOptions options = toy_options(2);
    options.offload = OFFLOAD_PARAMETERS;
    Fixture *fixture = compile_options(state, options);
    fixture->lender = fixture->plan;
    options = plan_as_guest(&fixture->lender);
    options.sequences = 3;
    options.positions = 1000;
    options.length = 8;
    options.copies_weights = true;
    assert_ok(
        plan_compile(&fixture->graph, &options, &fixture->lender.target, &fixture->plan, &error));
    fixture->program = &fixture->plan.programs[PROGRAM_PREDICT];
    return fixture;
}

static Buffer *written_by(const Fixture *fixture, const char *label, int32_t slot) {
    return &fixture->plan.buffers.items[instruction(fixture, label)->writes[slot].buffer];
}

static void a_cache_that_is_not_extended_once_is_refused(void **state) {
    Fixture *fixture = compile_guest(state);
    int32_t at = find(fixture, "cached_attention h.1.attn");
    damage_double(&fixture->plan, fixture->program, at);
    expect_refusal(fixture, "needs h.1.attn.cache after 0", "finds h.1.attn.cache after 1");
    damage_drop(fixture->program, at);
    assert_ok(plan_verify(&fixture->plan, &error));
    Operand *cache = &fixture->program->items[at].writes[1];
    *cache = instruction(fixture, "cached_attention h.2.attn")->writes[1];
    expect_refusal(fixture, "needs h.1.attn.cache", "finds h.2.attn.cache");
    cache->bytes /= 2;
    expect_refusal(fixture, "(cached_attention h.1.attn)", "bytes for h.1.attn.cache");
}

static void a_cache_that_does_not_last_is_refused(void **state) {
    Fixture *fixture = compile_guest(state);
    Buffer *cache = written_by(fixture, "cached_attention h.0.attn", 1);
    Buffer *later = written_by(fixture, "linear h.3.mlp.up", 0), intact = *later;
    later->offset = cache->offset + BUFFER_ALIGNMENT; // no later op of this run reads the cache
    expect_refusal(fixture, "what follows the prediction", "needs h.0.attn.cache after 1");
    *later = intact;
    cache->offset = fixture->plan.space_bytes[SPACE_DEVICE];
    fixture->plan.space_bytes[SPACE_DEVICE] += cache->bytes;
    expect_refusal(fixture, "h.0.attn.cache", "outside the memory that lasts");
}

static void a_guest_that_would_harm_its_lender_is_refused(void **state) {
    Fixture *fixture = compile_guest(state);
    const Plan *lender = &fixture->lender;
    Buffer *output = written_by(fixture, "linear h.3.mlp.up", 0);
    output->offset =
        lender->buffers.items[lender->units.items[1].homes[STATE_GRADIENT].buffer].offset;
    expect_refusal(fixture, "(linear h.3.mlp.up)", "over the lender's state");
    output->offset = lender->space_bytes[SPACE_DEVICE] - BUFFER_ALIGNMENT;
    expect_refusal(fixture, "(linear h.3.mlp.up)", "across the end of the lender's arena");
}

static void a_guest_without_its_lenders_weights_is_refused(void **state) {
    Fixture *fixture = compile_guest(state);
    fixture->program = &fixture->plan.programs[PROGRAM_UPDATE];
    Buffer *source = &fixture->plan.buffers.items[fixture->plan.units.items[1].source.buffer];
    source->offset += BUFFER_ALIGNMENT;
    expect_refusal(fixture, "(gather h.0)", "finds another part of it");
    source->offset -= BUFFER_ALIGNMENT;
    damage_drop(fixture->program, find(fixture, "gather h.2"));
    expect_refusal(fixture, "what follows the update", "needs the weights of h.2");
}

// On two ranks the four blocks make two rounds.
static Fixture *compile_muon(void **state, int32_t ranks) {
    PlanOptions options = toy_options(ranks);
    options.optimizer = OPTIMIZER_MUON;
    Fixture *fixture = compile_options(state, options);
    fixture->program = &fixture->plan.programs[PROGRAM_UPDATE];
    return fixture;
}

static void a_round_with_a_part_left_out_or_repeated_is_refused(void **state) {
    static const struct {
        int32_t ranks;
        const char *label;
        bool repeated;
        const char *where, *what;
    } cases[] = {
        {2, "momentum h.1 (Muon)", false, "(to_owners round 0)", "needs the raw direction of h.1"},
        {2, "momentum h.1 (Muon)", true, "(momentum h.1 (Muon))", "needs the first moment of h.1"},
        {2, "to_owners round 1", false, "(orthogonalise round 1)", "needs the raw matrices"},
        {2, "orthogonalise round 0", false, "(from_owners round 0)", "finds the raw matrices"},
        {2, "orthogonalise round 0", true, "(orthogonalise round 0)", "finds the orthogonalised"},
        {2, "from_owners round 1", false, "(update h.2 (Muon))",
         "needs the orthogonalised direction"},
        {1, "orthogonalise round 3", false, "(update h.3 (Muon))",
         "finds the raw direction of h.3"},
    };
    for (int32_t i = 0; i < COUNT_OF(cases); i++) {
        Fixture *fixture = compile_muon(state, cases[i].ranks);
        if (cases[i].repeated)
            damage_double(&fixture->plan, fixture->program, find(fixture, cases[i].label));
        else
            damage_drop(fixture->program, find(fixture, cases[i].label));
        expect_refusal(fixture, cases[i].where, cases[i].what);
        release(state);
    }
}

static void an_iteration_without_its_wait_or_its_workspace_is_refused(void **state) {
    Fixture *fixture = compile_muon(state, 2);
    instruction(fixture, "from_owners round 1")->waits[STREAM_COMPUTE] = NONE;
    expect_refusal(fixture, "(from_owners round 1)", "without a wait for instruction");
    instruction(fixture, "orthogonalise round 0")->workspace.bytes -= 1;
    expect_refusal(fixture, "(orthogonalise round 0)", "too small a workspace for h.0.mlp");
}

// The first and the last rank's matrices are untouched.
static void a_wrong_table_of_owners_is_refused(void **state) {
    Fixture *fixture = compile_muon(state, 3);
    Round *round = &fixture->plan.rounds.items[0];
    OwnedMatrix *matrix = &round->matrices.items[4], intact = *matrix;
    const char *name = fixture->graph.parameters.items[matrix->parameter].name;
    assert_int_equal(matrix->owner, 1);
    matrix->offset--;
    expect_refusal(fixture, name, "has no place of its own");
    matrix->offset = round->matrix_elements - 1;
    expect_refusal(fixture, name, "has no place of its own");
    *matrix = (OwnedMatrix){intact.parameter, .owner = 3};
    expect_refusal(fixture, name, "has an owner outside the shard group");
    *matrix = intact;
    matrix->parameter = round->matrices.items[0].parameter;
    expect_refusal(fixture, "h.0.mlp.up.weight", "is not orthogonalised exactly once");
    matrix->parameter = fixture->plan.rounds.items[1].matrices.items[0].parameter;
    expect_refusal(fixture, "h.3.mlp", "is in a round that its unit is not in");
    *matrix = intact;
    assert_ok(plan_verify(&fixture->plan, &error));
    fixture->plan.units.items[0].muon = true;
    expect_refusal(fixture, "positions.weight", "is given to the wrong optimizer");
}

#define TEST(name) cmocka_unit_test_teardown(name, release)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(weights_released_before_a_replay_are_refused),
        TEST(a_saved_tensor_released_before_its_replay_is_refused),
        TEST(a_gradient_reduced_early_is_refused),
        TEST(a_tied_gradient_without_the_heads_term_is_refused),
        TEST(a_gradient_reduced_twice_is_refused),
        TEST(a_gradient_never_reduced_is_refused),
        TEST(a_gradient_in_bf16_that_is_not_widened_or_rounded_is_refused),
        TEST(a_replay_with_another_dropout_key_is_refused),
        TEST(overlapping_live_buffers_are_refused),
        TEST(a_buffer_on_a_middle_ranks_shard_is_refused),
        TEST(a_read_without_its_wait_is_refused),
        TEST(a_release_without_its_wait_is_refused),
        TEST(a_cycle_of_waits_is_refused),
        TEST(a_collective_on_another_stream_is_refused),
        TEST(an_access_outside_the_arena_is_refused),
        TEST(a_unit_left_out_of_the_update_is_refused),
        TEST(logits_that_the_head_did_not_write_are_refused),
        TEST(a_cache_that_is_not_extended_once_is_refused),
        TEST(a_cache_that_does_not_last_is_refused),
        TEST(a_guest_that_would_harm_its_lender_is_refused),
        TEST(a_guest_without_its_lenders_weights_is_refused),
        TEST(a_round_with_a_part_left_out_or_repeated_is_refused),
        TEST(an_iteration_without_its_wait_or_its_workspace_is_refused),
        TEST(a_wrong_table_of_owners_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
