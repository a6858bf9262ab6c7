"""Who is named for a stall, with no processes."""

import random

import pytest

from ranktrack._diagnosis.rules.stalls import StallRule
from ranktrack._model.evidence import RankState
from tests.diagnosis.rules.states import LOADER, STEP, around, group, job, pending, rank, silent

PIPELINE = {"waits": True, "activity": "communicating", "sends": True}
GPU = {"gpu": True}


def found(ranks, size=None):
    updates = StallRule().check(job(ranks, size))
    return updates[0].finding if updates else None


def test_the_rank_that_is_behind_is_named_with_its_line():
    finding = found(around(64, rank(37, group(64))))
    assert (finding.kind, finding.ranks, finding.step, finding.where) == ("stall", (37,), 4812, LOADER)
    assert finding.text.splitlines() == [
        "no step for 12 s (the usual step takes 0.4 s), at step 4812",
        "  rank 37 (node5) is in data.py:41 in read_shard, and has not entered all_reduce #9120",
        "  63 ranks wait for it in train.py:88 in main",
    ]


def test_a_stuck_host_and_a_hung_gpu_are_told_apart_and_named_together():
    reads_the_loss = rank(0, pending(8, **GPU), where="train.py:95 in log")
    hung = rank(2, pending(8, started=False, **GPU))
    reads_its_hung_gpu = rank(3, group(8, **GPU), where=STEP, activity="synchronizing")
    finding = found(around(8, reads_the_loss, hung, reads_its_hung_gpu, rank(5, group(8, **GPU)), **GPU))
    assert (finding.ranks, finding.where) == ((2, 3, 5), LOADER)
    assert "rank 3 (node1) is stuck on its GPU" in finding.text
    assert "rank 2 (node1) is stuck on its GPU" in finding.text
    assert "rank 5 (node1) is stuck on its host, in data.py:41" in finding.text


def test_in_the_first_steps_a_gpu_that_seems_hung_may_wait_in_a_send():
    beside = [rank(number, group(8, 2, 1, started=False, **GPU)) for number in (1, 7)]
    others = [rank(number, group(8, 2, 1, **GPU)) for number in range(2, 7)]
    assert found([rank(0, group(8, 1, **GPU)), *beside, *others]).ranks == (0,)


def test_a_waiting_rank_that_seems_to_work_is_not_named():
    in_a_full_queue = rank(1, group(4, 9150, 9119, **GPU), where="model.py:7 in forward", activity="working")
    assert found(around(4, in_a_full_queue, rank(2, group(4, **GPU)), **GPU)).ranks == (2,)


@pytest.mark.parametrize(
    ("counts", "advice"),
    [
        ({"has_started": None}, "set TORCH_NCCL_ENABLE_TIMING=1"),
        ({"has_started": None, "has_sends": True}, "sends and collectives share a group"),
        ({"has_started": None, "is_pending": None}, "TORCH_NCCL_TRACE_BUFFER_SIZE"),
        ({}, "all have started it"),
    ],
)
def test_where_evidence_is_missing_nobody_is_named_and_the_finding_says_which(counts, advice):
    finding = found([rank(number, pending(4, **GPU, **counts), waits=True) for number in range(4)])
    assert finding.ranks == () and advice in finding.text


def test_without_a_recorder_the_rank_that_has_queued_least_is_named_only_if_its_host_is_seen_stuck():
    def ranks(**behind):
        unknown = {"is_pending": None, "has_started": None, "gpu": True}
        ahead = [rank(number, group(4, 9120, **unknown), waits=True) for number in range(3)]
        return [*ahead, rank(3, group(4, **unknown), **behind)]

    assert found(ranks(on_host=True)).ranks == (3,)
    assert found(ranks(waits=True)).ranks == ()


@pytest.mark.parametrize(
    ("seen", "where", "words"),
    [(None, None, "does not answer"), ("blocked", LOADER, "holds the GIL"), ("stopped", None, "is stopped")],
)
@pytest.mark.parametrize("gpu", [False, True])
def test_a_silent_rank_is_named_but_its_last_known_location_is_not(seen, where, words, gpu):
    finding = found(around(4, silent(3, seen, where), gpu=gpu))
    assert (finding.ranks, finding.where) == ((3,), where)
    assert words in finding.text


@pytest.mark.parametrize(
    ("gpu", "on_host", "suspects"), [(True, False, (2,)), (True, True, (1, 2)), (False, False, (1, 2))]
)
def test_a_rank_that_holds_the_gil_may_be_waiting_for_its_gpu(gpu, on_host, suspects):
    holder = silent(1, "blocked", STEP, on_host=on_host)
    assert found(around(4, holder, rank(2, group(4, gpu=gpu)), gpu=gpu)).ranks == suspects


def test_of_two_ranks_that_hold_the_gil_on_gpus_neither_is_named():
    finding = found(around(4, silent(1, "blocked", STEP), silent(2, "blocked", LOADER), **GPU))
    assert (finding.ranks, finding.where) == ((), None) and STEP in finding.text
    assert f"holds the GIL in {LOADER}, which may be a wait for its GPU" in finding.text


