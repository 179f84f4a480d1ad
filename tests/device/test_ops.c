// Every op on every device, against the reference. Sizes are odd, and cross the kernels' tiles.
#include "base/size.h"
#include "device/rope.h"
#include "support/check.h"
#include "support/op_cases.h"

static void embeddings_match(void **state) {
    OpAttributes embed = {.width = 37, .vocabulary = 11, .positions = 20};
    check_both_ways(state, packed(OP_EMBED, 2, 19, embed), 4);
    embed.has_padding_token = true;
    embed.padding_token = 3;
    check_both_ways(state, packed(OP_EMBED, 2, 19, embed), 1);
}

static void linear_layers_match_in_both_layouts(void **state) {
    for (int first = 0; first < 2; first++) {
        OpAttributes linear = {.width = 37, .out_width = 53, .inputs_first = first};
        check_both_ways(state, whole(OP_LINEAR, 3, 7, linear), 4);
        linear.out_width = 1;
        check_both_ways(state, whole(OP_LINEAR, 1, 1, linear), 1);
    }
}

// Each shape is the tokens, the rank, the adapter's columns, the first of them, and all columns.
static void linear_layers_add_to_some_columns_of_a_tensor(void **state) {
    const int32_t shapes[][5] = {{21, 3, 19, 7, 45}, {40, 16, 24, 48, 72}, {3, 8, 1040, 0, 1040}};
    for (int32_t i = 0; i < COUNT_OF(shapes); i++) {
        OpAttributes linear = {shapes[i][1],           shapes[i][2],
                               .column = shapes[i][3], .total_width = shapes[i][4],
                               .scale = -1.7F,         .inputs_first = i == 2};
        check_both_ways(state, whole(OP_LINEAR, 1, shapes[i][0], linear), 5);
    }
}

// Each shape is the tokens, the inputs, and the rows of each parameter. Blocks of the first two
// straddle rows, and the last block of each parameter is short.
static void linear_layers_match_with_weights_in_nf4(void **state) {
    const int32_t shapes[][5] = {
        {21, 37, 53}, {5, 200, 9, 3, 3}, {9, 24, 16, 8}, {7, 192, 64, 8, 8}};
    for (int32_t i = 0; i < COUNT_OF(shapes); i++) {
        const int32_t *rows = shapes[i] + 2;
        OpAttributes linear = {shapes[i][1], rows[0] + rows[1] + rows[2],
                               .nf4_rows = {rows[0], rows[1], rows[2]}};
        check_both_ways(state, whole(OP_LINEAR, 1, shapes[i][0], linear), 4);
    }
    // The CPU takes this in pieces, which end within its parameters.
    OpAttributes wide = {1088, 1400, .nf4_rows = {1000, 200, 200}};
    Rigs *all = *state;
    check_op(all->rigs, all->count, continued(OP_LINEAR, 2, 2, wide));
}

static void matmuls_match_across_panels(void **state) {
    const int32_t shapes[][3] = {{1031, 5, 18},  {5, 1031, 18},  {5, 18, 1031},  {2, 3, 2400},
                                 {33, 1024, 35}, {35, 33, 1024}, {101, 530, 401}};
    for (int32_t i = 0; i < COUNT_OF(shapes); i++) {
        for (int first = 0; first < 2; first++) {
            OpAttributes linear = {shapes[i][1], shapes[i][2], .inputs_first = first};
            check_both_ways(state, whole(OP_LINEAR, 1, shapes[i][0], linear), 1);
        }
    }
}

// A GPU has other kernels for sides that are multiples of 8, and again others for a few rows.
static void aligned_matmuls_match(void **state) {
    const int32_t shapes[][3] = {{1, 64, 40}, {3, 8, 8}, {7, 2048, 16}, {40, 72, 136}};
    for (int32_t i = 0; i < COUNT_OF(shapes); i++) {
        for (int first = 0; first < 2; first++) {
            OpAttributes linear = {shapes[i][1], shapes[i][2], .inputs_first = first};
            check_both_ways(state, whole(OP_LINEAR, 1, shapes[i][0], linear), 1);
        }
    }
}

