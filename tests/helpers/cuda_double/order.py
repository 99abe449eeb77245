"""What is sure to happen before what, among the host and the streams."""

from collections import defaultdict


class Timeline:
    """The host, or a stream. `seen` says how many steps of each timeline come before this one's next."""

    def __init__(self, name):
        self.name, self.seen = name, {}

    @property
    def steps(self):
        return self.seen.get(self, 0)

    def step(self):
        self.seen[self] = self.steps + 1

    def follow(self, seen):
        for timeline, steps in list(seen.items()):
            if steps > self.seen.get(timeline, 0):
                self.seen[timeline] = steps

    def comes_after(self, other, step):
        return self.seen.get(other, 0) >= step


class Accesses:
    """When each stream has last read and written each range of one allocation."""

    def __init__(self):
        self._steps = defaultdict(dict)  # by stream, and then by (start, end, is_write)
        self._latest = {}  # by stream

    def note(self, stream, start, end, is_write):
        self._steps[stream][start, end, is_write] = self._latest[stream] = stream.steps

    def unfinished(self, timeline):
        """Returns the streams that may still be using the allocation at the timeline's next step."""
        return [stream for stream, step in list(self._latest.items()) if not timeline.comes_after(stream, step)]

    def rival(self, timeline, start, end, is_write):
        """Returns a stream that this access would race with, if there is one."""
        for stream in self.unfinished(timeline):
            for (other_start, other_end, other_writes), step in list(self._steps[stream].items()):
                overlaps = start < other_end and other_start < end
                if overlaps and (is_write or other_writes) and not timeline.comes_after(stream, step):
                    return stream
        return None
