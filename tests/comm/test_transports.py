"""The collectives are right over each of MPI's transports."""

import pytest
from harness.programs import tool


@pytest.mark.parametrize(
    "variables",
    [
        {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"},
        {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"},
    ],
    ids=["shared memory without single copy", "tcp"],
)
def test_collectives_are_right_over_other_transports(variables):
    result = tool("collectives", 3, env=variables, status=None)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.endswith("checks on 3 ranks\n")
