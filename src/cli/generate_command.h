// The generate command's work, and its output.
#pragma once

#include "job/run.h"

Status generate_and_print(Run *run, Error *error); // collective; rank 0 prints
