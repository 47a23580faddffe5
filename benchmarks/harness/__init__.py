"""What the asv suites and the commands share: workloads, checking, timing and reports."""
