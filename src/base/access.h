// Who may use a file or folder: whatever takes another's place also takes its permissions.
#pragma once

// Gives `to` the owner, group, mode and access lists of `from`, as far as this user may. It never
// lets in anybody whom `from` keeps out. Does nothing if `from` does not exist or is of another
// kind. A folder stays writable for its owner.
void access_copy(const char *from, const char *to);
