// Holds a row to its limits.
#include "data/read/cells.h"

#include "base/text.h"

#include <inttypes.h>

Status cells_add(Cells *row, Cell cell, Error *error) {
    cell.size = row->text.count - cell.value;
    cells_put(row, '\0');
    TRY(cells_check(row, error));
    if (row->cells.count == CELL_LIMIT)
        return REFUSE_ROW(row, error,
                          "the row has more than the limit of %d fields; remove the unused ones",
                          CELL_LIMIT);
    return ARRAY_PUSH(&row->pool, &row->cells, cell) ? STATUS_OK : FAIL_NO_MEMORY(error);
}

Status cells_check(const Cells *row, Error *error) {
    if (row->too_large)
        return REFUSE_ROW(row, error,
                          "the row is larger than the limit of %s; if no quote or bracket is left "
                          "open, divide it, or save so long a text as a .txt file",
                          text_bytes(RECORD_SIZE_LIMIT).text);
    return POOL_STATUS(&row->pool, error);
}

void cells_locate(const Cells *row, Error *error) {
    error_prefix(error, "%s, line %" PRId64, row->path, row->line);
}