static void matmuls_match_at_every_edge_of_a_patch(void **state) {
    for (int32_t size = 1; size <= 18; size++) {
        OpAttributes linear = {19 - size, 14 + size, .inputs_first = size % 2};
        check_both_ways(state, whole(OP_LINEAR, 1, size, linear), 1);
    }
}

static void norms_match_with_and_without_dropout(void **state) {
    for (NormKind kind = NORM_LAYER; kind <= NORM_RMS; kind++) {
        OpAttributes norm = {.width = 21, .norm = kind, .epsilon = 1e-2F};
        check_both_ways(state, packed(OP_NORM, 1, 2, norm), 4);
        norm.width = 141;
        norm.dropout = 0.3F;
        norm.dropout_site = 5;
        check_both_ways(state, packed(OP_NORM, 2, 17, norm), 3);
    }
}

// The second width takes a GPU's wide packs.
static void norms_and_residuals_match_with_a_scale_and_one_plus_the_weight(void **state) {
    for (int64_t width = 37; width <= 40; width += 3) {
        OpAttributes sum = {width, .epsilon = 1e-2F, .adds_one = true, .scale = 2.5F};
        sum.norm = NORM_RMS;
        check_both_ways(state, packed(OP_NORM, 2, 7, sum), 6);
        check_both_ways(state, packed(OP_RESIDUAL, 2, 7, sum), 8);
        sum.dropout = 0.3F;
        check_both_ways(state, packed(OP_RESIDUAL, 2, 7, sum), 3);
    }
}

static void activations_match_near_zero_and_in_their_tails(void **state) {
    const float spreads[] = {0.5F, 4, 120};
    for (int32_t i = 0; i < COUNT_OF(spreads); i++) {
        OpCase op = whole(OP_ACTIVATION, 1, 13, (OpAttributes){.width = 43});
        op.spread = spreads[i];
        for (ActivationKind kind = 0; kind <= ACTIVATION_SILU; kind++) {
            op.attributes.activation = kind;
            check_both_ways(state, op, 2);
            OpCase gated = op;
            gated.kind = OP_GLU;
            gated.spread = fminf(op.spread, 30); // three factors must fit fp16
            check_both_ways(state, gated, 2);
        }
    }
}

static void head_norms_and_rotations_match(void **state) {
    OpAttributes heads = {.heads = 4, .kv_heads = 2, .head_size = 38, .epsilon = 1e-2F};
    heads.rope = (Rope){500000, 8, 1, 4, .original_length = 64};
    check_both_ways(state, packed(OP_QK_NORM, 2, 5, heads), 4);
    check_both_ways(state, packed(OP_ROPE, 2, 40, heads), 3);
}

static void head_norms_match_with_one_plus_the_weight_and_without_keys(void **state) {
    OpAttributes heads = {.heads = 3, .kv_heads = 1, .head_size = 14, .epsilon = 1e-2F};
    heads.adds_one = true;
    check_both_ways(state, packed(OP_QK_NORM, 2, 5, heads), 5);
    heads.kv_heads = 0;
    heads.head_size = 24;
    check_both_ways(state, packed(OP_QK_NORM, 2, 5, heads), 5);
}

// Each size is a head's and its unrotated part's. The last has more pairs than one GPU launch.
static void partial_interleaved_and_scaled_rotations_match(void **state) {
    const int32_t sizes[][2] = {{38, 0}, {47, 9}, {64, 16}, {48, 0}, {288, 16}};
    float divisors[288];
    for (int32_t i = 0; i < COUNT_OF(divisors); i++)
        divisors[i] = 1 + (float)(i % 7);
    for (int32_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        OpAttributes heads = {
            .positions = 30, .heads = 2, .kv_heads = 1, .head_size = sizes[i / 2][0]};
        heads.rope = (Rope){100,
                            .original_length = 9,
                            .kind = ROPE_LONG,
                            .unrotated = sizes[i / 2][1],
                            .divisors = divisors,
                            .amplitude = 1.25F,
                            .interleaved = i % 2};
        heads.rope.query_growth = heads.rope.unrotated ? 0 : 0.5F;
        check_both_ways(state, packed(OP_ROPE, 2, 24, heads), 4);
        check_both_ways(state, continued(OP_ROPE, 4, 17, heads), 1);
        heads.rope =
            (Rope){100, 4, 2, 9, .kind = ROPE_YARN, .still_pairs = 3, .interleaved = i % 2};
        heads.head_size -= heads.head_size % 2;
        check_both_ways(state, packed(OP_ROPE, 1, 9, heads), 1);
    }
}

