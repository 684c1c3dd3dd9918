"""Runs models for the differential test, in a process of its own, so that an abort or a hang is one more failure."""

import contextlib
import faulthandler
import os
import pickle
import re
import resource
import subprocess
import sys
import tempfile
import traceback

_MOST_SECONDS = 600  # For one model.
_CAPPED_SECONDS, _CAPPED_BYTES = 60, 3 * 2**30
_OPENCL = "OpenCLExecutionProvider"
_OCLGRIND = ["oclgrind", "--data-races", "--local-mem-size", "32768", "--max-wgsize", "256"]
_UNOPTIMISED = ("--build-options", "-cl-opt-disable")
# Beside those of the `provider` fixture.
PATHS = {
    "cuda-double": ("CUDAExecutionProvider", {"libraries": "0"}),
    "cuda-double-libraries": ("CUDAExecutionProvider", {}),
    "oclgrind": (_OPENCL, {"schedule": "cpu"}),
    "oclgrind-gpu": (_OPENCL, {"schedule": "gpu"}),
}


class Failure(Exception):
    """A model gave no outputs."""


class Refusal(Failure):
    """It got an error of gpuep's own, which no provider's or driver's fault lies behind."""


class Worker:
    def __init__(self, path, capped=False):
        """A capped worker has little memory and time, for models that ask for too much of either."""
        self.path, self.capped, self.process = path, capped, None

    def _start(self, *oclgrind_options):
        command = [sys.executable, "-m", "tests.trust.worker", self.path, *["capped"] * self.capped]
        environment = dict(os.environ)
        if self.path.startswith("oclgrind"):
            if self.path == "oclgrind":  # docs/reliability.md says why.
                oclgrind_options = _UNOPTIMISED
            # Each tensor then has its own allocation, so that an overrun shows.
            command, environment["GPUEP_DEBUG"] = [*_OCLGRIND, *oclgrind_options, *command], "memory"
        self._log = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        with open(self._log.name, "a") as log:
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )

    def run(self, model, runs, rewrites, optimised=True):
        """The outputs for each run's feeds, from one InferenceSession."""
        if self.process is None:
            self._start()
        try:
            pickle.dump((model, runs, rewrites), self.process.stdin)
            self.process.stdin.flush()
            answer = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            log = self._log.read()
            raise Failure(f"the process ended with status {self.close()}\n{log[:1500]}") from None
        log = re.sub(r"\d+ warnings? generated\.", "", self._log.read()).strip()
        if log and self.path.startswith("oclgrind"):
            self.close()  # It stops reporting after a while.
            if optimised and "Undefined external function: llvm." in log:  # It lacks some of what LLVM can make.
                self._start(*_UNOPTIMISED)
                with contextlib.closing(self):
                    return self.run(model, runs, rewrites, optimised=False)
            raise Failure(f"Oclgrind reports: {log[:1500]}")
        if isinstance(answer, tuple):
            is_refusal, report = answer
            raise (Refusal if is_refusal else Failure)(report)
        return answer

    def close(self):
        if (process := self.process) is None:
            return None
        self.process = None
        process.communicate()
        self._log.close()
        return process.returncode


def _serve(path, capped=False):
    import pytest

    import gpuep
    from tests.conftest import providers

    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a driver prints must not mix with the answers.
    if path.startswith("cuda-double"):
        from tests.cuda.double import install

        install(pytest.MonkeyPatch())
    provider, topics = PATHS.get(path) or providers()[path], os.environ["GPUEP_DEBUG"]
    if capped:
        resource.setrlimit(resource.RLIMIT_DATA, (_CAPPED_BYTES, _CAPPED_BYTES))
    while requests.peek(1):
        model, runs, rewrites = pickle.load(requests)
        faulthandler.dump_traceback_later(_CAPPED_SECONDS if capped else _MOST_SECONDS, exit=True)
        options = gpuep.SessionOptions()
        os.environ["GPUEP_DEBUG"] = topics if rewrites else f"{topics},verbatim"
        if provider[0] != "CPUExecutionProvider" and not capped:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        try:
            session = gpuep.InferenceSession(model, options, providers=[provider])
            answer = [session.run(None, feeds) for feeds in runs]
        except Exception as error:
            is_fault = isinstance(error, gpuep.EPFail) and not isinstance(error, gpuep.OutOfMemory)
            answer = isinstance(error, gpuep.GpuepError) and not is_fault, traceback.format_exc(-4)
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    faulthandler.enable()
    with tempfile.TemporaryDirectory(prefix="gpuep-cache-") as os.environ["GPUEP_CACHE_DIR"]:
        os.environ["POCL_CACHE_DIR"] = os.environ["GPUEP_CACHE_DIR"]
        # A stored plan would serve one graph with another's layout, and a failure would then not repeat.
        os.environ["GPUEP_DEBUG"] = os.environ.get("GPUEP_DEBUG", "") + ",replan"
        _serve(*sys.argv[1:])
