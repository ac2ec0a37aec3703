"""Which processes are ranks, on built process trees. test_finder.py has real ones."""

import itertools
import os
import socket

import pytest

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.discovery import identity
from hangwatch_agent.discovery.inspection import program_of
from hangwatch_agent.discovery.model import (
    Inspection,
    ProcessEntry,
    RankSource,
    StackHints,
)
from hangwatch_agent.discovery.roles import find_roles
from hangwatch_agent.discovery.variables import numbering
from hangwatch_agent.linux.procfs import Stat

FORKED = 0x40
_pids = itertools.count(100)


def process(parent=None, env=None, *, name="python", flags=0, hints=None, **facts):
    pid = next(_pids)
    stat = Stat(name, "S", parent.pid if parent else 1, flags, 0.0, 1, pid, 0, 0, 0)
    environment = {key: str(value) for key, value in (env or {}).items()}
    facts = {"program": "train.py", "is_multiprocessing_child": flags == FORKED, **facts}
    inspection = Inspection(name == "python", environment=environment, **facts)
    entry = ProcessEntry(pid, stat, 0.0, parent, info=inspection, hints=hints)
    if parent:
        parent.children[pid] = entry
    return entry


def trainer(parent=None, env=None, **facts):
    return process(parent, env, has_torch=True, has_backend=True, **facts)


def spawned(parent, index, **hints):
    return process(
        parent,
        hints=StackHints(spawn_index=index, **hints),
        has_torch=True,
        is_multiprocessing_child=True,
    )


def seat(rank, size, **more):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": 29500, **more}


def roles(root, *, probed=None, scoped=False):
    return find_roles([root, *root.descendants()], (probed or {}).get, scoped=scoped)


def seats(root, **options):
    return {role.entry: (role.rank, role.world_size) for role in roles(root, **options).values()}


def test_what_a_rank_starts_inherits_its_variables_and_is_no_rank():
    torchrun = process(is_launcher=True)
    ranks = [trainer(torchrun, seat(n, 2)) for n in range(2)]
    process(ranks[0], seat(0, 2), flags=FORKED, has_torch=True)
    process(ranks[0], seat(0, 2), is_multiprocessing_child=True, has_torch=True)
    process(process(ranks[1], seat(1, 2), is_helper=True), seat(1, 2), flags=FORKED)
    trainer(process(ranks[1], seat(1, 2), name="sh"), seat(1, 2), program="evaluate.py")
    assert seats(torchrun) == {ranks[0]: (0, 2), ranks[1]: (1, 2)}


def test_a_side_program_in_a_pod_gives_way_to_the_one_that_trains():
    shell = process(env=seat(3, 4), name="sh")
    process(shell, seat(3, 4), program="upload_logs.py")
    rank = trainer(shell, seat(3, 4))
    assert seats(shell) == {rank: (3, 4)}


def test_a_python_wrapper_gives_way_to_the_child_that_makes_the_group():
    wrapper = process(env=seat(1, 2), program="entrypoint.py")
    rank = trainer(wrapper, seat(1, 2))
    assert seats(wrapper) == {rank: (1, 2)}


def test_torchrun_overrides_the_numbers_of_its_pod_and_of_srun():
    outer = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}
    torchrun = process(env=seat(1, 2, **outer), is_launcher=True)
    ranks = [trainer(torchrun, seat(n, 4, **outer)) for n in (2, 3)]
    assert seats(torchrun) == {ranks[0]: (2, 4), ranks[1]: (3, 4)}


@pytest.mark.parametrize(
    "names",
    [
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
    ],
)
def test_a_schedulers_task_is_a_rank_only_with_torch(names):
    daemon = process(name="daemon")
    process(daemon, dict(zip(names, (0, 3), strict=True)), program="unzip.py")
    task = process(daemon, dict(zip(names, (2, 3), strict=True)), has_torch=True)
    assert seats(daemon) == {task: (2, 3)}


def test_a_prompt_in_an_interactive_allocation_is_no_job():
    only_task = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}
    assert seats(process(env=only_task, has_torch=True)) == {}
    assert list(seats(trainer(env=only_task)).values()) == [(0, 1)]


def test_lightnings_parent_is_the_first_rank_of_its_node():
    parent = trainer()
    late = {"NODE_RANK": 1, "WORLD_SIZE": 6}
    children = [trainer(parent, {"LOCAL_RANK": n, **late}) for n in (1, 2)]
    process(parent, {"LOCAL_RANK": 0, **late}, program="upload.py")
    process(parent, {"LOCAL_RANK": 0, **late}, is_multiprocessing_child=True)
    assert seats(parent) == {parent: (3, 6), children[0]: (4, 6), children[1]: (5, 6)}


def test_a_launcher_that_sets_lightnings_variables_for_all_ranks_is_no_rank():
    launcher = process(program="launch.py")
    ranks = [trainer(launcher, seat(n, 2, LOCAL_RANK=n, NODE_RANK=0)) for n in range(2)]
    assert seats(launcher) == {ranks[0]: (0, 2), ranks[1]: (1, 2)}


