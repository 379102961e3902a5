import importlib.util

import pytest


@pytest.fixture(autouse=True)
def _one_thread():
    """The models here are tiny: more threads only wait for each other."""
    if importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(1)
