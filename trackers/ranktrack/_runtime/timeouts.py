"""Every time for which ranktrack waits, and every tick of its threads, in seconds.

Code reads these as `timeouts.NAME` when it needs them, so that a test can set shorter ones. The thresholds of
diagnosis stand beside their rules, and the waits that suit one vendor's SDK stand in its backend.
"""


# The end of a job by `abort_on`, in `_worker/aborting.py`.

ABORT_GRACE = 2.5
"""Each rank exits this long after it has heard of the end. Ranks of a large job hear later, and get more."""

ABORT_OVERTIME = 4.0
"""Rank 0 stays this much longer if the run's end is not on the disk yet."""


# A rank's shutdown, in `_worker/shutdown.py`.

SHUTDOWN_DEFAULT_LIMIT = 60.0
"""A shutdown may take this long, unless RANKTRACK_FINISH_TIMEOUT gives another time limit."""

SHUTDOWN_LIMIT_AFTER_SIGNAL = 20.0
"""A signal cuts the time limit to this, since launchers send SIGKILL 30 s after SIGTERM."""

SHUTDOWN_LIMIT_WHEN_REPLACED = 1.0
"""An unused tracker that is replaced before it has reached rank 0 gets only this long, since rank 0 may
have replaced its own already."""

SHUTDOWN_BEFORE_FINISH = 2.0
"""After a signal, the user's `before_finish` gets this long, since it may need a lock or a GPU that is
stuck."""

SHUTDOWN_GIT = 2.0
"""A worker that shuts down waits this long for the thread that reads the git checkout."""

SHUTDOWN_GPU_AFTER_FAULT = 3.0
"""A rank that has failed waits only this long for values on its GPU, which may be the cause."""

SHUTDOWN_UNSEEN_RANK_ZERO = 5.0
"""A rank waits this long for a rank 0 that has never answered, and that may have no tracker at all."""

SHUTDOWN_LAST_ROWS = 0.5
"""A worker that has stopped waiting spends this long on the table rows that are left, and gives up the
rest."""

SHUTDOWN_GOODBYE = 2.0
"""A rank waits this long to tell rank 0 that it needs the store no more."""

SHUTDOWN_OVERTIME_TO_DRAIN = 1.5
"""A worker goes on sending what was logged for this long past the time limit, so that a limit of 0 loses
nothing."""

SHUTDOWN_OVERTIME_FOR_COORDINATOR = 3.0
"""Rank 0's worker waits this long past the time limit for the coordinator to end the journal."""

SHUTDOWN_OVERTIME_FOR_WORKER = 5.0
"""The thread that asked for the shutdown waits this long past the time limit for the worker, and then
leaves it behind."""

SHUTDOWN_URGENT_EXIT = 3.0
"""`os._exit` with a status other than 0 is a way out of a hang, so it is held up for only this long."""

SIGNAL_WATCHER_REPLY = 3.0
"""How long a thread waits for the signal watcher to catch up or to stop."""

SIGNAL_STACK_WRITTEN = 0.02
"""How long the signal watcher lets faulthandler write a stack, which comes in many pieces, so that one
signal counts once."""

SIGNAL_ENDING = 28.0
"""How long other threads are held still while a fatal signal ends the run. Launchers send SIGKILL after 30
s."""

SIGNAL_DEFAULT_ACTION = 1.0
"""How long a process waits to die of a signal that it has sent itself, before it calls `os._exit`."""

EXIT_RELEASE_HELD_VALUES = 1.0
"""How long the worker waits for the taps to log the values that they hold back, when another rank's fault
ends the run."""

OBSERVER_STOP = 2.0
"""The worker waits this long for the observer's last heartbeat when the tracker finishes."""


# Rank 0's shutdown, in `_coordinator/shutdown.py`.

STORE_LAST_FETCH = 1.0
"""Rank 0 waits this long for the fetch that is under way when it stops taking messages."""

STORE_GOODBYES = 1.5
"""Rank 0, which may host the store, waits this long for the other ranks to say that they need it no
more."""

COORDINATOR_OPEN_OVERTIME = 1.0
"""How long after its time limit the coordinator still tries to open the run, if the process is short of
resources."""

COORDINATOR_POLL = 1.0
"""At shutdown, how often rank 0 polls the ranks that have not finished. Any other urgent request keeps the
transport fast for as long."""

