"""What runs a plan: the loader, the kernel cache, the thread pool and the driver."""
