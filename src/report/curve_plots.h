// One run's curves and sources, as sections of a page.
#pragma once

#include "report/curves.h"

#include <stdio.h>

void curve_plots_draw(FILE *out, const Curves *curves);