def test_spawned_ranks_are_numbered_by_index_and_not_by_age():
    parent = process(has_torch=True, hints=StackHints(spawn_count=3))
    second, first = spawned(parent, 1), spawned(parent, 0)
    assert seats(parent, scoped=True) == {first: (0, 3), second: (1, 3)}


def test_spawned_ranks_on_a_second_node_take_the_numbers_that_they_tell():
    parent = process(has_torch=True)
    ranks = [spawned(parent, n, rank=2 + n, world_size=4) for n in range(2)]
    assert seats(parent) == {ranks[0]: (2, 4), ranks[1]: (3, 4)}
    probed = {ranks[0].pid: (6, 8), ranks[1].pid: (7, 8)}
    assert seats(parent, probed=probed) == {ranks[0]: (6, 8), ranks[1]: (7, 8)}


def test_locals_that_give_two_ranks_one_number_are_not_believed():
    parent = process(has_torch=True)
    ranks = [spawned(parent, n, rank=0, world_size=4) for n in range(2)]
    assert seats(parent) == {ranks[0]: (0, 2), ranks[1]: (1, 2)}
    assert {role.source for role in roles(parent).values()} == {RankSource.SPAWN_INDEX}


def test_a_lone_torch_program_is_a_job_only_when_the_user_points_at_it():
    program = process(has_torch=True)
    process(program, flags=FORKED, has_torch=True)
    assert seats(program) == {}
    assert seats(program, scoped=True) == {program: (0, 1)}


def test_two_jobs_from_one_shell_both_keep_their_ranks():
    shell = process(name="bash")
    ranks = [trainer(shell, seat(0, 1, MASTER_PORT=port)) for port in (29500, 29501)]
    assert seats(shell) == {ranks[0]: (0, 1), ranks[1]: (0, 1)}


@pytest.mark.parametrize(
    ("rank", "size"), [("2", "2"), ("-1", "2"), ("", "2"), ("x", "2"), ("٣", "8"), ("0", "9" * 30)]
)
def test_numbers_that_make_no_sense_make_no_rank(rank, size):
    assert numbering({"RANK": rank, "WORLD_SIZE": size}) is None


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("python -u -X dev -W ignore train.py -m x", "train.py"),
        ("python -um torch.distributed.run train.py", "torch.distributed.run"),
        ("python -c print('secret')", "python"),
        ("python -mtrain --password secret", "train"),
        ("python -ucmain() secret", "python"),
        ("python -Wignore::ResourceWarning -Xfrozen_modules=off train.py", "train.py"),
        ("python - secret", "python"),
        ("trainer --password secret", "trainer"),
        ("ray::Worker.run", "ray::Worker.run"),
    ],
)
def test_a_programs_name_leaves_out_options_and_code(command, program):
    assert program_of(command.split()) == program


