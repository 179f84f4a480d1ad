// The table of one instruction set's kernels.
#include "device/cpu/kernels/kernels.h"

const KernelSet ISA(kernels) = {
    .ops =
        {
            [OP_EMBED] = ISA(embed),
            [OP_EMBED_BACKWARD] = ISA(embed),
            [OP_LINEAR] = ISA(linear),
            [OP_LINEAR_BACKWARD] = ISA(linear),
            [OP_LINEAR_WEIGHT_BACKWARD] = ISA(linear),
            [OP_NORM] = ISA(norm),
            [OP_NORM_BACKWARD] = ISA(norm_backward),
            [OP_QK_NORM] = ISA(qk_norm),
            [OP_QK_NORM_BACKWARD] = ISA(qk_norm_backward),
            [OP_ROPE] = ISA(rope),
            [OP_ROPE_BACKWARD] = ISA(rope),
            [OP_ATTENTION] = ISA(attention),
            [OP_ATTENTION_BACKWARD] = ISA(attention_backward),
            [OP_CACHED_ATTENTION] = ISA(cached_attention),
            [OP_HEAD_LOSS] = ISA(head),
            [OP_HEAD_LOGITS] = ISA(head_logits),
            [OP_HEAD_VALUES] = ISA(head),
            [OP_HEAD_VALUES_BACKWARD] = ISA(head),
            [OP_PAIR_LOSS] = ISA(pair_loss),
        },
    .light = ISA(light),
    .add_squares = ISA(add_squares),
    .update = ISA(update),
    .convert = ISA(convert),
    .orthogonalise = ISA(orthogonalise),
};
