// The frame and the style sheet of every page, and the escaping of text.
#include "report/page.h"

#include "base/file.h"
#include "base/text.h"

#include <string.h>
#include <sys/stat.h>

#define OPENING "<!DOCTYPE html>\n<!-- Written by Shardline -->\n"

static const char *const openings[] = {
    [PAGE_OF_ONE] = OPENING,
    [PAGE_OF_COMPARISON] = OPENING "<!-- A comparison of runs -->\n",
};

static const char head[] =
    "<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
    "<meta http-equiv=\"Content-Security-Policy\" "
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n";

static const char style[] =
    ":root{color-scheme:light dark;--page:#f5f6f8;--card:#fff;--ink:#1b2129;--dim:#5b6675;"
    "--rule:#e1e5ea}\n"
    "@media(prefers-color-scheme:dark){:root{--page:#101318;--card:#1a1f27;--ink:#e6e9ee;"
    "--dim:#9aa5b4;--rule:#2e3642}}\n"
    "body{max-width:1000px;margin:0 auto;padding:24px 12px;background:var(--page);"
    "color:var(--ink);font:15px/1.45 system-ui,sans-serif;overflow-wrap:anywhere}\n"
    "h1{margin:0;font-size:24px}h2{margin:0;font-size:17px}\n"
    "p{margin:4px 0;color:var(--dim);font-size:13px}\n"
    "section,.totals div{padding:12px 16px;background:var(--card);border:1px solid var(--rule);"
    "border-radius:10px}\n"
    "section{margin:12px 0}dl,dd{margin:0}dt{color:var(--dim)}\n"
    ".totals{display:grid;grid-template-columns:repeat(auto-fit,minmax(132px,1fr));gap:8px;"
    "margin:14px 0}\n"
    ".totals div{padding:10px 12px}.totals dt{font-size:12px}.totals "
    "dd{font-size:19px;font-weight:600}\n"
    ".options{columns:280px;column-gap:28px;margin-top:8px;font:13px/1.7 ui-monospace,monospace}\n"
    ".options div{display:flex;justify-content:space-between;gap:12px;break-inside:avoid;"
    "border-bottom:1px solid var(--rule)}.options dt{flex:none}.options dd{text-align:right}\n"
    ".chart{display:block;width:calc(100% - 88px);margin:20px 12px 30px 76px;overflow:visible}\n"
    ".chart svg{overflow:visible}.chart *{vector-effect:non-scaling-stroke}\n"
    "text{fill:var(--dim);font-size:11px}line{stroke:var(--rule)}\n"
    ".mark{stroke:var(--dim);stroke-dasharray:5 4}\n"
    "path,rect,circle{fill:var(--c,transparent)}rect:hover{fill:var(--ink);opacity:.35}\n"
    ".curve{fill:none;stroke:var(--c);stroke-width:1.8;stroke-linejoin:round;"
    "stroke-linecap:round}\n"
    ".lone{stroke-width:6}.band{opacity:.22}\n"
    ".legend{display:flex;flex-wrap:wrap;gap:2px 18px;margin:0;padding:0;list-style:none;"
    "font-size:13px}\n"
    ".legend li:before{content:'';display:inline-block;width:10px;height:10px;margin-right:6px;"
    "border-radius:3px;background:var(--c)}\n"
    ".c0{--c:#3f7fdb}.c1{--c:#8fbcf0}.c2{--c:#ee8f2e}.c3{--c:#9470d4}.c4{--c:#2bb3b1}"
    ".c5{--c:#e9c54a}.c6{--c:#55ad5c}.c7{--c:#e583b4}.c8{--c:#e04f4f}.c9{--c:#a67c5b}"
    ".c10{--c:#8c96a3}\n";