COORDINATOR_POLL_ANSWER = 3.0
"""A live rank answers a poll within this time."""

COORDINATOR_QUIET = 5.0
"""At shutdown, rank 0 stops waiting for the other ranks once none has logged a result, or been busy on its
own
after one, for this long."""

COORDINATOR_QUIET_AFTER_FAULT = 0.5
"""The same after a fault, once all ranks have answered, since the launcher is about to end the job."""

COORDINATOR_SILENT_RANK = 20.0
"""At shutdown, how long rank 0 waits for a silent rank on another node that has never logged. It may hold
the GIL, as in a large pickle."""

COORDINATOR_RESERVE_FOR_UPLOADS = 5.0
"""The most of shutdown's time limit that is kept for the backends, however late the other ranks are."""

COORDINATOR_RESCUE = 10.0
"""At shutdown, a run folder that has not answered for this long is given up, and the run is copied
elsewhere."""

COORDINATOR_CLOSE_RUN = 2.0
"""How long closing a run waits for each of the journal's end, a rescue and the journal's threads."""

COORDINATOR_REOPEN = 20.0
"""How long rank 0's exit waits to mark a closed run as failed. Launchers send SIGKILL 30 s after the other
ranks have failed."""

COORDINATOR_REOPEN_TICK = 1.0
"""How often rank 0 checks whether it has joined the collective in which the other ranks waited when it
closed the run."""

JOURNAL_SYNC_CLOSE = 1.0
"""How long the disk thread waits for the last fsync and the last update of the caches before it closes the
folder."""

UPLOADER_WRAP_UP = 10.0
"""The most time that is kept, at the end of the finish timeout, for closing the runs on the backends."""

UPLOADER_KILL = 0.5
"""How long the supervisor waits for a killed uploader process, which may be stuck in a frozen file
system."""


# The worker, and the calls that wait for it.

WORKER_TICK = 0.2
"""The worker sleeps this long between two ticks, since waking a thread costs more than the values that it
handles."""

WORKER_BUSY_TICK = 0.01
"""The worker sleeps only this long while it looks for its process group, has records left to send, or shuts
down."""

WORKER_FLUSH = 2.0
"""`flush`, and the report of a signal that the program handles, wait this long for rank 0 to confirm what
was logged."""

WORKER_GPU_VALUES = 10.0
"""`end_points` and `start_run` wait this long for a GPU to compute the values that were logged before
them."""

WORKER_GROUP = 30.0
"""A process waits this long after its first result for a process group, and then keeps a run of its own."""

WORKER_PENDING_RUN = 0.3
"""A process without a group opens its pending run this long after its first result, unless a group has
formed by then."""

WORKER_RUN_OPENING = 30.0
"""A call that needs the run, such as `run_dir`, waits this long for the coordinator to open it or look it
up."""

WORKER_WELCOME = 3.0
"""`start_run` waits this long for the new run's id."""

WORKER_FOLLOWERS = 30.0
"""`start_run` waits this long for the ranks that never call it to follow into the new run. Until a rank has,
what it logs goes into the run before."""

WORKER_QUEUE_STUCK = 5.0
"""A call that finds the record queue full drops its record once the queue has not moved for
this long."""

ALL_REDUCE_PHASES = 10.0
"""`all_reduce` waits at most this long for a GPU to give the times of the phases before it."""

ALL_REDUCE_STORE = 5.0
"""`all_reduce` waits this long past the user's timeout for the store to give the decision."""

ALL_REDUCE_WITHDRAWAL = 2.0
"""A rank that leaves `all_reduce` early, as on Ctrl-C, waits this long for the store to take its
withdrawal."""

WORKER_BACKPRESSURE = 1.0
"""How long one `log_metrics` call waits for a worker that is far behind. The user is warned once such waits
add up to this much."""

WORKER_GPU_HEALTH_CHECK = 1.0
"""How long a logged value may wait for its GPU before CUDA is asked whether that GPU has failed."""

WORKER_GIT_COMMIT = 10.0
"""A rank holds back its versions this long for git to name the commit that it runs."""

WORKER_PHASE_TIMES = 2.0
"""The training thread waits this long for the GPU to give the times of its last phases."""

WORKER_TASK_POLL = 0.05
"""How often a thread that waits for the result of a task checks whether the worker has ended, so that it
must run the task itself."""


