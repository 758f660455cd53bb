"""The structures that the driver's generated code shares with the Python that fills them in."""

from __future__ import annotations

from ctypes import Structure, c_char, c_int64, c_void_p

# Keeps what different threads write apart. Processors fetch cache lines in pairs.
_GAP = c_char * 128
# Room for a pthread mutex or condition variable on any system.
_OPAQUE = c_int64 * 8


class Share(Structure):
    """One thread's part of a step. `units` packs the unclaimed range: its start below, its end in the upper half."""

    _fields_ = (
        ("units", c_int64),
        ("least_run", c_int64),
        ("frame", c_void_p),
        ("step", c_void_p),
        ("position", c_int64),
        ("sharers", c_int64),
    )


class Seat(Structure):
    """A worker's place in the pool. All zeros is a seat that is free, and whose thread has not started."""

    _fields_ = (
        ("share", Share),
        ("share_gap", c_char * 80),
        ("hired", c_int64),
        ("state", c_int64),
        ("state_gap", c_char * 112),
        ("mutex", _OPAQUE),
        ("condition", _OPAQUE),
    )


class Pool(Structure):
    _fields_ = (("seats", c_void_p), ("seat_count", c_int64), ("worker_main", c_void_p))


class Program(Structure):
    """What all calls of one plan share. Its last fields are Python objects; `_Frames` in driver.py has the methods."""

    _fields_ = (
        ("idle_frame", c_void_p),
        ("input_count", c_int64),
        ("output_count", c_int64),
        ("step_count", c_int64),
        # Offsets into a frame, in bytes.
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("steps", c_int64),
        # Bytecode for a new shape, for the arena's place, and for each call.
        ("size_code", c_void_p),
        ("arena_code", c_void_p),
        ("call_code", c_void_p),
        ("none", c_void_p),
        ("out_keyword", c_void_p),
        ("array_type", c_void_p),
        ("output_handler", c_void_p),
        ("add_frame", c_void_p),
        ("grow_arena", c_void_p),
        ("run_step_by_step", c_void_p),
        ("raise_bad_call", c_void_p),
        ("raise_too_large", c_void_p),
        ("raise_bad_index", c_void_p),
    )


class Frame(Structure):
    """The state of one call. After it come its team's shares, its tensors, steps and sizes, all in 64-bit words."""

    _fields_ = (
        # The caller's alone.
        ("next_idle", c_void_p),
        ("pool", c_void_p),
        ("sized", c_int64),
        ("arena", c_void_p),
        ("arena_capacity", c_int64),
        ("arena_bytes", c_int64),
        ("shared_work", c_int64),
        ("team_size", c_int64),
        ("caller_gap", _GAP),
        ("share", Share),
        ("share_gap", _GAP),
        # How many units the workers have done in this step.
        ("finished", c_int64),
        ("finished_gap", _GAP),
        # Read by all. `failed` is the address of a launch that met a bad index, or 0.
        ("failed", c_int64),
        ("scratch", c_void_p),
        ("scratch_stride", c_int64),
    )


class TensorRecord(Structure):
    """An input or output. Its dimensions follow."""

    _fields_ = (("dtype", c_void_p), ("rank", c_int64), ("data", c_void_p), ("bytes", c_int64))


class StepRecord(Structure):
    """Its launches follow, and then the next step. Its work is cut into `units` of about equal cost."""

    _fields_ = (("record_bytes", c_int64), ("units", c_int64), ("least_run", c_int64), ("threads", c_int64))


class LaunchRecord(Structure):
    """The kernel's arguments follow. Its tasks are spread evenly over its `units`."""

    _fields_ = (("record_bytes", c_int64), ("units", c_int64), ("tasks", c_int64), ("kernel", c_void_p))
