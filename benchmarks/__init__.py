"""pynccl beside its peers: `python -m benchmarks`, and `python -m benchmarks.gpu` on real GPUs."""