static void heads_are_grouped_into_queries_keys_and_values(void **state) {
    for (int32_t size = 21; size <= 24; size += 3) {
        OpAttributes heads = {.heads = 3, .kv_heads = 3, .head_size = size};
        check_both_ways(state, packed(OP_GROUP_QKV, 2, 5, heads), 1);
    }
}

// The expected values are transformers' inv_freq for Llama 3.2: kept, blended and divided.
static void rope_frequencies_are_those_of_transformers(void **state) {
    (void)state;
    OpAttributes heads = {.head_size = 64, .rope = {500000, 32, 1, 4, .original_length = 8192}};
    const struct {
        int32_t pair;
        float frequency;
    } expected[] = {{1, 6.636012793e-01F},  {14, 3.211446106e-03F}, {15, 1.290548011e-03F},
                    {17, 9.708286234e-05F}, {18, 1.946163866e-05F}, {31, 9.418306490e-08F}};
    for (int32_t i = 0; i < COUNT_OF(expected); i++) {
        float ratio = rope_frequency(&heads, expected[i].pair, false) / expected[i].frequency;
        assert_true(fabsf(ratio - 1) <= 0x1p-22F);
    }
}

static void attention_matches(void **state) {
    OpAttributes attention = {.heads = 2, .kv_heads = 2, .head_size = 64, .scale = 0.4F};
    check_both_ways(state, whole(OP_ATTENTION, 1, 133, attention), 1);
    check_both_ways(state, whole(OP_ATTENTION, 2, 1, attention), 1);
}

static void attention_matches_with_groups_windows_packing_and_dropout(void **state) {
    const int32_t windows[] = {0, 2, 70};
    for (int32_t i = 0; i < COUNT_OF(windows); i++) {
        OpAttributes attention = {.heads = 4, .kv_heads = 2, .head_size = 10, .scale = 1.5F};
        attention.window = windows[i];
        check_both_ways(state, packed(OP_ATTENTION, 2, 150, attention), 1);
        attention.dropout = 0.25F;
        attention.dropout_site = 3;
        check_both_ways(state, packed(OP_ATTENTION, 2, 50, attention), 1);
        check_both_ways(state, whole(OP_ATTENTION, 1, 200, attention), 1);
    }
}

static void attention_matches_with_separate_queries_keys_and_values(void **state) {
    OpAttributes attention = {
        .heads = 6, .kv_heads = 2, .head_size = 10, .scale = 1.5F, .separate_qkv = true};
    check_both_ways(state, packed(OP_ATTENTION, 2, 70, attention), 1);
    attention.head_size = 16;
    attention.scale = 0.25F;
    attention.window = 9;
    check_both_ways(state, whole(OP_ATTENTION, 2, 24, attention), 1);
    attention.head_size = 12; // which cuDNN, whose masks are its own, does not take
    attention.dropout = 0.25F;
    check_both_ways(state, whole(OP_ATTENTION, 2, 24, attention), 1);
    OpAttributes alone = {.heads = 3, .head_size = 16, .rope = {.theta = 100}};
    check_both_ways(state, packed(OP_ROPE, 2, 9, alone), 2);
}

