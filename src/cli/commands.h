// The commands. Each is a set-up, whose failure blames the input, and then its work. Each prints
// any error once, and returns the exit status.
#pragma once

#include "cli/display.h"
#include "engine/engine.h"
#include "engine/feeding/datasets.h"

enum { EXIT_DONE = 0, EXIT_FAILED = 1, EXIT_BAD_INPUT = 2, EXIT_STOPPED = 75 };

// Training, evaluating and generating are collective.
int command_train(const Options *options, const World *world);
int command_eval(const Options *options, const World *world);
int command_generate(const Options *options, const World *world);

// The other commands are for a lone process.
int command_plan(const Options *options, const World *world);
int command_tokenize(const Options *options, const World *world);
int command_export(const Options *options);
int command_report(const Options *options);

void command_print_error(const Error *error);

// Prints the error and ends all ranks, if the others may be waiting for this one.
void command_abort_if_stranded(const Engine *engine, Display *display, const Error *error);

// Clears the display, and prints the error of a command that has failed.
void command_conclude(int exit_status, Display *display, const Error *error);

// Concludes a command that has no set-up apart from its work, and gives its exit status.
int command_end(Status status, Display *display, const Error *error);

// These fail if any of a command's result could not be written to standard output. Printing
// releases the object, and takes NULL to mean that memory ran out.
Status result_flush(Error *error);
Status result_print_json(json_t *object, Error *error);

// What the commands have in common whose result goes to standard output.
typedef struct {
    Display display; // on standard error
    Engine engine;
    Datasets datasets;
    Error error;
} Query;

// The query must not move afterwards. Closing it concludes the command, and returns `exit_status`.
void query_open(Query *query, Purpose purpose, const Options *options, const World *world);
int query_close(Query *query, int exit_status);

// Opens the engine and any data, and plans for that data.
Status query_plan(Query *query, Error *error);
void query_show_examples(Query *query); // sums up the data, if it is examples
