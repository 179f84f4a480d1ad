// The GPUs whose memory and rates the planner knows.
#pragma once

#include "graph/target.h"
#include "options/options.h"

// Peaks from NVIDIA's data sheets, for the SXM form where there is one.
typedef struct {
    const char *name;
    const char *pattern; // a glob of the names that the driver gives it
    int64_t memory_bytes;
    double fp32_flops, bf16_flops; // the second dense, with fp32 accumulation
    double memory_bandwidth;
    double link_bandwidth, host_bandwidth; // one way: NVLink or else PCIe, and PCIe
} Card;

extern const Card cards[CARD_COUNT];

const Card *card_find(const char *driver_name); // NULL for one that is not listed

Target card_target(const Card *card, bool deterministic);
