"""The thread pool, as generated code.

A caller hires free workers for the length of its run. For each step it writes a range of units into each
one's share, works through its own, steals what is left of theirs, and waits until all units are done.

One rule keeps this safe with no waiting for threads: a worker touches a frame only while it holds units that
it has claimed and not yet reported. Until it reports them, the step cannot end.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tensorweld.ir.loop import INDEX, POINTER, VOID, Function
from tensorweld.ir.loop_builder import Value
from tensorweld.ir.target import Target
from tensorweld.link.driver_builder import C_INT, WORD_BYTES, Record, SystemBuilder
from tensorweld.link.driver_records import Frame, LaunchRecord, Pool, Seat, Share, StepRecord

IMPORTS = (
    "clock_gettime",
    "pthread_cond_init",
    "pthread_cond_signal",
    "pthread_cond_wait",
    "pthread_create",
    "pthread_mutex_init",
    "pthread_mutex_lock",
    "pthread_mutex_unlock",
    "sched_yield",
)

UNSTARTED, AWAKE, ASLEEP = range(3)
# A run with less work to share than this, in cycles, is over before a sleeping worker could join it.
WORK_TO_WAKE = 60_000
# A waiting thread offers its core to others after the first of these times, and a worker sleeps after the second.
_YIELD_AFTER_NANOSECONDS = 20_000
_SLEEP_AFTER_NANOSECONDS = 300_000
_PAUSES_PER_CLOCK_READING = 32
# A claim takes this fraction of what is left, so that runs start long and end short.
_CLAIM_DIVISOR = 3


def pool_functions(target: Target) -> list[Function]:
    parts = (_run_units, _claim, _work, _worker_main, _wake, _hire, _share_step, _run_steps)
    return [part(target) for part in parts]


def _unpack(units: Value) -> tuple[Value, Value]:
    return units & 0xFFFF_FFFF, units >> 32


def _pack(start: Value, end: Value) -> Value:
    return start | end << 32


def _has_units(builder: SystemBuilder, share: Value) -> Value:
    start, end = _unpack(builder.atomic_load(Record(Share, share).at("units")))
    return start < end


def _member(builder: SystemBuilder, frame: Record, position: Value) -> Value:
    """The share of one of the team. The caller is the first; the others' shares are the start of their seats."""
    return builder.load(builder.word(frame.tail, position), POINTER)


def _run_units(target: Target) -> Function:
    """`run_units(frame, step, units, scratch, last)` runs a packed range. It takes and gives the last launch run."""
    builder = SystemBuilder("run_units", [POINTER, POINTER, INDEX, POINTER, POINTER], POINTER, target)
    frame, step = Record(Frame, builder.parameters[0]), Record(StepRecord, builder.parameters[1])
    units, scratch = builder.parameters[2:4]
    last = builder.variable(POINTER, builder.parameters[4])
    cursor, passed = builder.variable(POINTER, step.tail), builder.variable(INDEX, 0)
    with builder.forever():
        start, end = (bound - passed.get() for bound in _unpack(units))
        builder.leave_if((end <= 0) | builder.atomic_load(frame.at("failed")).not_equal(0), last.get())
        launch = Record(LaunchRecord, cursor.get())
        own_units, tasks = launch["units"], launch["tasks"]
        start, end = builder.apply("max", start, 0), builder.apply("min", end, own_units)
        with builder.when(start < end):
            first_task, end_task = builder.variable(INDEX, start), builder.variable(INDEX, end)
            with builder.when(own_units.not_equal(tasks)):
                for task, unit in ((first_task, start), (end_task, end)):
                    task.set((unit * tasks + (own_units >> 1)) / own_units)
            with builder.when(first_task.get() < end_task.get()):
                with builder.when(~builder.same(last.get(), launch.pointer)):
                    builder.store(scratch, builder.constant(-1))
                    last.set(launch.pointer)
                arguments = (launch.tail, first_task.get(), end_task.get(), scratch)
                with builder.when(builder.invoke(launch["kernel"], *arguments, returns=C_INT).not_equal(0)):
                    builder.atomic_store(frame.at("failed"), builder.address(launch.pointer))
        passed.set(passed.get() + own_units)
        cursor.set(builder.offset(launch.pointer, launch["record_bytes"]))
    return builder.finish()


def _claim(target: Target) -> Function:
    """`claim(share, stealing)` takes a run from the start, or a thief's from the end. Gives it packed, or 0."""
    builder = SystemBuilder("claim", [POINTER, INDEX], INDEX, target)
    share, stealing = Record(Share, builder.parameters[0]), builder.parameters[1].not_equal(0)
    with builder.forever():
        units = builder.atomic_load(share.at("units"))
        start, end = _unpack(units)
        builder.leave_if(end <= start, 0)
        # By now a later step may have posted an equal range. The claim is then a sound one on that step.
        wanted = builder.apply("max", (end - start) / _CLAIM_DIVISOR, builder.atomic_load(share.at("least_run")))
        count = builder.apply("min", wanted, end - start)
        cut = builder.select(stealing, end - count, start + count)
        front, back = _pack(start, cut), _pack(cut, end)
        claimed = builder.compare_exchange(share.at("units"), units, builder.select(stealing, front, back))
        builder.leave_if(claimed, builder.select(stealing, back, front))
    return builder.finish()


