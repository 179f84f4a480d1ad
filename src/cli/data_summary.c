// Puts a dataset's facts into words.
#include "cli/data_summary.h"

#include "base/text.h"
#include "cli/words.h"

static void show_examples(Display *display, const char *label, DatasetFacts facts, int64_t seq_len,
                          const char *ending) {
    bool pairs = objective_sides(facts.objective) == 2;
    const char *unit = pairs ? "pair" : "row";
    display_line(display, "%-8s %s %s%s, %s %stoken%s; %s cut, %s dropped%s", label,
                 words_count(facts.rows).text, unit, words_plural(facts.rows),
                 words_count(facts.targets).text,
                 objective_scores(facts.objective) ? "" : "target ", words_plural(facts.targets),
                 words_count(facts.cut).text, words_count(facts.dropped).text, ending);
    int64_t overlong = facts.cut + facts.dropped;
    char fate[96] = ""; // rows are as long as the limit only if some were cut to it
    if (facts.cut > 0)
        snprintf(fate, sizeof fate, " in %s positions, and lost the end",
                 words_count(seq_len).text);
    if (overlong > 0)
        display_line(display, "%-8s %s %s%s did not fit%s; see --overlong", "",
                     words_count(overlong).text, pairs ? "pair" : "example", words_plural(overlong),
                     fate);
    if (facts.divided > 0)
        display_line(display,
                     "%-8s %s text%s longer than %s positions, and split into several rows", "",
                     words_count(facts.divided).text, facts.divided == 1 ? " is" : "s are",
                     words_count(seq_len).text);
    if (facts.origins.skipped > 0)
        display_line(display, "%-8s %s bad row%s skipped", "",
                     words_count(facts.origins.skipped).text, words_plural(facts.origins.skipped));
    if (facts.left_out > 0)
        display_line(display, "%-8s %s %s%s left out, for %s", "", words_count(facts.left_out).text,
                     unit, words_plural(facts.left_out),
                     pairs ? "equal sides or a side without a target" : "having no token");
    if (facts.idle > 0)
        display_line(display, "%-8s %s row%s no target; see shardline tokenize --show", "",
                     words_count(facts.idle).text, facts.idle == 1 ? " has" : "s have");
    if (facts.unanswered > 0)
        display_line(display, "%-8s %s row%s an empty completion, which teaches saying nothing", "",
                     words_count(facts.unanswered).text, facts.unanswered == 1 ? " has" : "s have");
}

static void show_classes(Display *display, Names classes, const Labels *labels) {
    enum { MOST_LISTED = 10 };
    char list[800] = "";
    for (int32_t class = 0; classes.count <= MOST_LISTED && class < classes.count; class ++) {
        int64_t rows = 0;
        for (int32_t i = 0; i < labels->list.count; i++)
            rows += labels->list.items[i].class == class ? labels->list.items[i].rows : 0;
        text_append(list, sizeof list, "%s %s (%s row%s)", class > 0 ? "," : ":",
                    words_escape(classes.items[class]).text, words_count(rows).text,
                    words_plural(rows));
    }
    display_line(display, "%-8s %s classes%s", "", words_count(classes.count).text, list);
}

static void show_source(Display *display, const char *label, const Dataset *dataset,
                        int64_t seq_len, const char *ending) {
    DatasetFacts facts = dataset_facts(dataset);
    if (facts.examples)
        show_examples(display, label, facts, seq_len, ending);
    else if (facts.endless)
        display_line(display, "%-8s random tokens%s", label, ending);
    else
        display_line(display, "%-8s %s tokens in %s row%s%s", label,
                     words_count(facts.targets).text, words_count(facts.rows).text,
                     words_plural(facts.rows), ending);
    if (facts.classes.count > 0)
        show_classes(display, facts.classes, dataset_labels(dataset));
}

void data_summary_show(Display *display, const char *label, const Mixture *data, int64_t seq_len,
                       const char *ending, int64_t rows) {
    if (data->count == 1 && !data->weighted) {
        show_source(display, label, data->sources[0].dataset, seq_len, ending);
        return;
    }
    display_line(display, "%-8s %d source%s%s", label, data->count, words_plural(data->count),
                 ending);
    for (const MixedSource *source = data->sources; source < data->sources + data->count;
         source++) {
        char about[512] = "";
        double share = (double)source->weight / (double)MIXTURE_WEIGHT;
        text_append(about, sizeof about, "; from %.400s", words_escape(source->name).text);
        if (data->weighted)
            text_append(about, sizeof about, ", %.3g%% of the rows", 100 * share);
        if (data->weighted && rows > 0)
            text_append(about, sizeof about, ", %.2f epochs",
                        share * (double)rows / (double)dataset_facts(source->dataset).rows);
        show_source(display, "", source->dataset, seq_len, about);
    }
}
