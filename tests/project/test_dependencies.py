"""The programs use nothing of a library that its least version, in CMakeLists.txt, lacks."""

import re

from harness import programs

# From Jansson's list of changes.
NEW_IN_JANSSON_2_14 = re.compile(r"json_object_(getn|setn\w*|deln|iter_key_len)\b")


def test_nothing_of_jansson_is_newer_than_2_13():
    symbols = programs.run(["nm", "--dynamic", "--undefined-only", programs.SHARDLINE]).stdout
    assert "json_object_get" in symbols
    assert not NEW_IN_JANSSON_2_14.findall(symbols)
