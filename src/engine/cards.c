// Lists the cards, finds one by the name that its driver gives, and scales the planner's rates.
#include "engine/cards.h"

#include "base/size.h"
#include "device/cuda/target.h"

#include <fnmatch.h>
#include <stddef.h>

const Card cards[CARD_COUNT] = {
    [CARD_H100] = {"H100", "*H100*", 80 * GIB, 67e12, 989e12, 3350e9, 450e9, 64e9},
    [CARD_H200] = {"H200", "*H200*", 141 * GIB, 67e12, 989e12, 4800e9, 450e9, 64e9},
    [CARD_A100] = {"A100", "*A100*80GB*", 80 * GIB, 19.5e12, 312e12, 2039e9, 300e9, 32e9},
    [CARD_A100_40GB] = {"A100 40GB", "*A100*40GB*", 40 * GIB, 19.5e12, 312e12, 1555e9, 300e9, 32e9},
    // Error correction takes 3 of its 48 GiB.
    [CARD_L40S] = {"L40S", "*L40S*", 45 * GIB, 91.6e12, 362e12, 864e9, 32e9, 32e9},
    [CARD_RTX4090] = {"RTX 4090", "*RTX 4090", 24 * GIB, 82.6e12, 165e12, 1008e9, 32e9, 32e9},
    [CARD_RTX3090] = {"RTX 3090", "*RTX 3090", 24 * GIB, 35.6e12, 71e12, 936e9, 32e9, 32e9},
};

const Card *card_find(const char *driver_name) {
    for (const Card *card = cards; card < cards + CARD_COUNT; card++)
        if (fnmatch(card->pattern, driver_name, 0) == 0)
            return card;
    return NULL;
}

// The CUDA target's rates are an A100's. Another card is taken to reach as much of its own peaks.
Target card_target(const Card *card, bool deterministic) {
    const Card *a100 = &cards[CARD_A100];
    Target target = cuda_target(deterministic);
    target.flops_per_second[TYPE_FP32] *= card->fp32_flops / a100->fp32_flops;
    target.flops_per_second[TYPE_BF16] *= card->bf16_flops / a100->bf16_flops;
    target.flops_per_second[TYPE_FP16] *= card->bf16_flops / a100->bf16_flops;
    target.memory_bytes_per_second *= card->memory_bandwidth / a100->memory_bandwidth;
    target.link_bytes_per_second *= card->link_bandwidth / a100->link_bandwidth;
    target.offload_bytes_per_second *= card->host_bandwidth / a100->host_bandwidth;
    return target;
}
