"""How the text of an ending is read. The messages are worded as torch, gloo, NCCL and Slurm word them."""

import pytest

from ranktrack._model.causes import classify, explained
from ranktrack._model.entries import CauseEntry

DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
BROKEN = "RuntimeError: [third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer [::1]:4"
TIMEOUT = (
    "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 3000ms for recv operation"
)
WATCHDOG = (
    "[rank0]:[E101 ProcessGroupNCCL.cpp:683] [Rank 0] Watchdog caught collective operation timeout: Work"
)
SIZES = "  what():  [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 32 vs 16"
WORKER = "RuntimeError: DataLoader worker (pid 7) is killed by signal: "


def traceback(error, line=3, source="step()"):
    return f'Traceback (most recent call last):\n  File "t.py", line {line}, in f\n    {source}\n{error}\n'


@pytest.mark.parametrize(
    ("error", "reason", "role", "restart_helps"),
    [
        ("ValueError: bad batch", "exception", "original", None),
        ("NameError: name 'x' is not defined", "exception", "original", False),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "exception", "original", True),
        ("SystemExit: 3", "exception", "original", None),
        ("torch.AcceleratorError: CUDA error: an illegal memory access was", "cuda_error", "original", None),
        ("RuntimeError: CUDA error: device-side assert triggered", "cuda_error", "original", False),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "cuda_error", "original", True),
        ("RuntimeError: CUDA error: Invalid access of peer GPU memory over", "cuda_error", "broken", True),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", "gpu_memory", "original", False),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "gpu_memory", "original", False),
        ("MemoryError", "host_memory", "original", False),
        ("numpy._core._exceptions._ArrayMemoryError: Unable to allocate", "host_memory", "original", False),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you", "host_memory", "original", False),
        ("RuntimeError: unable to write to file </torch_1>: No space", "host_memory", "original", False),
        (f"{WORKER}Bus error. It is possible that dataloader's workers are out of shared memory. Please try",
         "host_memory", "original", False),
        (f"{WORKER}Segmentation fault. ", "native_crash", "original", None),
        (f"{WORKER}Killed. ", "exception", "original", True),
        (f"{WORKER}Terminated. ", "signal", "signal", True),
        ("OSError: [Errno 28] No space left on device", "disk_full", "original", False),
        ("OSError: [Errno 122] Disk quota exceeded", "disk_full", "original", False),
        ("RuntimeError: [enforce fail at inline_container.cc:672] . unexpected pos 64 vs 0",
         "disk_full", "original", False),
        (BROKEN, "exception", "broken", True),
        ("torch.distributed.DistNetworkError: Connection reset by peer", "exception", "broken", True),
        ("ncclRemoteError: A call failed possibly due to a network error", "exception", "broken", True),
        (TIMEOUT, "collective_timeout", "timeout", True),
        ("KeyboardInterrupt", "signal", "signal", True),
    ],
)  # fmt: skip
def test_errors_are_classified(error, reason, role, restart_helps):
    for prefix in ("", "[rank1]: "):
        reading = classify("".join(prefix + line for line in traceback(error).splitlines(keepends=True)))
        assert (reading.reason, reading.role, reading.restart_helps) == (reason, role, restart_helps)
        assert reading.line == error.strip()
        assert reading.may_be_machine == ("ECC" in error or reason == "collective_timeout")


@pytest.mark.parametrize(
    ("text", "reason", "line"),
    [
        (
            f"SIGABRT at:\n{WATCHDOG}\nterminate called after throwing",
            "collective_timeout",
            "Watchdog caught",
        ),
        (f"SIGABRT at:\nterminate called after throwing\n{SIZES}", "native_crash", "32 vs 16"),
        (
            "SIGABRT at:\nterminate called\n  what():  CUDA error: misaligned address",
            "cuda_error",
            "misaligned",
        ),
        ("SIGSEGV at:\nwarning: CUDA out of memory, retrying", "native_crash", "SIGSEGV"),
        (
            "slurmstepd: error: *** STEP 1.0 ON n CANCELLED AT 12:00 DUE TO PREEMPTION ***",
            "signal",
            "PREEMPTION",
        ),
    ],
)
def test_last_words_are_classified(text, reason, line):
    assert classify(text).reason == reason
    assert line in classify(text).line


def test_torchs_advice_after_a_cuda_error_is_not_the_line_that_says_most():
    error = "torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered"
    assert classify(traceback(f"{error}\nSearch for `cudaErrorECCUncorrectable' in")).line == error


def test_source_code_that_mentions_an_error_is_no_sign_of_it():
    assert classify(traceback("KeyError: 1", source="check('CUDA out of memory')")).reason == "exception"


def test_of_chained_errors_the_earliest_known_one_decides_and_otherwise_the_last():
    full = traceback("OSError: [Errno 28] No space left on device")
    assert classify(full + DURING + traceback(BROKEN)).part.strip() == full.strip()
    assert classify(traceback(BROKEN) + DURING + full).is_consequence
    assert classify(traceback("KeyError: 1") + DURING + traceback("ValueError: 2")).line == "ValueError: 2"
    assert classify(traceback("KeyError: 1") + DURING + traceback("SystemExit: 1")).line == "KeyError: 1"


def test_the_error_of_a_loaders_worker_is_the_line_that_says_most():
    caught = f"KeyError: Caught KeyError in DataLoader worker process 0.\nOriginal {traceback('KeyError: 5')}"
    assert classify(traceback(caught)).line == "KeyError: 5"


@pytest.mark.parametrize(
    ("status", "text", "reason"),
    [
        ("failed", "vanished without a word: SIGKILL, a segfault or a lost node", "lost"),
        ("killed", "finished by its signal handler", "signal"),
        ("killed", traceback("SystemExit: 143"), "signal"),
        ("failed", "", "exception"),
    ],
)
def test_the_causes_of_old_journals_get_a_reason(status, text, reason):
    assert explained(CauseEntry(status, text, 1.0)).reason == reason
