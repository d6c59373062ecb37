"""Times a call by the GPU's work alone, without its waits for the host."""

from collections import Counter
from collections.abc import Callable, Iterable

import torch

_LISTED_KERNELS = 20


def busy_seconds(call: Callable[[], object]) -> float:
    """The time in which the GPU runs anything. Prints the kernels that take most of it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    events = profile.profiler.kineto_results.events()  # `profile.events()` would build a tree of them
    on_gpu = (event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA)
    spans = [(event.start_ns(), event.end_ns(), event.name()) for event in on_gpu]
    if not spans:
        raise RuntimeError("the profiler saw no kernel")
    times, launches = own_times(spans), Counter(name for _, _, name in spans)
    print(f"The GPU was busy for {times.total() / 1e6:.2f} ms. Share, launches, microseconds each:")
    for name, own in times.most_common(_LISTED_KERNELS):
        count = launches[name]
        print(f"{own / times.total():7.1%} {count:6} {own / count / 1e3:8.2f}  {name[:100]}", flush=True)
    return times.total() / 1e9


def own_times(spans: Iterable[tuple[int, int, str]]) -> Counter[str]:
    """The time that each name adds to the spans' union. Where kernels overlap, the earlier one counts."""
    times, reached = Counter[str](), 0
    for start, end, name in sorted(spans):
        times[name] += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return times
