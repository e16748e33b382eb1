"""Decoding, detecting and tracking."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tbps import UserError, load_detector
from tbps.footage import scanning
from tbps.footage.detection import Detection
from tbps.footage.scanning import scan_video
from tbps.footage.tracking import Tracker
from tbps.footage.tracks import FrameRef
from tbps.footage.video import Video, read_frame
from tests.videos import SIZE, WALKERS, Blobs, box_of, colour_of, scene, write_detector, write_video


def stretches_of(path, fps=2, detector=None, sightings_each=3, resumed=None):
    detection = Detection(detector or Blobs(), fps)
    with Video(path) as video:
        return list(scan_video(video, detection, Tracker(detection, sightings_each), resumed))


def tracks_of(path, fps=2, **options):
    return [track for stretch in stretches_of(path, fps, **options) for track in stretch.tracks]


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


def test_frames_are_sampled_by_their_own_times():
    times = [*np.arange(0, 2, 0.04), *np.arange(2, 5.1, 0.5), *np.arange(8, 11.1, 0.25)]
    tracks = tracks_of(write_video("a.mkv", times), sightings_each=99)
    red = next(track for track in tracks if colour_of(track.sightings[0].crop) == "red")
    assert [one.time for one in red.sightings] == pytest.approx(np.arange(0, 5.1, 0.5), abs=0.03)
    assert [times[one.frame_ref.frame] for one in red.sightings] == pytest.approx([one.time for one in red.sightings])
    assert_the_walkers(tracks_of(Path("a.mkv")))


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "libx264"), ("a.ts", "mpeg2video"), ("a.h264", "libx264")]
)
def test_any_frame_is_found_again(name, codec):
    path = write_video(name, codec=codec, bf="2")
    with Video(path) as video:
        pictures = [video.picture(frame) for frame in video.frames()]
        assert len(pictures) == 120 and not video.damage()
    times = [mark.time for _, mark in pictures]
    assert all(np.diff(times) > 0) and times == pytest.approx(
        np.arange(120) / 10, abs=0.21
    )  # AVI has only a rough order
    for picture, mark in pictures[::13]:
        assert read_frame(path, mark).tobytes() == picture.tobytes()


def test_a_clock_that_starts_again_loses_no_frame_and_confuses_none():
    parts = [write_video(f"{who}.ts", who=[who], codec="mpeg2video").read_bytes() for who in ("red", "blue")]
    (path := Path("joined.ts")).write_bytes(b"".join(parts))
    red, blue = tracks_of(path)
    assert (red.start, blue.start) == pytest.approx((0, 12), abs=0.51)
    for name, track in (("red", red), ("blue", blue)):
        assert {colour_of(read_frame(path, one.frame_ref).crop(one.box)) for one in track.sightings} == {name}


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_scan_goes_on_from_any_stretch_to_the_same_tracks(batch_size, monkeypatch):
    monkeypatch.setattr(scanning, "STRETCH_SECONDS", 0)

    def plain(tracks):
        return [(t, [one.crop.tobytes() for one in t.sightings]) for t in tracks]

    stretches = stretches_of(path := write_video("a.mp4"), detector=Blobs(batch_size))
    for number in range(0, len(stretches) - 1, 3):
        later = [track for stretch in stretches[number + 1 :] for track in stretch.tracks]
        assert plain(tracks_of(path, resumed=stretches[number].progress)) == plain(later)


def test_frames_that_have_not_changed_skip_the_detector():
    tracks_of(write_video("a.mp4", who=["green"]), detector=(detector := Blobs()))
    assert detector.seen == 1 + 7 + 1  # of 24: the empty ground, the walker, and the ground again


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


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_a_process_can_be_forked_after_a_thread_has_read_a_frame():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(read_frame, write_video("a.mp4"), FrameRef(0, 0, None, 0)).result()
        (worker := multiprocessing.get_context("fork").Process(target=int)).start()
        worker.join(30)
        worker.kill()
    assert worker.exitcode == 0


def test_a_playlist_is_not_followed():
    write_video("real.mp4")
    Path("list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    with pytest.raises(UserError, match="Cannot read the video"):
        Video(Path("list.mp4"))


def test_a_hub_detector_finds_what_transformers_finds():
    detector = load_detector(folder := write_detector("detr"), precision="fp32")
    assert not any("FrozenBatchNorm" in type(module).__name__ for module in detector.model.modules())
    pictures = [scene({"red": (40, 20, 60, 76)}), Image.effect_noise(SIZE, 90).convert("RGB").resize((200, 160))]
    model, processor = transformers.AutoModelForObjectDetection, transformers.AutoImageProcessor.from_pretrained(folder)
    for picture, found in zip(pictures, detector.detect(pictures), strict=True):
        with torch.no_grad():
            outputs = model.from_pretrained(folder)(**processor(picture, return_tensors="pt"))
        boxes = processor.post_process_object_detection(outputs, 0.9, [picture.size[::-1]])[0]["boxes"].numpy()
        assert len(found) and all(np.abs(boxes - row[:4]).max(1).min() < 0.01 for row in found)


def test_the_boxes_of_a_detector_that_pads_are_shares_of_the_padded_picture():
    folder, square = write_detector("detr"), {"height": 128, "width": 128}
    size = {"max_height": 128, "max_width": 128}
    transformers.DetrImageProcessor(size=size, do_pad=True, pad_size=square).save_pretrained(folder)
    detector = load_detector(folder)
    detector.model = lambda **_: SimpleNamespace(
        logits=torch.tensor([[[0.0, 20, 0]]]), pred_boxes=torch.tensor([[[0.5, 0.25, 0.25, 0.25]]])
    )
    assert detector.detect([scene({})])[0][0, :4] == pytest.approx([120, 40, 200, 120], abs=0.5)


def test_a_detector_with_two_stages_opens():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    stages = {"two_stage": True, "with_box_refine": True, "num_feature_levels": 1, "id2label": {0: "person"}}
    config = transformers.DeformableDetrConfig(backbone_config=backbone, **sizes, **stages)
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained("two")
    transformers.DeformableDetrImageProcessor(size={"shortest_edge": 160, "longest_edge": 320}).save_pretrained("two")
    assert load_detector("two").detect([scene({})])[0].shape[1] == 5


def test_a_model_that_finds_no_people_is_refused(models):
    for folder, message in (
        (write_detector("pets", ("cat", "dog")), "no class named"),
        (models / "bert", "--detector"),
    ):
        with pytest.raises(UserError, match=message):
            load_detector(folder)