// On a GPU these reach cuDNN. It draws dropout masks of its own, but not for padding.
static void attention_matches_at_the_sizes_of_a_fused_kernel(void **state) {
    OpAttributes attention = {.heads = 2, .kv_heads = 1, .head_size = 64, .scale = 0.2F};
    check_both_ways(state, whole(OP_ATTENTION, 2, 64, attention), 1);
    check_both_ways(state, packed(OP_ATTENTION, 2, 210, attention), 1);
    check_both_ways(state, (OpCase){OP_ATTENTION, attention, 2, 70, .layout = LAYOUT_SHORT}, 1);
    attention.window = 20;
    attention.separate_qkv = true;
    check_both_ways(state, packed(OP_ATTENTION, 2, 210, attention), 1);
    attention.dropout = 0.25F;
    check_both_ways(state, (OpCase){OP_ATTENTION, attention, 1, 65, .layout = LAYOUT_EMPTY}, 1);
}

static void the_head_matches(void **state) {
    OpCase op = packed(OP_HEAD_LOSS, 2, 17, (OpAttributes){.width = 19, .vocabulary = 803});
    check_both_ways(state, op, 5);
    op.layout = LAYOUT_EMPTY;
    check_both_ways(state, op, 3);
}

static void the_head_matches_across_chunks(void **state) {
    OpAttributes head = {.width = 9, .vocabulary = 21};
    check_both_ways(state, packed(OP_HEAD_LOSS, 3, 1000, head), 2);
    check_both_ways(state, whole(OP_HEAD_LOSS, 2, 1024, head), 1);
    head = (OpAttributes){.width = 1024, .vocabulary = 40}; // its rows collide in the cache
    OpCase wide = whole(OP_HEAD_LOSS, 1, 33, head);
    wide.spread = 0.1F;
    check_both_ways(state, wide, 1);
}

// The CPU makes its gradient in bands of rows, of which the last is short.
static void the_head_matches_with_a_huge_vocabulary(void **state) {
    Rigs *all = *state;
    OpCase op = whole(OP_HEAD_LOSS, 1, 2, (OpAttributes){.width = 3, .vocabulary = 160003});
    check_op_in(all->rigs, all->count, op, TYPE_FP32);
}

static void values_and_scores_match(void **state) {
    static const int32_t ids[] = {0, 3, 4, 20};
    for (OpKind kind = OP_HEAD_VALUES; kind <= OP_HEAD_VALUES_BACKWARD; kind++) {
        OpAttributes head = {.width = 19, .vocabulary = 803};
        check_both_ways(state, packed(kind, 2, 17, head), 3);
        check_both_ways(state, (OpCase){kind, head, 2, 17, .layout = LAYOUT_EMPTY}, 2);
        head = (OpAttributes){.width = 9, .vocabulary = 21, .chosen_ids = ids, .chosen_count = 4};
        check_both_ways(state, packed(kind, 2, 800, head), 2);
        for (int64_t classes = 1; classes < 40; classes += 19) {
            head = (OpAttributes){.width = 16, .vocabulary = classes, .scores = true};
            check_both_ways(state, packed(kind, 2, classes == 1 ? 300 : 17, head), 2);
        }
    }
}

static void the_loss_of_pairs_matches(void **state) {
    OpCase op = packed(OP_PAIR_LOSS, 3, 200, (OpAttributes){.scale = 0.3F});
    check_both_ways(state, op, 3);
    op.layout = LAYOUT_SHORT;
    check_both_ways(state, op, 3);
    op.layout = LAYOUT_EMPTY;
    check_both_ways(state, op, 1);
}

static void adding_and_scaling_match(void **state) {
    for (int fp32 = 0; fp32 < 2; fp32++) {
        OpAttributes add = {45, 19, .fp32 = fp32, .scale = -1.7F, .column = 7};
        check_both_ways(state, whole(OP_ADD, 1, 5, add), 3);
    }
}

static void dropout_matches_and_copies_at_rate_zero(void **state) {
    OpAttributes dropout = {.width = 157, .dropout_site = LAST_DROPOUT_SITE};
    check_both_ways(state, packed(OP_DROPOUT, 2, 9, dropout), 2);
    dropout.dropout = 0.3F;
    check_both_ways(state, packed(OP_DROPOUT, 2, 9, dropout), 2);
}

