"""Runs the CUDA tests and the benchmark, and writes what they found into one JSON file."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from tbps.utils.directory import write_json
from tests.cuda.launch import checks, processes, real_gpus

ROOT = Path(__file__).parents[2]
BENCHMARKS = ("nafs_step", "dual_step", "local_score", "nafs_memory", "worker_time")
TEST_SHARE = 0.55  # of the time; the benchmarks get whatever is left


class Job:
    """A process that is stopped, with its children, if it outlasts the deadline."""

    def __init__(self, line, environment=None):
        self.out, self.err = tempfile.TemporaryFile("w+"), tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            line, env=environment, cwd=ROOT, stdout=self.out, stderr=self.err, start_new_session=True
        )

    def finish(self, deadline):
        """The outcome and the standard output. Unless it passed, the end of all output."""
        try:
            outcome = "failed" if self.process.wait(max(0, deadline - time.monotonic())) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            outcome = "out of time"
        with self.out, self.err:
            self.out.seek(0)
            self.err.seek(0)
            return outcome, self.out.read() if outcome == "passed" else (self.out.read() + self.err.read())[-6000:]


def outcomes(report, group):
    found = {}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else []:
        marks = {child.tag for child in case}
        if case.get("classname").endswith(group):
            found[case.get("name")] = "failed" if marks & {"failure", "error"} else "skipped" if marks else "passed"
    return found


def run_tests(pattern, folder, deadline):
    jobs, results = [], {}
    for groups in processes():  # their models are tiny, so they can share the GPUs
        (line, environment), report = checks(groups), folder / groups[0]
        job = Job([*line, "-k", pattern, "--junitxml", report], environment)
        jobs.append((job, groups, report, environment["TBPS_CUDA_CHECKS"]))
    for job, groups, report, kind in jobs:
        outcome, output = job.finish(deadline)
        for group in groups:
            results[group] = {"gpus": kind, "outcome": outcome, "tests": outcomes(report, group), "output": output}
            print(f"{group}, on {kind} GPUs: {outcome}", flush=True)
    return results


def run_benchmarks(names, deadline):
    results = {}
    for name in names:
        outcome, output = Job([sys.executable, "benchmarks/run.py", name, "--json"]).finish(deadline)
        results[name] = {"outcome": outcome} | (json.loads(output) if outcome == "passed" else {"output": output})
        print(f"{name}: {outcome}", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(prog="gpu_check.sh", description=__doc__)
    parser.add_argument("--out", default="gpu_check.json", help="default: gpu_check.json")
    parser.add_argument("--pretend", action="store_true", help="with no GPU, test on pretend ones and time the CPU")
    parser.add_argument("--tests", default="", metavar="PATTERN", help="only the tests whose names match")
    parser.add_argument("--benchmarks", nargs="*", default=BENCHMARKS, metavar="NAME", help="only these")
    parser.add_argument("--seconds", type=float, default=580, help="the time limit (default: 580)")
    options = parser.parse_args()
    started = time.monotonic()
    if not real_gpus() and not options.pretend:
        parser.exit(2, "error: PyTorch can use no GPU here. See docs/devices.md, or add --pretend.\n")
    found = {"gpus": real_gpus(), "versions": {name: version(name) for name in ("tbps", "torch", "transformers")}}
    with tempfile.TemporaryDirectory() as folder:
        found["tests"] = run_tests(options.tests, Path(folder), started + TEST_SHARE * options.seconds)
    found["benchmarks"] = run_benchmarks(options.benchmarks, started + options.seconds)
    parts = [*found["tests"].values(), *found["benchmarks"].values()]
    found |= {"passed": all(part["outcome"] == "passed" for part in parts), "seconds": time.monotonic() - started}
    write_json(found, options.out)
    print(f"Wrote {options.out}")
    return 0 if found["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
