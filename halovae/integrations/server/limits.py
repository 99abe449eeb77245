"""What one request may ask of the server, and how many it takes at once. Each has a flag of its name."""

from dataclasses import dataclass

from halovae._util.units import format_bytes
from halovae.integrations.server.refusals import too_large


@dataclass(frozen=True)
class Limits:
    max_body: int  # bytes
    max_answer: int  # bytes, before any compression
    max_size: tuple[int, int]  # pixels; a frame may also be this size turned on its side
    max_frames: int  # in all of a batch's clips
    max_queue: int  # requests, from their headers to the end of their answers
    client_timeout: float  # seconds for which a client may get nowhere
    drain_timeout: float  # seconds that the requests have to end, once the server is to stop

    def check_body(self, nbytes: int) -> None:
        if nbytes > self.max_body:
            raise too_large(f"the body has {format_bytes(nbytes)}, and the limit is {format_bytes(self.max_body)}")

    def check_answer(self, nbytes: int) -> None:
        if nbytes > self.max_answer:
            raise too_large(
                f"the answer would take {format_bytes(nbytes)}, and the limit is {format_bytes(self.max_answer)}"
            )

    def check_frames(self, count: int, height: int, width: int) -> None:
        if max(height, width) > max(self.max_size) or min(height, width) > min(self.max_size):
            most_rows, most_columns = self.max_size
            raise too_large(f"the frames are {height}x{width} pixels, and the limit is {most_rows}x{most_columns}")
        if count > self.max_frames:
            raise too_large(f"the request has {count} frames, and the limit is {self.max_frames}")
