// Draws progress bars, or prints progress lines at a pace that suits a log.
#include "cli/display.h"

#include "cli/words.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum {
    SHORTEST_BAR = 8,
    LONGEST_BAR = 30,
    USUAL_COLUMNS = 80,
    STEPS_ALL_LOGGED = 200, // a run this short gets a line for every step
};

static const double redraw_seconds = 0.1;
static const double log_seconds = 5;

// Not fileno, which the streams of output_protect lack.
static int descriptor_of(const FILE *out) {
    return out == stdout ? STDOUT_FILENO : STDERR_FILENO;
}

static int terminal_columns(FILE *out) {
    struct winsize size;
    return ioctl(descriptor_of(out), TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

// mpirun gives a rank a pseudo-terminal even when its own output is a file. That one has no size,
// and standard error is then a pipe.
static bool is_terminal(FILE *out) {
    const char *kind = getenv("TERM");
    return isatty(descriptor_of(out)) && (terminal_columns(out) > 0 || isatty(STDERR_FILENO)) &&
           !(kind && strcmp(kind, "dumb") == 0);
}

static bool locale_is_unicode(void) {
    static const char *const variables[] = {"LC_ALL", "LC_CTYPE", "LANG"};
    for (int32_t index = 0; index < COUNT_OF(variables); index++) {
        const char *locale = getenv(variables[index]);
        if (locale && *locale)
            return strcasestr(locale, "utf-8") || strcasestr(locale, "utf8");
    }
    return false;
}

void display_clear(Display *display) {
    if (display->bar_visible) {
        fputs("\r\033[K", display->out);
        fflush(display->out);
    }
    display->bar_visible = false;
}

void display_line(Display *display, const char *format, ...) {
    if (!display->out)
        return;
    display_clear(display);
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(display->out, "%s\n", words_escape(line).text);
    fflush(display->out);
}

// Never fills the last column: a line that wrapped could not be drawn over.
static void draw_bar(Display *display, const char *label, double fraction, const char *figures) {
    int columns = terminal_columns(display->out);
    int room = (columns > 0 ? columns : USUAL_COLUMNS) - 1;
    int cells = (int)size_min(LONGEST_BAR, room - (int)strlen(label) - (int)strlen(figures) - 1);
    fputc('\r', display->out);
    room -= fprintf(display->out, "%.*s", room, label);
    if (cells >= SHORTEST_BAR) {
        fputc(' ', display->out);
        for (int cell = 0; cell < cells; cell++) {
            bool filled = cell < (int)(fraction * cells);
            fputs(display->unicode ? (filled ? "█" : "░") : (filled ? "#" : "-"), display->out);
        }
    }
    fprintf(display->out, "%.*s", room, figures);
    fputs("\033[K", display->out);
    fflush(display->out);
    display->bar_visible = true;
}

// The figures begin with the gap that sets them off.
static void show(Display *display, bool forced, const char *label, double fraction,
                 const char *figures) {
    double now = clock_seconds();
    bool due = display->terminal
                   ? !display->bar_visible || now - display->drawn_at >= redraw_seconds
                   : now - display->drawn_at >= log_seconds;
    if (!due && !forced)
        return;
    display->drawn_at = now;
    if (display->terminal)
        draw_bar(display, label, fraction, figures);
    else
        display_line(display, "%s%s", label, figures);
}

static void show_task(void *context, const char *task, ProgressUnit unit, int64_t done,
                      int64_t total) {
    Display *display = context;
    double now = clock_seconds();
    if (strncmp(display->task, task, sizeof display->task - 1) != 0) {
        snprintf(display->task, sizeof display->task, "%s", task);
        display->task_began = now;
    }
    double elapsed = now - display->task_began;
    if (done == total) {
        display->task[0] = '\0';
        display_clear(display);
        return;
    }
    if (!display->terminal && elapsed < log_seconds)
        return;
    ShortText (*amount)(int64_t) = unit == PROGRESS_BYTES ? text_bytes : words_count;
    double fraction = total > 0 ? (double)done / (double)total : 0;
    char figures[128];
    int used = snprintf(figures, sizeof figures, "  %s", amount(done).text);
    if (total > 0)
        used +=
            snprintf(figures + used, sizeof figures - (size_t)used, " of %s", amount(total).text);
    if (fraction > 0 && fraction < 1 && elapsed > 1)
        snprintf(figures + used, sizeof figures - (size_t)used, "  %s left",
                 words_duration(elapsed * (1 - fraction) / fraction).text);
    show(display, false, task, fraction, figures);
}

static void show_note(void *context, const char *line) {
    display_line(context, "%s", line);
}

void display_open(Display *display, FILE *out) {
    *display = (Display){.out = out};
    if (!out)
        return;
    display->progress = (Progress){display, show_task, show_note};
    display->terminal = is_terminal(out);
    display->unicode = locale_is_unicode();
}

// Each gives up something more than the one before. A log's lines go no further than the third.
enum {
    WITH_EVERYTHING,
    WITHOUT_MEMORY,
    WITH_NARROW_GAPS,
    WITH_SHORT_UNIT,
    WITHOUT_SPEED,
    WITHOUT_LEARNING_RATE,
    WITHOUT_EPOCH,
    WITHOUT_EVAL_LOSS,
};

// "987", "1.2k", "35k"
static ShortText brief_count(double count) {
    ShortText out;
    const char *prefix = count >= 999.5e3 ? "M" : count >= 999.5 ? "k" : "";
    count /= *prefix == 'M' ? 1e6 : *prefix ? 1e3 : 1;
    snprintf(out.text, sizeof out.text, "%.*f%s", count < 9.95, count, prefix);
    return out;
}

// "1.8e-4"
static ShortText brief_learning_rate(double rate) {
    ShortText out;
    snprintf(out.text, sizeof out.text, "%.1e", rate);
    char *zero = strstr(out.text, "e-0");
    if (zero)
        memmove(zero + 2, zero + 3, strlen(zero + 3) + 1);
    return rate == 0 ? (ShortText){"0"} : out;
}

static void write_figures(const Display *display, const StepMetrics *metrics, const RunView *run,
                          char *out, size_t size) {
    const StepSums *sums = &display->unlogged;
    double loss = sums->weight > 0 ? sums->loss / sums->weight : metrics->outcome.loss;
    double speed =
        sums->seconds > 0 ? sums->input_tokens / sums->seconds : display->tokens_per_second;
    int32_t brevity = display->brevity;
    const char *gap = brevity < WITH_NARROW_GAPS ? "  " : " ";
    int decimals = brevity < WITH_NARROW_GAPS ? 4 : 3;
    *out = '\0';
    if (metrics->epoch > 0 && brevity < WITHOUT_EPOCH)
        text_append(out, size, "%sepoch %.2f", gap, metrics->epoch);
    text_append(out, size, "%sloss %.*f", gap, decimals, loss);
    if (metrics->has_accuracy && brevity < WITHOUT_EVAL_LOSS)
        text_append(out, size, "%saccuracy %.2f", gap,
                    sums->weight > 0 ? sums->accuracy / sums->weight : metrics->outcome.accuracy);
    if (run->evaluated && brevity < WITHOUT_EVAL_LOSS)
        text_append(out, size, "%seval %.*f", gap, decimals, run->eval_loss);
    if (brevity < WITHOUT_LEARNING_RATE)
        text_append(out, size, "%slr %s", gap, brief_learning_rate(metrics->learning_rate).text);
    if (brevity < WITHOUT_SPEED)
        text_append(
            out, size, "%s%s %s/s", gap,
            (brevity < WITHOUT_MEMORY ? words_count(llround(speed)) : brief_count(speed)).text,
            brevity < WITH_SHORT_UNIT ? "tokens" : "tok");
    if (brevity < WITHOUT_MEMORY)
        text_append(out, size, "%s%s", gap, text_bytes(metrics->peak_memory).text);
    double left = display->step_seconds * (double)(run->steps - metrics->step);
    text_append(out, size, "%s%s left", gap,
                words_duration(run->last ? 0 : left + run->other_seconds_left).text);
}

// Memory is shown only where it leaves room for a bar too.
static void fit_figures(Display *display, const StepMetrics *metrics, const RunView *run,
                        const char *label, char *out, size_t size) {
    int columns = display->terminal ? terminal_columns(display->out) : 0;
    columns = columns > 0 ? columns : USUAL_COLUMNS;
    if (columns != display->columns)
        display->brevity = display->terminal ? WITH_EVERYTHING : WITHOUT_MEMORY;
    display->columns = columns;
    int32_t briefest = display->terminal ? WITHOUT_EVAL_LOSS : WITH_NARROW_GAPS;
    for (;; display->brevity++) {
        write_figures(display, metrics, run, out, size);
        size_t bar = display->brevity == WITH_EVERYTHING ? SHORTEST_BAR + 1 : 0;
        if (strlen(label) + bar + strlen(out) < (size_t)columns || display->brevity == briefest)
            return;
    }
}

// A loss that has an accuracy is a mean over rows, of which the steps have about as many.
static void add_step(StepSums *sums, const StepMetrics *metrics) {
    double weight = metrics->has_accuracy ? 1 : (double)metrics->tokens;
    if (metrics->tokens > 0) {
        sums->loss += metrics->outcome.loss * weight;
        sums->accuracy += metrics->outcome.accuracy * weight;
    }
    sums->weight += weight;
    sums->input_tokens += (double)metrics->input_tokens;
    sums->seconds += metrics->seconds;
}

void display_step(Display *display, const StepMetrics *metrics, const RunView *run) {
    if (!display->out)
        return;
    // The first step, which touches all the memory, is soon forgotten.
    double weight = fmax(0.1, 1 / fmax(1, (double)display->steps_shown++));
    double speed = (double)metrics->input_tokens / fmax(metrics->seconds, 1e-9);
    display->step_seconds += weight * (metrics->seconds - display->step_seconds);
    display->tokens_per_second += weight * (speed - display->tokens_per_second);

    bool at_an_end = run->last || run->pauses || display->steps_shown == 1;
    bool thinned = display->log_every > 0 && !display->terminal;
    if (thinned) {
        add_step(&display->unlogged, metrics);
        if (!at_an_end && metrics->step % display->log_every != 0)
            return;
    }

    char label[64];
    char figures[256];
    int digits = snprintf(label, sizeof label, "%" PRId64, run->steps);
    snprintf(label, sizeof label, "step %*" PRId64 "/%" PRId64, digits, metrics->step, run->steps);
    fit_figures(display, metrics, run, label, figures, sizeof figures);
    display->unlogged = (StepSums){0};
    bool forced = at_an_end || thinned || run->steps <= STEPS_ALL_LOGGED;
    show(display, forced, label, (double)metrics->step / (double)run->steps, figures);
    if (run->last && display->bar_visible) {
        fputc('\n', display->out);
        display->bar_visible = false;
    }
}
