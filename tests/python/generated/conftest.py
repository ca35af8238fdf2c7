import os

import pytest
import torch

from generated.search import Search, is_usable


@pytest.fixture
def search_on(request, tmp_path):
    """Makes the test's Search, and counts the cases that it ran."""
    searches = []

    def new_search(device):
        # A worker whose GPU context is lost would fail all that is left. pytest-xdist replaces one that exits.
        if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized() and not is_usable(device):
            os._exit(1)
        searches.append(Search(device, tmp_path / "running_case.txt"))
        return searches[-1]

    yield new_search
    for search in searches:
        request.node.user_properties.append(("cases", (search.device, search.count, search.failures)))
