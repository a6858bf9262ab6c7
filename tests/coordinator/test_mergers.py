from ranktrack import make_tracker, read_run
from ranktrack._coordinator.mergers import SystemMerger
from ranktrack._runtime import timeouts
from tests.support.jobs import until


def test_system_metrics_are_on_by_default_once_per_node_and_never_in_all_reduce(ranks, monkeypatch):
    monkeypatch.delenv("RANKTRACK_SYSTEM_METRICS")

    def work(rank):
        timeouts.HARDWARE_FIRST_SAMPLE = 0.1
        timeouts.HARDWARE_TICK = 0.1
        with make_tracker() as tracker:
            tracker.log_metrics({"a": 1}, 0)
            until(lambda: rank or "system/nodes" in read_run(tracker.run_dir).metrics)
            return tracker.all_reduce(), tracker.run_dir

    (reduced, folder), _ = ranks(work)
    metrics = read_run(folder).metrics
    assert reduced == {"a": 1}
    assert {count for _, count in metrics["system/nodes"]} == {1}
    assert 0 < metrics["system/memory_percent"][0][1] <= 100


def test_the_series_do_not_grow_with_the_nodes():
    def combined(nodes):
        series = SystemMerger()
        for node in range(nodes):
            gpus = {f"gpu/{index}/load_percent": 90.0 - node - index for index in range(2)}
            series.add(8 * node, {"cpu_percent": node, "memory_percent": 50.0, **gpus}, 0)
        return series.take(nodes, 0, final=False)

    many = combined(41)
    assert many.keys() == combined(1).keys()
    assert (many["nodes"], many["cpu_percent"], many["cpu_percent_max"]) == (41, 20, 40)
    assert (many["gpu/1/load_percent"], many["gpu/load_percent_min"]) == (69, 49)


def test_a_rank_with_a_gpu_of_its_own_adds_it_to_its_nodes_sample():
    series = SystemMerger()
    series.add(1, {"gpu/5/load_percent": 10.0}, 0)
    assert series.take(1, 9, final=False) == {}
    series.add(0, {"cpu_percent": 1.0, "memory_percent": 2.0, "gpu/4/load_percent": 90.0}, 9)
    found = series.take(1, 9, final=False)
    assert (found["nodes"], found["gpu/4/load_percent"], found["gpu/load_percent_min"]) == (1, 90, 10)
