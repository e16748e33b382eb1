"""From frames to tracks, in segments that a scan can go on from."""

import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from tbps.footage import scanning, tracking
from tbps.footage.detection import Detection
from tbps.footage.scanning import scan_video
from tbps.footage.tracking import Tracker
from tbps.footage.tracks import FrameRef
from tbps.footage.video import Video
from tests.videos import SIZE, WALKERS, Blobs, box_of, colour_of, scene, write_video


def segments_of(path, fps=2, detector=None, sightings_each=3, resumed=None):
    detection = Detection(detector or Blobs(), fps)
    with Video(path) as video:
        return list(scan_video(video, detection, Tracker(detection, sightings_each), resumed))


def tracks_of(path, fps=2, **options):
    return [track for segment in segments_of(path, fps, **options) for track in segment.tracks]


def assert_the_walkers(tracks, slack=2):
    found = {colour_of(track.sightings[0].crop): track for track in tracks}
    assert len(tracks) == 3 and found.keys() == WALKERS.keys()
    for name, track in found.items():
        assert (track.start, track.end) == pytest.approx(WALKERS[name][:2], abs=0.51) and len(track.sightings) == 3
        for one in track.sightings:
            assert colour_of(one.crop) == name and one.box == pytest.approx(box_of(name, one.time), abs=slack)


@pytest.mark.parametrize("turn", [0, 90, 180, -90])
def test_each_walker_is_one_track_in_the_upright_frame(turn):
    assert_the_walkers(tracks_of(write_video("a.mp4", turn=turn)))


def test_a_long_walk_keeps_its_ends_and_its_turn_in_few_waypoints(monkeypatch):
    monkeypatch.setattr(tracking, "MOST_WAYPOINTS", 3)
    lefts = [100 + 4 * min(step, 40 - step) for step in range(41)]
    frames = [
        (scene({"red": (left, 50, left + 20, 106)}), FrameRef(step, step / 2, None, step))
        for step, left in enumerate(lefts)
    ]
    segments = scanning.scan_frames(frames, Blobs(), Tracker(Detection(Blobs(), 2)))
    (track,) = [track for segment in segments for track in segment.tracks]
    waypoints = sorted(point[:2] for one in track.sightings for point in one.trajectory)
    assert waypoints == [(0, 100), (10, 180), (20, 100)]


def test_a_scan_that_fails_stops_decoding_before_its_video_is_closed():
    detection = Detection(Blobs())
    with Video(write_video("a.mp4")) as video:
        before = set(threading.enumerate())
        with pytest.raises(KeyboardInterrupt) as failure:  # which keeps the traceback, and so the scan's frames
            list(scan_video(video, detection, Tracker(detection), screen=Mock(side_effect=KeyboardInterrupt)))
        assert failure.tb and not any("ThreadPool" in one.name for one in set(threading.enumerate()) - before)


def test_frames_are_sampled_by_their_own_times():
    times = [*np.arange(0, 2, 0.04), *np.arange(2, 5.1, 0.5), *np.arange(8, 11.1, 0.25)]
    tracks = tracks_of(write_video("a.mkv", times), sightings_each=99)
    red = next(track for track in tracks if colour_of(track.sightings[0].crop) == "red")
    assert [one.time for one in red.sightings] == pytest.approx(np.arange(0, 5.1, 0.5), abs=0.03)
    assert [times[one.frame_ref.frame] for one in red.sightings] == pytest.approx([one.time for one in red.sightings])
    assert_the_walkers(tracks_of(Path("a.mkv")))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_scan_goes_on_from_any_segment_to_the_same_tracks(batch_size, monkeypatch):
    monkeypatch.setattr(scanning, "SEGMENT_SECONDS", 0)

    def plain(tracks):
        return [(t, [one.crop.tobytes() for one in t.sightings]) for t in tracks]

    segments = segments_of(path := write_video("a.mp4"), detector=Blobs(batch_size))
    for number in range(0, len(segments) - 1, 3):
        later = [track for segment in segments[number + 1 :] for track in segment.tracks]
        assert plain(tracks_of(path, resumed=segments[number].progress)) == plain(later)