def test_a_rank_that_froze_before_its_first_heartbeat_is_named():
    _, counts = rank(2)
    assert found(around(4, (RankState(2, "node1", silence=12, is_silent=True), counts))).ranks == (2,)


def test_a_lost_node_is_named_but_when_most_are_silent_the_store_is_the_likelier_cause():
    assert found(around(24, *map(silent, range(8, 16)))).ranks == tuple(range(8, 16))
    assert found(around(4, *map(silent, (1, 2, 3)))).ranks == ()
    assert found([rank(0, idle=0), *map(silent, (1, 2, 3))]) is None


def test_a_rank_that_has_not_joined_is_named_unless_most_have_not():
    joining = [rank(number, waits=True, activity="communicating", gap=None, step=None) for number in range(2)]
    finding = found(joining, size=3)
    assert finding.ranks == (2,) and "rank 2 has not joined" in finding.text
    assert found(joining[:1], size=4).ranks == ()


def test_in_graphs_the_rank_that_is_seen_on_its_host_is_named():
    replaying = [rank(number, group(4, **GPU), waits=True, graphs=True) for number in (0, 1, 3)]
    finding = found([*replaying, rank(2, group(4, **GPU), graphs=True, on_host=True)])
    assert finding.ranks == (2,) and "CUDA graphs" in finding.text
    assert found([*replaying, rank(2, group(4, **GPU), graphs=True, waits=True)]).ranks == ()
    in_an_extension = rank(4, group(4, **GPU), graphs=True, where="kernels.py:5 in launch")
    assert found(
        [*replaying, rank(2, group(4, **GPU), graphs=True, on_host=True), in_an_extension]
    ).ranks == (2,)


def test_a_gpu_that_waits_inside_a_graph_is_not_taken_for_hung():
    mate = rank(3, pending(4, started=False, **GPU), waits=True, graphs=True)
    stuck = rank(2, group(4, **GPU), graphs=True, on_host=True)
    assert found(around(4, stuck, mate, graphs=True, **GPU)).ranks == (2,)
    assert found(around(4, mate, graphs=True, **GPU)).ranks == (3,)


def test_gpus_that_lag_behind_what_their_peers_have_completed_are_named_if_all_seem_to_wait():
    def counts(number, completed):
        unsure = {"has_started": None, "gpu": True}
        pair = group([number & 2, number | 1], 30, completed, name="pair", **unsure)
        return rank(number, pair, group(4, 20, completed - 10, **unsure))

    finding = found([counts(0, 25), counts(1, 25), counts(2, 21), counts(3, 25)])
    assert finding.ranks == (2,) and "on its GPU" in finding.text


@pytest.mark.parametrize(
    ("ranks", "suspects"),
    [
        (around(4, rank(2, pending(4, operation="barrier"))), (2,)),
        (around(4, rank(2, pending(4, sizes="[[3]]"))), (2,)),
        (around(4, rank(2, pending(4, operation="barrier", **GPU)), **GPU), (2,)),
        (around(4, rank(2, pending(4), where=LOADER)), ()),  # A waiting rank's line says nothing.
        (around(4, rank(3, group(4), ending="finished")), (3,)),
        (around(4, rank(3, group(4), has_left=True)), (3,)),
        (around(3, *(rank(number, group(3), has_left=True) for number in (1, 2))), (0,)),
        (around(3, *(rank(number, group(3), ending="finished") for number in (1, 2))), (0,)),
        (around(3, rank(1, group(3), ending="finished"), rank(2, group(3), has_left=True)), (0,)),
        (around(4, *(rank(number, group(4)) for number in (1, 2))), (1, 2)),
        (around(4, *(rank(number, group(4)) for number in (1, 2, 3))), ()),
        ([rank(number) for number in range(4)], ()),
        ([rank(0)], (0,)),
    ],
)
def test_a_rank_is_named_only_if_the_evidence_singles_it_out(ranks, suspects):
    assert found(ranks).ranks == suspects


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (rank(1, pending(2, operation="barrier"), where=LOADER), f"waits in {LOADER}, in barrier #9120"),
        (rank(1, group(2), has_left=True), "has left the job"),
    ],
)
def test_where_two_ranks_disagree_the_finding_says_what_each_does(other, words):
    finding = found(around(2, other))
    assert finding.ranks == ()
    assert f"rank 0 (node1) waits in {STEP}, in all_reduce #9120" in finding.text
    assert f"rank 1 (node1) {words}" in finding.text


def test_behind_a_wait_that_torch_does_not_count_several_ranks_are_named_only_if_stuck_in_one_line():
    waiting = [rank(number, waits=True, activity="communicating") for number in range(2)]
    assert found([*waiting, rank(2, on_host=True), rank(3, on_host=True)]).ranks == (2, 3)
    assert found([*waiting, rank(2, on_host=True), rank(3, on_host=True, where="poll.py:3 in f")]).ranks == ()


