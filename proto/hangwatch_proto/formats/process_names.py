"""The names that other programs give their processes, as /proc and the kernel's log show them."""

DATA_WORKER_NAME = "pt_data_worker"
"""What torch calls the process of a DataLoader worker."""
