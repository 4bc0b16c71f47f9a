import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_frames():
    torch._dynamo.reset()