// Devices take faster paths where widths are multiples of 8.
static void ops_match_at_even_sizes(void **state) {
    const OpAttributes even = {.width = 72,
                               .out_width = 24,
                               .column = 16,
                               .scale = 0.5F,
                               .vocabulary = 48,
                               .positions = 24,
                               .epsilon = 1e-2F,
                               .heads = 4,
                               .kv_heads = 2,
                               .head_size = 16,
                               .rope = {.theta = 100},
                               .dropout = 0.25F};
    const OpKind kinds[] = {OP_EMBED,     OP_LINEAR,  OP_NORM,   OP_ACTIVATION,
                            OP_GLU,       OP_QK_NORM, OP_ROPE,   OP_ATTENTION,
                            OP_HEAD_LOSS, OP_ADD,     OP_DROPOUT};
    for (int32_t i = 0; i < COUNT_OF(kinds); i++) {
        OpCase op = packed(kinds[i], 2, 24, even);
        if (op.kind == OP_ATTENTION)
            op.attributes.dropout = 0; // cuDNN draws masks of its own
        check_both_ways(state, op, 3);
    }
}

// Each is more than a GPU's kernel covers in one turn.
static void ops_match_on_wide_rows_and_many_tokens(void **state) {
    OpAttributes wide = {.width = 1031,
                         .vocabulary = 5,
                         .positions = 5,
                         .epsilon = 1e-2F,
                         .heads = 1,
                         .kv_heads = 1,
                         .head_size = 272,
                         .rope = {.theta = 100}};
    OpAttributes narrow = {.width = 8,
                           .out_width = 8,
                           .vocabulary = 900,
                           .positions = 300,
                           .epsilon = 1e-2F,
                           .heads = 1,
                           .kv_heads = 1,
                           .head_size = 8,
                           .scale = 1};
    const OpKind kinds[] = {OP_EMBED, OP_NORM, OP_QK_NORM, OP_ROPE};
    for (int32_t i = 0; i < COUNT_OF(kinds); i++)
        check_both_ways(state, whole(kinds[i], 1, 5, wide), 2);
    check_both_ways(state, packed(OP_EMBED, 14, 300, narrow), 1);
    check_both_ways(state, whole(OP_NORM_BACKWARD, 14, 300, narrow), 1);
    check_both_ways(state, whole(OP_ATTENTION, 1, 300, narrow), 1);
    check_both_ways(state, whole(OP_ATTENTION, 1027, 2, narrow), 1);
    narrow.vocabulary = 5;
    check_both_ways(state, whole(OP_HEAD_LOSS, 14, 300, narrow), 1);
}

static void the_logits_of_each_sequences_last_slot_match(void **state) {
    OpAttributes head = {.width = 19, .vocabulary = 1403};
    check_both_ways(state, packed(OP_HEAD_LOGITS, 2, 17, head), 1);
    check_both_ways(state, continued(OP_HEAD_LOGITS, 5, 17, head), 2);
    head = (OpAttributes){.width = 1031, .vocabulary = 24};
    check_both_ways(state, whole(OP_HEAD_LOGITS, 1, 1, head), 1);
    check_both_ways(state, continued(OP_HEAD_LOGITS, 70, 75, head), 1);
}

// Their counts of rows meet every patch of the CPU's kernel for few rows, and exceed its limit.
static void generations_linear_layers_match(void **state) {
    Rigs *all = *state;
    static const OpAttributes shapes[] = {{.width = 37, .out_width = 53},
                                          {.width = 32, .out_width = 1111},
                                          {.width = 3, .out_width = 2},
                                          {8, 70, .total_width = 90, .column = 13, .scale = 0.5F}};
    static const int32_t rows[] = {1, 2, 7, 9, 65};
    for (int32_t i = 0; i < COUNT_OF(shapes) * COUNT_OF(rows); i++) {
        OpCase op = continued(OP_LINEAR, 1, rows[i % COUNT_OF(rows)], shapes[i / COUNT_OF(rows)]);
        for (int first = 0; first < 2; first++) {
            op.attributes.inputs_first = first;
            op.variant = (uint32_t)(i + first);
            check_op(all->rigs, all->count, op);
        }
    }
    for (int first = 0; first < 2; first++) { // more columns than a thread sums at a time
        OpAttributes wide = {.width = 5, .out_width = 9301, .inputs_first = first};
        check_op(all->rigs, all->count, continued(OP_LINEAR, 1, 2, wide));
    }
}