def _work(target: Target) -> Function:
    """`work(share, units)` runs the claimed units, the rest of the share, and what it can steal. Gives their count."""
    builder = SystemBuilder("work", [POINTER, INDEX], INDEX, target)
    share = Record(Share, builder.parameters[0])
    frame, step, position, sharers = Record(Frame, share["frame"]), share["step"], share["position"], share["sharers"]
    scratch = builder.offset(frame["scratch"], position * frame["scratch_stride"])
    last, done = builder.variable(POINTER, builder.null()), builder.variable(INDEX, 0)

    def run(units: Value) -> None:
        start, end = _unpack(units)
        last.set(builder.invoke("run_units", frame.pointer, step, units, scratch, last.get(), returns=POINTER))
        done.set(done.get() + end - start)

    run(builder.parameters[1])
    with builder.loop(0, sharers, nonempty=True) as distance:
        around = position + distance
        victim = _member(builder, frame, builder.select(around < sharers, around, around - sharers))
        with builder.forever():
            units = builder.invoke("claim", victim, distance, returns=INDEX)
            builder.break_if(units.equal(0))
            run(units)
    builder.store_fence()
    builder.leave(done.get())
    return builder.finish()


def _nanoseconds(builder: SystemBuilder) -> Value:
    reading = builder.stack(2 * WORD_BYTES)
    builder.invoke("clock_gettime", builder.c_int(time.CLOCK_MONOTONIC), reading, returns=C_INT)
    return builder.load(reading, INDEX) * 1_000_000_000 + builder.load(builder.word(reading, 1), INDEX)


@contextmanager
def _spinning(builder: SystemBuilder) -> Iterator[Value]:
    """A waiting loop, whose body must break out of it. Gives the nanoseconds waited so far."""
    spins, since, waited = (builder.variable(INDEX, 0) for _ in range(3))
    with builder.forever():
        yield waited.get()
        builder.pause()
        spins.set(spins.get() + 1)
        with builder.when((spins.get() % _PAUSES_PER_CLOCK_READING).equal(0)):
            now = _nanoseconds(builder)
            since.set(builder.select(since.get().equal(0), now, since.get()))
            waited.set(now - since.get())
            with builder.when(waited.get() > _YIELD_AFTER_NANOSECONDS):
                builder.invoke("sched_yield", returns=C_INT)


def _worker_main(target: Target) -> Function:
    """`worker_main(seat)` is a worker's whole life."""
    builder = SystemBuilder("worker_main", [POINTER], POINTER, target)
    seat = Record(Seat, builder.parameters[0])
    share = Record(Share, seat.at("share"))
    builder.set_float_mode()
    with builder.forever():
        with _spinning(builder) as waited:
            builder.break_if(_has_units(builder, share.pointer))
            with builder.when(waited > _SLEEP_AFTER_NANOSECONDS):
                _sleep(builder, seat)
                builder.break_if(waited > 0)
        units = builder.invoke("claim", share.pointer, 0, returns=INDEX)
        with builder.when(units.not_equal(0)):
            finished = Record(Frame, share["frame"]).at("finished")
            builder.atomic_add(finished, builder.invoke("work", share.pointer, units, returns=INDEX))
    return builder.finish()


def _sleep(builder: SystemBuilder, seat: Record) -> None:
    builder.invoke("pthread_mutex_lock", seat.at("mutex"), returns=C_INT)
    # The caller posts and then reads the state, so one of the two sees what the other wrote.
    builder.atomic_store(seat.at("state"), ASLEEP)
    builder.fence()
    with builder.when(_has_units(builder, seat.at("share"))):
        builder.atomic_store(seat.at("state"), AWAKE)
    with builder.forever():
        builder.break_if(builder.atomic_load(seat.at("state")).equal(AWAKE))
        builder.invoke("pthread_cond_wait", seat.at("condition"), seat.at("mutex"), returns=C_INT)
    builder.invoke("pthread_mutex_unlock", seat.at("mutex"), returns=C_INT)


