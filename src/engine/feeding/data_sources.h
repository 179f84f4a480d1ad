// Where the files of --data and --eval-data come from: downloads those on the Hub, once a job.
#pragma once

#include "data/read/file_choice.h"
#include "engine/model_files.h"
#include "hub/hub.h"

// Set `saved_pins` on resuming, and zero the rest.
typedef struct {
    HubPins saved_pins; // the commits that the run began with; borrowed

    Pool pool;
    HubPins pins; // the same on every rank
    FetchedList files;
    bool fetched;
} DataSources;

// Collective. Only the first call does anything.
Status data_sources_fetch(DataSources *sources, const ModelFiles *model, Error *error);
void data_sources_close(DataSources *sources);

// The result refers to the sources and the options.
FileChoice data_sources_choice(const DataSources *sources, const Options *options, bool for_eval);