static void cached_attention_matches(void **state) {
    OpAttributes heads = {
        .positions = 41, .heads = 6, .kv_heads = 2, .head_size = 10, .scale = 0.4F};
    check_both_ways(state, continued(OP_CACHED_ATTENTION, 1, 1, heads), 1);
    check_both_ways(state, continued(OP_CACHED_ATTENTION, 5, 24, heads), 2);
    heads.window = 5;
    heads.separate_qkv = true;
    check_both_ways(state, continued(OP_CACHED_ATTENTION, 4, 21, heads), 2);
    // These cross the tiles of queries and of keys.
    heads =
        (OpAttributes){.positions = 601, .heads = 1, .kv_heads = 1, .head_size = 32, .scale = 1};
    check_both_ways(state, continued(OP_CACHED_ATTENTION, 1, 1, heads), 1);
    check_both_ways(state, continued(OP_CACHED_ATTENTION, 1, 83, heads), 1);
    heads.window = 270;
    heads.heads = 2;
    check_both_ways(state, continued(OP_CACHED_ATTENTION, 3, 20, heads), 1);
    heads =
        (OpAttributes){.positions = 9, .heads = 1, .kv_heads = 1, .head_size = 531, .scale = 0.1F};
    check_both_ways(state, continued(OP_CACHED_ATTENTION, 2, 3, heads), 1);
}

// Under the greater cap, scores and logits lie where tanh is nearly straight.
static void soft_caps_match_in_attention_and_in_the_head(void **state) {
    const float caps[] = {0.7F, 50};
    for (int32_t i = 0; i < COUNT_OF(caps); i++) {
        OpAttributes heads = {.positions = 41, .heads = 4, .kv_heads = 2, .head_size = 16};
        heads.scale = 0.6F;
        heads.cap = caps[i];
        check_both_ways(state, packed(OP_ATTENTION, 2, 100, heads), 1);
        check_both_ways(state, continued(OP_CACHED_ATTENTION, 4, 30, heads), 1);
        heads.window = 20;
        heads.dropout = 0.25F;
        check_both_ways(state, whole(OP_ATTENTION, 1, 90, heads), 1);
        OpAttributes head = {.width = 19, .vocabulary = 203, .scale = 0.6F, .cap = caps[i]};
        check_both_ways(state, packed(OP_HEAD_LOSS, 2, 17, head), 3);
        check_both_ways(state, packed(OP_HEAD_VALUES, 2, 17, head), 2);
        check_both_ways(state, continued(OP_HEAD_LOGITS, 3, 17, head), 1);
    }
}

static void chosen_rows_stand_in_for_the_tables(void **state) {
    static const int32_t ids[] = {0, 3, 4, 5, 8, 16, 17, 18, 19, 20, 21, 22, 23, 26};
    OpAttributes table = {.width = 19,
                          .vocabulary = 27,
                          .positions = 20,
                          .has_padding_token = true,
                          .padding_token = 4,
                          .chosen_ids = ids,
                          .chosen_count = COUNT_OF(ids)};
    for (; table.width <= 24; table.width += 5) {
        check_both_ways(state, packed(OP_EMBED, 3, 19, table), 4);
        check_both_ways(state, packed(OP_HEAD_LOSS, 2, 17, table), 5);
        check_both_ways(state, continued(OP_HEAD_LOGITS, 3, 17, table), 1);
    }
    table.chosen_count = 4;
    check_both_ways(state, packed(OP_HEAD_LOSS, 2, 800, table), 1);
    check_both_ways(state, (OpCase){OP_HEAD_LOSS, table, 2, 17, .layout = LAYOUT_EMPTY}, 3);
}

