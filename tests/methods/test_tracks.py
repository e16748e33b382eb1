"""The method tracks, which links one person's tracks across cameras."""

import torch
import torch.nn.functional as F

from tbps.methods import tracks as linking


def test_tracks_are_linked_in_spite_of_their_cameras_and_their_poses(monkeypatch):
    monkeypatch.setattr(linking, "BLOCK_SCORES", 1000)
    torch.manual_seed(0)
    people, cameras = torch.arange(40).repeat(3), torch.arange(3).repeat_interleave(40)
    looks, light, poses = torch.randn(40, 64), 2 * torch.randn(3, 64), torch.randn(3, 64)
    means = linking.TrackMeans(120, 64)
    for _ in range(3):
        means.add(looks[people] + light[cameras] + torch.randn(120, 3) @ poses, torch.arange(120))
    assert linking.link(means.descriptors(cameras), cameras).equal(people)
    assert (linking.link(F.normalize(means.sums.float()), cameras) == people).float().mean() < 0.7
    assert linking.link(means.descriptors(0 * cameras), 0 * cameras).equal(torch.arange(120))