@pytest.mark.parametrize("name", ["MASTER_PORT", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"])
def test_what_tells_jobs_apart(name):
    job = {"MASTER_PORT": "1", "SLURM_JOB_ID": "1", "TORCHELASTIC_RUN_ID": "1"}
    assert identity.identity(1000, job) != identity.identity(1000, {**job, name: "2"})
    assert identity.identity(1000, job) != identity.identity(1001, job)


def test_nodes_that_disagree_on_steps_and_restarts_are_still_one_job():
    job = {"MASTER_PORT": "1", "SLURM_JOB_ID": "1"}
    one, other = ({**job, "SLURM_STEP_ID": n, "TORCHELASTIC_RESTART_COUNT": n} for n in "01")
    assert identity.identity(1000, one) == identity.identity(1000, other)


def meet(one, other):
    """Whether parts with these variables, in our network namespace and another, may be one job."""
    first, second = (
        identity.master_names(env, network, spans_nodes=True, readers=ReaderPool())
        for network, env in enumerate((one, other), os.stat("/proc/self/ns/net").st_ino)
    )
    return not set(first).isdisjoint(second)


def test_parts_meet_under_one_master_and_not_under_two():
    assert meet({"MASTER_ADDR": "192.0.2.1"}, {"MASTER_ADDR": " 192.0.2.1"})
    assert not meet({"MASTER_ADDR": "192.0.2.1"}, {"MASTER_ADDR": "192.0.2.2"})


def test_parts_whose_master_was_set_too_late_to_be_seen_meet_only_each_other():
    assert meet({}, {})
    assert not meet({}, {"MASTER_ADDR": "192.0.2.1"})


def test_loopback_in_two_network_namespaces_is_two_masters():
    first_node = {"MASTER_ADDR": "127.0.0.1", "GROUP_RANK": "0"}
    assert not meet(first_node, first_node)


def test_only_the_first_node_may_call_the_master_localhost(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "192.0.2.1")
    others = {"MASTER_ADDR": "192.0.2.1", "GROUP_RANK": "2"}
    assert meet({"MASTER_ADDR": "localhost", "GROUP_RANK": "0"}, others)
    assert not meet({"MASTER_ADDR": "localhost", "GROUP_RANK": "1"}, others)


def titled(parent, title, env=None, **facts):
    return trainer(parent, env, title=title, **facts)


def worlds(root, **options):
    """The ranks of each job, by number."""
    found = {}
    for role in roles(root, **options).values():
        found.setdefault((role.launcher, role.world_size), {})[role.rank] = role.entry
    return sorted(
        ([ranks[n] for n in range(size)] for (_, size), ranks in found.items()),
        key=lambda world: world[0].pid,
    )


def test_ray_workers_do_not_take_the_number_that_srun_gave_their_raylet():
    task = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 4}
    raylet = process(env=task, name="raylet")
    process(raylet, task, title="ray::Loader", has_torch=True)
    rank = titled(raylet, "ray::Trainer", task | seat(2, 8))
    assert seats(raylet) == {rank: (2, 8)}


def test_actors_without_variables_are_one_world_for_each_store():
    raylet, first, second = process(name="raylet"), {"RAY_JOB_ID": "01"}, {"RAY_JOB_ID": "02"}
    sampler = titled(raylet, "ray::Sampler", first)
    trainer = titled(raylet, "ray::Trainer", first, hosts_store=True)
    actors = [titled(raylet, "ray::Actor", second, hosts_store=not n) for n in range(2)]
    critics = [titled(raylet, "ray::Critic", second, hosts_store=not n) for n in range(3)]
    assert worlds(raylet) == [[trainer, sampler], actors, critics]


def test_vllms_workers_are_numbered_by_title_and_grouped_by_server():
    shell = process(name="sh")
    engines = [titled(process(shell), "VLLM::EngineCore") for _ in range(3)]
    titles = ["PP1_TP1_EP3", "PP1_TP0_EP2", "PP0_TP1_EP1", "PP0_TP0_EP0"]
    large = [titled(engines[0], f"VLLM::Worker_{title}", seat(0, 1)) for title in titles][::-1]
    titled(large[1], "VLLM::Worker_PP0_TP1_EP1", flags=FORKED)
    small = [titled(engines[1], f"VLLM::Worker_TP{n}_DCP{n}") for n in range(2)]
    assert worlds(shell) == [[engines[2]], large, small]
    watched = {role.entry: role.engine for role in roles(shell).values() if role.engine}
    assert watched == {large[0]: engines[0], small[0]: engines[1]}


def test_vllms_workers_are_one_world_across_the_engines_that_their_titles_name():
    server = process()
    engines = [titled(server, f"VLLM::EngineCore_DP{n}") for n in range(2)]
    workers = [titled(engines[d], f"VLLM::Worker_DP{d}_TP{t}") for d in range(2) for t in range(2)]
    assert worlds(server) == [workers]
    assert [roles(server)[each.pid].engine for each in workers] == [
        engines[0],
        None,
        engines[1],
        None,
    ]


def test_vllms_workers_are_watched_before_their_titles_have_numbers():
    engine = process(title="VLLM::EngineCore", has_torch=True)
    workers = [process(engine, title="VLLM::Worker", has_torch=True) for _ in range(2)]
    assert worlds(engine) == [workers]


@pytest.mark.parametrize(
    ("titles", "sizes"),
    [
        ("DP0_TP0 DP0_TP1 DP1_TP0 DP1_TP1", [2, 2]),
        ("DP0 DP1", [1, 1]),
        ("DP0_TP0_EP0 DP1_TP1_EP1", [2]),
        ("TP0_PP0 TP1_PP0 TP0_PP1 TP1_PP1", [4]),
        ("ATTN_CP0_MOE_DP1_TP0 ATTN_CP1_MOE_DP0_TP1", [2]),
    ],
)
def test_sglangs_replicas_are_worlds_of_their_own_unless_tp_counts_through_them(titles, sizes):
    server = process()
    process(server, title="sglang::detokenizer", has_torch=True)
    schedulers = [titled(server, f"sglang::scheduler_{title}") for title in titles.split()]
    assert [len(world) for world in worlds(server)] == sizes
    assert [rank for world in worlds(server) for rank in world] == schedulers


def test_a_title_with_an_absurd_number_makes_no_job():
    server = process()
    titled(server, "sglang::scheduler_PP999999_TP999999")
    assert seats(server) == {}


def test_an_actor_that_got_its_number_at_exec_is_a_rank_once_it_knows_its_master():
    raylet = process(name="raylet")
    process(raylet, {"RANK": 0, "WORLD_SIZE": 2}, title="ray::Worker", has_torch=True)
    other = process(raylet, seat(1, 2), title="ray::Worker", has_torch=True)
    assert seats(raylet) == {other: (1, 2)}


def test_an_actor_that_is_never_told_its_master_joins_its_worker_group():
    raylet, told = process(name="raylet"), {"MASTER_ADDR": "192.0.2.1"}
    titled(raylet, "ray::Worker", seat(1, 2, WG_PREFIX="critic", **told))
    first = titled(raylet, "ray::Worker", {"RANK": 0, "WORLD_SIZE": 2, "WG_PREFIX": "actor"})
    other = titled(raylet, "ray::Worker", seat(1, 2, WG_PREFIX="actor", MASTER_PORT=7, **told))
    assert roles(raylet)[first.pid].environment_from is other
