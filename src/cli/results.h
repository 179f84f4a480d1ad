// Results on standard output: a plan or an evaluation, for people or as JSON.
#pragma once

#include "job/run.h"

void report_plan_summary(const Run *run); // a few lines, before training
void report_plan_table(const Run *run);
Status report_plan_json(const Run *run, Error *error);

void report_evaluation(const Evaluation *evaluation);
Status report_evaluation_json(const Evaluation *evaluation, Error *error);

Status report_json(json_t *object, Error *error); // releases it; NULL means that memory ran out

Status report_flush(Error *error); // fails if any of the output could not be written