def test_in_a_pipeline_the_stage_that_waits_for_no_send_is_named_and_no_idle_bystander():
    stages = [rank(0, **PIPELINE), rank(1, sends=True), rank(2, **PIPELINE)]
    assert found([*stages, rank(3)]).ranks == (1,)
    assert found([*stages, rank(3, idle=0)]).ranks == (1,)
    assert found([*stages, rank(3, sends=True, idle=300)]).ranks == (1,)


def test_a_host_that_hangs_behind_a_receive_which_it_has_posted_is_named():
    posted = group(3, 0, is_pending=True, has_started=True, has_sends=True, **GPU)
    ranks = [rank(number, posted, sends=True, on_host=number == 1) for number in range(3)]
    assert found(ranks).ranks == (1,)


def test_a_stray_barrier_in_a_pipeline_is_told_from_the_reductions_of_a_stage():
    stray = rank(4, pending(6, operation="barrier"), group([4, 5], name="stage"), sends=True)
    its_copy = rank(5, group(6), pending([4, 5], name="stage"), sends=True)
    assert found([*(rank(number, group(6), **PIPELINE) for number in range(4)), stray, its_copy]).ranks == (
        4,
    )


EVALUATOR_WAITS = rank(3, pending(4, operation="barrier"), idle=300)
TRAINERS = {"ranks": 3, "name": "trainers"}


@pytest.mark.parametrize("evaluator", [EVALUATOR_WAITS, rank(3, group(4), idle=300), rank(3, idle=0)])
def test_a_rank_with_another_job_is_no_suspect_and_hides_none(evaluator):
    assert found([*(rank(number, idle=0) for number in range(3)), evaluator]) is None
    waiting = [rank(number, group(4), pending(**TRAINERS)) for number in (0, 2)]
    assert found([*waiting, rank(1, group(4), group(**TRAINERS)), evaluator]).ranks == (1,)
    assert (
        found([*(rank(number, group(4), pending(**TRAINERS)) for number in range(3)), evaluator]).ranks == ()
    )


def test_a_wait_for_a_rank_that_goes_on_is_no_stall_even_through_other_ranks():
    assert found(around(4, rank(0, idle=0))) is None
    assert found(around(4, rank(0, idle=0), rank(1, group(4), idle=300))) is None
    between = rank(1, group(3), pending([0, 1], name="pair"))
    assert found([rank(0, idle=0), between, rank(2, pending([1, 2], name="other"))]) is None


def test_a_rank_that_nobody_waits_for_is_named_only_if_it_is_stopped_or_dead():
    going = [rank(number, idle=0) for number in range(3)]
    assert found([*going, rank(3)]) is found([*going, silent(3, "blocked")]) is None
    assert found([*going, silent(3, "dead")]).ranks == (3,)


def test_a_short_timeout_blames_the_rank_that_was_waited_for():
    timed_out = rank(0, pending(4), idle=4, ending="failed")
    assert found(around(4, timed_out, rank(1, group(4), idle=4), idle=4)).ranks == (1,)
    assert found(around(4, rank(0, idle=4, ending="failed"), idle=4)) is None


def test_a_report_on_a_huge_job_stays_short():
    lost = [rank(number, where=f"data.py:{number} in read") for number in range(4000, 4400, 2)]
    finding = found(around(16_384, *lost))
    assert len(finding.ranks) == 200 and len(finding.text) < 700


@pytest.mark.parametrize("seed", range(200))
def test_on_a_random_mesh_exactly_the_faulty_ranks_that_are_waited_for_are_named(seed):
    """The model: each GPU runs one program of collectives in order, and its host is some way ahead."""
    draw = random.Random(seed)
    shape = [draw.choice([2, 3]) for _ in range(3)]
    size = shape[0] * shape[1] * shape[2]

    def members(number, axis):
        stride = [1, shape[0], shape[0] * shape[1]][axis]
        first = number - number // stride % shape[axis] * stride
        return range(first, first + stride * shape[axis], stride)

    program = [axis for _ in range(20) for axis in draw.sample(range(3), 3)]
    at = draw.randrange(27, 36)
    faults = {
        number: draw.choice(["host", "gpu"]) for number in draw.sample(range(size), draw.choice([1, 2]))
    }
    completed = dict.fromkeys(range(size), 0)
    for index, axis in enumerate(program):
        ready = {
            each for each in completed if completed[each] == index and (each not in faults or index < at)
        }
        completed |= {each: index + 1 for each in ready if ready.issuperset(members(each, axis))}

    def state(number):
        done = completed[number]
        queued = done if faults.get(number) == "host" else done + draw.randint(1, 8)
        groups = [
            group(
                members(number, axis),
                program[:queued].count(axis),
                program[:done].count(axis),
                name=str(axis),
                started=axis == program[done] and number not in faults,
                **GPU,
            )
            for axis in range(3)
        ]
        return rank(
            number, *groups, activity=draw.choice(["working", "synchronizing"]) if queued > done else None
        )

    assert found([state(number) for number in range(size)]).ranks == tuple(sorted(faults))


def test_a_rank_that_was_killed_after_another_is_no_suspect():
    ranks = around(4, rank(2, group(4), ending="killed"), rank(3, group(4), ending="killed"))
    assert StallRule().check(job(ranks, first_to_end=3))[0].finding.ranks == (3,)
