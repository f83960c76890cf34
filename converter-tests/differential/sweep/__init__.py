"""A seeded sweep: random programs, converted in every mode and for every platform, and run on the real runtimes.

`generate` turns a seed into a `program`, out of `recipes`. `truth` runs it on TensorFlow, `trial` converts it and runs
the file, and `compare` judges the results. `shrink` cuts a failing program down to what shows the fault.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