# What a rank captures.

CONSOLE_FLUSH = 1.0
"""How long console capture waits for a standard stream to flush, which blocks if the main thread was
stopped inside a print."""

CONSOLE_LOCK = 2.0
"""How long a closing console listener waits for another thread that is opening or closing one."""

CONSOLE_LAST_OUTPUT = 2.0
"""How long native console capture waits, as it closes, for the helper process to pass on the last
output."""

GIT_COMMAND = 30.0
"""How long one git command may run before it is killed."""

HARDWARE_FIRST_SAMPLE = 1.0
"""How long the hardware sampler waits before its first sample, so that the CPU load covers a useful
interval."""

HARDWARE_TICK = 10.0
"""The time between two samples of the hardware."""

OBSERVER_TICK = 0.2
"""The observer samples the training thread's stack about this often."""

OBSERVER_STACK_DUMP = 0.1
"""A rank waits this long for a frozen neighbour's `faulthandler` to write its stacks."""


# The transport.

STORE_CONNECT = 2.0
"""After a broken connection, a probe waits this long for the store's server to accept another."""

STORE_SLOW_CALL = 2.0
"""Once a call to the store has taken this long, the silence of the other ranks is put down to the store."""

STORE_SILENCE = 10.0
"""A call to the store is abandoned after this long, and the time doubles while that keeps happening."""

STORE_FIRST_RETRY = 0.02
"""The pause after a failed call to the store grows from this."""

STORE_LAST_RETRY = 1.0
"""The pause after a failed call to the store grows to this, and a server that still refuses then counts as
ended."""

STORE_JOINING = 2.0
"""Both ends visit the store often for this long at the start, so that the ranks join soon."""

STORE_CARD = 1.0
"""`make_tracker` waits this long for the rank's card to reach the store. It usually takes milliseconds."""

STORE_RENDEZVOUS = 1.0
"""A rank without a group looks this often whether it waits in `init_process_group`. It connects once it has
seen the same call twice, by when a rank 0 that cannot open the port has failed."""

STORE_RESEND = 1.0
"""Once a connection has broken, a write that is not acknowledged in this time is repeated."""

STORE_THREAD_STOP = 0.2
"""Whoever stops a thread that calls the store waits this long for it, and then leaves it behind."""


# The coordinator.

COORDINATOR_TICK = 0.25
"""How long an idle coordinator sleeps, unless a batch wakes it."""

COORDINATOR_FLUSH_TICK = 0.002
"""The coordinator's tick while rank 0's `flush` waits for the journal."""

COORDINATOR_DISCARD = 5.0
"""How long the worker waits for the coordinator to remove a pending run, when the process turns out not to
be rank 0."""

COORDINATOR_HOLD_POINTS = 0.15
"""How long an incomplete point is held before it is written provisionally. Most are complete one tick
later, and so are written only once."""

COORDINATOR_NEW_KEY = 5.0
"""How long the points of a new key wait for ranks that have not logged that key yet."""

COORDINATOR_IDLE_POINT = 30.0
"""A point or histogram that has had no new value for this long counts as complete."""

COORDINATOR_LOWER_RANKS = 2.0
"""How long a rank's W&B row without a step waits for a lower rank to choose its step."""

COORDINATOR_SYSTEM_SAMPLES = 2.0
"""How long one node's hardware sample waits for those of the other nodes."""

COORDINATOR_PURGE = 5.0
"""How long one rank's `purge_step` waits for the same one from the other ranks."""

COORDINATOR_PURGE_OF_LATE_RANK = 30.0
"""The same while it lacks that of a rank which is known to have the writer."""

COORDINATOR_RUN_NAME = 2.0
"""How long a pending run stays pending after the training has begun, since rank 0's name for it may be on
its way."""

COORDINATOR_PENDING_RUN = 1800.0
"""A pending run in which no training begins is committed after this long, so that its console can be seen
on the backends."""

COORDINATOR_FIRST_START_RUN = 5.0
"""How long a deferred tracker's first run stays open for ranks that have never called `start_run`, and may
be late."""

COORDINATOR_COMMIT_DISK = 30.0
"""How long the coordinator waits for the disk when it commits, copies or relabels a run."""

COORDINATOR_SAVE_SUMMARY = 5.0
"""How often the coordinator saves `run.json` when nothing urgent has changed, which keeps its last step
fresh."""


