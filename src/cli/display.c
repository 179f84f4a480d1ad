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
    int room = (columns > 0 ? columns : 80) - 1;
    int cells = (int)size_min(LONGEST_BAR, room - (int)strlen(label) - (int)strlen(figures) - 3);
    fputc('\r', display->out);
    room -= fprintf(display->out, "%.*s", room, label);
    if (cells >= SHORTEST_BAR) {
        fputc(' ', display->out);
        for (int cell = 0; cell < cells; cell++) {
            bool filled = cell < (int)(fraction * cells);
            fputs(display->unicode ? (filled ? "█" : "░") : (filled ? "#" : "-"), display->out);
        }
    }
    if (room > 2)
        fprintf(display->out, "  %.*s", room - 2, figures);
    fputs("\033[K", display->out);
    fflush(display->out);
    display->bar_visible = true;
}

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
        display_line(display, "%s  %s", label, figures);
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
    int used = snprintf(figures, sizeof figures, "%s", amount(done).text);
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

void display_step(Display *display, const StepMetrics *metrics, int64_t steps) {
    if (!display->out)
        return;
    // The first step, which touches all the memory, is soon forgotten.
    double weight = fmax(0.1, 1 / fmax(1, (double)display->steps_shown++));
    double speed = (double)metrics->tokens / fmax(metrics->seconds, 1e-9);
    display->step_seconds += weight * (metrics->seconds - display->step_seconds);
    display->tokens_per_second += weight * (speed - display->tokens_per_second);

    char label[64];
    char figures[192];
    int digits = snprintf(label, sizeof label, "%" PRId64, steps);
    snprintf(label, sizeof label, "step %*" PRId64 "/%" PRId64, digits, metrics->step, steps);
    snprintf(figures, sizeof figures, "loss %.4f  %s tokens/s  %s  %s left", metrics->outcome.loss,
             words_count(llround(display->tokens_per_second)).text,
             text_bytes(metrics->peak_memory).text,
             words_duration(display->step_seconds * (double)(steps - metrics->step)).text);
    bool last = metrics->step == steps;
    bool forced = last || display->steps_shown == 1 || steps <= STEPS_ALL_LOGGED;
    show(display, forced, label, (double)metrics->step / (double)steps, figures);
    if (last && display->bar_visible) {
        fputc('\n', display->out);
        display->bar_visible = false;
    }
}