def _wake(target: Target) -> Function:
    """`wake(pool, seat)`, for a hired seat. Where no thread can be started, the others steal its share."""
    builder = SystemBuilder("wake", [POINTER, POINTER], VOID, target)
    pool, seat = Record(Pool, builder.parameters[0]), Record(Seat, builder.parameters[1])
    with builder.when(builder.atomic_load(seat.at("state")).equal(UNSTARTED)):
        builder.invoke("pthread_mutex_init", seat.at("mutex"), builder.null(), returns=C_INT)
        builder.invoke("pthread_cond_init", seat.at("condition"), builder.null(), returns=C_INT)
        builder.atomic_store(seat.at("state"), AWAKE)
        thread = builder.stack(WORD_BYTES)
        builder.invoke("pthread_create", thread, builder.null(), pool["worker_main"], seat.pointer, returns=C_INT)
    with builder.otherwise():
        builder.invoke("pthread_mutex_lock", seat.at("mutex"), returns=C_INT)
        builder.atomic_store(seat.at("state"), AWAKE)
        builder.invoke("pthread_mutex_unlock", seat.at("mutex"), returns=C_INT)
        builder.invoke("pthread_cond_signal", seat.at("condition"), returns=C_INT)
    return builder.finish()


def _hire(target: Target) -> Function:
    """`hire(frame, wanted)` adds free workers to the team, in seat order so that each call finds the same ones."""
    builder = SystemBuilder("hire", [POINTER, INDEX], VOID, target)
    frame, wanted = Record(Frame, builder.parameters[0]), builder.parameters[1]
    pool = Record(Pool, frame["pool"])
    may_wake = frame["shared_work"] >= WORK_TO_WAKE
    with builder.loop(0, builder.atomic_load(pool.at("seat_count"))) as number:
        seat = Record(Seat, builder.offset(pool["seats"], number * ctypes.sizeof(Seat)))
        usable = may_wake | builder.atomic_load(seat.at("state")).equal(AWAKE)
        free = builder.atomic_load(seat.at("hired")).equal(0)
        with builder.when(usable & free), builder.when(builder.compare_exchange(seat.at("hired"), 0, 1)):
            size = frame["team_size"]
            builder.store(builder.word(frame.tail, size), seat.pointer)
            frame["team_size"] = size + 1
            builder.leave_if(size + 1 >= wanted)
    return builder.finish()


def _share_step(target: Target) -> Function:
    """`share_step(frame, step, sharers)` runs a step on the first so many of the team."""
    builder = SystemBuilder("share_step", [POINTER, POINTER, INDEX], VOID, target)
    frame, step = Record(Frame, builder.parameters[0]), Record(StepRecord, builder.parameters[1])
    sharers, units, least_run = builder.parameters[2], step["units"], step["least_run"]
    # The count only grows, since clearing it would cost a trip of its cache line.
    before = builder.atomic_load(frame.at("finished"))
    builder.store_fence()
    with builder.loop(0, sharers, nonempty=True) as position:
        share = Record(Share, _member(builder, frame, position))
        posted = _pack(units * position / sharers, units * (position + 1) / sharers)
        share["frame"], share["step"] = frame.pointer, step.pointer
        share["position"], share["sharers"] = position, sharers
        builder.atomic_store(share.at("least_run"), least_run)
        builder.atomic_store(share.at("units"), posted)
    builder.fence()
    with builder.loop(1, sharers, nonempty=True) as position:
        seat = Record(Seat, _member(builder, frame, position))
        with builder.when(builder.atomic_load(seat.at("state")).not_equal(AWAKE)):
            builder.invoke("wake", frame["pool"], seat.pointer)
    goal = before + units - builder.invoke("work", frame.at("share"), 0, returns=INDEX)
    with _spinning(builder):
        builder.break_if(builder.atomic_load(frame.at("finished")).equal(goal))
    return builder.finish()


def _run_steps(target: Target) -> Function:
    """`run_steps(frame, step, count)` runs so many steps, or up to one that sets the frame's `failed`."""
    builder = SystemBuilder("run_steps", [POINTER, POINTER, INDEX], VOID, target)
    frame = Record(Frame, builder.parameters[0])
    cursor = builder.variable(POINTER, builder.parameters[1])
    callers_mode = builder.float_mode()
    builder.set_float_mode()
    frame["team_size"] = 1
    with builder.loop(0, builder.parameters[2]):
        builder.break_if(builder.atomic_load(frame.at("failed")).not_equal(0))
        step = Record(StepRecord, cursor.get())
        cursor.set(builder.offset(step.pointer, step["record_bytes"]))
        builder.prefetch(cursor.get())
        wanted = step["threads"]
        with builder.when(wanted > frame["team_size"]):
            builder.invoke("hire", frame.pointer, wanted)
        sharers = builder.apply("min", wanted, frame["team_size"])
        with builder.when(sharers > 1):
            builder.invoke("share_step", frame.pointer, step.pointer, sharers)
        with builder.otherwise():
            units = _pack(builder.constant(0), step["units"])
            scratch = frame["scratch"]
            builder.invoke("run_units", frame.pointer, step.pointer, units, scratch, builder.null(), returns=POINTER)
    builder.store_fence()
    with builder.loop(1, frame["team_size"]) as position:
        builder.atomic_store(Record(Seat, _member(builder, frame, position)).at("hired"), 0)
    builder.set_float_mode(callers_mode)
    return builder.finish()
