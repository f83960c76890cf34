import os
import zlib

import numpy as np
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# TensorFlow turns oneDNN on for some processors. Its kernels give empty tensors wrong shapes, and take fewer axes.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"


@pytest.fixture(autouse=True)
def seeded(request):
    """Each test gets the same numbers whichever tests run before it."""
    import harness
    import tensorflow as tf

    seed = zlib.crc32(request.node.name.encode())
    harness.rng.bit_generator.state = np.random.PCG64(seed).state
    tf.keras.utils.set_random_seed(seed % 2**31)
