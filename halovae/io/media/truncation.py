"""The length that a container's headers promise. FFmpeg takes the early end of a file for the end of the clip."""

from pathlib import Path
from typing import BinaryIO

MP4_BOXES = {b"ftyp", b"styp", b"moov", b"mdat", b"moof", b"sidx", b"free", b"skip", b"wide", b"uuid", b"meta"}
EBML, SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def promised_size(path: Path) -> int:
    """Where the last top-level chunk of an MP4, QuickTime, Matroska, WebM or AVI file ends; 0 for other files."""
    end, size = 0, path.stat().st_size
    with path.open("rb") as file:
        while end < size and (length := _chunk_length(file)):
            end += length
            file.seek(min(end, size))
    return end


def _chunk_length(file: BinaryIO) -> int:
    """Including the header. 0 for an unknown chunk, or one that a live recorder left open."""
    head = file.read(16).ljust(16, b"\0")
    if head[4:8] in MP4_BOXES:
        length = int.from_bytes(head[:4])
        return int.from_bytes(head[8:]) if length == 1 else length
    if head[:4] == b"RIFF" and head[8:11] == b"AVI":
        length = int.from_bytes(head[4:8], "little")
        return 0 if length == 0xFFFFFFFF else 8 + length
    if head[:4] in (EBML, SEGMENT):
        width = 9 - head[4].bit_length()  # the leading zeros count the bytes of the length
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[4 : 4 + width]) & unknown
        return 0 if length == unknown else 4 + width + length
    return 0