def test_frames_that_have_not_changed_skip_the_detector():
    tracks_of(write_video("a.mp4", who=["green"]), detector=(detector := Blobs()))
    assert detector.seen == 1 + 7 + 1  # of 24: the empty ground, the walker, and the ground again


def test_a_detector_with_a_least_size_sees_little_of_each_frame_and_finds_the_same():
    class Thrifty(Blobs):
        least_size, pixels = (32, 32), 0

        def detect(self, pictures):
            self.pixels += pictures[0].width * pictures[0].height
            return super().detect(pictures)

    tracks = tracks_of(path := write_video("a.mp4"), detector=(detector := Thrifty()))
    assert tracks == tracks_of(path) and detector.pixels < 0.6 * detector.seen * SIZE[0] * SIZE[1]


def test_someone_who_stands_still_is_looked_for_again_after_a_miss():
    class Blinking(Blobs):
        least_size = (32, 32)

        def detect(self, pictures):
            return [[]] if len(found := super().detect(pictures)) and self.seen in (3, 4) else found

    boxes = [{"red": (280, 90, 300, 146), "blue": (10 * step, 10, 10 * step + 20, 66)} for step in range(1, 9)]
    frames = [(scene(one), FrameRef(step, step / 2)) for step, one in enumerate(boxes)]
    segments = scanning.scan_frames(frames, Blinking(), Tracker(Detection(Blobs())))
    assert [(track.start, track.end) for segment in segments for track in segment.tracks] == [(0, 3.5)] * 2


def test_colours_tell_apart_two_who_meet_and_turn_back():
    tracker = Tracker(Detection(Blobs()), 99)
    for step, gap in enumerate([100, 60, 20, 60, 100]):
        boxes = {"red": (140 - gap // 2, 50, 160 - gap // 2, 106), "blue": (140 + gap // 2, 50, 160 + gap // 2, 106)}
        people = np.array([(*box, 1) for box in boxes.values()])
        tracker.update(scene(boxes), FrameRef(step, step / 2), people, [False, False])
    assert [[colour_of(one.crop) for one in track.sightings] for track in tracker.finish()] == [
        ["red"] * 5,
        ["blue"] * 5,
    ]


@pytest.mark.parametrize(("speed", "is_kept"), [(3, True), (0, False)])
def test_a_faint_slow_walker_is_confirmed_across_short_files_and_a_thing_is_not(speed, is_kept):
    detection, state, tracks = Detection(Blobs()), [], []
    for file in range(3):
        tracker = Tracker(detection)
        tracker.carry_over(state, 2, Mock(return_value=7 if tracks else None))
        for step in range(4):
            left = 100 + speed * (4 * file + step)
            box = (left, 50, left + 20, 106)
            faint = np.array([(*box, detection.detector.threshold)])
            tracker.update(scene({"red": box}), FrameRef(step, step / 2), faint, [False])
        state = tracker.state()
        tracks += tracker.finish()
    assert [(track.continues, track.forgotten) for track in tracks] == [(None, False), (7, False)] * is_kept


def test_a_long_track_keeps_a_few_whole_crops_from_far_apart():
    tracker = Tracker(Detection(Blobs()), 3)
    for step in range(140):
        box = (2 * step, 50, 2 * step + 20, 106)  # the first touches the edge
        tracker.update(scene({"red": box}), FrameRef(step, step / 2), np.array([(*box, 1 + step % 7 / 100)]), [False])
    (track,) = tracker.finish()
    frames = [one.frame_ref.frame for one in track.sightings]
    assert len(frames) == 3 and frames[0] > 0 and min(np.diff(frames)) > 14


@pytest.mark.parametrize(("confidence", "fps", "count"), [(0.6, 2, 0), (0.9, 2, 1), (0.6, 0.5, 1)])
def test_a_single_unsure_detection_is_dropped_where_a_person_would_be_seen_twice(confidence, fps, count):
    detector, answers = Blobs(), iter([[(50, 50, 70, 106, confidence)]])
    detector.detect = lambda pictures: [np.array(next(answers, [])) for _ in pictures]
    assert len(tracks_of(write_video("a.mp4"), fps, detector=detector)) == count
