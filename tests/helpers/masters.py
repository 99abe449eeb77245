"""Videos with a flash and a click at the same moment, by which sync is measured. Only PyAV touches them."""

from fractions import Fraction

import av
import numpy as np

RATE = 25
FLASH = 15  # the frame that is white
SAMPLE_RATE = 48_000


def write_master(path, video="ffv1", sound=("pcm_s16le",), *, frames=25, video_start=0, sound_start=0, **settings):
    """The starts are in frames, `sound` has a codec for each track, and `settings` are the video encoder's."""
    with av.open(str(path), "w") as container:
        pictures = None if video is None else container.add_stream(video, RATE, width=48, height=32)
        tracks = [container.add_stream(codec, SAMPLE_RATE, layout="stereo") for codec in sound]
        for track, language in zip(tracks, ("fra", "deu"), strict=False):
            track.metadata["language"] = language
        if pictures is not None:
            for name, value in settings.items():
                setattr(pictures.codec_context, name, value)
            for index in range(frames):
                frame = av.VideoFrame.from_ndarray(np.full((32, 48, 3), 255 if index == FLASH else 40, np.uint8))
                frame.pts, frame.time_base = video_start + index, Fraction(1, RATE)
                container.mux(pictures.encode(frame))
            container.mux(pictures.encode())

        samples_per_frame = SAMPLE_RATE // RATE
        for index in range(sound_start, video_start + frames):
            samples = np.zeros((2, samples_per_frame), np.float32)
            if index == video_start + FLASH:
                samples[:, :480] = 0.8 * np.cos(np.arange(480) * 2 * np.pi / 48)
            for track in tracks:
                piece = av.AudioFrame.from_ndarray(samples, "fltp", "stereo")
                piece.sample_rate, piece.time_base = SAMPLE_RATE, Fraction(1, SAMPLE_RATE)
                piece.pts = index * samples_per_frame
                container.mux(track.encode(piece))
        for track in tracks:
            container.mux(track.encode())
    return path


def flash_time(path):
    with av.open(str(path)) as container:
        return max(container.decode(video=0), key=lambda frame: frame.to_ndarray(format="rgb24").mean()).time


def click_time(path, track=0, after=-1):
    """Returns when a click of 10 ms starts. It goes by the centre of its energy, since codecs smear its edge."""
    times, values = [], []
    with av.open(str(path)) as container:
        resampler = av.AudioResampler("fltp", "mono")
        for stored in container.decode(audio=track):
            (frame,) = resampler.resample(stored)
            times.append(stored.time + np.arange(frame.samples) / frame.sample_rate)
            values.append(frame.to_ndarray()[0])
    times, values = np.concatenate(times), np.concatenate(values)
    loud = times[(np.abs(values) > 0.3) & (times >= after)]
    assert len(loud), f"{path} has no click"
    is_near = np.abs(times - loud[0]) < 0.02
    return np.average(times[is_near], weights=values[is_near] ** 2) - 0.005


def sound_end(path):
    with av.open(str(path)) as container:
        return max(frame.time + frame.samples / frame.sample_rate for frame in container.decode(audio=0))
