"""The CPU back end: schedules, microkernels and LLVM text."""