// Overflow is found by the NaNs that it leaves in the gradients and the loss.
static void no_op_swallows_a_nan(void **state) {
    Rigs *all = *state;
    OpAttributes attributes = {20,
                               20,
                               .vocabulary = 1,
                               .positions = 9,
                               .epsilon = 1e-5F,
                               .heads = 2,
                               .kv_heads = 1,
                               .head_size = 6,
                               .rope = {.theta = 100},
                               .scale = 1,
                               .dropout = 0.5F};
    for (OpKind kind = 0; kind < OP_KIND_COUNT; kind++) {
        OpCase op = whole(kind, 1, kind == OP_HEAD_LOGITS ? 1 : 9, attributes);
        if (kind == OP_CACHED_ATTENTION) {
            op = continued(kind, 3, 9, attributes);
            op.attributes.dropout = 0;
        }
        op.poisoned = true;
        if (kind >= OP_ROUTE && kind <= OP_BALANCE) {
            op.attributes.experts = 5;
            op.attributes.choices = 2;
        }
        if (kind >= OP_CONVOLVE) {
            op.attributes.window = 4;
            op.attributes.value_size = 5;
        }
        if (kind == OP_GROUP_QKV || kind == OP_GROUP_QKV_BACKWARD)
            op.attributes.kv_heads = 2;
        op.attributes.vocabulary = op_is_chunked_head(kind) ? 30 : 1;
        ActivationKind last = kind == OP_ACTIVATION ? ACTIVATION_SILU : 0;
        for (; op.attributes.activation <= last; op.attributes.activation++)
            check_op(all->rigs, all->count, op);
        op.attributes.cap = 5;
        if (op_describe(kind)->flops || kind == OP_HEAD_LOGITS)
            check_op(all->rigs, all->count, op);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(embeddings_match),
        cmocka_unit_test(chosen_rows_stand_in_for_the_tables),
        cmocka_unit_test(linear_layers_match_in_both_layouts),
        cmocka_unit_test(linear_layers_add_to_some_columns_of_a_tensor),
        cmocka_unit_test(linear_layers_match_with_weights_in_nf4),
        cmocka_unit_test(matmuls_match_across_panels),
        cmocka_unit_test(aligned_matmuls_match),
        cmocka_unit_test(matmuls_match_at_every_edge_of_a_patch),
        cmocka_unit_test(norms_match_with_and_without_dropout),
        cmocka_unit_test(activations_match_near_zero_and_in_their_tails),
        cmocka_unit_test(head_norms_and_rotations_match),
        cmocka_unit_test(rope_frequencies_are_those_of_transformers),
        cmocka_unit_test(attention_matches),
        cmocka_unit_test(attention_matches_with_groups_windows_packing_and_dropout),
        cmocka_unit_test(attention_matches_with_separate_queries_keys_and_values),
        cmocka_unit_test(attention_matches_at_the_sizes_of_a_fused_kernel),
        cmocka_unit_test(the_head_matches),
        cmocka_unit_test(the_head_matches_across_chunks),
        cmocka_unit_test(the_head_matches_with_a_huge_vocabulary),
        cmocka_unit_test(values_and_scores_match),
        cmocka_unit_test(the_loss_of_pairs_matches),
        cmocka_unit_test(adding_and_scaling_match),
        cmocka_unit_test(dropout_matches_and_copies_at_rate_zero),
        cmocka_unit_test(ops_match_at_even_sizes),
        cmocka_unit_test(ops_match_on_wide_rows_and_many_tokens),
        cmocka_unit_test(the_logits_of_each_sequences_last_slot_match),
        cmocka_unit_test(generations_linear_layers_match),
        cmocka_unit_test(cached_attention_matches),
        cmocka_unit_test(norms_and_residuals_match_with_a_scale_and_one_plus_the_weight),
        cmocka_unit_test(head_norms_match_with_one_plus_the_weight_and_without_keys),
        cmocka_unit_test(partial_interleaved_and_scaled_rotations_match),
        cmocka_unit_test(heads_are_grouped_into_queries_keys_and_values),
        cmocka_unit_test(soft_caps_match_in_attention_and_in_the_head),
        cmocka_unit_test(no_op_swallows_a_nan),
    };
    return cmocka_run_group_tests(tests, rigs_open, rigs_close);
}
