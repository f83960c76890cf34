"""A minute of the sweep's fixed seeds, and planted faults that its checks must find."""

import subprocess
from dataclasses import replace

import consumers
import numpy as np
import pytest
from consumers import micro
from harness import ROOT, convert, freeze, normal
from sweep import compare, shrink, truth
from sweep.generate import generate
from sweep.program import Input, Program, Step
from sweep.trial import Outcome

SEEDS = range(250)


def test_fixed_seeds():
    command = [ROOT / "converter-tests/sweep", str(SEEDS.start), str(len(SEEDS)), "--verbose"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    lines = done.stdout.splitlines()
    faults = [line for line in lines if not line.startswith(("passed", "refused", "skipped"))]
    assert done.returncode == 0, "\n".join(faults) + done.stderr
    # A converter that refused everything would have no faults.
    assert sum(line.startswith("passed") for line in lines) > 0.7 * len(SEEDS)


def program_of(*codes, center=0.0, spread=1.0):
    steps = [Step(f"v{number}", code, "relative") for number, code in enumerate(codes)]
    inputs = [Input("x0", "float32", ["n", 16], center, spread)]
    return Program(0, "float", "default", False, inputs, steps, [steps[-1].name])


def test_a_seed_gives_one_program_which_survives_printing():
    for seed in range(5):
        assert Program.from_json(generate(seed).to_json()) == generate(seed)


@pytest.mark.parametrize(("factor", "wrong"), [(1 + 1e-6, False), (1 + 3e-4, True), (np.nan, True)])
def test_a_well_conditioned_result_must_be_close(factor, wrong):
    samples = truth.samples(program_of("x0 * 3"), 4)
    results = [sample.outputs["v0"] * factor for sample in samples]
    assert bool(compare.wrong_value("v0", samples, results)) == wrong


def test_cancellation_is_allowed_for():
    samples = truth.samples(program_of("x0 + 1000", "v0 - 1000", spread=1e-3), 4)
    assert not compare.wrong_value("v1", samples, [sample.inputs["x0"] for sample in samples])


def test_cancellation_within_a_step_is_allowed_for():
    samples = truth.samples(program_of("x0 * 3 + (0.1 - x0 * 3)", center=1e8), 4)
    assert not compare.wrong_value("v0", samples, [sample.outputs["v0"] + 0.1 for sample in samples])


def test_only_elements_at_a_jump_may_cross_it():
    at_jump = truth.samples(program_of("x0 / 3", "tf.floor(v0)", center=3, spread=0), 4)
    assert not compare.wrong_value("v1", at_jump, [sample.outputs["v1"] - 1 for sample in at_jump])
    clear = truth.samples(program_of("x0 / 3", "tf.floor(v0)", center=4, spread=0), 4)
    assert compare.wrong_value("v1", clear, [sample.outputs["v1"] - 1 for sample in clear])


@pytest.mark.parametrize(("printed_db", "overstated"), [(30, False), (42, False), (47, True), (999, True)])
def test_a_printed_ratio_is_held_to_the_real_one(printed_db, overstated):
    samples = truth.samples(program_of("x0 * 3"), 24)
    at_40_db = [sample.outputs["v0"] * 1.01 for sample in samples]
    assert bool(compare.overstated_ratio("v0", samples, at_40_db, printed_db)) == overstated


def test_shrinking_keeps_only_the_step_at_fault(monkeypatch):
    def fails_on_tanh(program):
        return Outcome("wrong" if any("tanh" in step.code for step in program.steps) else "passed")

    monkeypatch.setattr(shrink, "try_program", fails_on_tanh)
    program = replace(program_of("x0 * 3", "tf.tanh(v0)", "v1 + x0"), mode="int8", platform="2.14")
    shrunk = shrink.shrink(shrink.Finding(program, Outcome("wrong"))).program
    assert [step.name for step in shrunk.steps] == ["v1"]
    assert (shrunk.mode, shrunk.platform, shrunk.inputs[0].shape) == ("float", "default", [1, 1])


def test_a_consumer_keeps_its_worker_until_it_dies():
    x = normal(4)
    path = convert(*freeze(lambda x: -x, x), "--target", "micro").path
    micro.run(path, [[x]])
    worker = consumers.worker_for(micro.__name__)
    with pytest.raises(AssertionError, match="missing"):
        micro.run(path.with_name("missing"), [[x]])
    assert consumers.worker_for(micro.__name__) is worker

    worker.process.kill()
    worker.process.wait()
    np.testing.assert_array_equal(micro.run(path, [[x]]), [[-x]])