# The journal.

JOURNAL_TICK = 0.5
"""How often the disk thread checks the run folder and touches the writer's lock."""

JOURNAL_MASKING_TICK = 0.01
"""How long the disk thread pauses between two slices of masking a new secret."""

JOURNAL_FROZEN_AFTER = 5.0
"""How long a call to the file system may take before the run folder counts as frozen, and nobody waits for
it."""

JOURNAL_SYNC_TICK = 1.0
"""How often the journal is synced to the disk, and the shortest pause between two updates of its caches."""

JOURNAL_SYNOPSIS_INTERVAL = 10.0
"""How often the writer renews the synopsis of a run that is growing."""

JOURNAL_LOCK_READER = 2.0
"""How long a new writer waits for the run's lock, which a reader holds for an instant to test it."""

JOURNAL_LOCK_PENDING_RUN = 30.0
"""How long a new writer waits for the run's lock while another rank's pending run holds it."""

JOURNAL_LOCK_SILENCE = 3.0
"""How long a new writer watches the lock file for a sign of life from a writer that no file lock can
reveal."""

JOURNAL_RANKS_WRITE = 0.5
"""How long the coordinator waits for a write of ranks.json, if it must wait at all."""


# The uploaders.

UPLOADER_TICK = 1.0
"""How long an uploader sleeps before it looks for new entries in a live run's journal."""

UPLOADER_FAST_TICK = 0.05
"""An uploader's tick once the run has ended, and how soon it notices a command while it pauses."""

UPLOADER_FLUSH_INTERVAL = 5.0
"""How long an uploader lets written records go unconfirmed before it flushes its backend."""

UPLOADER_FIRST_BACKOFF = 0.5
"""How long an uploader waits after a backend's first failure. Each further failure doubles the wait."""

UPLOADER_LONGEST_BACKOFF = 30.0
"""The longest wait before a failed call to a backend is repeated, or a dead uploader is restarted."""

UPLOADER_LONGEST_BACKOFF_AT_END = 2.0
"""The longest such wait once the run has ended, when somebody is waiting for the delivery."""

UPLOADER_RETRY_KIND = 60.0
"""How long an uploader leaves a kind of record aside after the backend has refused that kind."""

UPLOADER_FIRST_RESTART = 0.25
"""How long the supervisor waits before it restarts an uploader process. Each further death doubles the
wait."""

UPLOADER_REOPEN = 1.0
"""How long an uploader thread waits before it reopens a backend that has lost its unconfirmed records."""

UPLOADER_LOCK_RETRY = 0.1
"""How long an uploader sleeps between tries to lock a destination that another uploader holds."""

UPLOADER_CURSOR_SAVE = 2.0
"""How long an uploader waits for the disk to save its cursor before it delivers on without that."""

UPLOADER_PARENT_CHECK = 0.2
"""How often an uploader process checks whether the process that started it is still alive."""

UPLOADER_LEAVE_FROZEN_FOLDER = 3.0
"""How long an uploader process may take to leave a frozen run folder before it is killed."""

SYNC_STOP = 20.0
"""After Ctrl-C, `ranktrack sync` waits this long for its uploaders to save their cursors."""

SYNC_TICK = 0.05
"""`ranktrack sync` polls its uploaders this often."""


# The launcher.

LAUNCHER_FIRST_LINES = 0.5
"""How long a launched script may run without importing anything before the launcher takes it to need no
NumPy, and makes the tracker."""

LAUNCHER_START_AT_SIGNAL = 5.0
"""How long a signal that comes during a script's first lines waits for the tracker to be made."""

LAUNCHER_PARENT_ANSWER = 120.0
"""How long a launched child waits for its parent, which may be delivering its run."""

LAUNCHER_CHILDREN_CATCH_UP = 10.0
"""How long a parent's thread waits for another thread that is making the children's calls."""

LAUNCHER_WANDB_SERVER = 20.0
"""How long a resuming wandb.init waits for W&B's server to describe a run that has no folder here."""

LAUNCHER_RUN_ID = 5.0
"""How long the W&B tap waits for rank 0 to send the run's id."""

LAUNCHER_RUN_URL = 15.0
"""How long W&B's run.url waits for a backend to open its page."""

LAUNCHER_WANDB_TICK = 0.5
"""How often the W&B tap stores changes to the summary and the uncommitted row."""