static const char comparing_style[] =
    "table{display:block;overflow-x:auto;margin-top:8px;border-collapse:collapse;font-size:13px;"
    "font-variant-numeric:tabular-nums}tbody{display:table;width:100%}\n"
    "th,td{padding:3px 0 3px 18px;border-bottom:1px solid var(--rule);text-align:right;"
    "vertical-align:top;font-weight:400;white-space:nowrap}\n"
    "th:first-child{min-width:130px;padding-left:0;text-align:left;white-space:normal}\n"
    "tr:first-child th,small{color:var(--dim)}small{font-size:12px}\n"
    ".values td{font-family:ui-monospace,monospace}.values td div{min-width:150px;"
    "white-space:normal}\n"
    ".charts{display:grid;grid-template-columns:repeat(auto-fit,minmax(min(380px,100%),1fr))}\n"
    ".charts .chart{width:calc(100% - 76px);margin:14px 16px 20px 60px}\n"
    ".charts p{margin:0 16px 6px 60px;text-align:center}\n"
    "line.phase{stroke:var(--c,var(--ink));stroke-dasharray:2 3}\n"
    ".legend .phase:before{width:0;border-left:2px dotted var(--ink);border-radius:0}\n"
    ".legend .broken:before{content:'×';height:auto;font-weight:700}\n"
    ".cross{fill:var(--c);font-size:22px;font-weight:700;text-anchor:middle}\n"
    ".key:before,.legend .key:before{content:'';display:inline-block;width:18px;height:0;"
    "margin:0 6px 2px 0;border-top:5px solid var(--c);border-radius:0;background:none}\n"
    ".dashed.key:before,.legend .dashed:before{border-top-style:dotted}\n"
    ".series .curve{stroke-width:1.5}.series:hover .curve{stroke-width:3.5}"
    ".series .lone{stroke-width:5}\n"
    ".dashed .curve:not(.lone){stroke-dasharray:5 5}\n";

// They are apart in hue or in lightness, the first ones most, and show on both backgrounds.
static const char *const line_colours[PAGE_LINE_COLOURS] = {
    "#3f7fdb", "#ee8f2e", "#2e9e44", "#dd3838", "#9460d8", "#17b8c4", "#ee7cc0",
    "#96603a", "#c2bb1c", "#7f8894", "#c2188f", "#8fbcf0", "#7fdc5a", "#0b7a75",
    "#ffa99a", "#4a42e0", "#6f7d14", "#cdb0f2", "#f7d36b", "#6fe3bd"};

// Pointing at a key fades the lines of other colours.
static void put_line_styles(FILE *out) {
    for (int32_t index = 0; index < PAGE_LINE_COLOURS; index++)
        fprintf(out, ".l%d{--c:%s}body:has(.key.l%d:hover) .series:not(.l%d){opacity:.1}\n", index,
                line_colours[index], index, index);
}

void page_text(FILE *out, const char *text) {
    char plain[PATH_MAX];
    text_escape(plain, sizeof plain, text);
    for (const char *at = plain; *at; at++) {
        if (strchr("<>&\"'", *at))
            fprintf(out, "&#%d;", *at);
        else
            fputc(*at, out);
    }
}

// This stands in for open_memstream, which silently drops text when it cannot grow.
static ssize_t take_text(void *context, const char *text, size_t size) {
    Page *page = context;
    return bytes_append(&page->pool, &page->text, text, (int64_t)size) ? (ssize_t)size : 0;
}

Status page_begin(Page *page, PageKind kind, const char *title, Error *error) {
    *page = (Page){.kind = kind};
    page->out = fopencookie(page, "w", (cookie_io_functions_t){.write = take_text});
    if (!page->out)
        return FAIL_NO_MEMORY(error);
    fprintf(page->out, "%s%s<style>\n%s%s", openings[kind], head, style, comparing_style);
    put_line_styles(page->out);
    fputs("</style>\n<title>", page->out);
    page_text(page->out, title);
    fputs(" - Shardline</title>\n</head>\n<body>\n<h1>", page->out);
    page_text(page->out, title);
    fputs("</h1>\n", page->out);
    return STATUS_OK;
}

Status page_check_place(const char *path, PageKind kind, bool overwrite, Error *error) {
    struct stat facts;
    if (lstat(path, &facts) != 0 || (S_ISREG(facts.st_mode) && (overwrite || facts.st_size == 0)))
        return STATUS_OK;
    char start[128] = "";
    if (S_ISREG(facts.st_mode))
        TRY(file_read_start(path, start, sizeof start - 1, error));
    if (text_starts_with(start, openings[kind]))
        return STATUS_OK;
    if (kind == PAGE_OF_COMPARISON && S_ISREG(facts.st_mode))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s exists and is not a page that shardline report wrote; give another --out, "
                    "or --overwrite",
                    path);
    return FAIL(error, STATUS_BAD_INPUT,
                "%s exists and is not a page that Shardline wrote; move it, or write elsewhere",
                path);
}

Status page_end(Page *page, Status status, const char *path, bool overwrite, Error *error) {
    fputs("</body>\n</html>\n", page->out);
    fclose(page->out); // only memory can fail it, and the pool says so
    if (status == STATUS_OK)
        status = page->pool.failed ? FAIL_NO_MEMORY(error)
                                   : page_check_place(path, page->kind, overwrite, error);
    if (status == STATUS_OK)
        status = file_write_whole(path, page->text.items, page->text.count, error);
    pool_free(&page->pool);
    return status;
}
